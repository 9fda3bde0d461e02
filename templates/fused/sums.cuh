// Adds up the partial sums that a generated kernel left, in a fixed order.
//
// blockIdx.y is the tensor. A thread takes four of its elements, and every blockDim.y-th term of
// those; the block then adds up its threads' totals. Narrow rows share a block (threadIdx.z).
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
  __shared__ alignas(16) float all_totals[4 * Spec::threads];
  const int team = blockDim.x * blockDim.y;
  float* const totals = all_totals + 4 * team * threadIdx.z;
  const FusedSum& sum = all.sums[blockIdx.y];
  const int width = static_cast<int>(sum.width), columns = 4 * blockDim.x;
  const unsigned row_blocks = static_cast<unsigned>(width - 1) / columns + 1;
  const int64 row = int64{blockIdx.x / row_blocks} * blockDim.z + threadIdx.z;
  const int begin = blockIdx.x % row_blocks * columns, column = begin + 4 * threadIdx.x;
  const bool exists = row < sum.rows.rows;

  // Arguments are read from cold memory. All that is done while the previous kernel still runs.
  struct {
    int64 data = 0;
  } offset;
  Row<const fp32> first{reinterpret_cast<const fp32*>(sum.partials) + column};
  locate(sum.rows, row, offset, first);
  const FusedSum::Type type = sum.type;
  const int size = type == FusedSum::Type::fp32 ? 4 : 2;
  char* out = static_cast<char*>(sum.data) + (offset.data + begin * sum.stride) * size;
  int64 terms = exists && column < width ? sum.terms.rows : 0, stride = sum.stride * size,
        spacing = sum.terms.rank == 1 ? sum.terms.axes[0].stride[0] : 0;
  asm volatile("" : "+l"(out), "+l"(stride), "+l"(terms), "+l"(spacing));
  wait_for_previous_kernel();

  float total[4] = {};
  const auto add = [&](const Pack<fp32, 4>& term) {
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += term[i];
  };
  if (spacing != 0 && spacing % 4 == 0) {
    // The compiler would unroll a plain loop but for its last turns, which then each wait.
    const fp32* next = first.data + threadIdx.y * spacing;
#pragma unroll 1
    for (int64 left = terms - threadIdx.y; left > 0; left -= 8 * blockDim.y) {
      Pack<fp32, 4> batch[8];
#pragma unroll
      for (int i = 0; i < 8; ++i, next += blockDim.y * spacing) {
        if (i * blockDim.y < left) batch[i].load(next);
      }
#pragma unroll
      for (const auto& term : batch) add(term);
    }
  } else {
#pragma unroll 1
    for (int64 i = threadIdx.y; i < terms; i += blockDim.y) {
      Row<const fp32> place = first;
      locate(sum.terms, i, place);
      Pack<fp32, 4> term;
      term.load(place.data, 1, 0, width - column);
      add(term);
    }
  }
  release_next_kernel();
  const int own = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < 4; ++i) totals[4 * own + i] = total[i];
  __syncthreads();

#pragma unroll 1
  for (int at = own; exists && at < columns && begin + at < width; at += team) {
    float result = 0.0f;
#pragma unroll 8
    for (unsigned y = 0; y < blockDim.y; ++y) result += totals[y * columns + at];
    if (type == FusedSum::Type::fp32) store_total<fp32>(out + at * stride, result);
    if (type == FusedSum::Type::fp16) store_total<fp16>(out + at * stride, result);
    if (type == FusedSum::Type::bf16) store_total<bf16>(out + at * stride, result);
  }
}

}  // namespace fusejit
