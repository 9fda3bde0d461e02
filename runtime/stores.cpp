#include "runtime/stores.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "support/log.hpp"

namespace fusejit {

Stores::Stores(const Config& config, Tally& tally) : config_(config), bundles_(config.bundles) {
  members_.push_back({Tier::bundles, bundles_, tally.bundle_hits});
  if (why_no_disk().empty()) {
    disk_.emplace(config.cache_dir, config.cache_size, config.lock_timeout);
    members_.push_back({Tier::disk, *disk_, tally.disk_hits});
  }
  if (!config.remote.empty())
    members_.push_back({Tier::remote, remote_.emplace(config), tally.remote_hits});
}

std::span<const Stores::Member> Stores::within(Reach reach) const {
  return {std::ranges::lower_bound(members_, reach.nearest, {}, &Member::tier),
          std::ranges::upper_bound(members_, reach.farthest, {}, &Member::tier)};
}

bool Stores::holds(const Key& key) const {
  return bundles_.holds(key.id()) || (disk_ && !disk_->files(key.id()).empty());
}

std::vector<Key> Stores::recent_keys() const {
  constexpr std::size_t most_recent = 2000;  // Keeps the search short in a huge cache.
  const std::vector<StoredFile> files = disk_ ? disk_->files() : std::vector<StoredFile>{};
  std::vector<Key> keys;
  for (std::size_t i = files.size() - std::min(files.size(), most_recent); i < files.size(); ++i) {
    try {
      keys.push_back(files[i].read().key);
    } catch (const Error& error) {
      log::debug("{}: {}", files[i].path.string(), error.what());
    }
  }
  return keys;
}

std::string Stores::why_not_loaded(const Key& key) const {
  const auto exposure = disk_ ? disk_->exposure(key.id()) : std::nullopt;
  return exposure ? exposure->message() : "";
}

std::string Stores::why_no_disk() const {
  if (config_.cache_size == 0) return "the disk cache is off (FUSEJIT_CACHE_SIZE is 0)";
  if (config_.cache_dir.empty()) return "there is no cache folder; set FUSEJIT_CACHE_DIR or HOME";
  return "";
}

void Stores::warn_once_if_not_stored(const std::string& why) {
  if (!why.empty() && config_.cache_size > 0 && !warned_of_disk_.exchange(true))
    log::warn("kernels are not kept on disk for the next process: {}", why);
}

void Stores::ask_leave_to_compile(const std::function<std::string()>& explain) const {
  if (config_.compile == CompileMode::off)
    fail(ErrorKind::not_cached, "compiling is off, and {}", explain());
  if (config_.compile == CompileMode::warn) log::warn("{}", explain());
}

}  // namespace fusejit
