// What a generated kernel is made of: where its threads work, and how they load and store.
//
// A row is cut into Spec::pieces: groups that are reduced by themselves, or else tiles. A piece has
// Spec::row_threads threads (threadIdx.x) in each of Spec::cluster blocks, which take its packs in
// turn, so that a warp's accesses are contiguous. Short pieces share a block (threadIdx.y).
#pragma once

#include "templates/core/rows.cuh"
#include "templates/fused/arguments.h"
#include "templates/fused/reductions.cuh"

namespace fusejit {

// The first pack that this thread takes of a piece.
template <class Spec>
FUSEJIT_DEVICE int first_pack(int piece) {
  __builtin_assume(threadIdx.x < Spec::row_threads);
  return piece * Spec::tile_packs + blockIdx.x % Spec::cluster * Spec::row_threads + threadIdx.x;
}

struct RowPlace {
  int64 row;
  int group, lane;
};

template <class Spec>
FUSEJIT_DEVICE RowPlace own_row() {
  const unsigned long long block = blockIdx.x / Spec::cluster;
  const auto unit = Spec::block_rows == 1 ? block : block * Spec::block_rows + threadIdx.y;
  const int piece = static_cast<int>(unit % Spec::pieces);
  return {static_cast<int64>(unit / Spec::pieces), piece, first_pack<Spec>(piece)};
}

// The rows of a block that sums over them. It keeps one piece, so that each thread keeps its
// columns. Every thread takes as many turns, since reductions need them all.
template <class Spec>
class RowWalk {
 public:
  FUSEJIT_DEVICE explicit RowWalk(const FusedWalk& walk)
      : group(blockIdx.x / Spec::cluster % Spec::pieces),
        lane(first_pack<Spec>(group)),
        first_row(int64{share() / static_cast<unsigned>(walk.blocks)} * walk.length),
        walk_(walk),
        at_(int64{share() % static_cast<unsigned>(walk.blocks)} * Spec::block_rows) {}

  FUSEJIT_DEVICE bool goes_on() const { return at_ < walk_.length; }
  FUSEJIT_DEVICE bool has_row() const { return at_ + threadIdx.y < walk_.length; }
  FUSEJIT_DEVICE int64 row() const { return nearest(at_); }
  FUSEJIT_DEVICE int64 next_row() const { return nearest(at_ + walk_.blocks * Spec::block_rows); }

  // How many rows of the block's threads can have had a row.
  FUSEJIT_DEVICE int busy_rows() const {
    return static_cast<int>(lesser_of(walk_.length, int64{Spec::block_rows}));
  }

  FUSEJIT_DEVICE void advance() {
    at_ += walk_.blocks * Spec::block_rows;
    turn = (turn + 1) & 3;
  }

  FUSEJIT_DEVICE fp32* partials(const FusedTensor& tensor, int64 width) const {
    return reinterpret_cast<fp32*>(tensor.partials ? tensor.partials + share() * width : nullptr);
  }

  const int group, lane;
  const int64 first_row;
  int turn = 0;

 private:
  static FUSEJIT_DEVICE unsigned share() { return blockIdx.x / Spec::cluster / Spec::pieces; }

  FUSEJIT_DEVICE int64 nearest(int64 at) const {
    return first_row + lesser_of(at + (Spec::block_rows == 1 ? 0 : threadIdx.y), walk_.length - 1);
  }

  const FusedWalk& walk_;
  int64 at_;
};

template <class T>
FUSEJIT_DEVICE Row<T> first_row(const FusedTensor& tensor) {
  return {static_cast<T*>(tensor.data), tensor.stride};
}

// locate(), with the commonest broadcast written out: its loop costs as much as a short row's work.
template <class... Rows>
FUSEJIT_DEVICE void find_rows(const RowMap<sizeof...(Rows)>& map, int64 row, Rows&... rows) {
  if (map.rank != 2) return locate(map, row, rows...);
  const auto &inner = map.axes[0], &outer = map.axes[1];
  int64 index = __umul64hi(row, inner.reciprocal);
  index += row - index * inner.size >= inner.size;
  row -= index * inner.size;
  int i = 0;
  ((rows.data += row * inner.stride[i] + index * outer.stride[i], ++i), ...);
}

template <bool wraps, class T>
FUSEJIT_DEVICE Row<T> table_row(Row<T> first, const FusedTensor& table, int64 index) {
  if (wraps && index < 0) index += table.table_rows;
  return {first.data + checked(index, table.table_rows) * table.table_stride, first.stride};
}

// A Pack's counterpart for integers and bools.
template <class I, int N>
class IntegerPack {
 public:
  template <class ValueAt>
  static FUSEJIT_DEVICE IntegerPack from(ValueAt value_at) {
    IntegerPack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.values_[i] = static_cast<I>(value_at(i));
    return pack;
  }

