// With r = 1 / sqrt(mean(x^2) + eps), n = x r and g = dy (weight + weight_offset):
//
//     dx = r (g - n mean(g n))        dweight = the sum over rows of dy n
//
// r is recomputed, in the same reduction as mean(g n), so the forward pass saves nothing.
//
// The grid is just large enough to fill the GPU, and each block takes every gridDim.x-th row. A
// thread keeps the same columns throughout, so it sums their dweight in registers; the block then
// leaves one row of partial sums, which sum_partials adds up in a fixed order. Rows of several
// slices are read twice, and sum straight into the block's row of partial sums.
#include "prelude.cuh"
#include "rows.cuh"

namespace fusejit {

// The same columns of x and dy, and the maths on them.
template <class Spec, class T = typename Spec::dtype>
struct NormInputs {
  using Weights = Slice<Spec, typename Spec::weight_dtype>;
  using Sums = float[Spec::slice_packs][Spec::pack];

  Slice<Spec, T> x, dy;

  FUSEJIT_DEVICE float g(const Weights& weights, int p, int i) const {
    float factor = Spec::weight ? weights.packs[p][i] : 1.0f;
    if constexpr (Spec::weight_offset != 0.0f) factor += Spec::weight_offset;
    return dy.packs[p][i] * factor;
  }

  // Adds to the sums of x^2 and of g x.
  FUSEJIT_DEVICE void add_moments(const Weights& weights, float (&moments)[2]) const {
    float products = 0.0f;
    for_each_element<Spec>(
        [&](int p, int i) { products = fmaf(g(weights, p, i), x.packs[p][i], products); });
    moments[0] += x.sum_of_squares();
    moments[1] += products;
  }

  // Writes dx and adds dy n to `dweight`, given the whole row's moments.
  FUSEJIT_DEVICE void finish(const Weights& weights, const float (&moments)[2], Row<T> dx,
                             int slice, Sums& dweight) const {
    const float r = inverse_rms<Spec>(moments[0]);
    const float mean_gn = moments[1] * r * (1.0f / Spec::hidden);
    Slice<Spec, T>::store(dx, slice, [&](int p, int i) {
      const float n = x.packs[p][i] * r;
      if constexpr (Spec::weight_grad) dweight[p][i] = fmaf(dy.packs[p][i], n, dweight[p][i]);
      return r * fmaf(-n, mean_gn, g(weights, p, i));
    });
  }
};

// Writes a block's row of partial sums. Where rows share a block, their sums are added up first.
template <class Spec>
FUSEJIT_DEVICE void store_partials(float* partials, const typename NormInputs<Spec>::Sums& sums) {
  const auto store = [&](float* target) {
    Slice<Dense<Spec>, fp32>::store({reinterpret_cast<fp32*>(target), 1}, 0,
                                    [&](int p, int i) { return sums[p][i]; });
  };
  if constexpr (Spec::block_rows == 1) {
    store(partials);
  } else {
    __shared__ alignas(16) float rows[Spec::block_rows][Spec::hidden];
    store(rows[threadIdx.y]);
    __syncthreads();
    constexpr int threads = Spec::row_threads * Spec::block_rows;
    for (int column = threadIdx.y * Spec::row_threads + threadIdx.x; column < Spec::hidden;
         column += threads) {
      float sum = 0.0f;
      for (const auto& row : rows) sum += row[column];
      partials[column] = sum;
    }
  }
}

template <class Spec, class T = typename Spec::dtype, class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows, Spec::resident_blocks)
    rms_norm_backward(Row<T> dx, float* partials, Row<const T> dy, Row<const T> x,
                      Row<const W> weight, const __grid_constant__ RowMap<3> map) {
  using Inputs = NormInputs<Spec>;
  using Weights = typename Inputs::Weights;

  const auto load_weights = [&](int slice) {
    return Spec::weight ? Weights::load(weight, slice) : Weights{};
  };
  const auto load = [&](int64 row, int slice) {
    if (row >= map.rows) return Inputs{};
    const auto offsets = locate(map, row);
    return Inputs{Slice<Spec, T>::load(x + offsets.of[2], slice),
                  Slice<Spec, T>::load(dy + offsets.of[1], slice)};
  };
  const int64 step = int64{gridDim.x} * Spec::block_rows;
  partials += int64{blockIdx.x} * Spec::hidden;
  int turn = 0;

  wait_for_previous_kernel();
  if constexpr (slices_per_row<Spec> == 1) {
    Weights weights = load_weights(0);
    typename Inputs::Sums dweight = {};
    Inputs next = load(this_row<Spec>(), 0);
    // Every thread of a block takes as many turns, since the reduction needs them all.
    for (int64 row = this_row<Spec>(); row - threadIdx.y < map.rows; row += step, turn ^= 1) {
      Inputs inputs = next;
      next = load(row + step, 0);  // In flight while this row is reduced.
      float moments[2] = {};
      inputs.add_moments(weights, moments);
      row_sums<Spec>(moments, turn);
      inputs.x.keep_packed();
      inputs.dy.keep_packed();
      weights.keep_packed();
      if (row < map.rows) inputs.finish(weights, moments, dx + locate(map, row).of[0], 0, dweight);
    }
    release_next_kernel();
    if constexpr (Spec::weight_grad) store_partials<Spec>(partials, dweight);
  } else {
    using Partials = Slice<Dense<Spec>, fp32>;
    const Row<fp32> own{reinterpret_cast<fp32*>(partials), 1};
    for (int64 row = blockIdx.x; row < map.rows; row += step, turn ^= 1) {
      float moments[2] = {};
#pragma unroll 1
      for (int slice = 0; slice < slices_per_row<Spec>; ++slice)
        load(row, slice).add_moments(load_weights(slice), moments);
      row_sums<Spec>(moments, turn);
#pragma unroll 1
      for (int slice = 0; slice < slices_per_row<Spec>; ++slice) {
        const Partials earlier =
            Spec::weight_grad && row >= step ? Partials::load({own.data, 1}, slice) : Partials{};
        typename Inputs::Sums dweight = {};
        load(row, slice)
            .finish(load_weights(slice), moments, dx + locate(map, row).of[0], slice, dweight);
        if constexpr (Spec::weight_grad) {
          Partials::store(own, slice,
                          [&](int p, int i) { return earlier.packs[p][i] + dweight[p][i]; });
        }
      }
    }
  }
}

// dweight = the sum of `count` rows of partial sums. A block of 32 by 32 threads takes 32 columns,
// and each of its warps every 32nd row.
template <class Spec, class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(warp_size* warp_size)
    sum_partials(Row<W> dweight, const float* partials, int count) {
  __shared__ float sums[warp_size][warp_size + 1];
  const int first = blockIdx.x * warp_size;

  wait_for_previous_kernel();
  float sum = 0.0f;
  if (first + threadIdx.x < Spec::hidden) {
#pragma unroll 8
    for (int row = threadIdx.y; row < count; row += warp_size)
      sum += partials[row * Spec::hidden + first + threadIdx.x];
  }
  release_next_kernel();
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();

  const int column = first + threadIdx.y;
  sum = warp_sum<warp_size>(sums[threadIdx.x][threadIdx.y]);
  if (threadIdx.x == 0 && column < Spec::hidden) {
    Pack<W, 1>::from([&](int) { return sum; }).store(dweight.data + column * dweight.stride);
  }
}

}  // namespace fusejit
