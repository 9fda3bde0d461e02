// out = activation(x W^T + bias) + residual: all of it for a few rows, and the end of it for many.
#include "templates/core/activations.cuh"
#include "templates/linear/product.cuh"

namespace fusejit {

// A block computes one tile.
template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(Spec::warps* warp_size, Spec::resident_blocks)
    linear(const __grid_constant__ LinearArgs args, const HeadStart head_start) {
  __shared__ typename ProductTile<Spec>::Shared shared;
  const ProductTile<Spec> tile(args, shared, blockIdx.x, 0, args.map.rows);
  if (blockIdx.x < head_start.blocks) tile.prefetch(head_start.bytes);
  wait_for_previous_kernel();
  release_next_kernel();
  tile.template compute<typename Spec::activation>(
      [](Row<T> out, int64 /*row*/, int column, float value) {
        store_one(out.data + column * out.stride, value);
      });
}

// `sums` is x W^T, contiguous. A block takes a run of Spec::threads * Spec::depth elements, which
// may span rows. Here a tile is one column.
template <class Spec, class T = typename Spec::dtype>
__global__ void __launch_bounds__(Spec::threads)
    finish_linear(const __grid_constant__ LinearArgs args, const float* sums) {
  const int64 first = int64{blockIdx.x} * Spec::threads * Spec::depth;
  const int64 first_row = first / args.out_features;
  const unsigned first_column = first - first_row * args.out_features;
  wait_for_previous_kernel();

  T* targets[Spec::depth] = {};
  float sum[Spec::depth];
  Addends<T> addends[Spec::depth];
#pragma unroll
  for (int i = 0; i < Spec::depth; ++i) {
    const unsigned offset = threadIdx.x + i * Spec::threads;
    const int64 index = first_row + (first_column + offset) / args.row_tiles;
    if (index >= args.map.rows) break;
    const int column = (first_column + offset) % args.row_tiles;
    const LinearRow<T> row(args, index);
    targets[i] = row.out.data + column * row.out.stride;
    sum[i] = sums[first + offset];
    addends[i] = {args, row, column};
  }
  release_next_kernel();
#pragma unroll
  for (int i = 0; i < Spec::depth; ++i) {
    if (targets[i] != nullptr)
      store_one(targets[i], addends[i].template applied_to<typename Spec::activation>(sum[i]));
  }
}

}  // namespace fusejit
