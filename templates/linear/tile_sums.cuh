// The sums of a tile of x W^T, for up to Spec::rows rows of x and Spec::columns rows of W.
//
// Each weight is read once, straight into registers, so the limit is memory's bandwidth. A warp
// takes eight rows of W at a time: four lanes to a row, and 16 bytes to a lane. The block's warps
// take turns along the rows, and their sums meet in shared memory, in a fixed order.
#pragma once

#include "templates/core/rows.cuh"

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
  FUSEJIT_DEVICE void multiply(fp16, const unsigned (&a)[4], const unsigned (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums_[0]), "+f"(sums_[1]), "+f"(sums_[2]), "+f"(sums_[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
  FUSEJIT_DEVICE void multiply(bf16, const unsigned (&a)[4], const unsigned (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums_[0]), "+f"(sums_[1]), "+f"(sums_[2]), "+f"(sums_[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }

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

// Asks the L2 for some weights. Any later write reaches it too, so this need not wait for the
// previous kernel.
FUSEJIT_DEVICE void prefetch_weights(const void* first, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// In shared memory. A warp's turn is `run` loads long, of which Spec::depth are made at once.
template <class Spec, int run = Spec::depth, class T = typename Spec::dtype>
class TileSums {
 public:
  FUSEJIT_CONSTANT int groups = Spec::columns / 8;

  // `weights` has a row of each group for this quad, and x_of(i) gives row i of x.
  template <class RowOf>
  FUSEJIT_DEVICE void compute(const Row<const T> (&weights)[groups], int columns, int in_features,
                              RowOf x_of) {
    const int warp = threadIdx.x / warp_size;
    Sums sums[groups];
#pragma unroll 1
    for (int start = warp * run * step; start < in_features; start += Spec::warps * run * step) {
#pragma unroll 1
      for (int part = 0; part < run; part += Spec::depth) {
        const int first = start + part * step + lane_in_quad() * piece;
        Piece<T> w[Spec::depth][groups], x[Spec::depth][Sums::lane_rows];
#pragma unroll
        for (int d = 0; d < Spec::depth; ++d) {
#pragma unroll
          for (int g = 0; g < groups; ++g) {
            if (g == 0 || 8 * g < columns)
              w[d][g] = load<true>(weights[g], first + d * step, in_features);
          }
        }
#pragma unroll
        for (int d = 0; d < Spec::depth; ++d) {
#pragma unroll
          for (int i = 0; i < Sums::lane_rows; ++i)
            x[d][i] = load<false>(x_of(Sums::row(i)), first + d * step, in_features);
        }
#pragma unroll
        for (int d = 0; d < Spec::depth; ++d) {
#pragma unroll
          for (int g = 0; g < groups; ++g) sums[g].add(x[d], w[d][g]);
        }
      }
    }
#pragma unroll
    for (int g = 0; g < groups; ++g) {
      sums[g].hand_over(
          [&](int row, int column, float sum) { by_warp_[warp][row][8 * g + column] = sum; });
    }
  }

  // Once the block has synchronised.
  FUSEJIT_DEVICE float total(int row, int column) const {
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < Spec::warps; ++warp) sum += by_warp_[warp][row][column];
    return sum;
  }

 private:
  using Sums = ColumnSums<Spec, T>;
  FUSEJIT_CONSTANT int piece = max_access_bytes / sizeof(T);
  FUSEJIT_CONSTANT int step = 4 * piece;  // What a quad covers with one load.

  // Elements past the end are 0. Weights pass by the L1, which is left to x.
  template <bool is_weight>
  static FUSEJIT_DEVICE Piece<T> load(Row<const T> line, int first, int end) {
    Piece<T> loaded;
    if constexpr (!Spec::aligned) {
      loaded.load(line.data + first * line.stride, line.stride, 0, end - first);
    } else if (first < end) {
      is_weight ? loaded.load_once(line.data + first) : loaded.load(line.data + first);
    }
    return loaded;
  }

  float by_warp_[Spec::warps][Spec::rows][Spec::columns];
};

}  // namespace fusejit
