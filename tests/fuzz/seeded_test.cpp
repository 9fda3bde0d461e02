// Short, repeatable runs of what `./dev fuzz` does at length.
#include <random>

#include "cache/bundle.hpp"
#include "tests/cache/samples.hpp"
#include "tests/fuzz/readers.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

/// Returns how many of the changed copies of `seed` were accepted.
int mutate_and_read(const std::string& seed, int rounds,
                    const std::function<bool(const std::string&)>& read) {
  REQUIRE(read(seed));
  std::mt19937 random(5);
  int accepted = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string bytes = seed;
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const std::size_t at = random() % bytes.size(), from = random() % seed.size(),
                        length = 1 + random() % 12;
      const auto kind = random() % 5;
      if (kind < 2) bytes[at] = static_cast<char>(kind == 0 ? random() : 0xff);
      if (kind == 2) bytes[at] = seed[from];
      if (kind == 3) bytes.erase(at, length);
      if (kind == 4) bytes.insert(at, seed.substr(from, length));
    }
    accepted += read(bytes) ? 1 : 0;
  }
  CHECK_LT(accepted, rounds);
  return accepted;
}

}  // namespace

TEST_CASE("fuzz: entries") {
  CHECK_GT(mutate_and_read(sample_entry(1).encode(), 20000, fuzz_entry), 1000);
}

TEST_CASE("fuzz: bundles") {
  const std::string seed =
      Bundle::encode({sample_entry(1, 1).encode(), sample_entry(2, 1).encode()}, "{}", "w");
  CHECK_GT(mutate_and_read(seed, 20000, fuzz_bundle), 1000);
}

TEST_CASE("fuzz: manifests") {
  CHECK_GT(mutate_and_read(slurp(source_folder() / "tests/formats/v1/manifest.json"), 5000,
                           fuzz_manifest),
           100);
}

TEST_CASE("fuzz: graphs") {
  for (const char* name : {"every_role.graph", "products.graph"}) {
    CHECK_GT(mutate_and_read(slurp(source_folder() / "tests/formats/v2" / name), 30000, fuzz_graph),
             100);
  }
}

}  // namespace fusejit::test
