// What a generated kernel that sums over rows adds to kernel.cuh: its blocks stay for many rows,
// and each thread keeps its columns' sums in registers.
#pragma once

#include "templates/fused/kernel.cuh"

namespace fusejit {

// Whether the host may give a piece to several narrower teams, each of blockDim.x threads.
template <class Spec>
FUSEJIT_CONSTANT bool can_split = Spec::stages == 1 && Spec::block_rows > 1;

// The rows of a block that sums over them. It keeps one piece, so that each thread keeps its
// columns. A thread starts at one of the first `abreast` rows of its run, and the host makes the
// rest of its way evenly spaced, whatever the layout. Where there are more such starts than
// threads, the blocks make several laps.
//
// With reductions every thread takes as many turns, and one that has no row left stays on its last.
template <class Spec>
class RowWalk {
 public:
  FUSEJIT_DEVICE explicit RowWalk(const FusedWalk& walk)
      : walk_(walk), start_(blockIdx.y * block_rows()) {}

  FUSEJIT_DEVICE int group() const { return piece() % Spec::pieces; }
  FUSEJIT_DEVICE int lane() const {
    const int part = unit() - (piece() << splits());
    return first_pack<Spec>(group()) + part * walk_.steps * blockDim.x;
  }
  FUSEJIT_DEVICE bool has_step(int step) const { return step == 0 || step < walk_.steps; }

  // Gives the thread's first row.
  FUSEJIT_DEVICE int64 start_lap() {
    block_left_ = walk_.length - start_;
    left_ = start_ + threadIdx.y < walk_.abreast ? block_left_ - threadIdx.y : 0;
    if constexpr (Spec::block_rows == 1) return run_start() + start_;
    return run_start() + lesser_of(start_ + threadIdx.y, walk_.abreast - 1);
  }

  FUSEJIT_DEVICE bool has_lap() const { return start_ < walk_.abreast; }
  FUSEJIT_DEVICE void next_lap() { start_ += walk_.blocks * block_rows(); }

  FUSEJIT_DEVICE bool goes_on() const { return Spec::stages > 1 ? block_left_ > 0 : has_row(); }
  FUSEJIT_DEVICE bool has_row() const { return left() > 0; }
  FUSEJIT_DEVICE bool has_next_row() const { return left() > walk_.abreast; }

  FUSEJIT_DEVICE void advance() {
    block_left_ -= walk_.abreast;
    left_ -= walk_.abreast;
    turn = (turn + 1) & 3;
  }

  FUSEJIT_DEVICE int64 run_start() const { return piece() / Spec::pieces * walk_.length; }

  // How many rows of the block's threads can have had a row.
  FUSEJIT_DEVICE int busy_rows() const {
    return static_cast<int>(lesser_of(walk_.abreast, int64{block_rows()}));
  }

  FUSEJIT_DEVICE fp32* partials(const FusedTensor& tensor, int64 pitch) const {
    const int64 share = piece() / Spec::pieces * walk_.blocks + blockIdx.y;
    return reinterpret_cast<fp32*>(tensor.partials ? tensor.partials + share * pitch : nullptr);
  }

  int turn = 0;

 private:
  // A block that has only a few rows to take has fewer, and perhaps several pieces (threadIdx.z).
  static FUSEJIT_DEVICE unsigned block_rows() { return Spec::block_rows == 1 ? 1 : blockDim.y; }
  static FUSEJIT_DEVICE unsigned unit() {
    return Spec::block_rows == 1 ? blockIdx.x / Spec::cluster
                                 : blockIdx.x * blockDim.z + threadIdx.z;
  }

  FUSEJIT_DEVICE int splits() const { return can_split<Spec> ? walk_.splits : 0; }
  FUSEJIT_DEVICE unsigned piece() const { return unit() >> splits(); }

  FUSEJIT_DEVICE int64 left() const { return Spec::block_rows == 1 ? block_left_ : left_; }

