// Adds up the partial sums that a generated kernel left, in a fixed order.
//
// blockIdx.y is the tensor. A block takes blockDim.x of its elements, and each row of its threads
// takes every blockDim.y-th term of those.
#include "templates/core/rows.cuh"
#include "templates/fused/arguments.h"

namespace fusejit {

template <class T>
FUSEJIT_DEVICE void store_total(char* place, float total) {
  Pack<T, 1>::from([&](int) { return total; }).store(reinterpret_cast<T*>(place));
}

template <class Spec>
__global__ void __launch_bounds__(Spec::threads)
    add_fused_sums(const __grid_constant__ FusedSums all) {
  __shared__ float totals[Spec::threads];
  const FusedSum& sum = all.sums[blockIdx.y];
  const unsigned row_blocks = (static_cast<unsigned>(sum.width) - 1) / blockDim.x + 1;
  const int64 row = blockIdx.x / row_blocks;
  const int column = blockIdx.x % row_blocks * blockDim.x + threadIdx.x;
  const bool exists = row < sum.rows.rows && column < sum.width;

  // Arguments are read from cold memory. All that is done while the previous kernel still runs.
  struct {
    int64 data = 0;
  } offset;
  Row<const float> first{sum.partials + column};
  locate(sum.rows, row, offset, first);
  const FusedSum::Type type = sum.type;
  const int64 element = offset.data + column * sum.stride;
  char* out = static_cast<char*>(sum.data) + element * (type == FusedSum::Type::fp32 ? 4 : 2);
  int64 terms = exists ? sum.terms.rows : 0,
        spacing = sum.terms.rank == 1 ? sum.terms.axes[0].stride[0] : 0;
  asm volatile("" : "+l"(out), "+l"(first.data), "+l"(terms), "+l"(spacing));
  wait_for_previous_kernel();

  float total = 0.0f;
  if (spacing != 0) {
#pragma unroll 8
    for (int64 i = threadIdx.y; i < terms; i += blockDim.y) total += first.data[i * spacing];
  } else {
#pragma unroll 1
    for (int64 i = threadIdx.y; i < terms; i += blockDim.y) {
      Row<const float> term = first;
      locate(sum.terms, i, term);
      total += *term.data;
    }
  }
  release_next_kernel();
  totals[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (!exists || threadIdx.y > 0) return;

#pragma unroll 8
  for (unsigned i = 1; i < blockDim.y; ++i) total += totals[i * blockDim.x + threadIdx.x];
  if (type == FusedSum::Type::fp32) store_total<fp32>(out, total);
  if (type == FusedSum::Type::fp16) store_total<fp16>(out, total);
  if (type == FusedSum::Type::bf16) store_total<bf16>(out, total);
}

}  // namespace fusejit
