#include <fstream>
#include <random>

#include <malloc.h>
#include <unistd.h>

#include "deploy/pack.hpp"
#include "tests/runner.hpp"
#include "tests/servers.hpp"
#include "tests/stand_in/driver.hpp"
#include "tests/stress/scale.hpp"

namespace fusejit::test {
namespace {

constexpr const char* numbered = "template <int I> __global__ void k(int* p) { *p = I; }";

Kernel kernel(const Engine& engine, int n) { return engine.kernel(numbered, "k<N>", {{"N", n}}); }

void call_norm(const Engine& engine, int width, int device = 0) {
  static std::array<std::uint64_t, 1024> out, x;
  rms_norm(engine, nullptr, {out.data(), DType::bf16, {width}, {}, device},
           {x.data(), DType::bf16, {width}}, std::nullopt);
}

std::int64_t resident_bytes() {
  std::int64_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  REQUIRE_GT(resident, 0);
  return resident * getpagesize();
}

std::int64_t heap_bytes() { return static_cast<std::int64_t>(mallinfo2().uordblks); }

bool heap_is_counted() {
  const std::vector<char> something(1000);
  return heap_bytes() != 0;
}

}  // namespace

TEST_CASE("stress: 32 threads on mixed hits and misses") {
  const RedisServer server;
  const Scratch scratch;
  const int keys = short_or_long(24, 200), calls = short_or_long(200, 20'000);
  const auto share = [&](int first) {
    Manifest manifest = Manifest().add_arch("sm_90");
    for (int n = first; n < keys; n += 4) manifest.add_kernel(numbered, "k<N>", {{"N", n}});
    return manifest;
  };
  // A quarter each is in a bundle, on disk, in the remote and nowhere.
  Config config = scratch.config(), elsewhere = server.config(config);
  elsewhere.cache_size = 0;
  pack(Config{.cache_size = 0, .nvrtc = config.nvrtc}, share(0), scratch / "k.fjb", {});
  warm(Engine(config), share(1));
  warm(Engine(elsewhere), share(2));
  config.bundles = {scratch / "k.fjb"};

  const Engine engine(server.config(config));
  in_threads(32, [&](int thread) {
    std::mt19937 random(static_cast<unsigned>(thread));
    for (int i = 0; i < calls; ++i) {
      const int n = std::uniform_int_distribution(0, keys - 1)(random);
      kernel(engine, n).launch({.grid = thread + 1, .device = i % 2}, nullptr);
      const stand_in::Launch& launch = stand_in::last_launch();
      REQUIRE_EQ(formatted("{} {} {}", launch.symbol, launch.grid[0], launch.device),
                 formatted("_Z1kILi{}EEvPi {} {}", n, thread + 1, i % 2));
      call_norm(engine, 16 + 16 * (n % 4), thread % 2);
    }
  });
  const Counters counters = engine.counters();
  for (const auto hits : {counters.bundle_hits, counters.disk_hits, counters.remote_hits})
    CHECK_EQ(hits, keys / 4);
  CHECK_EQ(counters.compiles, keys / 4 + 4);
  CHECK_EQ(counters.memory_hits, 2 * 32 * calls - keys - 4);
}

TEST_CASE("stress: hot calls keep memory flat") {
  if (!heap_is_counted()) SKIP("a sanitizer's malloc keeps no counts");
  const Scratch scratch;
  const Engine engine(scratch.config());
  const Kernel own = kernel(engine, 0);
  const auto call = [&](int count) {
    for (int i = 0; i < count; ++i)
      i % 2 == 0 ? call_norm(engine, 64, i / 2 % 2) : own.launch({}, nullptr);
  };
  stand_in::set_recording(false);
  call(10'000);
  resident_bytes();
  const int calls = short_or_long(500'000, 10'000'000), launches = stand_in::launches();
  const std::int64_t resident = resident_bytes(), heap = heap_bytes();
  call(calls);
  const std::int64_t heap_growth = heap_bytes() - heap, growth = resident_bytes() - resident;
  stand_in::set_recording(true);
  CHECK_EQ(stand_in::launches(), launches + calls);
  CHECK_EQ(heap_growth, 0);
  CHECK_LE(growth, 256 << 10);
  MESSAGE(calls, " calls grew the heap by ", heap_growth, " bytes, and the process by ", growth);
}

TEST_CASE("stress: a loaded kernel keeps neither its cubin nor its source") {
  if (!heap_is_counted()) SKIP("a sanitizer's malloc keeps no counts");
  const Scratch scratch;
  const int count = short_or_long(8, 200);
  const Engine compiling(scratch.config()), engine(scratch.config());
  for (int n = 0; n <= count; ++n) {
    warm(compiling,
         Manifest().add_op(formatted("rms_norm hidden={} dtype=bf16 weight=0", 16 * n + 16)),
         {.archs = {"sm_90"}});
  }
  call_norm(engine, 16);
  const std::int64_t before = heap_bytes();
  for (int n = 1; n <= count; ++n) call_norm(engine, 16 * n + 16);
  const std::int64_t each = (heap_bytes() - before) / count;
  CHECK_EQ(engine.counters().disk_hits, count + 1);
  CHECK_LT(each, static_cast<std::int64_t>(fs::file_size(scratch.files("cache", ".fjk")[0])) / 4);
  MESSAGE("a loaded kernel takes ", each, " bytes of heap");
}

}  // namespace fusejit::test
