// Finishes several gradients from blocks' partial sums, in a fixed order. A thread takes one
// element of one gradient.
#include "templates/core/partial_sums.h"
#include "templates/core/view.cuh"

namespace fusejit {

template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    add_partial_sums(const __grid_constant__ PartialSums all) {
  unsigned first_block = 0;
  const PartialSums::Sum* sum = all.sums;
  while (blockIdx.x >= sum->end_block) first_block = sum++->end_block;

  const int64 element = int64{blockIdx.x - first_block} * Spec::threads + threadIdx.x;
  const int64 row = element / sum->size[3], plane = row / sum->size[2];
  const int64 column = element - row * sum->size[3];
  wait_for_previous_kernel();
  if (element >= sum->elements) return;

  const float* term = sum->partials + row * sum->pitch + column;
  double total = 0;  // There may be thousands of terms.
#pragma unroll 16
  for (int i = 0; i < sum->count; ++i) total += term[i * sum->spacing];
  release_next_kernel();
  write(static_cast<float>(total), sum->out, plane / sum->size[1], plane % sum->size[1],
        row % sum->size[2], column);
}

}  // namespace fusejit
