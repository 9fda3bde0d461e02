// For kernels that work on the rows of tensors: how threads share a row, and how they sum over it.
//
// A row's Spec::columns are cut into packs of Spec::pack elements, given in turn to
// Spec::row_threads threads (threadIdx.x), so that a warp's accesses are contiguous. A thread works
// on a Slice of Spec::slice_packs packs at a time, and a wide row takes several. Short rows
// share a block (threadIdx.y).
//
// This thread map depends on the width alone. So a row sums in the same order, to the same bits,
// whatever its alignment and however many rows there are.
#pragma once

#include "templates/core/prelude.cuh"
#include "templates/core/row_map.h"

namespace fusejit {

template <class Spec>
constexpr int slice_width = Spec::pack * Spec::slice_packs * Spec::row_threads;

template <class Spec>
constexpr int slices_per_row = (Spec::columns + slice_width<Spec> - 1) / slice_width<Spec>;

// How many of a row's slices a thread holds at once, if each is a `Part`: all that fit in half of
// its registers. Unaligned kernels hold one, or they would take too long to compile.
template <class Spec, class Part, int most = Spec::aligned ? 64 * 4 / sizeof(Part) : 1>
constexpr int slices_in_registers = slices_per_row<Spec> < most ? slices_per_row<Spec> : most;

template <class Spec>
FUSEJIT_DEVICE int64 this_row() {
  if constexpr (Spec::block_rows == 1) return blockIdx.x;
  return int64{blockIdx.x} * Spec::block_rows + threadIdx.y;
}

// Moves each tensor's Row from the first row to `row`.
template <class... Rows>
FUSEJIT_DEVICE void locate(const RowMap<sizeof...(Rows)>& map, int64 row, Rows&... rows) {
  const auto step = [&](int axis, int64 index) {
    int tensor = 0;
    ((rows.data += index * map.axes[axis].stride[tensor++]), ...);
  };
  if (map.rank == 1) return step(0, row);
#pragma unroll 1
  for (int axis = 0; axis < map.rank; ++axis) {
    // A 64-bit division is slow to run and to compile. This quotient is at most one too small.
    const int64 size = map.axes[axis].size;
    int64 outer = __umul64hi(row, map.axes[axis].reciprocal);
    outer += row - outer * size >= size;
    step(axis, row - outer * size);
    row = outer;
  }
}

// One row of a tensor. Under Spec::aligned the stride is 1 and goes unread.
template <class T>
struct Row {
  T* data;
  int64 stride;
};

template <class Spec, class T>
FUSEJIT_DEVICE int64 stride_of(const Row<T>& row) {
  return Spec::aligned ? 1 : row.stride;
}

// Calls visit(p, column) for each pack of slice `index` that lies within the row.
template <class Spec, class Visit>
FUSEJIT_DEVICE void for_each_pack(int index, Visit visit) {
  __builtin_assume(threadIdx.x < Spec::row_threads);
#pragma unroll
  for (int p = 0; p < Spec::slice_packs; ++p) {
    const int column =
        index * slice_width<Spec> + (p * Spec::row_threads + threadIdx.x) * Spec::pack;
    if (Spec::columns % slice_width<Spec> == 0 || column < Spec::columns) visit(p, column);
  }
}

// This thread's part of a stretch of a row. Past the row's end it reads zeros and writes nothing.
//
// Where columns are not evenly spaced, a `place(column)` gives the offset of each pack.
template <class Spec, class T>
struct Slice {
  Pack<T, Spec::pack> packs[Spec::slice_packs];

  // Element i of pack p.
  FUSEJIT_DEVICE float operator()(int p, int i) const { return packs[p][i]; }

  // Rounds each value_at(p, i) to T.
  template <class ValueAt>
  static FUSEJIT_DEVICE Slice from(const ValueAt& value_at) {
    Slice slice;
#pragma unroll
    for (int p = 0; p < Spec::slice_packs; ++p)
      slice.packs[p] = Pack<T, Spec::pack>::from([&](int i) { return value_at(p, i); });
    return slice;
  }

  template <class... Place>
  static FUSEJIT_DEVICE Slice load(Row<const T> row, int index, Place... place) {
    Slice slice;
    for_each_pack<Spec>(index, [&](int p, int column) {
      if constexpr (Spec::aligned) {
        slice.packs[p].load(address(row, column, place...));
      } else {
        slice.packs[p].load(address(row, column, place...), row.stride);
      }
    });
    return slice;
  }

  template <class... Place>
  FUSEJIT_DEVICE void store(Row<T> row, int index, Place... place) const {
    for_each_pack<Spec>(index, [&](int p, int column) {
      if constexpr (Spec::aligned) {
        packs[p].store(address(row, column, place...));
      } else {
        packs[p].store(address(row, column, place...), row.stride);
      }
    });
  }

  FUSEJIT_DEVICE float sum_of_squares() const {
    float total = 0.0f;
#pragma unroll
    for (const auto& pack : packs) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < Spec::pack; ++i) sum = fmaf(pack[i], pack[i], sum);
      total += sum;
    }
    return total;
  }

  FUSEJIT_DEVICE void keep_packed() {
#pragma unroll
    for (auto& pack : packs) pack.keep_packed();
  }

 private:
  template <class U>
  static FUSEJIT_DEVICE U* address(Row<U> row, int column) {
    return row.data + column * stride_of<Spec>(row);
  }

  template <class U, class Place>
  static FUSEJIT_DEVICE U* address(Row<U> row, int column, Place place) {
    return row.data + place(column);
  }
};

// The sum of `value` over a row's threads, in each of them.
template <class Spec>
FUSEJIT_DEVICE float row_sum(float value) {
  constexpr int warps = Spec::row_threads / warp_size;
  value = warp_sum<(warps > 0 ? warp_size : Spec::row_threads)>(value);
  if constexpr (warps > 1) {
    __shared__ alignas(16) float warp_sums[(warps + 3) / 4 * 4];
    if (threadIdx.x % warp_size == 0) warp_sums[threadIdx.x / warp_size] = value;
    __syncthreads();
    // A few broadcast reads are quicker than a second round of shuffles.
    value = warp_sums[0];
#pragma unroll
    for (int warp = 1; warp < warps; ++warp) value += warp_sums[warp];
  }
  return value;
}

}  // namespace fusejit
