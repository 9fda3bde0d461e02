// Slices that are copied to shared memory in the background, to keep more loads in flight than
// registers could. A thread reads only what it fetched itself, so no barrier is needed.
#pragma once

#include "templates/core/async_copy.cuh"
#include "templates/core/rows.cuh"

namespace fusejit {

// A whole block's slices of one tensor. The rows must be aligned, with packs of 16 or 32 bytes.
template <class Spec, class T>
class StagedSlice {
 public:
  FUSEJIT_DEVICE void fetch(Row<const T> row, int index) {
    for_each_pack<Spec>(index, [&](int p, int column) {
      T* target = reinterpret_cast<T*>(&packs_[p][threadIdx.y][threadIdx.x]);
#pragma unroll
      for (int i = 0; i < Spec::pack; i += max_access_bytes / sizeof(T))
        copy_to_shared(target + i, row.data + column + i);
    });
  }

  FUSEJIT_DEVICE Slice<Spec, T> read(int index) const {
    Slice<Spec, T> slice;
    for_each_pack<Spec>(index, [&](int p, int /*column*/) {
      slice.packs[p].load(reinterpret_cast<const T*>(&packs_[p][threadIdx.y][threadIdx.x]));
    });
    return slice;
  }

 private:
  Pack<T, Spec::pack> packs_[Spec::slice_packs][Spec::block_rows][Spec::row_threads];
};

}  // namespace fusejit
