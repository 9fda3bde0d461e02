// What the kernels of Mamba-2's scan share.
#pragma once

#include "templates/core/activations.cuh"
#include "templates/ssd/ssd_args.h"
#include "templates/tiles/sequences.cuh"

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
using StepsOf = Steps<LogOf<Spec>>;
template <class Spec>
using TermsOf = StepTerms<LogOf<Spec>>;

enum { of_c, of_b };

// The steps of a chunk that this one's output depends on, and those whose outputs depend on it.
FUSEJIT_DEVICE unsigned long long past_of(int step, unsigned long long resets) {
  const unsigned long long so_far = (2ULL << step) - 1;
  return so_far & ~0ULL << (63 - __clzll((resets & so_far) | 1));
}
FUSEJIT_DEVICE unsigned long long future_of(int step, unsigned long long resets) {
  const unsigned long long later = resets >> step >> 1 << step << 1;
  return ((later & -later) - 1) & ~0ULL << step;
}

}  // namespace fusejit
