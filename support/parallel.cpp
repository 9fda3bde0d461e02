#include "support/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include <sched.h>

namespace fusejit {

void in_parallel(std::size_t count, unsigned threads,
                 const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  const auto drain = [&] {
    for (std::size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<std::size_t>(threads, count)) {
    helpers.push_back(std::async(std::launch::async, drain));
  }
  drain();
  for (std::future<void>& helper : helpers) helper.get();
}

unsigned worker_count(unsigned wanted) {
  cpu_set_t cores;
  if (wanted > 0 || sched_getaffinity(0, sizeof cores, &cores) != 0) return std::max(wanted, 1U);
  return static_cast<unsigned>(CPU_COUNT(&cores));
}

}  // namespace fusejit
