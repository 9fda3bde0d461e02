// Tiles of 64 x 64 elements in shared memory, and copies between them and global memory.
//
// A tile belongs to a warpgroup: four consecutive warps. Its rows are cut into packets of 16 bytes,
// whose order in each row is swizzled as wgmma expects, so that a column of packets also lies on
// different banks. Each thread always copies the same packets.
#pragma once

#include "templates/core/async_copy.cuh"
#include "templates/core/view.cuh"
#include "templates/tiles/rows_view.h"

namespace fusejit {

FUSEJIT_CONSTANT int tile_size = 64, warpgroup_size = 128;

FUSEJIT_DEVICE int thread_in_warpgroup() { return threadIdx.x % warpgroup_size; }

// Tells the compiler that a warp's lanes agree on a value, and so on the branches that it decides.
FUSEJIT_DEVICE int uniform(int value) { return __shfl_sync(0xffffffffU, value, 0, warp_size); }

// A tile that is not swizzled is made of blocks of 8 x 8 instead, as Fragments::save() writes them.
template <class T, bool swizzled = true>
class alignas(16) Tile {
 public:
  FUSEJIT_CONSTANT int packet = max_access_bytes / sizeof(T), elements = tile_size * tile_size;

  FUSEJIT_DEVICE T* at(int row, int column) { return elements_ + index(row, column); }
  FUSEJIT_DEVICE const T* at(int row, int column) const { return elements_ + index(row, column); }

  // Starts to copy one that lies in global memory just as it will here.
  FUSEJIT_DEVICE void fetch(const T* saved) {
    const unsigned own = thread_in_warpgroup() * packet;
#pragma unroll
    for (int done = 0; done < elements; done += warpgroup_size * packet)
      copy_to_shared(elements_ + own + done, saved + own + done);
  }

 private:
  static FUSEJIT_DEVICE unsigned index(unsigned row, unsigned column) {
    if (swizzled) return row * tile_size + (column ^ row % 8 * packet);
    return (row / 8 * 8 + column / 8) * 64 + row % 8 * 8 + column % 8;
  }

  T elements_[elements];
};

template <class T>
using SavedTile = Tile<T, false>;

// Some columns of one head, from a step on. It copies `count` tiles that lie side by side.
template <class T, int count = 1>
class Window {
 public:
  FUSEJIT_DEVICE Window(const RowsView& view, int batch, int step, int head, int column,
                        int columns)
      : view_(view),
        own_(address<T>(view, batch, step + own_row(), head, column + own_column())),
        columns_(columns) {}

  FUSEJIT_DEVICE Window moved(unsigned heads, unsigned columns) const {
    Window other = *this;
    other.own_ += offset_in(view_, 0, 0, heads, columns);
    other.columns_ -= columns;
    return other;
  }

  // Starts to copy the rows from `first` on, with zeros for those from `end` on.
  FUSEJIT_DEVICE void fetch(Tile<T>* tiles, int first, int end) const {
    if (!view_.is_aligned) {
      return for_elements(tiles, first, end,
                          [](T& own, const T& other, bool exists) { own = exists ? other : T(); });
    }
    for_packets(tiles, first, end, [](int /*index*/, T* own, const T* other, bool exists) {
      copy_or_clear(own, other, exists);
    });
  }

  FUSEJIT_DEVICE void store(Tile<T>* tiles, int first, int end) const {
    if (!view_.is_aligned) {
      return for_elements(tiles, first, end, [](const T& own, T& other, bool exists) {
        if (exists) other = own;
      });
    }
    Pack<T, packet> all[count * tile_size / turn_rows];
    for_packets(tiles, first, end, [&](int index, const T* own, T* /*other*/, bool /*exists*/) {
      all[index].load(own);
    });
    for_packets(tiles, first, end, [&](int index, const T* /*own*/, T* other, bool exists) {
      if (exists) all[index].store_to_global(other);
    });
  }

 private:
  FUSEJIT_CONSTANT int packet = Tile<T>::packet, turn_rows = warpgroup_size * packet / tile_size;

  static FUSEJIT_DEVICE int own_row() { return thread_in_warpgroup() * packet / tile_size; }
  static FUSEJIT_DEVICE int own_column() { return threadIdx.x * packet % tile_size; }

  template <class Visit>
  FUSEJIT_DEVICE void for_packets(Tile<T>* tiles, int first, int end, Visit visit) const {
    T* const own = tiles->at(own_row(), own_column());
    T* other = own_ + static_cast<unsigned>(first) * view_.stride[1];
#pragma unroll
    for (int row = 0; row < tile_size; row += turn_rows, other += turn_rows * view_.stride[1]) {
#pragma unroll
      for (int tile = 0; tile < count; ++tile) {
        visit(row / turn_rows * count + tile, own + tile * Tile<T>::elements + row * tile_size,
              other + tile * tile_size,
              row < end - first - own_row() && tile * tile_size + own_column() < columns_);
      }
    }
  }

  template <class Visit>
  FUSEJIT_DEVICE void for_elements(Tile<T>* tiles, int first, int end, Visit visit) const {
#pragma unroll 1
    for (unsigned k = 0; k < count * Tile<T>::elements / warpgroup_size; ++k) {
      const int i = k % packet, tile = k / packet % count, row = k / packet / count * turn_rows;
      const int column = tile * tile_size + i;
      visit(*tiles[tile].at(own_row() + row, own_column() + i),
            own_[offset_in(view_, 0, first + row, 0, column)],
            first + row + own_row() < end && column + own_column() < columns_);
    }
  }

  const RowsView& view_;
  T* own_;
  int columns_;
};

// Unlike __syncthreads(), each warpgroup may reach it from its own place.
FUSEJIT_DEVICE void meet() { asm volatile("bar.sync 0;" ::: "memory"); }

// A meeting after which wgmma, too, sees what this thread wrote to shared memory.
FUSEJIT_DEVICE void share_tiles() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  meet();
}

template <class Shared, int bytes>
FUSEJIT_DEVICE Shared& tile_memory() {
  static_assert(sizeof(Shared) == bytes, "the host has the wrong size");
  static_assert(alignof(Shared) == 1024, "the swizzle goes by the address");
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

}  // namespace fusejit
