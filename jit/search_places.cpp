#include <algorithm>

#include <dlfcn.h>
#include <link.h>

#include "jit/toolchain.hpp"
#include "support/error.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

std::vector<std::string> path_list(const char* variable) {
  return split(environment(variable).value_or(""), ":");
}

std::vector<fs::path> loaded_copies() {
  std::vector<fs::path> copies;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* out) {
        const fs::path path = library->dlpi_name;
        if (path.filename().string().starts_with("libnvrtc.so")) {
          static_cast<std::vector<fs::path>*>(out)->push_back(path);
        }
        return 0;
      },
      &copies);
  return copies;
}

/// The site-packages folders of the Python environments that this process could belong to.
std::vector<fs::path> python_sites() {
  std::vector<fs::path> sites;
  if (Dl_info self; dladdr(reinterpret_cast<void*>(&python_sites), &self) != 0) {
    for (fs::path up = self.dli_fname; up.has_relative_path(); up = up.parent_path()) {
      if (up.filename().string().ends_with("-packages")) sites.push_back(up);
    }
  }
  for (const std::string& folder : path_list("PYTHONPATH")) sites.emplace_back(folder);

  std::vector<fs::path> prefixes;
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto prefix = environment(variable)) prefixes.emplace_back(*prefix);
  }
  for (const fs::path bin : path_list("PATH")) {
    if (is_file(bin / "python3")) prefixes.push_back((bin / "..").lexically_normal());
  }
  if (const auto home = environment("HOME")) prefixes.push_back(fs::path(*home) / ".local");
  prefixes.emplace_back("/usr/local");

  for (const fs::path& prefix : prefixes) {
    for (const std::string& python : list_folder(prefix / "lib")) {
      if (!python.starts_with("python3")) continue;
      for (const char* site : {"site-packages", "dist-packages"}) {
        const fs::path folder = prefix / "lib" / python / site;
        if (is_folder(folder)) sites.push_back(folder);
      }
    }
  }
  return sites;
}

/// ldconfig's cache ends in a table of null-terminated paths.
std::vector<fs::path> ldconfig_copies() {
  std::vector<fs::path> copies;
  if (!is_file("/etc/ld.so.cache")) return copies;
  const std::string cache = read_file("/etc/ld.so.cache", 64 << 20);
  constexpr std::string_view name = "/libnvrtc.so.";
  for (auto at = cache.find(name); at != std::string::npos; at = cache.find(name, at + 1)) {
    copies.emplace_back(cache.c_str() + cache.rfind('\0', at) + 1);
  }
  return copies;
}

void add_place(std::vector<SearchPlace>& places, const std::string& kind, const fs::path& path) {
  // A relative path would let the working directory supply the library.
  if (path.is_absolute() && std::ranges::count(places, path, &SearchPlace::path) == 0) {
    places.push_back({kind, path});
  }
}

}  // namespace

std::vector<SearchPlace> install_places(std::string_view wheel) {
  std::vector<SearchPlace> places;
  const auto add = [&](const char* kind, const fs::path& path) { add_place(places, kind, path); };
  for (const fs::path& site : python_sites()) {
    add("pip", site / "nvidia/cu13/lib");
    add("pip", site / "nvidia" / wheel / "lib");
  }
  if (const auto prefix = environment("CONDA_PREFIX")) add("conda", *prefix);
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto home = environment(variable)) add(variable, *home);
  }
  for (const std::string& folder : path_list("LD_LIBRARY_PATH")) add("LD_LIBRARY_PATH", folder);
  add("system", "/usr/local/cuda");
  add("system", "/opt/cuda");
  return places;
}

std::vector<SearchPlace> default_search_places() {
  std::vector<SearchPlace> places;
  for (const fs::path& copy : loaded_copies()) add_place(places, "already loaded", copy);
  for (const auto& [kind, path] : install_places("cuda_nvrtc")) add_place(places, kind, path);
  for (const fs::path& copy : ldconfig_copies()) add_place(places, "ldconfig", copy);
  return places;
}

}  // namespace fusejit
