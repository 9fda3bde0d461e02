// The cost of finding a loaded kernel, from one thread and from eight at once. Launches are left
// out, since the driver serialises them. Eight threads with an Engine each share nothing, so
// they show how much of any slowdown is the processor's own (shared cores, lower clocks).
#include <barrier>
#include <cstdio>
#include <thread>

#include "measure.hpp"
#include "runtime/engine_state.hpp"
#include "support/process.hpp"

namespace {

using namespace fusejit;

using Key = std::array<std::int64_t, 8>;  ///< As large as rms_norm's.

double nanoseconds_per_lookup(const std::vector<Engine>& engines, int threads) {
  constexpr int lookups = 10'000'000;
  std::vector<double> times(static_cast<std::size_t>(threads));
  std::barrier start(threads);
  {
    std::vector<std::jthread> running;
    for (std::size_t thread = 0; double& time : times) {
      EngineState& state = state_of(engines[thread++ % engines.size()]);
      running.emplace_back([&state, &start, &time] {
        const DeviceScope scope(nullptr, 0);
        start.arrive_and_wait();
        const Stopwatch watch;
        for (int i = 0; i < lookups; ++i) {
          const Key key{i % 4};
          const std::string_view bytes(reinterpret_cast<const char*>(key.data()), sizeof key);
          if (state.find(scope, 0, bytes) != nullptr) continue;
          state.add(scope, 0, bytes, {}, [&](Arch) {
            return user_program("__global__ void empty() {}", "empty", {{"N", key[0]}}, {});
          });
        }
        time = 1e6 * watch.milliseconds() / lookups;
      });
    }
  }
  return median(times);
}

}  // namespace

int main() try {
  for (const auto& [threads, count] : {std::pair{1, 1}, {8, 1}, {8, 8}}) {
    std::vector<Engine> engines;
    while (std::ssize(engines) < count) engines.emplace_back(Config{.cache_size = 0});
    std::vector<double> rounds(15);
    for (double& round : rounds) round = nanoseconds_per_lookup(engines, threads);
    std::printf("lookup     %8.1f ns with %d thread(s) on %d engine(s)\n", median(rounds), threads,
                count);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
