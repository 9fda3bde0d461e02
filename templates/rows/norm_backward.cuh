// With r = 1 / sqrt(mean(x^2) + eps), n = x r and g = dy (weight + weight_offset):
//
//     dx = r (g - n mean(g n))        dweight = the sum over rows of dy n
//
// r is recomputed, in the same reduction as mean(g n), so the forward pass saves nothing. After a
// fused add, x is the sum; dx then gains the sum's own gradient, and dresidual is alpha dx.
//
// The grid is just large enough to fill the GPU, and each block takes every gridDim.x-th row. A
// thread keeps the same columns throughout, so it sums their dweight in registers; the block then
// leaves one row of partial sums, which sum_partials adds up in a fixed order. Only the widest rows
// sum straight into the partials. A lone block with one turn writes dweight itself.
#include "templates/rows/norm.cuh"
#include "templates/rows/staging.cuh"

namespace fusejit {

// The same row of each tensor. dresidual and dsum are null where they are absent.
template <class Spec, class T = typename Spec::dtype, class R = typename Spec::residual_dtype>
struct NormRows {
  Row<T> dx;
  Row<R> dresidual;
  Row<const T> dy;
  Row<const R> x, dsum;

  FUSEJIT_DEVICE NormRows at(const RowMap<5>& map, int64 row) const {
    NormRows rows = *this;
    locate(map, row, rows.dx, rows.dresidual, rows.dy, rows.x, rows.dsum);
    return rows;
  }
};

// The same columns of the inputs, and the maths on them.
template <class Spec, class T = typename Spec::dtype, class R = typename Spec::residual_dtype>
struct NormInputs {
  Slice<Spec, R> x;
  Slice<Spec, T> dy;
  Slice<Spec, R> dsum;

  // Adds to the sums of x^2 and of g x.
  FUSEJIT_DEVICE void add_moments(const Weights<Spec>& weights, float (&moments)[2]) const {
    float products = 0.0f;
    for_each_element<Spec>(
        [&](int p, int i) { products = fmaf(dy(p, i) * weights(p, i), x(p, i), products); });
    moments[0] += x.sum_of_squares();
    moments[1] += products;
  }

  // Gives dx and adds dy n to `dweight`, given the whole row's moments.
  FUSEJIT_DEVICE Slice<Spec, fp32> gradients(const Weights<Spec>& weights,
                                             const float (&moments)[2],
                                             Slice<Spec, fp32>& dweight) const {
    const float r = inverse_rms<Spec>(moments[0]);
    const float mean_gn = moments[1] * r * (1.0f / Spec::hidden);
    const auto n = [&](int p, int i) { return x(p, i) * r; };
    dweight = dweight.from([&](int p, int i) { return fmaf(dy(p, i), n(p, i), dweight(p, i)); });
    return dweight.from([&](int p, int i) {
      const float inner = fmaf(-n(p, i), mean_gn, __fmul_rn(dy(p, i), weights(p, i)));
      return Spec::adds ? fmaf(r, inner, dsum(p, i)) : r * inner;
    });
  }
};

// Serves the slices of a block's rows, each twice. They wait in a ring of Spec::stages places in
// shared memory, which is refilled as each is finished. With no stages they are read directly.
template <class Spec, class T = typename Spec::dtype, class R = typename Spec::residual_dtype>
class InputQueue {
 public:
  FUSEJIT_DEVICE InputQueue(const NormRows<Spec>& tensors, const RowMap<5>& map)
      : tensors_(tensors), map_(map), next_row_(this_row<Spec>()) {
#pragma unroll 1
    for (int stage = 0; stage < Spec::stages; ++stage) refill();
  }

  FUSEJIT_DEVICE void wait_for_row() const {
    if constexpr (Spec::stages > 0) wait_for_batches<Spec::stages - slices_per_row<Spec>>();
  }

