#include "runtime/bundled_extensions.hpp"

#include <algorithm>

namespace fusejit {

Key without_installed_headers(const Key& key) {
  std::vector<Field> fields = key.fields();
  std::erase_if(fields,
                [](const Field& field) { return field.label.starts_with("installed headers "); });
  return Key(std::move(fields));
}

std::vector<Key> bundled_keys(const Stores& stores, const Key& key) {
  std::vector<Key> keys;
  for (auto& [held, bundle, origin] : stores.bundles().extensions()) {
    const bool fits =
        origin == BundleSet::Origin::named && without_installed_headers(held).id() == key.id();
    if (fits && std::ranges::count(keys, held.id(), &Key::id) == 0) keys.push_back(std::move(held));
  }
  return keys;
}

std::vector<std::string> bundled_builds(EngineState& engine, const Key& key,
                                        const std::string& build) {
  std::vector<std::string> codes;
  for (Entry& entry : engine.fetcher.stores().bundles().find(key)) {
    const bool is_own = entry.binary.compiler.build == build;
    if (!is_own && engine.config.exact_compiler) continue;
    codes.insert(is_own ? codes.begin() : codes.end(), std::move(entry.binary.cubin));
  }
  if (!codes.empty()) ++engine.tally.bundle_hits;
  return codes;
}

}  // namespace fusejit
