/// Making bundles.
#pragma once

#include <string>
#include <vector>

#include "deploy/job.hpp"

namespace fusejit {

/// Fetches or compiles the job's kernel. On success the message is its entry as a bundle holds it:
/// without the time, log and sources, which vary or which the manifest has. Failures are returned.
Outcome pack_one(Fetcher& fetcher, const Job& job);

/// Throws if `path` is a file that a bundle should not replace, or is in no folder.
void check_bundle_path(const fs::path& path);

/// Replaces `path` all at once, and returns the bundle's size.
std::size_t write_bundle(const fs::path& path, std::vector<std::string> entries,
                         const Manifest& manifest, const std::string& writer);

}  // namespace fusejit
