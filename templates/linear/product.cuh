// A tile of x W^T, for up to Spec::rows rows of x and Spec::columns rows of W.
//
// Each weight is read once, straight into registers, so the limit is memory's bandwidth. A warp
// takes eight rows of W at a time: four lanes to a row, and 16 bytes to a lane. The block's warps
// take turns along the rows, and their sums meet in shared memory, in a fixed order.
#pragma once

#include "templates/core/rows.cuh"
#include "templates/core/view.cuh"
#include "templates/linear/linear_args.h"

namespace fusejit {

template <class T>
using Piece = Pack<T, max_access_bytes / sizeof(T)>;

FUSEJIT_DEVICE int quad_in_warp() { return threadIdx.x % warp_size / 4; }
FUSEJIT_DEVICE int lane_in_quad() { return threadIdx.x % 4; }

// The sums of eight columns, on the tensor cores. A sum may take its terms in any order, so pieces
// serve as fragments just as they were loaded.
template <class Spec, class T = typename Spec::dtype, bool = sizeof(T) == 2>
class ColumnSums {
 public:
  FUSEJIT_CONSTANT int lane_rows = Spec::rows / 8;
  static FUSEJIT_DEVICE int row(int i) { return quad_in_warp() + 8 * i; }

  FUSEJIT_DEVICE void add(const Piece<T> (&x)[lane_rows], const Piece<T>& weight) {
#pragma unroll
    for (int w = 0; w < 4; w += 2) {
      const Piece<T>&upper = x[0], &lower = x[lane_rows - 1];
      multiply(T(), {upper.word(w), lower.word(w), upper.word(w + 1), lower.word(w + 1)},
               {weight.word(w), weight.word(w + 1)});
    }
  }

  template <class Visit>
  FUSEJIT_DEVICE void hand_over(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * lane_rows; ++i) visit(row(i / 2), 2 * lane_in_quad() + i % 2, sums_[i]);
  }

 private:
#define FUSEJIT_MULTIPLY(Type, name)                                                 \
  FUSEJIT_DEVICE void multiply(Type, const unsigned(&a)[4], const unsigned(&b)[2]) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                       \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
        : "+f"(sums_[0]), "+f"(sums_[1]), "+f"(sums_[2]), "+f"(sums_[3])             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));         \
  }
  FUSEJIT_MULTIPLY(fp16, "f16")
  FUSEJIT_MULTIPLY(bf16, "bf16")
#undef FUSEJIT_MULTIPLY

  float sums_[4] = {};
};

// The tensor cores would round fp32 inputs, so here a lane takes every row.
template <class Spec, class T>
class ColumnSums<Spec, T, false> {
 public:
  FUSEJIT_CONSTANT int lane_rows = Spec::rows;
  static FUSEJIT_DEVICE int row(int i) { return i; }

  FUSEJIT_DEVICE void add(const Piece<T> (&x)[lane_rows], const Piece<T>& weight) {
#pragma unroll
    for (int i = 0; i < lane_rows; ++i) {
#pragma unroll
      for (int k = 0; k < 4; ++k) sums_[i] = fmaf(x[i][k], weight[k], sums_[i]);
    }
  }

  template <class Visit>
  FUSEJIT_DEVICE void hand_over(Visit visit) const {
#pragma unroll
    for (int i = 0; i < lane_rows; ++i) {
      const float sum = warp_sum<4>(sums_[i]);
      if (lane_in_quad() == i % 4) visit(i, quad_in_warp(), sum);
    }
  }

 private:
  float sums_[lane_rows] = {};
};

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
    float sums[Spec::warps][Spec::rows][Spec::columns];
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

  // Asks the L2 for the first weights. Any later write reaches it too, so this need not wait for
  // the previous kernel.
  FUSEJIT_DEVICE void prefetch(int most_bytes) const {
#if __CUDA_ARCH__ >= 900
    const unsigned bytes = min(args_.in_features * int(sizeof(T)), most_bytes);
    if (Spec::aligned && threadIdx.x < columns_ && bytes > 0) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights_of(threadIdx.x)),
                   "r"(bytes));
    }
#endif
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
      float sum = 0.0f;
#pragma unroll
      for (int warp = 0; warp < Spec::warps; ++warp) sum += shared_.sums[warp][row][column];
      write(shared_.rows[row].out, first_row_ + row, first_column_ + column,
            addends[i].template applied_to<Activation>(sum));
    });
  }

 private:
  using Sums = ColumnSums<Spec>;
  FUSEJIT_CONSTANT int threads = Spec::warps * warp_size;
  FUSEJIT_CONSTANT int thread_outputs = (Spec::rows * Spec::columns + threads - 1) / threads;
  FUSEJIT_CONSTANT int groups = Spec::columns / 8;
  FUSEJIT_CONSTANT int piece = max_access_bytes / sizeof(T);
  FUSEJIT_CONSTANT int step = 4 * piece;  // What a quad covers with one load.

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

  // Elements past the end are 0. Weights pass by the L1, which is left to x.
  template <bool is_weight>
  FUSEJIT_DEVICE Piece<T> load(const T* line, int64 stride, int first) const {
    Piece<T> loaded;
    if constexpr (!Spec::aligned) {
      loaded.load(line + first * stride, stride, 0, args_.in_features - first);
    } else if (first < args_.in_features) {
      is_weight ? loaded.load_once(line + first) : loaded.load(line + first);
    }
    return loaded;
  }

  FUSEJIT_DEVICE void multiply() const {
    const int warp = threadIdx.x / warp_size;
    const T* weights[groups];
#pragma unroll
    for (int g = 0; g < groups; ++g) weights[g] = weights_of(8 * g + quad_in_warp());

    Sums sums[groups];
#pragma unroll 1
    for (int start = warp * Spec::depth * step; start < args_.in_features;
         start += Spec::warps * Spec::depth * step) {
      const int first = start + lane_in_quad() * piece;
      Piece<T> w[Spec::depth][groups], x[Spec::depth][Sums::lane_rows];
#pragma unroll
      for (int d = 0; d < Spec::depth; ++d) {
#pragma unroll
        for (int g = 0; g < groups; ++g) {
          if (g == 0 || 8 * g < columns_)
            w[d][g] = load<true>(weights[g], args_.weight.stride, first + d * step);
        }
      }
#pragma unroll
      for (int d = 0; d < Spec::depth; ++d) {
#pragma unroll
        for (int i = 0; i < Sums::lane_rows; ++i) {
          const T* line = shared_.rows[Sums::row(i)].x.data;
          __builtin_assume(__isGlobal(line));
          x[d][i] = load<false>(line, args_.x.stride, first + d * step);
        }
      }
#pragma unroll
      for (int d = 0; d < Spec::depth; ++d) {
#pragma unroll
        for (int g = 0; g < groups; ++g) sums[g].add(x[d], w[d][g]);
      }
    }
#pragma unroll
    for (int g = 0; g < groups; ++g) {
      sums[g].hand_over(
          [&](int row, int column, float sum) { shared_.sums[warp][row][8 * g + column] = sum; });
    }
  }

  const LinearArgs& args_;
  Shared& shared_;
  int64 first_row_;
  int rows_, first_column_, columns_;
};

}  // namespace fusejit
