/// An Engine's stores, in the order in which they are asked.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/bundle_set.hpp"
#include "cache/disk_cache.hpp"
#include "cache/remote_cache.hpp"
#include "fusejit/config.hpp"
#include "runtime/tally.hpp"

namespace fusejit {

/// Nearest first.
enum class Tier : char { bundles, disk, remote };

/// The tiers from one to another, both included.
struct Reach {
  Tier nearest = Tier::bundles;
  Tier farthest = Tier::remote;
};

class Stores {
 public:
  struct Member {
    Tier tier;
    const Store& store;
    std::atomic<std::uint64_t>& hits;
  };

  Stores(const Config& config, Tally& tally);

  std::span<const Member> within(Reach reach) const;

  /// Whether a bundle or the disk has a file for this key. Does not read it.
  bool holds(const Key& key) const;

  /// The keys of the disk's most recently used entries, among which a miss looks for the nearest.
  std::vector<Key> recent_keys() const;

  /// Why the disk cache is not used for this key, and the cure. Empty if it is used.
  std::string why_not_loaded(const Key& key) const;

  /// Empty if there is a disk cache.
  std::string why_no_disk() const;

  void warn_once_if_not_stored(const std::string& why);

  /// Call on a miss. Unless Config::compile is `on`, it throws or warns with what `explain` gives.
  void ask_leave_to_compile(const std::function<std::string()>& explain) const;

  BundleSet& bundles() { return bundles_; }
  const BundleSet& bundles() const { return bundles_; }

  /// These are null if there is none.
  const DiskCache* disk() const { return disk_ ? &*disk_ : nullptr; }
  const RemoteCache* remote() const { return remote_ ? &*remote_ : nullptr; }

 private:
  const Config& config_;
  BundleSet bundles_;
  std::optional<DiskCache> disk_;
  std::optional<RemoteCache> remote_;
  std::vector<Member> members_;
  std::atomic<bool> warned_of_disk_ = false;
};

}  // namespace fusejit
