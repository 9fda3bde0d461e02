#include "jit/toolchain.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <ranges>

#include <elf.h>

#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

template <class Struct>
Struct read_struct(const File& file, std::uint64_t offset) {
  const std::string bytes = file.read(offset, sizeof(Struct));
  if (bytes.size() != sizeof(Struct)) fail(ErrorKind::no_compiler, "the file is cut short");
  Struct value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

/// The GNU build id, which tells apart patch releases that nvrtcVersion does not.
std::string read_build_id(const fs::path& library) {
  const File file = File::for_reading(library);
  const auto header = read_struct<Elf64_Ehdr>(file, 0);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
    fail(ErrorKind::no_compiler, "it is not a shared library");
  }
  for (unsigned i = 0; i < header.e_shnum; ++i) {
    const auto section = read_struct<Elf64_Shdr>(file, header.e_shoff + i * sizeof(Elf64_Shdr));
    if (section.sh_type != SHT_NOTE) continue;
    // NVRTC 12's wheels declare an alignment that their notes do not keep, so search, not walk.
    const std::string notes = file.read(section.sh_offset, std::min(section.sh_size, 4096UL));
    constexpr std::string_view type_and_owner("\3\0\0\0GNU\0", 8);
    const auto at = notes.find(type_and_owner);
    if (at == std::string::npos || at < 4) continue;
    return hex(notes.substr(at + type_and_owner.size(), static_cast<unsigned char>(notes[at - 4])));
  }
  // Repackaged without its notes: the size and the first megabyte stand in.
  return hex(sha256(std::to_string(file.size()) + file.read(0, 1 << 20))).substr(0, 40);
}

/// The numbers after ".so." in a library's name.
std::vector<int> version_in(std::string_view name, std::string_view stem) {
  std::vector<int> numbers;
  if (!name.starts_with(stem)) return numbers;
  for (const std::string& part : split(name.substr(stem.size()), ".")) {
    numbers.push_back(parse_number<int>(part).value_or(0));
  }
  return numbers;
}

/// The newest library called `stem` + version in `folder`, among versions that begin with `prefix`.
std::optional<fs::path> newest(const fs::path& folder, std::string_view stem,
                               const std::vector<int>& prefix = {}) {
  std::optional<fs::path> path;
  std::vector<int> best;
  for (const std::string& name : list_folder(folder)) {
    const std::vector<int> version = version_in(name, stem);
    const bool matches = std::ranges::mismatch(prefix, version).in1 == prefix.end();
    if (matches && version > best && is_file(folder / name)) {
      best = version;
      path = folder / name;
    }
  }
  return path;
}

/// CUDART_VERSION of the headers in `folder`, or 0 if there are none.
int header_version(const fs::path& folder) {
  const fs::path header = folder / "cuda_runtime_api.h";
  if (!is_file(header)) return 0;
  const std::string text = File::for_reading(header).read(0, 32 << 10);
  constexpr std::string_view definition = "#define CUDART_VERSION";
  const auto at = text.find(definition);
  if (at == std::string::npos) return 0;
  const auto words = split(text.substr(at + definition.size(), 32), " \t\r\n");
  return words.empty() ? 0 : parse_number<int>(words[0]).value_or(0);
}

/// Takes the first complete set of headers of the library's major version, starting with its own.
/// Failing that, the first partial set: torch's wheels bring cuda_bf16.h, but not libcu++.
void find_headers(Toolchain& toolchain) {
  const fs::path root = toolchain.library.parent_path().parent_path();
  std::vector<fs::path> candidates{root / "include", root.parent_path() / "cuda_runtime/include"};
  for (const std::string& target : list_folder(root / "targets")) {
    candidates.push_back(root / "targets" / target / "include");
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto home = environment(variable)) candidates.push_back(fs::path(*home) / "include");
  }
  candidates.insert(candidates.end(), {"/usr/local/cuda/include", "/usr/include"});

  for (const fs::path& folder : candidates) {
    const int version = folder.is_absolute() ? header_version(folder) : 0;
    if (version / 1000 != toolchain.id.major) continue;
    // CUDA 13 keeps libcu++ in a subfolder; CUDA 12's wheels spread the headers over packages.
    const fs::path packages = folder.parent_path().parent_path();
    std::vector dirs{folder, folder / "cccl", packages / "cuda_cccl/include",
                     packages / "cuda_nvcc/include"};
    std::erase_if(dirs, [](const fs::path& dir) { return !is_folder(dir); });
    const auto has = [&](const char* name) {
      return std::ranges::any_of(dirs, [&](const fs::path& dir) { return is_file(dir / name); });
    };
    const bool complete = has("crt/mma.h") && has("cuda/std/type_traits");
    if (complete || toolchain.include_dirs.empty()) {
      toolchain.id.headers = version;
      toolchain.include_dirs = dirs;
      toolchain.has_all_headers = complete;
    }
    if (complete) return;
  }
}

Toolchain inspect(const SearchPlace& place, int newest_major) {
  std::optional<fs::path> library;
  if (is_file(place.path)) library = place.path;
  for (const char* folder : {"", "lib64", "lib"}) {
    if (!library) library = newest(place.path / folder, "libnvrtc.so.", {newest_major});
    if (!library) library = newest(place.path / folder, "libnvrtc.so.");
  }
  if (!library) fail(ErrorKind::no_compiler, "no NVRTC library there");

  Toolchain toolchain;
  toolchain.found_by = place.kind;
  std::error_code error;
  toolchain.library = fs::canonical(*library, error);
  if (error) fail(ErrorKind::no_compiler, "{}", error.message());
  toolchain.id.build = read_build_id(toolchain.library);

  // A wheel's library is named by its major version alone; the builtins have the minor too.
  std::vector<int> version = version_in(toolchain.library.filename().string(), "libnvrtc.so.");
  version.resize(std::min<std::size_t>(version.size(), 2));
  constexpr std::string_view builtins_stem = "libnvrtc-builtins.so.";
  toolchain.builtins = newest(toolchain.library.parent_path(), builtins_stem, version).value_or("");
  version = version_in(toolchain.builtins.filename().string(), builtins_stem);
  if (version.size() < 2) fail(ErrorKind::no_compiler, "no matching libnvrtc-builtins beside it");

  toolchain.id.major = version[0];
  toolchain.id.minor = version[1];
  if (version < std::vector{12, 4} || version[0] > newest_major) {
    fail(ErrorKind::no_compiler, "{} is not supported", toolchain.id.name());
  }
  find_headers(toolchain);
  return toolchain;
}

}  // namespace

std::string Toolchain::how_to_get_headers() const {
  return formatted("set CUDA_HOME to a CUDA {} toolkit, or run: pip install {}", id.major,
                   id.major == 12
                       ? "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12"
                       : "nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl");
}

Toolchain find_toolchain(const std::vector<SearchPlace>& places, int newest_major) {
  std::string tried;
  for (const SearchPlace& place : places) {
    try {
      return inspect(place, newest_major);
    } catch (const Error& error) {
      tried += formatted("\n  {} ({}): {}", place.path.string(), place.kind, error.what());
    }
  }
  fail(ErrorKind::no_compiler,
       "found no NVRTC 12.4 to {}.x. Install one (pip install nvidia-cuda-nvrtc), or set "
       "FUSEJIT_NVRTC to its path. Looked in:{}",
       newest_major, tried);
}

Toolchain find_toolchain(const fs::path& setting, int newest_major) {
  return find_toolchain(setting.empty() ? default_search_places()
                                        : std::vector<SearchPlace>{{"FUSEJIT_NVRTC", setting}},
                        newest_major);
}

}  // namespace fusejit
