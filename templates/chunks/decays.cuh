// A chunk's decays as a matrix between its steps.
#pragma once

#include "templates/chunks/steps.cuh"
#include "templates/tiles/products.cuh"

namespace fusejit {

// Which of a thread's elements join two steps of one sequence in the right order. Byte n has the
// four elements of columns 8 n on, and then those of 8 n + 32 on.
FUSEJIT_DEVICE unsigned reach_of(unsigned long long resets, bool reverse) {
  unsigned long long reach = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned long long row =
        reverse ? future_of(own_row(half), resets) : past_of(own_row(half), resets);
    reach |= (row >> column_of(0) & 0x0303'0303'0303'0303) << 2 * half;
  }
  return static_cast<unsigned>(reach | reach >> 28);
}

// Element i is the decay from its column's step to its row's, or in reverse from the row's to the
// column's. It is the exponential of a difference: two factors would overflow under strong decay.
template <class Log, bool solves>
class Decays {
 public:
  FUSEJIT_DEVICE Decays(const Steps<Log, solves>& steps, bool reverse, unsigned reach)
      : steps_(steps),
        reach_(reach),
        sign_(reverse ? -1 : 1),
        row_logs_{sign_ * steps.log[own_row(0)], sign_ * steps.log[own_row(1)]} {}

  FUSEJIT_DEVICE float operator[](int i) const {
    const Log log = row_logs_[half_of(i)] - sign_ * steps_.log[column_of(i)];
    const float decay = power_of_two(static_cast<float>(log));
    return (reach_ & 1U << (i / 4 % 4 * 8 + i / 16 * 4 + i % 4)) != 0 ? decay : 0.0f;
  }

 private:
  const Steps<Log, solves>& steps_;
  unsigned reach_;
  Log sign_, row_logs_[2];
};

// Starts to copy a chunk's Steps, with the block's first warpgroup.
template <class Steps>
FUSEJIT_DEVICE void fetch_steps(Steps& target, const Steps* source) {
#pragma unroll
  for (unsigned first = 0; first < sizeof(Steps); first += warpgroup_size * max_access_bytes) {
    const unsigned offset = first + threadIdx.x * max_access_bytes;
    if (offset < sizeof(Steps) && threadIdx.x < warpgroup_size)
      copy_to_shared(reinterpret_cast<char*>(&target) + offset,
                     reinterpret_cast<const char*>(source) + offset);
  }
}

}  // namespace fusejit
