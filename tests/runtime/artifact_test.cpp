#include "runtime/artifact.hpp"

#include "tests/cache/samples.hpp"
#include "tests/servers.hpp"

namespace fusejit::test {
namespace {

Key host_code() { return Key({{"name", "module"}, {"kind", "extension"}, {"arch", "sm_90"}}); }

/// What is found; or else "missed", after storing "own" and, for the fleet, "shared".
std::string find_or_store(const Engine& engine, Tier farthest, const char* tools = "gcc") {
  Artifact artifact(state_of(engine), host_code(), tools, farthest);
  if (artifact.bytes() != nullptr) return *artifact.bytes();
  artifact.store("own", "GCC", 12, 0, {}, "shared");
  return "missed";
}

}  // namespace

TEST_CASE("host code is never taken from a bundle") {
  const Scratch scratch;
  Entry entry = sample_entry(1);
  entry.key = host_code();
  Config config = scratch.config();
  config.bundles = {scratch.write("b.fjb", Bundle::encode({entry.encode()}, "", ""))};
  const Engine engine(config);
  REQUIRE(state_of(engine).fetcher.stores().holds(host_code()));
  CHECK_EQ(find_or_store(engine, Tier::remote), "missed");
  CHECK_EQ(find_or_store(engine, Tier::remote), "own");
  CHECK_EQ(engine.counters().compiles, 1);
  CHECK_EQ(engine.counters().disk_hits, 1);
}

TEST_CASE("host code uses the remote only where it is meant for the fleet and is signed") {
  const RedisServer server;
  const auto on_new_machine = [&](Tier farthest, bool is_signed) {
    const Scratch scratch;
    const Config own = scratch.config();
    return find_or_store(Engine(is_signed ? server.config(own) : server.unsigned_config(own)),
                         farthest);
  };
  CHECK_EQ(on_new_machine(Tier::disk, true), "missed");
  CHECK_EQ(on_new_machine(Tier::remote, false), "missed");
  CHECK(server.keys("*").empty());
  CHECK_EQ(on_new_machine(Tier::remote, true), "missed");
  CHECK_EQ(on_new_machine(Tier::disk, true), "missed");
  CHECK_EQ(on_new_machine(Tier::remote, false), "missed");

  const Scratch scratch;
  const Engine engine(server.config(scratch.config()));
  for (int i = 0; i < 2; ++i) CHECK_EQ(find_or_store(engine, Tier::remote), "shared");
  CHECK_EQ(engine.counters().remote_hits, 1);
  CHECK_EQ(engine.counters().disk_hits, 1);
}

TEST_CASE("host code follows the settings for compiling and for the exact compiler") {
  const Scratch scratch;
  Config config = scratch.config();
  config.compile = CompileMode::off;
  CHECK_ERROR(find_or_store(Engine(config), Tier::disk), not_cached,
              "compiling is off, and the host code of module is not cached");
  config.compile = CompileMode::warn;
  CHECK_HAS(stderr_of([&] { CHECK_EQ(find_or_store(Engine(config), Tier::disk), "missed"); }),
            "the host code of module is not cached");
  config.compile = CompileMode::on;
  CHECK_EQ(find_or_store(Engine(config), Tier::disk, "clang"), "own");
  config.exact_compiler = true;
  CHECK_EQ(find_or_store(Engine(config), Tier::disk, "clang"), "missed");
}

}  // namespace fusejit::test
