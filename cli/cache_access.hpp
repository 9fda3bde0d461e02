/// What the `cache` subcommands share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cache/disk_cache.hpp"

namespace fusejit::cli {

/// The cache that the environment names, even if its size is set to 0. Throws if it is exposed.
DiskCache open_cache();

struct Damaged {
  StoredFile file;
  std::string problem;
};

/// Reads every entry, least recently used first. Returns the files that could not be read.
std::vector<Damaged> read_all(const DiskCache& cache,
                              const std::function<void(const StoredFile&, const Entry&)>& visit);

}  // namespace fusejit::cli
