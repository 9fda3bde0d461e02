/// Explains an extension's miss to someone who expected a hit.
#pragma once

#include <string>

#include "runtime/engine_state.hpp"

namespace fusejit {

/// Lines, each after a line break, that name the nearest extension of the same name in the bundles
/// and on disk, how it differs, and the cure. `build` stands for this machine's tools.
std::string describe_extension_miss(EngineState& engine, const Key& key, const std::string& build);

/// The same about the bundles alone. Empty unless one of them was meant to serve: a named one has
/// an extension of that name, or one that was found in a folder has this very one.
std::string describe_bundles_miss(EngineState& engine, const Key& key, const std::string& build);

}  // namespace fusejit
