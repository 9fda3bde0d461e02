#include "runtime/artifact.hpp"

#include "runtime/bundled_extensions.hpp"
#include "runtime/extension_miss.hpp"
#include "tests/cache/samples.hpp"
#include "tests/servers.hpp"

namespace fusejit::test {
namespace {

Key host_code() { return Key({{"name", "module"}, {"kind", "host"}, {"arch", "sm_90"}}); }

/// What is found; or else "missed", after storing "code" with the log " and log".
std::string find_or_store(const Engine& engine, Tier farthest, const char* tools = "gcc") {
  Artifact artifact(state_of(engine), host_code(), tools, farthest);
  if (artifact.bytes() != nullptr) return *artifact.bytes() + artifact.log();
  artifact.store("code", "GCC", 12, 0, {}, " and log");
  return "missed";
}

}  // namespace

TEST_CASE("host code comes from a bundle that is named, and never from one in a folder") {
  const Scratch scratch;
  Entry entry = sample_entry(1);
  entry.key = host_code();
  const fs::path bundle = scratch.write("found/b.fjb", Bundle::encode({entry.encode()}, "", ""));
  Config config = scratch.config();
  config.compile = CompileMode::off;
  for (const bool is_named : {true, false}) {
    config.bundles = {is_named ? bundle : bundle.parent_path()};
    const Engine engine(config);
    Stores& stores = state_of(engine).fetcher.stores();
    for (int opening = 0; opening < 2; ++opening) {
      CHECK_EQ(bundled_keys(stores, host_code()).size(), is_named ? 1 : 0);
      CHECK_EQ(bundled_builds(state_of(engine), host_code(), "gcc").size(), is_named ? 1 : 0);
      stores.bundles().hand_over();
    }
  }
  CHECK_ERROR(find_or_store(Engine(config), Tier::remote), not_cached, bundle.string(),
              "only found in a folder");
}

TEST_CASE("a bundle's host code is chosen by its tools, and is not used when damaged") {
  const Scratch scratch;
  std::vector<std::string> entries;
  for (const std::string tools : {"gcc", "clang"}) {
    Entry entry = sample_entry(1);
    entry.key = host_code();
    entry.binary.compiler.build = tools;
    entry.binary.cubin = "built by " + tools;
    entries.push_back(entry.encode());
  }
  Config config = scratch.config();
  config.bundles = {scratch.write("b.fjb", Bundle::encode(entries, "", ""))};
  const auto builds = [&](const char* tools) {
    return join(bundled_builds(state_of(Engine(config)), host_code(), tools), ", ");
  };
  const auto miss = [&] {
    return describe_bundles_miss(state_of(Engine(config)), host_code(), "");
  };
  CHECK_EQ(builds("gcc"), "built by gcc, built by clang");
  CHECK_EQ(builds("clang"), "built by clang, built by gcc");
  config.exact_compiler = true;
  CHECK_EQ(builds("gcc"), "built by gcc");
  CHECK_EQ(builds(""), "");
  CHECK_HAS(miss(), "FUSEJIT_EXACT_COMPILER");

  scratch.write("b.fjb", replace_all(slurp(scratch / "b.fjb"), "built", "spilt"));
  CHECK_HAS(stderr_of([&] {
              CHECK_EQ(builds("gcc"), "");
              CHECK_HAS(miss(), "its entry is damaged");
            }),
            "checksum is wrong");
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
  for (int i = 0; i < 2; ++i) CHECK_EQ(find_or_store(engine, Tier::remote), "code");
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
  CHECK_EQ(find_or_store(Engine(config), Tier::disk, "clang"), "code and log");
  config.exact_compiler = true;
  CHECK_EQ(find_or_store(Engine(config), Tier::disk, "clang"), "missed");
}

}  // namespace fusejit::test
