#include "cache/disk_cache.hpp"

#include "tests/cache/samples.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;

/// What a sample entry counts for: a block, and one for its folder.
constexpr std::uint64_t unit = 8192;

bool has(const DiskCache& cache, int number) {
  return !cache.files(sample_entry(number).key.id()).empty();
}

}  // namespace

TEST_CASE("the cache is private and keeps one build per compiler") {
  const Scratch scratch;
  const DiskCache cache(scratch / "new/cache", 1 << 20);
  Entry entry = sample_entry(1);
  CHECK(cache.find(entry.key).empty());
  CHECK_FALSE(fs::exists(scratch / "new"));
  cache.put(entry);
  cache.put(entry);
  entry.binary.compiler.build = "other";
  cache.put(entry);
  CHECK_EQ(cache.find(entry.key).size(), 2);
  CHECK(fs::status(scratch / "new/cache").permissions() == fs::perms::owner_all);
}

TEST_CASE("eviction takes the least recently used") {
  const Scratch scratch;
  const DiskCache cache(scratch.path(), 10 * unit);
  for (int i = 0; i < 10; ++i) {
    cache.put(sample_entry(i));
    fs::last_write_time(cache.files(sample_entry(i).key.id()).at(0).path,
                        fs::file_time_type::clock::now() - 1h + i * 1s);
  }
  cache.find(sample_entry(0).key);
  cache.put(sample_entry(10));
  for (int i = 0; i <= 10; ++i) CHECK_EQ(has(cache, i), i == 0 || i > 3);
  CHECK_EQ(cache.usage(), 8 * unit);
}

TEST_CASE("eviction spares the newest entry unless it alone is over the cap") {
  const Scratch scratch;
  const DiskCache cache(scratch.path(), 10 * unit);
  cache.put(sample_entry(0, unit));
  fs::last_write_time(cache.files().at(0).path, fs::file_time_type::clock::now() - 1h);
  cache.put(sample_entry(1, 9 * unit));  // It counts for the whole cap.
  CHECK_FALSE(has(cache, 0));
  CHECK(has(cache, 1));
  CHECK_EQ(cache.usage(), 10 * unit);
  cache.put(sample_entry(2, 10 * unit));
  CHECK_FALSE(has(cache, 2));
}

TEST_CASE("writes below the cap do not scan the cache") {
  const Scratch scratch;
  const DiskCache cache(scratch.path(), 10 * unit);
  for (int i = 0; i < 4; ++i) cache.put(sample_entry(i));
  // Only a scan could notice that these are gone.
  for (const StoredFile& file : cache.files()) DiskCache::remove(file);
  for (int i = 4; i < 10; ++i) cache.put(sample_entry(i));
  CHECK_EQ(cache.usage(), 10 * unit);
  cache.put(sample_entry(10));
  CHECK_EQ(cache.usage(), 7 * unit);
  CHECK_EQ(cache.files().size(), 7);

  fs::remove(scratch / "kernels-v1/usage");
  cache.put(sample_entry(11));
  CHECK_EQ(cache.usage(), 8 * unit);
}

TEST_CASE("readers and writers carry on while entries are evicted") {
  const Scratch scratch;
  const DiskCache cache(scratch.path(), 6 * unit);
  std::atomic<int> hits = 0;
  const std::string noise = stderr_of([&] {
    in_threads(6, [&](int thread) {
      for (int i = 0; i < 200; ++i) {
        const Entry entry = sample_entry((i + thread) % 12);
        cache.put(entry);
        for (const Entry& found : cache.find(entry.key)) {
          CHECK(found.encode() == entry.encode());
          ++hits;
        }
      }
    });
  });
  CHECK_EQ(noise, "");
  CHECK_GT(hits.load(), 0);
  cache.recount(DiskCache::Eviction::if_over_cap);
  CHECK_LE(cache.files().size(), 6);
}

TEST_CASE("a lock excludes others and leaves no file") {
  const Scratch scratch;
  const DiskCache cache(scratch.path(), unit);
  const Digest id = sample_entry(1).key.id();
  {
    const FileLock held = cache.lock(id, 0ms);
    CHECK(held.status() == FileLock::Status::held);
    CHECK(cache.lock(id, 20ms).status() == FileLock::Status::timed_out);
    CHECK(cache.litter().empty());
  }
  CHECK(scratch.files("").empty());
  std::atomic<int> count = 0;  // Read and written apart, so only the lock keeps it right.
  in_threads(4, [&](int) {
    for (int i = 0; i < 50; ++i) {
      const FileLock held = cache.lock(id, 60s);
      const int seen = count;
      sched_yield();
      count = seen + 1;
    }
  });
  CHECK_EQ(count.load(), 200);
}

}  // namespace fusejit::test
