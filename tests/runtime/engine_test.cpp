#include <atomic>
#include <thread>

#include "runtime/engine_state.hpp"
#include "tests/helpers.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;

constexpr const char* trivial = "__global__ void k() {}";

void norm(const Engine& engine, int device, int width = 64, float eps = 1e-6f) {
  static std::array<std::uint64_t, 64> out, x;
  rms_norm(engine, nullptr, {out.data(), DType::bf16, {width}, {}, device},
           {x.data(), DType::bf16, {width}}, std::nullopt, {.eps = eps});
}

Config with_mode(Config config, CompileMode mode) {
  config.compile = mode;
  return config;
}

}  // namespace

TEST_CASE("counters follow a kernel from compile to memory to disk") {
  const Scratch scratch;
  const Engine first(scratch.config());
  const int loaded = stand_in::libraries_loaded();
  CHECK_EQ(stderr_of([&] {
             for (const int device : {0, 0, 1}) norm(first, device, 72);
           }),
           "");
  CHECK_EQ(first.counters().compiles, 1);
  CHECK_EQ(first.counters().memory_hits, 2);
  CHECK(first.counters().compile_time > 1ms);
  CHECK(first.counters().load_time > 0ns);

  const Engine second(scratch.config());
  norm(second, 0, 72);
  CHECK_EQ(second.counters().compiles, 0);
  CHECK_EQ(second.counters().disk_hits, 1);
  CHECK_EQ(stand_in::libraries_loaded(), loaded + 1);
}

TEST_CASE("after preloading no call touches the disk or the compiler") {
  const Scratch scratch;
  const Engine engine(scratch.config());
  const int before = stand_in::functions_preloaded();
  preload(engine,
          Manifest().add_op("rms_norm hidden=64 dtype=bf16 weight=false").add_kernel(trivial, "k"),
          2);
  CHECK_EQ(stand_in::functions_preloaded(), before + 3);
  fs::remove_all(scratch / "cache");
  norm(engine, 2);
  engine.kernel(trivial, "k").launch({.device = 2});
  CHECK_EQ(engine.counters().compiles, 3);
  CHECK_EQ(engine.counters().memory_hits, 2);
}

TEST_CASE("threads share one compile even without a disk") {
  const Engine engine({.cache_size = 0, .nvrtc = Config::from_environment().nvrtc});
  in_threads(8, [&](int) { norm(engine, 0); });
  CHECK_EQ(engine.counters().compiles, 1);
  CHECK_EQ(engine.counters().memory_hits, 7);
}

TEST_CASE("a miss that is stuck holds up no other key") {
  const Scratch scratch;
  Config config = scratch.config();
  config.lock_timeout = 1min;
  norm(Engine(config), 0, 8);
  const Engine engine(config);
  const Digest stuck = Request(user_program(trivial, "k", {}, {}), {90}).key.id();
  std::optional<FileLock> held = state_of(engine).fetcher.stores().disk()->lock(stuck, 0ms);
  REQUIRE(held->status() == FileLock::Status::held);
  std::atomic<bool> finished = false;
  std::jthread waiter([&] {
    engine.kernel(trivial, "k").launch({});
    finished = true;
  });
  for (const int width : {8, 16, 8, 16}) norm(engine, 0, width);
  CHECK_FALSE(finished);
  CHECK_EQ(engine.counters().compiles, 1);
  held.reset();
  waiter.join();
  CHECK_EQ(engine.counters().compiles, 2);
}

TEST_CASE("the lookup table grows under its readers") {
  ConcurrentTable<int> table;
  in_threads(4, [&](int thread) {
    for (int i = 0; i < 2000; ++i) {
      const auto family = static_cast<std::uint64_t>(thread);
      REQUIRE_EQ(table.find(family, std::to_string(i)), nullptr);
      table.insert(family, std::to_string(i), i + thread);
      REQUIRE_EQ(table.insert(family, std::to_string(i / 2), -1), i / 2 + thread);
    }
  });
}

