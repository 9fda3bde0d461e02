// What both of decode_attention's kernels share.
#pragma once

#include "templates/attention/attention_args.h"
#include "templates/core/view.cuh"

namespace fusejit {

FUSEJIT_CONSTANT float no_score = __builtin_bit_cast(float, 0xff800000U);

// exp(score - maximum), or 0 where there is no key yet.
FUSEJIT_DEVICE float weight_of(float score, float maximum) {
  return exp2f((score - (maximum == no_score ? 0.0f : maximum)) * 1.442695041f);
}

// One column of an average over some keys. Both sums are relative to the greatest score.
struct PartialAverage {
  FUSEJIT_DEVICE void merge(const PartialAverage& other) {
    const float greater = fmaxf(maximum, other.maximum);
    const float own = weight_of(maximum, greater), its = weight_of(other.maximum, greater);
    *this = {greater, own * total + its * other.total, own * sum + its * other.sum};
  }

  // A query that may see no key gives 0, as in PyTorch.
  FUSEJIT_DEVICE float value() const { return total == 0.0f ? 0.0f : sum / total; }

  float maximum = no_score, total = 0.0f, sum = 0.0f;
};

// A split's partial result for one query: its sums, then its maximum and its total.
template <class Spec>
FUSEJIT_DEVICE float* partial_result(const AttentionArgs& args, int64 query, int split) {
  return args.partials + (query * args.splits + split) * (Spec::head_size + 2);
}

}  // namespace fusejit
