#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "fusejit/engine.hpp"

namespace fusejit {

/// A count that threads raise without sharing a cache line.
class SpreadCount {
 public:
  void increment() {
    static constinit std::atomic<std::uint64_t> threads = 0;
    static constinit thread_local std::uint64_t ticket = 0;
    if (ticket == 0) [[unlikely]]
      ticket = ++threads;
    // The first threads own a lane each, and so need no locked instruction. Later ones share.
    if (ticket < owned_lanes) [[likely]] {
      auto& count = lanes_[ticket].count;
      count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    } else {
      lanes_[owned_lanes + ticket % owned_lanes].count.fetch_add(1, std::memory_order_relaxed);
    }
  }

  std::uint64_t total() const {
    std::uint64_t sum = 0;
    for (const Lane& lane : lanes_) sum += lane.count;
    return sum;
  }

 private:
  struct alignas(128) Lane {
    std::atomic<std::uint64_t> count = 0;
  };
  static constexpr unsigned owned_lanes = 32;
  std::array<Lane, 2 * owned_lanes> lanes_;
};

/// The live form of Counters.
struct Tally {
  SpreadCount memory_hits;
  std::atomic<std::uint64_t> bundle_hits = 0;
  std::atomic<std::uint64_t> disk_hits = 0;
  std::atomic<std::uint64_t> remote_hits = 0;
  std::atomic<std::uint64_t> compiles = 0;
  std::atomic<std::uint64_t> failed_compiles = 0;
  std::atomic<std::int64_t> compile_nanoseconds = 0;
  std::atomic<std::int64_t> load_nanoseconds = 0;

  /// Counts one that succeeded, and gives its time as an entry holds it.
  std::chrono::microseconds count_compile(std::chrono::nanoseconds time) {
    ++compiles;
    compile_nanoseconds += time.count();
    return std::chrono::duration_cast<std::chrono::microseconds>(time);
  }

  Counters read() const {
    return {.memory_hits = memory_hits.total(),
            .bundle_hits = bundle_hits,
            .disk_hits = disk_hits,
            .compiles = compiles,
            .failed_compiles = failed_compiles,
            .compile_time = std::chrono::nanoseconds(compile_nanoseconds),
            .load_time = std::chrono::nanoseconds(load_nanoseconds),
            .remote_hits = remote_hits};
  }
};

}  // namespace fusejit
