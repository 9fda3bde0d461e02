// What the gated delta rule's kernels share.
#pragma once

#include "templates/core/view.cuh"
#include "templates/delta/delta_args.h"

namespace fusejit {

enum { by_query, by_key };

// What normalises a vector whose squares have this sum.
FUSEJIT_DEVICE float norm_factor(float squares, bool l2_norm = true) {
  return l2_norm ? __frsqrt_rn(squares + 1e-6f) : 1.0f;
}

}  // namespace fusejit
