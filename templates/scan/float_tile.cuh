// Tiles of rows by steps, as floats: in shared memory, and shared out among a block's threads. Both
// go by quads, which are four consecutive steps of one row.
#pragma once

#include "templates/core/prelude.cuh"

namespace fusejit {

struct alignas(16) Quad {
  FUSEJIT_DEVICE float& operator[](int i) { return value[i]; }
  FUSEJIT_DEVICE float operator[](int i) const { return value[i]; }

  float value[4];
};

// A tile of floats. The padding puts the quads of eight rows on different banks.
template <int rows, int steps>
struct FloatTile {
  FUSEJIT_DEVICE Quad& operator()(int row, int step) { return quads[row][unsigned(step) / 4]; }

  Quad quads[rows][steps / 4 + 1];
};

// Where a tile begins in its tensor, and how much of it the tensor fills.
struct Extent {
  int first_row, real_rows, first_step, real_steps;
  int steps_left = 0;  // From its first to the end of the rows.
};

// A thread's share of a tile. With as many threads as rows or more, all of it is in one row.
template <int rows, int steps, int threads>
struct Share {
  FUSEJIT_CONSTANT int total = rows * steps / 4;
  FUSEJIT_CONSTANT int count = (total + threads - 1) / threads;

  // Calls visit(q, row, step) for each quad.
  template <class Visit>
  static FUSEJIT_DEVICE void for_each(Visit visit) {
    if (total < threads && threadIdx.x >= total) return;
#pragma unroll
    for (int q = 0; q < count; ++q) {
      const int first = q * threads;
      visit(q, threadIdx.x % rows + first % rows, 4 * (threadIdx.x / rows + first / rows));
    }
  }

  template <class ValueAt>
  static FUSEJIT_DEVICE Share from(ValueAt value_at) {
    Share share;
#pragma unroll
    for (int i = 0; i < 4 * count; ++i) share[i / 4][i % 4] = value_at(i / 4, i % 4);
    return share;
  }

  FUSEJIT_DEVICE Quad& operator[](int q) { return quads[q]; }
  FUSEJIT_DEVICE const Quad& operator[](int q) const { return quads[q]; }

  // Zero outside the extent.
  FUSEJIT_DEVICE Share within(Extent extent) const {
    Share share = *this;
    if (extent.real_rows == rows && extent.real_steps == steps) return share;
    for_each([&](int q, int row, int step) {
      const int real = row < extent.real_rows ? extent.real_steps - step : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) share[q][i] = i < real ? share[q][i] : 0.0f;
    });
    return share;
  }

  FUSEJIT_DEVICE void put(FloatTile<rows, steps>& tile) const {
    for_each([&](int q, int row, int step) { tile(row, step) = quads[q]; });
  }

  Quad quads[count] = {};
};

}  // namespace fusejit
