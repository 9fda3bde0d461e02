#include "jit/toolkit_headers.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "jit/directives.hpp"
#include "jit/source_tree.hpp"
#include "support/hash.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

/// Stands for the checksum of a header that must count as changed every time.
constexpr std::uint64_t unknowable = 0;

/// Every folder's file of that name, one after another, so that it does not matter which of them
/// NVRTC takes. Nothing if no folder has one.
std::optional<std::string> contents_of(const std::string& name, const Toolchain& toolchain) {
  std::optional<std::string> contents;
  for (const fs::path& folder : toolchain.include_dirs) {
    if (!is_file(folder / name)) continue;
    std::string text = read_file(folder / name, max_source_bytes);
    contents = contents ? *contents + '\n' + text : std::move(text);
  }
  return contents;
}

}  // namespace

std::set<std::string> toolkit_includes_of(const Program& program) {
  std::set<std::string> names;
  for (const SourceFile& file : *program.files) {
    for (const Directives::Include& include : scan_directives(file.text).includes) {
      if (include.angled && !is_standard_header(include.name)) names.insert(include.name);
    }
  }
  for (const Param& param : program.params) {
    const auto* dtype = std::get_if<DType>(&variant_of(param.value));
    if (dtype != nullptr && !cuda_type(*dtype).header.empty())
      names.emplace(cuda_type(*dtype).header);
  }
  return names;
}

std::vector<ToolkitHeader> toolkit_headers_of(const Program& program, const Toolchain& toolchain) {
  // A header that is absent is listed only if its arrival could change what is compiled.
  std::set<std::string> awaited = toolkit_includes_of(program), seen = awaited;
  std::vector<std::string> pending(seen.begin(), seen.end());
  const auto follow = [&](const fs::path& path, bool is_awaited) {
    const std::string name = path.lexically_normal();
    if (is_awaited) awaited.insert(name);
    if (seen.insert(name).second) pending.push_back(name);
  };

  std::map<std::string, std::uint64_t> sums;
  while (!pending.empty()) {
    const fs::path name = std::move(pending.back());
    pending.pop_back();
    const auto text = contents_of(name, toolchain);
    if (!text) continue;
    const Directives directives = scan_directives(*text);
    // Thrust computes the names of its own headers. Anyone else's could be of any file.
    const bool is_followed = directives.opaque.empty() || contains(text->substr(0, 4096), "NVIDIA");
    sums[name] = is_followed ? checksum(*text) : unknowable;
    for (const Directives::Include& include : directives.includes) {
      if (!include.angled && name.has_parent_path())
        follow(name.parent_path() / include.name, true);
      if (!is_standard_header(include.name)) follow(include.name, include.is_probe);
    }
  }
  for (const std::string& name : awaited) sums.try_emplace(name, unknowable);

  std::vector<ToolkitHeader> headers;
  for (const auto& [name, sum] : sums) headers.push_back({name, sum});
  return headers;
}

bool have_changed(const std::vector<ToolkitHeader>& headers, const Toolchain& toolchain) {
  return std::ranges::any_of(headers, [&](const ToolkitHeader& header) {
    const auto text = contents_of(header.name, toolchain);
    return text && checksum(*text) != header.checksum;
  });
}

}  // namespace fusejit
