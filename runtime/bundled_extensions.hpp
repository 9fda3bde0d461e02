/// Finds an extension in the bundles that the user named.
///
/// In the caches, an extension whose installed headers differ from those of the entry under its key
/// has a longer key, with a field for each such step. A machine without those headers cannot take
/// the steps, and a bundle holds only the entries that were loaded. So a bundle is searched for
/// every key that starts as the extension's does.
#pragma once

#include <string>
#include <vector>

#include "runtime/engine_state.hpp"

namespace fusejit {

Key without_installed_headers(const Key& key);

/// The keys in named bundles that differ from `key` in nothing but installed headers, each once.
std::vector<Key> bundled_keys(const Stores& stores, const Key& key);

/// The code of each build under one of those keys, with that of the tools `build` first.
std::vector<std::string> bundled_builds(EngineState& engine, const Key& key,
                                        const std::string& build);

}  // namespace fusejit
