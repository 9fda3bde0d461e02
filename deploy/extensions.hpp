/// Warming and packing a manifest's extensions. Only Python can build one, so these take each from
/// the stores, or from the bundle that its manifest was read from. Each counts in the report as
/// cached, or as a failure.
#pragma once

#include <string>
#include <vector>

#include "deploy/manifest_item.hpp"
#include "fusejit/deploy.hpp"
#include "runtime/stores.hpp"

namespace fusejit {

/// Makes sure that this machine and the remote hold them.
void warm_extensions(const Stores& stores, const Manifest& manifest, WarmReport& report);

/// Looks for them in the stores, and writes nothing.
void check_extensions(const Stores& stores, const Manifest& manifest, WarmReport& report);

/// Their entries as a bundle holds them: without the time, the log and the sources.
std::vector<std::string> pack_extensions(const Stores& stores, const Manifest& manifest,
                                         WarmReport& report);

}  // namespace fusejit
