// One step of the selective scan, which its kernels all round alike:
//
//   dt = softplus(delta + bias), and h = exp(dt A) h + dt u B.
#pragma once

#include "templates/core/activations.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
FUSEJIT_DEVICE float step_size(float biased_delta) {
  return Spec::softplus ? softplus::value<T>(biased_delta) : biased_delta;
}

// A in base 2, from A or from log(-A).
FUSEJIT_DEVICE float rate_of(float a, bool is_log = false) {
  return (is_log ? -expf(a) : a) * log2_e;
}

FUSEJIT_DEVICE float decay(float dt, float rate) { return power_of_two(dt * rate); }

FUSEJIT_DEVICE float advance(float h, float decay, float dt_u, float b) {
  return fmaf(decay, h, dt_u * b);
}

}  // namespace fusejit
