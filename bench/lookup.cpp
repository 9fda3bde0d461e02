// The cost of finding a loaded kernel, from one thread and from eight at once. Launches are left
// out, since the driver serialises them.
#include <barrier>
#include <cstdio>
#include <thread>

#include "measure.hpp"
#include "runtime/engine_state.hpp"
#include "support/process.hpp"

namespace {

using namespace fusejit;

/// As large as rms_norm's.
struct Spec {
  std::array<std::int64_t, 3> values;
};

Program plan(const Spec& spec, Arch /*arch*/) {
  return user_program("__global__ void empty() {}", "empty", {{"N", spec.values[0]}}, {});
}

double nanoseconds_per_lookup(EngineState& state, int threads) {
  constexpr int lookups = 2'000'000;
  std::vector<double> times(static_cast<std::size_t>(threads));
  std::barrier start(threads);
  {
    std::vector<std::jthread> running;
    for (double& time : times) {
      running.emplace_back([&state, &start, &time] {
        const DeviceScope scope(nullptr, 0);
        start.arrive_and_wait();
        const Stopwatch watch;
        for (int i = 0; i < lookups; ++i) state.function(scope, Spec{{i % 4}}, plan);
        time = 1e6 * watch.milliseconds() / lookups;
      });
    }
  }
  return median(times);
}

}  // namespace

int main() try {
  const Engine engine({.cache_size = 0});
  for (const int threads : {1, 8}) {
    std::vector<double> rounds(9);
    for (double& round : rounds) round = nanoseconds_per_lookup(state_of(engine), threads);
    std::printf("lookup     %8.1f ns with %d thread(s)\n", median(rounds), threads);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
