// A chunk's Steps. Where a warp works on them, a lane has two steps in a row.
#pragma once

#include "templates/chunks/chunks.h"
#include "templates/chunks/sequences.cuh"
#include "templates/core/activations.cuh"

namespace fusejit {

FUSEJIT_CONSTANT int chunk_steps = 64;

template <class T>
struct LogType {
  using Type = float;
};
template <>
struct LogType<fp32> {
  using Type = double;
};
template <class Spec>
using LogOf = typename LogType<typename Spec::dtype>::Type;
template <class Spec>
using StepsOf = Steps<LogOf<Spec>, Spec::solves>;

// The rows of Steps::weights.
enum {
  of_c,       // Of the first state, where C reads it.
  of_b,       // Of a step's x in the last state, dt and all.
  of_key,     // Of the first state, where the delta rule's key reads it.
  of_readers  // Two rows: what it multiplies a query by, and a key that reads.
};

// The steps of a chunk that this one's output depends on, and those whose outputs depend on it.
FUSEJIT_DEVICE unsigned long long past_of(int step, unsigned long long resets) {
  const unsigned long long so_far = (2ULL << step) - 1;
  return so_far & ~0ULL << (63 - __clzll((resets & so_far) | 1));
}
FUSEJIT_DEVICE unsigned long long future_of(int step, unsigned long long resets) {
  const unsigned long long later = resets >> step >> 1 << step << 1;
  return ((later & -later) - 1) & ~0ULL << step;
}

// The sum over the lanes before this one, or after it.
template <bool after = false, class Number>
FUSEJIT_DEVICE Number sum_of_other_lanes(Number total) {
  Number sum = 0;
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const Number other = __shfl_xor_sync(0xffffffffU, total, distance);
    if (((threadIdx.x & distance) == 0) == after) sum += other;
    total += other;
  }
  return sum;
}

FUSEJIT_DEVICE int first_own_step() { return threadIdx.x % warp_size * 2; }

// What is left at the chunk's end of what a step adds to the state.
template <class Log>
FUSEJIT_DEVICE float decay_to_end(int step, Log log, Log last_log, unsigned long long resets) {
  return resets >> step >> 1 == 0 ? exp2f(static_cast<float>(last_log - log)) : 0.0f;
}

// From a lane's log decays in base 2, its dt, and what C is multiplied by.
template <class Log, bool solves>
FUSEJIT_DEVICE void write_steps(Steps<Log, solves>& steps, const Log (&own_logs)[2],
                                const float (&dt)[2], const float (&c_factors)[2],
                                unsigned long long resets) {
  // Below this a decay is 0 all the same, and later steps would lose their precision.
  constexpr Log least = -160;
  Log log[2] = {own_logs[0] < least ? least : own_logs[0],
                own_logs[1] < least ? least : own_logs[1]};
  log[0] += sum_of_other_lanes(log[0] + log[1]);
  log[1] += log[0];
  const Log last_log = __shfl_sync(0xffffffffU, log[1], warp_size - 1, warp_size);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int step = first_own_step() + i;
    const float from_start = resets << (63 - step) == 0 ? exp2f(static_cast<float>(log[i])) : 0.0f;
    steps.log[step] = log[i];
    steps.dt[step] = dt[i];
    steps.weights[of_c][step] = from_start * c_factors[i];
    steps.weights[of_b][step] = dt[i] * decay_to_end(step, log[i], last_log, resets);
    if (step < chunk_steps - 1) continue;
    steps.resets = resets;
    steps.decay = from_start;
  }
}

// The gradients of a lane's two log decays. One lies on every path from an earlier step, or from
// the first state, to its own step, a later one or the last state. Those paths are summed as they
// are: the shorter formula, from y dy and x dx, cancels in 16 bits.
template <class Log>
struct Paths {
  // `passing` is the sum of those from the first state to the last.
  FUSEJIT_DEVICE void find_gradients(float passing, float (&dlog)[2]) const {
    const Log both = passing + sum_of_other_lanes<true>(ending[0] + ending[1]) +
                     sum_of_other_lanes(leaving[0] + leaving[1]) + ending[1];
    dlog[0] = both + ending[0];
    dlog[1] = both + leaving[0];
  }

  Log ending[2];   // Those that end at a step, less those that go from it to another.
  Log leaving[2];  // Those that go from it to the last state.
};

}  // namespace fusejit