  FUSEJIT_DEVICE auto operator[](int i) const { return widened(values_[i]); }
  FUSEJIT_DEVICE void keep_packed() {}

  FUSEJIT_DEVICE void load(const Integer<I>* source) {
    *this = *reinterpret_cast<const IntegerPack*>(source);
  }
  FUSEJIT_DEVICE void store(Integer<I>* target) const {
    *reinterpret_cast<IntegerPack*>(target) = *this;
  }

  FUSEJIT_DEVICE void load(const Integer<I>* source, int64 stride) {
#pragma unroll
    for (int i = 0; i < N; ++i) values_[i] = source[i * stride].bits;
  }

  FUSEJIT_DEVICE void store(Integer<I>* target, int64 stride) const {
#pragma unroll
    for (int i = 0; i < N; ++i) target[i * stride].bits = values_[i];
  }

 private:
  FUSEJIT_CONSTANT int bytes = N * sizeof(I);

  static FUSEJIT_DEVICE bool widened(bool value) { return value; }
  template <class Other>
  static FUSEJIT_DEVICE int64 widened(Other value) {
    return value;
  }

  alignas(bytes % max_access_bytes == 0 ? max_access_bytes : bytes & -bytes) I values_[N] = {};
};

template <class T, int N>
struct PackOf {
  using Type = Pack<T, N>;
};

template <class I, int N>
struct PackOf<Integer<I>, N> {
  using Type = IntegerPack<I, N>;
};

template <class T, int N>
using Packed = typename PackOf<T, N>::Type;

template <class Spec, class P, class T>
FUSEJIT_DEVICE void load(P& pack, Row<const T> row, int column) {
  pack = {};
  if constexpr (Spec::aligned) {
    pack.load(row.data + column);
  } else {
    pack.load(row.data + column * row.stride, row.stride);
  }
}

template <class Spec, class T>
FUSEJIT_DEVICE auto read(Row<const T> row, int column) {
  Packed<T, 1> pack;
  load<Spec>(pack, row, column);
  return pack[0];
}

template <class Spec, class V, int N, class T>
FUSEJIT_DEVICE void store(const V (&values)[N], Row<T> row, int column) {
  const auto pack = Packed<T, N>::from([&](int i) { return values[i]; });
  if constexpr (Spec::aligned) {
    pack.store(row.data + column);
  } else {
    pack.store(row.data + column * row.stride, row.stride);
  }
}

// Brings the next row into the L2 while this one is worked on, at no cost in registers.
template <class Spec, class T>
FUSEJIT_DEVICE void prefetch(Row<const T> row, int column) {
  const T* address = row.data + column * stride_of<Spec>(row);
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

template <class P, int N>
FUSEJIT_DEVICE void keep_packed(P (&packs)[N]) {
#pragma unroll
  for (P& pack : packs) pack.keep_packed();
}

template <class Spec, int N>
FUSEJIT_DEVICE auto& sums_by_row() {
  __shared__ float sums[Spec::block_rows][N][Spec::row_threads];
  return sums;
}

template <class Spec, int N, class T>
FUSEJIT_DEVICE void store_sums(const float (&sums)[N], Row<T> row, fp32* partials, int column) {
  if (partials != nullptr) return store<Dense<Spec>>(sums, Row<fp32>{partials, 1}, column);
  store<Spec>(sums, row, column);
}

// Leaves a pack of a block's sums among the partial ones, or if there are none in `row`. Every
// thread of the block must call it.
template <class Spec, int N, class T>
FUSEJIT_DEVICE void write_sums(const float (&sums)[N], bool is_inside, int column, Row<T> row,
                               fp32* partials, int rows) {
  if constexpr (Spec::block_rows == 1) {
    if (is_inside) store_sums<Spec>(sums, row, partials, column);
  } else {
    auto& all = sums_by_row<Spec, N>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) all[threadIdx.y][i][threadIdx.x] = sums[i];
    __syncthreads();
    for (int i = threadIdx.y; is_inside && i < N; i += Spec::block_rows) {
      float total[1] = {};
#pragma unroll 8
      for (int y = 0; y < rows; ++y) total[0] += all[y][i][threadIdx.x];
      store_sums<Spec>(total, row, partials, column + i);
    }
  }
}

}  // namespace fusejit
