#include "runtime/lookup.hpp"

#include "support/log.hpp"

namespace fusejit {

std::optional<Fetched> Lookup::find() const {
  for (const Stores::Member& member : members_) {
    if (auto found = take(member, member.store.find(key_))) return found;
  }
  return std::nullopt;
}

std::optional<Fetched> Lookup::await_turn() {
  std::optional<Fetched> found;
  for (const Stores::Member& member : members_) {
    turns_.push_back(member.store.await_turn(key_, [&](std::vector<Entry> builds) {
      found = take(member, std::move(builds));
      return found.has_value();
    }));
    if (found) {
      end_turn();
      break;
    }
  }
  return found;
}

Fetched Lookup::keep(Entry built) {
  Fetched fetched{std::move(built), true};
  publish(fetched, Tier::remote);
  end_turn();
  return fetched;
}

void Lookup::end_turn() {
  // The farthest first, so that the next in line on this machine does not wait for our lease.
  while (!turns_.empty()) turns_.pop_back();
}

std::optional<Fetched> Lookup::take(const Stores::Member& from, std::vector<Entry> builds) const {
  std::optional<Entry> chosen = choose_(std::move(builds), from.tier);
  if (!chosen) return std::nullopt;
  ++from.hits;
  Fetched fetched{std::move(*chosen)};
  if (from.tier == Tier::remote) {
    log::info("fetched {} from {}", key_.describe(), stores_.remote()->name());
    fetched.publication = Publication::already_there;
    publish(fetched, Tier::disk);
  }
  return fetched;
}

void Lookup::publish(Fetched& fetched, Tier farthest) const {
  fetched.not_stored = stores_.why_no_disk();
  for (const Stores::Member& member : members_) {
    if (member.tier > farthest) break;
    const Store::Receipt receipt = member.store.publish(fetched.entry);
    if (member.tier != Tier::remote) {
      fetched.not_stored += receipt.problem;
    } else {
      fetched.publication = receipt.publication;
    }
  }
}

}  // namespace fusejit