  // `unfinished` is how many of the row's slices come before this one and are still queued.
  FUSEJIT_DEVICE NormInputs<Spec> read(const NormRows<Spec>& rows, int slice,
                                       int unfinished) const {
    if constexpr (Spec::stages == 0) {
      return {Slice<Spec, R>::load(rows.x, slice), Slice<Spec, T>::load(rows.dy, slice),
              has_dsum() ? Slice<Spec, R>::load(rows.dsum, slice) : Slice<Spec, R>{}};
    } else {
      const Stage& stage = ring()[(oldest_ + unfinished) % Spec::stages];
      return {stage.x_and_dsum[0].read(slice), stage.dy.read(slice),
              has_dsum() ? stage.x_and_dsum[Spec::adds].read(slice) : Slice<Spec, R>{}};
    }
  }

  // Gives the oldest slice's place to the first that has none.
  FUSEJIT_DEVICE void refill() {
    if constexpr (Spec::stages > 0) {
      if (next_row_ < map_.rows) {
        const NormRows<Spec> rows = tensors_.at(map_, next_row_);
        Stage& stage = ring()[oldest_];
        stage.x_and_dsum[0].fetch(rows.x, next_slice_);
        stage.dy.fetch(rows.dy, next_slice_);
        if (has_dsum()) stage.x_and_dsum[Spec::adds].fetch(rows.dsum, next_slice_);
      }
      end_batch();
      oldest_ = (oldest_ + 1) % Spec::stages;
      next_slice_ = (next_slice_ + 1) % slices_per_row<Spec>;
      if (next_slice_ == 0) next_row_ += int64{gridDim.x} * Spec::block_rows;
    }
  }

 private:
  struct Stage {
    StagedSlice<Spec, R> x_and_dsum[1 + Spec::adds];
    StagedSlice<Spec, T> dy;
  };
  static_assert(Spec::stages * sizeof(Stage) == Spec::shared_bytes);

  static FUSEJIT_DEVICE Stage* ring() {
    extern __shared__ __align__(16) char dynamic_shared[];
    return reinterpret_cast<Stage*>(dynamic_shared);
  }
  FUSEJIT_DEVICE bool has_dsum() const { return Spec::adds && tensors_.dsum.data != nullptr; }

  const NormRows<Spec>& tensors_;
  const RowMap<5>& map_;
  int64 next_row_;
  unsigned next_slice_ = 0, oldest_ = 0;
};

// Where a block's sums go: to its row of the partials, or to dweight itself if that is not null.
template <class Spec, class W = typename Spec::weight_dtype>
struct SumsTarget {
  Row<W> dweight;
  fp32* partials;

  FUSEJIT_DEVICE Slice<Spec, fp32> load(int slice) const {
    return Slice<Spec, fp32>::from(Slice<Dense<Spec>, fp32>::load({partials, 1}, slice));
  }

