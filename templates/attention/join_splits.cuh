// Merges the partial results of decode_attention's blocks, in a fixed order.
//
// A block has 32 columns (threadIdx.x) of one query, and its warps take the splits in turn.
#include "templates/attention/attention.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(Spec::warps* warp_size)
    join_splits(const __grid_constant__ AttentionArgs args) {
  __shared__ float by_warp[3][Spec::warps][warp_size];
  const unsigned query = blockIdx.x, lane = threadIdx.x;
  const int column = min(int(blockIdx.y * warp_size + lane), Spec::head_size - 1);
  T* const out = address<T>(args.out, query / args.queries / args.heads,
                            query / args.queries % args.heads, query % args.queries, column);
  release_next_kernel();
  wait_when_ready(out);

  PartialAverage parts[Spec::most_splits / Spec::warps], all;
  int split = threadIdx.y;
#pragma unroll
  for (PartialAverage& part : parts) {
    const float* its = partial_result<Spec>(args, query, split);
    if (split < args.splits) part = {its[Spec::head_size], its[Spec::head_size + 1], its[column]};
    split += Spec::warps;
  }
#pragma unroll
  for (const PartialAverage& part : parts) all.merge(part);
  by_warp[0][threadIdx.y][lane] = all.maximum;
  by_warp[1][threadIdx.y][lane] = all.total;
  by_warp[2][threadIdx.y][lane] = all.sum;
  __syncthreads();
  if (threadIdx.y > 0 || blockIdx.y * warp_size + lane >= Spec::head_size) return;
#pragma unroll
  for (int warp = 1; warp < Spec::warps; ++warp)
    all.merge({by_warp[0][warp][lane], by_warp[1][warp][lane], by_warp[2][warp][lane]});
  store_one(out, all.value());
}

}  // namespace fusejit
