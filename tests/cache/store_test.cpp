// The contract in cache/store.hpp, which every store keeps.
#include <set>
#include <thread>

#include "cache/bundle_set.hpp"
#include "cache/disk_cache.hpp"
#include "cache/remote_cache.hpp"
#include "tests/cache/samples.hpp"
#include "tests/servers.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;
using Builds = std::vector<Entry>;

void flip_middle_bit(std::string& bytes) { bytes.at(bytes.size() / 2) ^= 1; }

void damage_files(const Scratch& scratch, std::string_view suffix) {
  const std::vector<fs::path> files = scratch.files("", suffix);
  REQUIRE_FALSE(files.empty());
  for (const fs::path& file : files) {
    std::string bytes = slurp(file);
    flip_middle_bit(bytes);
    scratch.write(file, bytes);
  }
}

// Each of these is where a store keeps its entries. open() gives one more user of that place.

struct InBundles {
  static constexpr bool is_writable = false;

  BundleSet open(std::chrono::milliseconds /*patience*/ = {}) const {
    return BundleSet(scratch.files(""));
  }
  void fill(const Builds& entries) const {
    std::vector<std::string> encoded;
    for (const Entry& entry : entries) encoded.push_back(entry.encode());
    scratch.write("b.fjb", Bundle::encode(encoded, "", ""));
  }
  void damage() const { damage_files(scratch, ".fjb"); }
  void lose() const { fs::resize_file(scratch / "b.fjb", 0); }

  Scratch scratch;
};

struct OnDisk {
  static constexpr bool is_writable = true;

  DiskCache open(std::chrono::milliseconds patience = 1min) const {
    return {scratch / "cache", 1 << 20, patience};
  }
  void fill(const Builds& entries) const {
    for (const Entry& entry : entries) open().put(entry);
  }
  void damage() const { damage_files(scratch, ".fjk"); }
  void lose() const {
    fs::remove_all(scratch / "cache");
    scratch.write("cache", "not a folder");
  }

  Scratch scratch;
};

struct InRedis {
  static constexpr bool is_writable = true;

  RemoteCache open(std::chrono::milliseconds patience = 1min) const {
    return RemoteCache(server.config({.lock_timeout = patience}));
  }
  void fill(const Builds& entries) const {
    for (const Entry& entry : entries) open().publish(entry);
  }
  void damage() const { server.alter(flip_middle_bit); }
  void lose() { server.kill(); }

  RedisServer server;
};

Entry build_by(const char* compiler, int number) {
  Entry entry = sample_entry(number, 4000);
  entry.binary.compiler.build = compiler;
  return entry;
}

/// Whether they are the same but for order, sources and logs.
bool are_same_builds(Builds left, Builds right) {
  const auto essence = [](Builds& entries) {
    std::multiset<std::string> all;
    for (Entry& entry : entries) {
      entry.sources.clear();
      entry.binary.log.clear();
      all.insert(entry.encode());
    }
    return all;
  };
  return essence(left) == essence(right);
}

Store::Take take_into(Builds& taken) {
  return [&taken](Builds builds) {
    taken = std::move(builds);
    return !taken.empty();
  };
}

}  // namespace
}  // namespace fusejit::test

TYPE_TO_STRING_AS("bundles", fusejit::test::InBundles);
TYPE_TO_STRING_AS("disk", fusejit::test::OnDisk);
TYPE_TO_STRING_AS("Redis", fusejit::test::InRedis);