TEST_CASE("a damaged entry never reaches the driver and is rebuilt") {
  const Scratch scratch;
  norm(Engine(scratch.config()), 0, 8);
  const fs::path file = scratch.files("cache", ".fjk").at(0);
  const std::string good = slurp(file);
  norm(Engine(scratch.config()), 0, 16);
  const auto both = scratch.files("cache", ".fjk");
  std::string flipped = good;
  flipped[good.find("\177ELF") + 1] ^= 4;

  for (const std::string& bad : {good.substr(0, good.size() / 2), std::string(good.size(), '\0'),
                                 std::string(), flipped, slurp(both.at(both[0] == file ? 1 : 0))}) {
    scratch.write(file, bad);
    const Engine engine(scratch.config());
    const std::string log = stderr_of([&] { norm(engine, 0, 8); });
    CHECK_HAS(log, "ignoring the cache entry", file);
    CHECK_EQ(split(log, "\n").size(), 1);
    CHECK_EQ(engine.counters().compiles, 1);
    CHECK_EQ(Entry::decode(slurp(file)).key["param hidden"], "8");
  }
}

TEST_CASE("a cache for another architecture is a miss that names both") {
  const Scratch scratch;
  const Manifest manifest = Manifest().add_op("rms_norm hidden=64 dtype=bf16 weight=false");
  warm(Engine(scratch.config()), manifest, {.archs = {"sm_80"}});
  const Engine off(with_mode(scratch.config(), CompileMode::off));
  CHECK_ERROR(norm(off, 0), not_cached, "arch: needs sm_90, has sm_80");
  norm(off, 2);
  CHECK_EQ(stand_in::last_launch().arch, 80);
  CHECK_FALSE(stand_in::last_launch().dependent);

  Config no_compiler = scratch.config();
  no_compiler.nvrtc = scratch / "nowhere";
  CHECK_NOTHROW(norm(Engine(no_compiler), 2));

  norm(Engine(scratch.config()), 2);
  CHECK_EQ(stand_in::last_launch().arch, 86);
  CHECK_ERROR(norm(off, 3), invalid_argument, "sm_80 or later", "sm_75");
}

TEST_CASE("all waiters get the log of a failed compile and a retry works") {
  const Scratch scratch;
  const Engine engine(scratch.config());
  const fs::path file = scratch.write("k.cu", "#include \"later.h\"\n__global__ void k() {}");
  const Kernel broken = engine.kernel(Source::from_file(file), "k");
  in_threads(8, [&](int) { CHECK_ERROR(broken.launch({}), compile, "later.h"); });
  CHECK_GE(engine.counters().failed_compiles, 1);
  scratch.write("later.h", "");
  CHECK_NOTHROW(engine.kernel(Source::from_file(file), "k").launch({}));
  CHECK(scratch.files("cache/kernels-v1/work").empty());

  // The same key, whose failure had a cause outside it.
  Config config = scratch.config();
  config.nvrtc = scratch / "nvrtc";
  const Engine without(config);
  in_threads(8, [&](int) { CHECK_ERROR(norm(without, 0), no_compiler, "Looked in"); });
  copy_nvrtc(config.nvrtc);
  CHECK_NOTHROW(norm(without, 0));
}

TEST_CASE("neighbouring floats and each part of a request give distinct kernels") {
  const Scratch scratch;
  const Engine engine(scratch.config());
  for (const float eps : {1e-5f, 1.0000001e-5f, 0.0f, -0.0f}) norm(engine, 0, 8, eps);
  CHECK_EQ(engine.counters().compiles, 3);

  const auto id = [](const Params& params, const KernelOptions& options = {},
                     const char* entry = "k", int arch = 90) {
    return hex(Request(user_program(trivial, entry, params, options), {arch}).key.id());
  };
  const std::set ids{id({}),
                     id({{"A", 1}}),
                     id({{"A", 1.0f}}),
                     id({{"A", 1.0}}),
                     id({{"A", "1"}}),
                     id({{"A", true}}),
                     id({{"B", 1}}),
                     id({}, {.flags = {"-G"}}),
                     id({}, {.arch_specific = true}),
                     id({}, {}, "j"),
                     id({}, {}, "k", 80)};
  CHECK_EQ(ids.size(), 11);
  CHECK_EQ(id({{"A", 1}, {"B", 2}}), id({{"B", 2L}, {"A", 1U}}));
}

}  // namespace fusejit::test
