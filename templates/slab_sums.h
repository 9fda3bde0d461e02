// The argument of the kernel in slab_sums.cuh.
#pragma once

#include "view.h"

namespace fusejit {

struct SlabSums {
  // out = the sum of `count` fp32 slabs of its shape, which lie `spacing` floats apart.
  struct Sum {
    View out;
    const float* slabs;
    long long count, spacing;
    long long pitch;     // The floats between a slab's rows. Its other dimensions are dense.
    long long elements;  // Of `out`.
    unsigned size[4];
    unsigned end_block;  // The sums take the grid's blocks in turn.
  };

  Sum sums[6];
};

}  // namespace fusejit
