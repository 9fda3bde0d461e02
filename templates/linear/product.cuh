// A block's tile of activation(x W^T + bias) + residual.
#pragma once

#include "templates/core/view.cuh"
#include "templates/linear/linear_args.h"
#include "templates/linear/tile_sums.cuh"

namespace fusejit {

// One row of each tensor.
template <class T>
struct LinearRow {
  LinearRow() = default;

  FUSEJIT_DEVICE LinearRow(const LinearArgs& args, int64 row)
      : out{static_cast<T*>(args.out.data), args.out.stride},
        x{static_cast<const T*>(args.x.data), args.x.stride},
        residual{static_cast<const T*>(args.residual.data), args.residual.stride} {
    locate(args.map, row, out, x, residual);
  }

  Row<T> out;
  Row<const T> x, residual;
};

// What is added to one output. Absent ones are 0.
template <class T>
struct Addends {
  Addends() = default;

  FUSEJIT_DEVICE Addends(const LinearArgs& args, const LinearRow<T>& row, int column) {
    if (args.bias.data != nullptr)
      bias.load(static_cast<const T*>(args.bias.data) + column * args.bias.stride);
    if (args.residual.data != nullptr)
      residual.load(row.residual.data + column * row.residual.stride);
  }

  template <class Activation>
  FUSEJIT_DEVICE float applied_to(float sum) const {
    return Activation::template value<T>(sum + bias[0]) + residual[0];
  }

  Pack<T, 1> bias, residual;
};

template <class Spec, class T = typename Spec::dtype>
class ProductTile {
 public:
  struct Shared {
    LinearRow<T> rows[Spec::rows];
    TileSums<Spec> sums;
  };

  // Tile `index` of the rows from `first_row` up to `end_row`. This reads no global memory.
  FUSEJIT_DEVICE ProductTile(const LinearArgs& args, Shared& shared, unsigned index,
                             int64 first_row, int64 end_row)
      : args_(args),
        shared_(shared),
        first_row_(first_row + int64{index / args.row_tiles} * Spec::rows),
        rows_(min(end_row - first_row_, int64{Spec::rows})),
        first_column_(index % args.row_tiles * args.tile_columns),
        columns_(min(args.out_features - first_column_, args.tile_columns)) {
    // Rows and columns past the end repeat the last one, so that their loads need no test.
    if (threadIdx.x < Spec::rows)
      shared.rows[threadIdx.x] = {args, first_row_ + min(int(threadIdx.x), rows_ - 1)};
    __syncthreads();
  }

  FUSEJIT_DEVICE void prefetch(int most_bytes) const {
    const unsigned bytes = min(args_.in_features * int(sizeof(T)), most_bytes);
    if (Spec::aligned && threadIdx.x < columns_ && bytes > 0)
      prefetch_weights(weights_of(threadIdx.x), bytes);
  }

  // Calls write(row, index, column, value) for each output, where `index` is the row's number.
  template <class Activation, class Write>
  FUSEJIT_DEVICE void compute(Write write) const {
    Addends<T> addends[thread_outputs];
    for_each_output([&](int i, int row, int column) {
      addends[i] = {args_, shared_.rows[row], first_column_ + column};
    });
    multiply();
    __syncthreads();
    for_each_output([&](int i, int row, int column) {
      const float sum = shared_.sums.total(row, column);
      write(shared_.rows[row].out, first_row_ + row, first_column_ + column,
            addends[i].template applied_to<Activation>(sum));
    });
  }

 private:
  FUSEJIT_CONSTANT int threads = Spec::warps * warp_size;
  FUSEJIT_CONSTANT int thread_outputs = (Spec::rows * Spec::columns + threads - 1) / threads;
  FUSEJIT_CONSTANT int groups = Spec::columns / 8;

  template <class Visit>
  FUSEJIT_DEVICE void for_each_output(Visit visit) const {
#pragma unroll
    for (int i = 0; i < thread_outputs; ++i) {
      const int row = (threadIdx.x + i * threads) / Spec::columns;
      const int column = (threadIdx.x + i * threads) % Spec::columns;
      if (row < rows_ && column < columns_) visit(i, row, column);
    }
  }

  FUSEJIT_DEVICE const T* weights_of(int column) const {
    const int real = first_column_ + min(column, columns_ - 1);
    return static_cast<const T*>(args_.weight.data) + real * args_.weight_spacing;
  }

  FUSEJIT_DEVICE void multiply() const {
    Row<const T> weights[groups];
#pragma unroll
    for (int g = 0; g < groups; ++g)
      weights[g] = {weights_of(8 * g + quad_in_warp()), args_.weight.stride};
    shared_.sums.compute(weights, columns_, args_.in_features, [&](int row) {
      const T* line = shared_.rows[row].x.data;
      __builtin_assume(__isGlobal(line));
      return Row<const T>{line, args_.x.stride};
    });
  }

  const LinearArgs& args_;
  Shared& shared_;
  int64 first_row_;
  int rows_, first_column_, columns_;
};

}  // namespace fusejit
