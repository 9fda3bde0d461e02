#include "cli/cache_access.hpp"

#include "runtime/settings.hpp"
#include "support/error.hpp"

namespace fusejit::cli {

DiskCache open_cache() {
  const Config config = settled(Config::from_environment());
  if (config.cache_dir.empty()) reject("there is no cache folder; set FUSEJIT_CACHE_DIR or HOME");
  if (const auto exposure = DiskCache(config.cache_dir, 0).exposure())
    fail(ErrorKind::io, "{}", exposure->message());
  return {config.cache_dir, config.cache_size > 0 ? config.cache_size : UINT64_MAX};
}

std::vector<Damaged> read_all(const DiskCache& cache,
                              const std::function<void(const StoredFile&, const Entry&)>& visit) {
  std::vector<Damaged> damaged;
  for (const StoredFile& file : cache.files()) {
    std::optional<Entry> entry;
    try {
      entry = file.read();
    } catch (const Error& error) {
      if (is_file(file.path)) damaged.push_back({file, error.what()});  // Else it was just evicted.
    }
    if (entry) visit(file, *entry);
  }
  return damaged;
}

}  // namespace fusejit::cli