  const FusedWalk& walk_;
  int64 start_;
  int64 block_left_, left_;  // The rows from this turn's to the end of the run.
};

template <class T>
FUSEJIT_DEVICE Row<T> next_row(Row<T> row, const FusedTensor& tensor) {
  return {(T*)((const char*)row.data + tensor.step), row.stride};
}

// Brings the next row into the L2 while this one is worked on, at no cost in registers.
template <class Spec, class T>
FUSEJIT_DEVICE void prefetch(Row<const T> row, int column) {
  const T* address = row.data + column * stride_of<Spec>(row);
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// The same thread map, for the partial sums, which are always aligned.
template <class Spec>
struct Dense : Spec {
  FUSEJIT_CONSTANT bool aligned = true;
};

// Among the partial sums, or if there are none in `row`.
template <class Spec, int N, class T>
FUSEJIT_DEVICE void store_sums(const float (&sums)[N], Row<T> row, fp32* partials, int column) {
  if (partials != nullptr) return store<Dense<Spec>>(sums, Row<fp32>{partials, 1}, column);
  store<Spec>(sums, row, column);
}

// Eight floats take two stores. Neighbours swap halves, so that each store fills whole sectors.
template <class Spec>
FUSEJIT_DEVICE void store_in_pairs(const float (&sums)[8], fp32* partials, int column) {
  const bool is_odd = threadIdx.x % 2 != 0;
  const int others = __shfl_xor_sync(0xffffffffU, column, 1);
  float halves[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float got = __shfl_xor_sync(0xffffffffU, is_odd ? sums[i] : sums[4 + i], 1);
    halves[0][i] = is_odd ? got : sums[i];
    halves[1][i] = is_odd ? sums[4 + i] : got;
  }
  const Row<fp32> row{partials + (is_odd ? 4 : 0), 1};
  if (const int its = is_odd ? others : column; its >= 0) store<Dense<Spec>>(halves[0], row, its);
  if (const int its = is_odd ? column : others; its >= 0) store<Dense<Spec>>(halves[1], row, its);
}

template <int threads, int N>
struct BlockSums {
  static FUSEJIT_DEVICE BlockSums& get() {
    __shared__ alignas(16) BlockSums its;
    return its;
  }

  float sums[threads * N];
  int columns[threads];
};

// Adds up a pack of sums over the first `rows` rows of the block's threads, and stores it. Every
// thread must call it; one whose pack is past the row's end gives a negative column.
template <class Spec, int N, class T>
FUSEJIT_DEVICE void write_sums(const float (&sums)[N], int column, Row<T> row, fp32* partials,
                               int rows) {
  if constexpr (Spec::block_rows == 1 && N == 8) {
    if (partials != nullptr) return store_in_pairs<Spec>(sums, partials, column);
  }
  if (Spec::block_rows == 1 || rows == 1) {
    if (column >= 0 && threadIdx.y == 0) store_sums<Spec>(sums, row, partials, column);
  } else if constexpr (Spec::block_rows > 1) {
    const int threads = can_split<Spec> ? blockDim.x : Spec::row_threads;
    auto& block = BlockSums<Spec::row_threads * Spec::block_rows, N>::get();
    const int first = threadIdx.z * blockDim.y * threads, own = threadIdx.y * threads + threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) block.sums[(first + own) * N + i] = sums[i];
    block.columns[first + own] = column;
    __syncthreads();
    // Now a thread has one column, so a warp's stores are still contiguous.
#pragma unroll 1
    for (int at = own; at < threads * N; at += threads * blockDim.y) {
      float total[1] = {};
#pragma unroll 8
      for (int y = 0; y < rows; ++y) total[0] += block.sums[(first + y * threads) * N + at];
      if (const int its = block.columns[first + at / N]; its >= 0)
        store_sums<Spec>(total, row, partials, its + at % N);
    }
  }
}

}  // namespace fusejit
