/// What the bundles, the disk cache and the remote have in common.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cache/entry.hpp"

namespace fusejit {

/// What became of an entry that a store was given.
enum class Publication : char { not_wanted, already_there, done, failed };

/// A place that holds entries: for each key, a build by each compiler.
///
/// A store only saves work, so nothing that goes wrong in it is thrown: what is damaged, untrusted
/// or out of reach is a miss. Any number of threads may use it at once, and it may lose an entry at
/// any time.
class Store {
 public:
  struct Receipt {
    Publication publication;
    std::string problem = {};  ///< Why it failed, unless the store has warned of that itself.
  };

  /// Makes others who would build a key wait, until it is destroyed. It must not outlive its store.
  using Turn = std::shared_ptr<const void>;

  /// Is shown a key's builds, and says whether it took one.
  using Take = std::function<bool(std::vector<Entry>)>;

  virtual ~Store() = default;

  /// The builds of `key`, in no order. Each is whole and is this key's, but may lack its sources
  /// and its log. Whether it suits this machine is for the caller to judge. Damage costs one
  /// warning, however often it is met.
  virtual std::vector<Entry> find(const Key& key) const = 0;

  /// Offers an entry to all who use the store, who see all of it or none. After `done` or
  /// `already_there`, find() has a build of that key by that compiler, and others' builds stay. A
  /// store that is only read answers `not_wanted`.
  virtual Receipt publish(const Entry& entry) const = 0;

  /// Waits, for a bounded time, while someone else has the turn to build `key`. What that one
  /// published is shown to `take`, which may be called again and again until it takes a build.
  ///
  /// If it took none, go ahead and build, and publish before ending the turn. The turn is null if
  /// the wait ran out or the store gives none. Nothing but duplicate work depends on it.
  virtual Turn await_turn(const Key& key, const Take& take) const = 0;
};

}  // namespace fusejit
