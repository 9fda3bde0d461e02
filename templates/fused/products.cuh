// What a generated kernel with products adds to kernel.cuh. They all multiply one factor, x.
//
// Blocks stay, and take the tiles of all weights in turn, so each makes x only once. A tile has up
// to 16 rows of one weight, or 8 of each of two. When its sums are known, a thread finishes one
// column (threadIdx.x % 16) of one row (threadIdx.x / 16).
#pragma once

#include "templates/fused/kernel.cuh"
#include "templates/fused/product_arguments.h"
#include "templates/linear/tile_sums.cuh"

namespace fusejit {

template <class Spec, class T = typename Spec::factor_dtype>
class Products {
 public:
  struct Tile {
    FUSEJIT_DEVICE int own_column() const { return column(threadIdx.x % Spec::columns); }

    // Columns past the end repeat the last one, so that their loads need no test.
    FUSEJIT_DEVICE int column(int i) const { return first_column + min(i, columns - 1); }

    bool exists, is_pair;
    int index, segment, first_column, columns;
  };

  // It asks for the start of its first tile while the previous kernel ends. More would hold up that
  // kernel's own loads.
  FUSEJIT_DEVICE explicit Products(const FusedProducts& args) : args_(args) {
    if (!Spec::aligned || is_only_prologue() || threadIdx.x >= Spec::columns) return;
    const Tile tile = first();
    if ((tile.is_pair ? threadIdx.x % 8 : threadIdx.x) < tile.columns)
      prefetch_weights(weights_of(tile, threadIdx.x).data, min(row_bytes, 1024));
  }

  // The rows that this block runs the prologue on.
  FUSEJIT_DEVICE int first_row() const { return is_only_prologue() ? blockIdx.x : 0; }
  FUSEJIT_DEVICE int end_row() const {
    return is_only_prologue() ? blockIdx.x + 1 : is_held() ? args_.rows : 0;
  }
  FUSEJIT_DEVICE bool is_only_prologue() const { return args_.prologue == Prologue::alone; }

  template <class Element>
  FUSEJIT_DEVICE void hold(Row<Element>& x, int row) const {
    if (is_held()) x = {shared().x[row], 1};
  }

  FUSEJIT_DEVICE int own_row() const {
    return min(int(threadIdx.x / Spec::columns), args_.rows - 1);
  }

  // Every thread calls this, with its own row of x.
  FUSEJIT_DEVICE void find_factor(Row<const T> x) const {
    hold(x, own_row());
    if (threadIdx.x % Spec::columns == 0) shared().rows[threadIdx.x / Spec::columns] = x;
    __syncthreads();
  }

  FUSEJIT_DEVICE Tile first() const { return at(blockIdx.x); }
  FUSEJIT_DEVICE Tile after(const Tile& tile) const { return at(tile.index + gridDim.x); }

  // Every thread calls this. False for one that has nothing to finish.
  FUSEJIT_DEVICE bool multiply(const Tile& tile, float (&sums)[2]) const {
    const Row<const T> weights[] = {weights_of(tile, quad_in_warp()),
                                    weights_of(tile, 8 + quad_in_warp())};
    // With two sets of sums, a tile needs only one barrier.
    auto& all = shared().sums[turn_ ^= 1];
    all.compute(weights, tile.is_pair ? Spec::columns : tile.columns, Spec::in_features,
                [&](int row) { return shared().rows[row]; });
    __syncthreads();
    const int row = threadIdx.x / Spec::columns, column = threadIdx.x % Spec::columns;
    if (row >= args_.rows || column >= tile.columns) return false;
    sums[0] = all.total(row, column);
    sums[1] = tile.is_pair ? all.total(row, 8 + column) : 0.0f;
    return true;
  }

 private:
  using Prologue = FusedProducts::Prologue;
  FUSEJIT_CONSTANT int row_bytes = Spec::in_features * sizeof(T);

  struct Shared {
    // The padding puts two rows on different banks.
    alignas(16) T x[Spec::held_rows > 0 ? Spec::held_rows : 1]
                   [Spec::held_rows > 0 ? (Spec::in_features + 63) / 64 * 64 + 64 / sizeof(T) : 1];
    Row<const T> rows[Spec::row_threads / Spec::columns];
    TileSums<Spec, 4, T> sums[2];
  };

  static FUSEJIT_DEVICE Shared& shared() {
    __shared__ Shared its;
    return its;
  }

  FUSEJIT_DEVICE bool is_held() const {
    return Spec::held_rows > 0 && args_.prologue == Prologue::held;
  }

  FUSEJIT_DEVICE Tile at(int index) const {
    int segment = 0;
#pragma unroll
    for (int i = 0; i + 1 < Spec::segments; ++i) segment += index >= args_.segments[i].end_tile;
    const FusedProducts::Segment& its = args_.segments[segment];
    const int first = (index - its.first_tile) * its.tile_columns;
    return {index < args_.tiles,
            its.weights[1] != nullptr,
            index,
            segment,
            first,
            min(its.columns - first, its.tile_columns)};
  }

  // Row i of the 16 in a tile.
  FUSEJIT_DEVICE Row<const T> weights_of(const Tile& tile, int i) const {
    const FusedProducts::Segment& its = args_.segments[tile.segment];
    const int which = tile.is_pair ? i / 8 : 0;
    const int64 stride = Spec::aligned ? 1 : its.strides[which];
    const int64 offset = int64{tile.column(i - 8 * which)} * Spec::in_features * stride;
    return {static_cast<const T*>(its.weights[which]) + offset, stride};
  }

  const FusedProducts& args_;
  mutable int turn_ = 0;
};

}  // namespace fusejit