  // Where rows share a block, their sums are added up first.
  FUSEJIT_DEVICE void store(int slice, Slice<Spec, fp32> sums) const {
    using Scratch = Slice<Dense<Spec>, fp32>;
    if constexpr (Spec::block_rows > 1) {
      __shared__ alignas(16) fp32 rows[Spec::block_rows][Spec::hidden];
      Scratch::from(sums).store({rows[threadIdx.y], 1}, 0);
      __syncthreads();
      if (threadIdx.y > 0) return;
#pragma unroll 4
      for (int row = 1; row < Spec::block_rows; ++row) {
        const Scratch more = Scratch::load({rows[row], 1}, 0);
        sums = sums.from([&](int p, int i) { return sums(p, i) + more(p, i); });
      }
    }
    if (dweight.data != nullptr) {
      Slice<Spec, W>::from(sums).store(dweight, slice);
    } else {
      Scratch::from(sums).store({partials, 1}, slice);
    }
  }
};

template <class Spec, class T = typename Spec::dtype, class R = typename Spec::residual_dtype,
          class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(Spec::row_threads* Spec::block_rows, Spec::resident_blocks)
    norm_backward(const __grid_constant__ NormRows<Spec> tensors, Row<const W> weight,
                  SumsTarget<Spec> target, const __grid_constant__ RowMap<5> map) {
  using Floats = Slice<Spec, fp32>;
  constexpr int slices = slices_per_row<Spec>;
  constexpr bool sums_fit = slices_in_registers<Spec, Floats> == slices;
  constexpr int unrolled = sums_fit ? slices : 1;

  const int64 step = int64{gridDim.x} * Spec::block_rows;
  target.partials += int64{blockIdx.x} * Spec::hidden;
  Floats dweight[unrolled];

  wait_for_previous_kernel();
  InputQueue<Spec> queue(tensors, map);
  auto lone_weights = slices == 1 ? Weights<Spec>::load(weight, 0) : Weights<Spec>{};
  const auto weights = [&](int slice) {
    lone_weights.slice.keep_packed();
    return slices == 1 ? lone_weights : Weights<Spec>::load(weight, slice);
  };

  release_next_kernel();
  int turn = 0;
  // Every thread of a block takes as many turns, since the reduction needs them all.
  for (int64 row = this_row<Spec>(); row - threadIdx.y < map.rows; row += step, turn ^= 1) {
    const bool exists = Spec::block_rows == 1 || row < map.rows;
    const NormRows<Spec> rows = tensors.at(map, row);
    float moments[2] = {};
    queue.wait_for_row();
#pragma unroll(unrolled)
    for (int slice = 0; slice < slices && exists; ++slice)
      queue.read(rows, slice, slice).add_moments(weights(slice), moments);
    row_sums<Spec>(moments, turn);

#pragma unroll(unrolled)
    for (int slice = 0; slice < slices && exists; ++slice) {
      Floats& sums = dweight[sums_fit ? slice : 0];
      if constexpr (Spec::weight_grad && !sums_fit)
        sums = row < step ? Floats{} : target.load(slice);
      const Floats dx = queue.read(rows, slice, 0).gradients(weights(slice), moments, sums);
      Slice<Spec, T>::from(dx).store(rows.dx, slice);
      if (Spec::adds && tensors.dresidual.data != nullptr) {
        Slice<Spec, R>::from([&](int p, int i) {
          return Spec::alpha * dx(p, i);
        }).store(rows.dresidual, slice);
      }
      if constexpr (Spec::weight_grad && !sums_fit) target.store(slice, sums);
      queue.refill();
    }
  }
  if constexpr (Spec::weight_grad && sums_fit) {
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) target.store(slice, dweight[slice]);
  }
}

// dweight = the sum of `count` rows of partial sums. A block takes Spec::lanes packs of columns,
// and each of its Spec::groups rows of threads every Spec::groups-th row.
template <class Spec, class W = typename Spec::weight_dtype>
__global__ void __launch_bounds__(Spec::lanes* Spec::groups)
    sum_partials(Row<W> dweight, const fp32* partials, int count) {
  constexpr int block_columns = Spec::lanes * Spec::pack;
  __shared__ float sums[Spec::groups][block_columns];
  const int first = blockIdx.x * block_columns;

  wait_for_previous_kernel();
  float own[Spec::pack] = {};
  if (const int column = first + threadIdx.x * Spec::pack; column < Spec::hidden) {
#pragma unroll 8
    for (int row = threadIdx.y; row < count; row += Spec::groups) {
      Pack<fp32, Spec::pack> pack;
      pack.load(partials + int64{row} * Spec::hidden + column);
#pragma unroll
      for (int i = 0; i < Spec::pack; ++i) own[i] += pack[i];
    }
  }
  release_next_kernel();
#pragma unroll
  for (int i = 0; i < Spec::pack; ++i) sums[threadIdx.y][threadIdx.x * Spec::pack + i] = own[i];
  __syncthreads();

  const int column = threadIdx.y * Spec::lanes + threadIdx.x;
  if (column >= block_columns || first + column >= Spec::hidden) return;
  float sum = 0.0f;
#pragma unroll
  for (const auto& group : sums) sum += group[column];
  Pack<W, 1>::from([&](int) {
    return sum;
  }).store(dweight.data + (first + column) * dweight.stride);
}

}  // namespace fusejit
