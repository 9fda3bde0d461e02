/// Gets a kernel's cubin from the stores, or else from the compiler. Needs no GPU.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "cache/disk_cache.hpp"
#include "cache/remote_cache.hpp"
#include "fusejit/config.hpp"
#include "runtime/bundle_set.hpp"
#include "runtime/chooser.hpp"
#include "runtime/request.hpp"
#include "runtime/tally.hpp"

namespace fusejit {

class Fetcher {
 public:
  struct Fetched {
    Entry entry;
    bool compiled = false;
    std::string not_stored = {};  ///< Why a new entry did not reach the disk.
    Publication publication = Publication::not_wanted;
  };

  /// Told of each request that resolve() is given, unless it fails to compile. May be empty.
  using Observer = std::function<void(const Request&)>;

  Fetcher(const Config& config, Tally& tally, Observer observer);

  /// What a call does on a miss in memory. It follows Config::compile. A cubin of an older
  /// architecture that runs on the request's is taken from a bundle, and from the caches too where
  /// compiling is not `on` or not possible.
  Entry resolve(const Request& request, const Planner& plan, DriverLimit limit);

  /// This request or its substitute, from a store or else the compiler, whatever Config::compile
  /// says.
  Fetched fetch(const Request& request, const Planner& plan, DriverLimit limit = {});

  /// For a GPU that is newer than NVRTC: the request for the newest architecture that NVRTC knows
  /// and that GPU runs. Nothing if it needs none, or has none.
  std::optional<Request> substitute_for(const Request& request, const Planner& plan);

  /// What resolve() finds with compiling off.
  std::optional<Fetched> find_runnable(const Request& request, const Planner& plan,
                                       DriverLimit limit = {});

  /// Whether a bundle or the disk has a file for this request. Does not read it.
  bool holds(const Request& request) const;

  /// Whether all that the disk has of it came from a remote unsigned, and so may not be used.
  bool holds_only_unsigned(const Request& request) const;

  /// Why the disk cache is not used for this key, and the cure. Empty if it is used.
  std::string why_not_loaded(const Key& key) const;

  Chooser& chooser() { return chooser_; }
  const Toolchain& toolchain() { return chooser_.toolchain(); }

  /// Null if the disk cache is off, or has no folder.
  const DiskCache* disk() const { return disk_ ? &*disk_ : nullptr; }

  /// Null if there is none.
  const RemoteCache* remote() const { return remote_ ? &*remote_ : nullptr; }

  /// Puts an entry on the disk, or else says why not.
  std::string store(const Entry& entry) const;
  void warn_once_if_not_stored(const std::string& why);

  BundleSet& bundles() { return bundles_; }

 private:
  /// Each includes those before it.
  enum class Stores { none, bundles, local, all };

  /// Looks in `stores`. Those among them that are `shipped` are so in the Chooser's sense.
  std::optional<Fetched> find(const Request& request, DriverLimit limit, Stores stores,
                              Stores shipped);
  std::optional<Fetched> find_older(const Request& request, const Planner& plan, DriverLimit limit,
                                    Stores stores, Stores shipped);
  std::optional<Fetched> take_remote(const Request& request, std::vector<Entry> builds,
                                     DriverLimit limit, bool is_shipped);
  Entry find_or_compile(const Request& request, const Planner& plan, DriverLimit limit);
  Fetched compile_once(const Request& request, DriverLimit limit);
  Entry build(const Request& request, DriverLimit limit);
  std::string explain_miss(const Request& request, DriverLimit limit);

  const Config& config_;
  Tally& tally_;
  Observer observer_;
  Chooser chooser_;
  BundleSet bundles_;
  std::optional<DiskCache> disk_;
  std::optional<RemoteCache> remote_;
  std::atomic<bool> warned_of_disk_ = false;
};

}  // namespace fusejit