namespace fusejit::test {

TEST_CASE_TEMPLATE("a store finds every build of a key and no other", Place, InBundles, OnDisk,
                   InRedis) {
  const Place place;
  const Builds ones{build_by("a", 1), build_by("b", 1)};
  place.fill({ones[0], build_by("a", 2), ones[1]});
  const Store& store = place.open();
  const std::string noise = stderr_of([&] {
    in_threads(4, [&](int) {
      CHECK(are_same_builds(store.find(ones[0].key), ones));
      CHECK(store.find(sample_entry(3).key).empty());
    });
  });
  CHECK_EQ(noise, "");
}

TEST_CASE_TEMPLATE("a store's receipt tells what others will find", Place, InBundles, OnDisk,
                   InRedis) {
  const Place place;
  const Entry old = build_by("a", 1), fresh = build_by("b", 1);
  place.fill({old});
  const Store& store = place.open();
  const Store::Receipt receipt = store.publish(fresh);
  CHECK(receipt.publication == (Place::is_writable ? Publication::done : Publication::not_wanted));
  CHECK_EQ(receipt.problem, "");
  CHECK(store.publish(fresh).publication != Publication::failed);
  CHECK(are_same_builds(place.open().find(old.key),
                        Place::is_writable ? Builds{old, fresh} : Builds{old}));
}

TEST_CASE_TEMPLATE("damage in a store is a miss and one warning", Place, InBundles, OnDisk,
                   InRedis) {
  const Place place;
  const Entry entry = build_by("a", 1);
  place.fill({entry});
  place.damage();
  const Store& store = place.open();
  const std::string log = stderr_of([&] {
    for (int i = 0; i < 3; ++i) CHECK(store.find(entry.key).empty());
  });
  CHECK_HAS(log, "ignoring");
  CHECK_EQ(split(log, "\n").size(), 1);

  store.publish(entry);
  CHECK_EQ(store.find(entry.key).size(), Place::is_writable ? 1 : 0);
}

TEST_CASE_TEMPLATE("a store that is lost throws nothing and says why", Place, InBundles, OnDisk,
                   InRedis) {
  Place place;
  const Entry entry = build_by("a", 1);
  place.fill({entry});
  const Store& store = place.open();
  REQUIRE_EQ(store.find(entry.key).size(), 1);
  place.lose();
  Store::Receipt receipt{};
  const std::string log = stderr_of([&] {
    Builds taken;
    CHECK(store.find(entry.key).empty());
    CHECK(store.await_turn(entry.key, take_into(taken)) == nullptr);
    CHECK(taken.empty());
    receipt = store.publish(entry);
  });
  CHECK(receipt.publication ==
        (Place::is_writable ? Publication::failed : Publication::not_wanted));
  CHECK_EQ(split(log + receipt.problem, "\n").size(), 1);
}

TEST_CASE_TEMPLATE("a store's turn for a key is one user's at a time", Place, InBundles, OnDisk,
                   InRedis) {
  const Place place;
  place.fill({build_by("a", 1)});
  const Store &holder = place.open(), &hasty = place.open(20ms);
  Builds taken;
  const auto turn_of = [&](const Store& store, int number) {
    return store.await_turn(sample_entry(number).key, take_into(taken));
  };
  turn_of(holder, 1);
  CHECK(are_same_builds(taken, {build_by("a", 1)}));

  Store::Turn turn = turn_of(holder, 2);
  CHECK_EQ(turn != nullptr, Place::is_writable);
  CHECK(turn_of(hasty, 2) == nullptr);
  CHECK_EQ(turn_of(holder, 3) != nullptr, Place::is_writable);
  turn.reset();
  CHECK_EQ(turn_of(holder, 2) != nullptr, Place::is_writable);
}

TEST_CASE_TEMPLATE("of a store's users who all miss a key only one builds it", Place, OnDisk,
                   InRedis) {
  const Place place;
  const Entry entry = build_by("a", 1);
  std::atomic<int> built = 0, served = 0;
  in_threads(4, [&](int) {
    const Store& store = place.open();
    Builds taken;
    const Store::Turn turn = store.await_turn(entry.key, take_into(taken));
    if (are_same_builds(taken, {entry})) {
      ++served;
    } else {
      std::this_thread::sleep_for(20ms);  // So that the others come while it builds.
      ++built;
      store.publish(entry);
    }
  });
  CHECK_EQ(built.load(), 1);
  CHECK_EQ(served.load(), 3);
}

}  // namespace fusejit::test
