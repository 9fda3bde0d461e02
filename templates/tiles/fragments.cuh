// A matrix of 64 x 64 in a warpgroup's registers, laid out as the tensor cores take and give it.
//
// A warp has 16 rows. A thread has two of them, eight apart, and in each two columns of every
// eight.
#pragma once

#include "templates/tiles/tile.cuh"

namespace fusejit {

FUSEJIT_CONSTANT int thread_elements = 32;

FUSEJIT_DEVICE int first_row_of_warp() { return thread_in_warpgroup() / warp_size * 16; }

// Where a thread's element `i` lies. Its two rows are its halves.
FUSEJIT_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
FUSEJIT_DEVICE int own_row(int half) {
  return first_row_of_warp() + threadIdx.x % warp_size / 4 + 8 * half;
}
FUSEJIT_DEVICE int row_of(int i) { return own_row(half_of(i)); }
FUSEJIT_DEVICE constexpr int column_offset(int i) { return i / 4 * 8 + i % 2; }
FUSEJIT_DEVICE int column_of(int i) { return threadIdx.x % 4 * 2 + column_offset(i); }

template <class Visit>
FUSEJIT_DEVICE void for_elements(Visit visit) {
#pragma unroll
  for (int i = 0; i < thread_elements; ++i) visit(i);
}

// A number for each of a thread's rows.
template <class Number = float>
struct RowSums {
  template <class ValueAt>
  FUSEJIT_DEVICE void add(ValueAt value_at) {
    for_elements([&](int i) { halves[half_of(i)] += value_at(i); });
  }

  // Adds up the four threads of each row. Even ones get the upper row's, and odd ones the lower's.
  FUSEJIT_DEVICE Number total() const {
    const bool is_odd = threadIdx.x % 2 == 1;
    const Number pair = (is_odd ? halves[1] : halves[0]) +
                        __shfl_xor_sync(0xffffffffU, is_odd ? halves[0] : halves[1], 1);
    return pair + __shfl_xor_sync(0xffffffffU, pair, 2);
  }

  FUSEJIT_DEVICE void store(Number* by_row, Number factor = 1) const {
    const Number value = total() * factor;
    if (threadIdx.x % 4 < 2) by_row[own_row(threadIdx.x % 2)] = value;
  }

  Number halves[2] = {};
};

// A number for each of a thread's columns.
template <class Number>
class ColumnSums {
 public:
  FUSEJIT_DEVICE void add(int i, Number value) { own_[i / 4 * 2 + i % 2] += value; }

  // Adds up the warp's rows. Each round, a thread hands over half of its columns.
  FUSEJIT_DEVICE void store(Number* by_column) {
#pragma unroll
    for (int round = 0; round < 3; ++round) {
      const int kept = 8 >> round;
      const bool keeps_later = (threadIdx.x & 2 * kept) != 0;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (k >= kept) continue;
        const Number earlier = own_[k], later = own_[k + kept];
        own_[k] = (keeps_later ? later : earlier) +
                  __shfl_xor_sync(0xffffffffU, keeps_later ? earlier : later, 2 * kept);
      }
    }
    by_column[threadIdx.x % warp_size * 2] = own_[0];
    by_column[threadIdx.x % warp_size * 2 + 1] = own_[1];
  }

 private:
  Number own_[thread_elements / 2] = {};
};

// ldmatrix and stmatrix move 16 x 16 elements as four blocks, and each lane names one row of one.
template <bool across, class Tile>
FUSEJIT_DEVICE unsigned blocks_at(Tile& tile, int row, int column) {
  const int lane = threadIdx.x % warp_size, first = lane & 8, second = lane / 16 * 8;
  return __cvta_generic_to_shared(
      tile.at((across ? second : first) + lane % 8, column + (across ? first : second)) +
      row * tile_size);
}

template <bool transposes>
FUSEJIT_DEVICE void load_blocks(unsigned* words, unsigned address) {
  if constexpr (transposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

#if __CUDA_ARCH__ >= 900
template <bool transposes>
FUSEJIT_DEVICE void store_blocks(const unsigned* words, unsigned address) {
  if constexpr (transposes) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
                 :
                 : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 :
                 : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address)
                 : "memory");
  }
}
#endif

// Rounded to T. A warp reads and writes only its own rows of a tile, or of its transpose.
template <class T>
struct Fragments {
  FUSEJIT_CONSTANT int per_word = 4 / sizeof(T), word_count = thread_elements / per_word;

  template <class ValueAt>
  static FUSEJIT_DEVICE Fragments from(ValueAt value_at) {
    float values[thread_elements];
    for_elements([&](int i) { values[i] = value_at(i); });
    Fragments rounded;
#pragma unroll
    for (int w = 0; w < word_count; ++w) rounded.words[w] = T::pack(values + w * per_word);
    return rounded;
  }

  template <bool transposes = false, bool swizzled>
  static FUSEJIT_DEVICE Fragments of(const Tile<T, swizzled>& tile) {
    Fragments read;
    if constexpr (per_word == 1) {
      const int row = afresh(own_row(0));
      for_elements([&](int i) { read.words[i] = element<transposes>(tile, row, i)->bits; });
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k)
        load_blocks<transposes>(read.words + 4 * k, blocks<transposes>(tile, k));
    }
    return read;
  }

  template <bool transposes = false>
  FUSEJIT_DEVICE void put(Tile<T>& tile) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (per_word == 2) {
#pragma unroll
      for (int k = 0; k < 4; ++k)
        store_blocks<transposes>(words + 4 * k, blocks<transposes>(tile, k));
      return;
    }
#endif
    for_elements([&](int i) {
      element<transposes>(tile, own_row(0), i)->bits = words[i / per_word] >> i % per_word * 16;
    });
  }

  // To global memory, as a SavedTile, in which each store of a warp is one run.
  FUSEJIT_DEVICE void save(T* saved) const {
    auto* const own =
        reinterpret_cast<Pair*>(saved + first_row_of_warp() * tile_size) + threadIdx.x % warp_size;
#pragma unroll
    for (int w = 0; w < word_count; ++w) {
      const int i = w * per_word;
      own[(half_of(i) * 8 + i / 4) * warp_size].words[w % pair_words] = words[w];
    }
  }

  FUSEJIT_DEVICE float operator[](int i) const {
    return T::unpack(words[i / per_word], i % per_word);
  }

  unsigned words[word_count];

 private:
  FUSEJIT_CONSTANT int pair_words = 2 / per_word;
  struct alignas(2 * sizeof(T)) Pair {
    unsigned words[pair_words];
  };

  template <bool transposes, class Tile>
  static FUSEJIT_DEVICE auto element(Tile& tile, int row, int i) {
    // Rows that are eight apart are laid out alike, which saves registers for their addresses.
    return transposes ? tile.at(column_of(i % 2), row + 8 * half_of(i)) + i / 4 * 8 * tile_size
                      : tile.at(row, column_of(i)) + half_of(i) * 8 * tile_size;
  }

  template <bool transposes, class Tile>
  static FUSEJIT_DEVICE unsigned blocks(Tile& tile, int k) {
    return transposes ? blocks_at<true>(tile, 16 * k, first_row_of_warp())
                      : blocks_at<false>(tile, first_row_of_warp(), 16 * k);
  }
};

}  // namespace fusejit
