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

template <class P, int N>
FUSEJIT_DEVICE void keep_packed(P (&packs)[N]) {
#pragma unroll
  for (P& pack : packs) pack.keep_packed();
}

}  // namespace fusejit
