/// Making bundles.
#pragma once

#include <string>
#include <vector>

#include "deploy/job.hpp"

namespace fusejit {

/// The settings to pack with. A bundle is trusted, so nothing unsigned is taken for it. With an
/// NVRTC at hand they ask for the exact compiler, so that the bundle does not depend on what the
/// cache happens to hold.
Config for_packing(Config config);

/// Fetches or compiles the job's kernel. On success the message is its entry as a bundle holds it:
/// without the time, log and sources, which vary or which the manifest has. Failures are returned.
Outcome pack_one(Fetcher& fetcher, const Job& job);

/// Takes the entries out of pack_one()'s results.
std::vector<std::string> entries_of(std::vector<Outcome>& outcomes);

/// Whether a bundle that is already at the output's path is replaced, or its manifest added to.
enum class Existing { replaced, extended };

/// Builds all of `manifest` on this process's threads, and writes it to `path` unless a kernel
/// fails.
WarmReport pack(const Config& config, Manifest manifest, const fs::path& path,
                const WarmOptions& options, Existing existing = Existing::replaced);

}  // namespace fusejit
