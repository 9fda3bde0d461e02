/// The way from a key to its bytes, for kernels and extensions alike:
///
///     find()         each store in turn
///     await_turn()   on a miss, wait for whoever builds it: on this machine, then in the fleet
///     keep()         if nobody did, build it, and give it to the stores
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/stores.hpp"

namespace fusejit {

struct Fetched {
  Entry entry;
  bool compiled = false;
  std::string not_stored = {};                        ///< Why a new entry did not reach the disk.
  Publication publication = Publication::not_wanted;  ///< In the remote.
};

class Lookup {
 public:
  /// Picks the one of a store's builds that is to serve, if any may.
  using Choose = std::function<std::optional<Entry>(std::vector<Entry>, Tier)>;

  /// Uses no store beyond `reach`. `key` must outlive it.
  Lookup(const Stores& stores, const Key& key, Reach reach, Choose choose)
      : stores_(stores), key_(key), members_(stores.within(reach)), choose_(std::move(choose)) {}
  Lookup(const Lookup&) = delete;
  Lookup& operator=(const Lookup&) = delete;
  ~Lookup() { end_turn(); }

  /// The choice from the nearest store that has one. It counts as that store's hit, and one from
  /// the remote is copied to the disk.
  std::optional<Fetched> find() const;

  /// Likewise, once others have finished. If it gives nothing, it is now our turn to build.
  std::optional<Fetched> await_turn();

  /// Publishes a new build, and ends the turn.
  Fetched keep(Entry built);

  /// Lets others build it. keep() may still follow.
  void end_turn();

 private:
  std::optional<Fetched> take(const Stores::Member& from, std::vector<Entry> builds) const;
  void publish(Fetched& fetched, Tier farthest) const;

  const Stores& stores_;
  const Key& key_;
  std::span<const Stores::Member> members_;
  Choose choose_;
  std::vector<Store::Turn> turns_;
};

}  // namespace fusejit
