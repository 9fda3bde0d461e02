#include "deploy/manifest_editor.hpp"

#include <map>

#include <nlohmann/json.hpp>

#include "deploy/json_editor.hpp"

namespace fusejit {
namespace {

using Texts = std::vector<std::string>;

/// The same for kernels that differ only in their parameters. Empty if it can take no more of them:
/// a kernel that lists none stands for one specialization.
std::string kernel_without_params(std::string_view text) {
  auto kernel = nlohmann::json::parse(text, nullptr, true, /*ignore_comments=*/true);
  if (!kernel.contains("params") || kernel["params"] == nlohmann::json::array()) return "";
  kernel.erase("params");
  kernel.erase("comment");
  return kernel.dump();
}

/// Puts the parameters of `added` into the manifest's own kernels where they fit. Returns the
/// kernels that are left, each once.
Texts merge_kernels(JsonEditor& manifest, const Texts& added) {
  std::map<std::string, const JsonSpan*> present;
  if (const JsonSpan* list = manifest.root().find("kernels"); list != nullptr && !added.empty()) {
    for (const JsonSpan* kernel : manifest.elements(*list))
      present.try_emplace(kernel_without_params(manifest.text_of(*kernel)), kernel->find("params"));
  }
  Texts left;
  std::map<std::string, std::size_t> places_in_left;
  std::map<std::string, Texts> more_params;
  for (const std::string& text : added) {
    const std::string key = kernel_without_params(text);
    if (key.empty() ||
        (!present.contains(key) && places_in_left.try_emplace(key, left.size()).second)) {
      left.push_back(text);
      continue;
    }
    const JsonEditor kernel(text);
    for (const JsonSpan* params : kernel.elements(*kernel.root().find("params")))
      more_params[key].emplace_back(kernel.text_of(*params));
  }
  for (const auto& [key, params] : more_params) {
    if (present.contains(key)) {
      manifest.add_elements(*present[key], params);
    } else {
      std::string& text = left[places_in_left[key]];
      JsonEditor kernel(text);
      kernel.add_elements(*kernel.root().find("params"), params);
      text = kernel.edited();
    }
  }
  return left;
}

}  // namespace

std::string with_elements(std::string_view text, const std::vector<ManifestElement>& elements) {
  std::map<std::string_view, Texts> added;
  int version = 1;
  for (const ManifestElement& each : elements) {
    added[each.list].push_back(each.json);
    version = std::max(version, each.version);
  }
  JsonEditor manifest(text);
  added["kernels"] = merge_kernels(manifest, added["kernels"]);

  Texts new_lists;
  for (const std::string_view name : {"arch", "ops", "kernels", "extensions"}) {
    if (const JsonSpan* list = manifest.root().find(name)) {
      manifest.add_elements(*list, added[name]);
    } else if (!added[name].empty()) {
      new_lists.push_back(json_member(name, json_block(added[name], "[]")));
    }
  }
  manifest.add_members(manifest.root(), new_lists);
  std::string edited = manifest.edited();
  if (version == 1) return edited;
  const JsonSpan given = *JsonEditor(edited).root().find("version");
  return edited.replace(given.begin, given.end - given.begin, std::to_string(version));
}

}  // namespace fusejit
