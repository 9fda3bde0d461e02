// The argument of the kernel in partial_sums.cuh.
#pragma once

#include "templates/core/view.h"

namespace fusejit {

struct PartialSums {
  // out = the sum of `count` fp32 arrays of its shape, which lie `spacing` floats apart.
  struct Sum {
    View out;
    const float* partials;
    long long count, spacing;
    long long pitch;     // The floats between an array's rows. Its other dimensions are dense.
    long long elements;  // Of `out`.
    unsigned size[4];
    unsigned end_block;  // The sums take the grid's blocks in turn.
  };

  Sum sums[6];
};

}  // namespace fusejit
