// Products of 64 x 64 matrices by a warpgroup, summed in fp32: with wgmma on sm_90a, with mma.sync
// elsewhere, and for fp32, which the tensor cores would round, with fused multiply-adds.
//
// wgmma runs in the background. So products are started, made a batch by end_products(), and later
// awaited; until then their sums may not be touched, nor their tiles written.
#pragma once

#include "templates/tiles/fragments.cuh"

namespace fusejit {

struct Sums {
  FUSEJIT_DEVICE float& operator[](int i) { return values[i]; }
  FUSEJIT_DEVICE float operator[](int i) const { return values[i]; }

  template <class T>
  FUSEJIT_DEVICE Fragments<T> rounded() const {
    return Fragments<T>::from([&](int i) { return values[i]; });
  }

  // A thread whose row meets the diagonal in another's column gets 0.
  FUSEJIT_DEVICE RowSums<> diagonal() const {
    RowSums<> found;
    const int offset = afresh(own_row(0) - column_of(0));
    for_elements([&](int i) {
      if (i / 4 % 2 == half_of(i) && column_offset(i) - 8 * half_of(i) == offset)
        found.halves[half_of(i)] = values[i];
    });
    return found;
  }

  // The warp's part of it, in every lane.
  FUSEJIT_DEVICE float trace() const {
    const RowSums<> own = diagonal();
    return warp_sum<warp_size>(own.halves[0] + own.halves[1]);
  }

  FUSEJIT_DEVICE void clear_diagonal() {
    for_elements([&](int i) { values[i] = row_of(i) == column_of(i) ? 0.0f : values[i]; });
  }

  float values[thread_elements];
};

FUSEJIT_DEVICE constexpr bool is_fp16(fp16 /*type*/) { return true; }
FUSEJIT_DEVICE constexpr bool is_fp16(bf16 /*type*/) { return false; }

// Each multiply() adds a b, or a b^T if it transposes.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Keeps the compiler from moving their uses across wgmma's fences and waits.
FUSEJIT_DEVICE void pin(Sums& sums) {
  for_elements([&](int i) { asm volatile("" : "+f"(sums[i])::"memory"); });
}

// wgmma's name for the kth 16 columns of a tile, or rows. All is in units of 16 bytes, and outside
// a cluster an address fits its field.
template <bool of_columns, class T, bool swizzled>
FUSEJIT_DEVICE unsigned long long descriptor(const Tile<T, swizzled>& tile, int k) {
  constexpr unsigned eight_rows = 64, eight_columns = swizzled ? 1 : 8;
  // Between blocks of 8 x 8 along the sum, and across it. A swizzled tile uses only one of them.
  constexpr unsigned along = swizzled || !of_columns ? eight_rows : eight_columns;
  constexpr unsigned long long across = swizzled || of_columns ? eight_rows : eight_columns;
  const unsigned address = __cvta_generic_to_shared(&tile);
  return (swizzled ? 1ULL << 62 : 0) | across << 32 |
         (address / 16 + (along << 16) + 2 * k * (of_columns ? eight_columns : eight_rows));
}

#define FUSEJIT_EIGHT(i)                                                                     \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define FUSEJIT_WGMMA_OF(type, operands, ...)                                                  \
  asm volatile(                                                                                \
      "{ .reg .pred adds; setp.ne.u32 adds, %32, 0; "                                          \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                              \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"           \
      " %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands \
      "; }"                                                                                    \
      : FUSEJIT_EIGHT(0), FUSEJIT_EIGHT(8), FUSEJIT_EIGHT(16), FUSEJIT_EIGHT(24)               \
      : "r"(unsigned{k > 0 || !replaces}), __VA_ARGS__)
#define FUSEJIT_WGMMA(...)                \
  if constexpr (is_fp16(T()))             \
    FUSEJIT_WGMMA_OF("f16", __VA_ARGS__); \
  else                                    \
    FUSEJIT_WGMMA_OF("bf16", __VA_ARGS__)

FUSEJIT_DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <bool transposes, class T, bool swizzled>
FUSEJIT_DEVICE void multiply(Sums& sums, Fragments<T> a, const Tile<T, swizzled>& b,
                             bool replaces) {
#pragma unroll
  for (unsigned& word : a.words) asm volatile("" : "+r"(word)::"memory");
  begin_product();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const unsigned* words = a.words + 4 * k;
    FUSEJIT_WGMMA("{%33, %34, %35, %36}, %37, adds, 1, 1, %38", "r"(words[0]), "r"(words[1]),
                  "r"(words[2]), "r"(words[3]), "l"(descriptor<transposes>(b, k)),
                  "n"(transposes ? 0 : 1));
  }
}

template <bool transposes, class T, bool a_swizzled, bool swizzled>
FUSEJIT_DEVICE void multiply(Sums& sums, const Tile<T, a_swizzled>& a, const Tile<T, swizzled>& b,
                             bool replaces) {
  begin_product();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    FUSEJIT_WGMMA("%33, %34, adds, 1, 1, 0, %35", "l"(descriptor<true>(a, k)),
                  "l"(descriptor<transposes>(b, k)), "n"(transposes ? 0 : 1));
  }
}

FUSEJIT_DEVICE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int count>
FUSEJIT_DEVICE void pin(Sums (&all)[count]) {
#pragma unroll
  for (Sums& sums : all) pin(sums);
}

// Waits until no more than the latest `pending` batches are under way, which frees these sums.
template <int pending, class... Finished>
FUSEJIT_DEVICE void wait_for_products(Finished&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
  (pin(finished), ...);
}

#else

// For a loop that is not unrolled: an index that varied would move them out of the registers.
template <class T>
FUSEJIT_DEVICE void drop_four_words(Fragments<T>& a) {
#pragma unroll
  for (int w = 4; w < a.word_count; ++w) a.words[w - 4] = a.words[w];
}

template <bool transposes, bool swizzled>
FUSEJIT_DEVICE void multiply(Sums& sums, Fragments<fp32> a, const Tile<fp32, swizzled>& b,
                             bool replaces) {
  if (replaces) sums = {};
#pragma unroll 1
  for (int k = 0; k < tile_size; k += 2) {
    float factors[4];  // Columns k and k + 1 of both rows.
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = __shfl_sync(0xffffffffU, a[i], k / 2 % 4, 4);
#pragma unroll
    for (int i = 0; i < thread_elements; i += 4) {
      Pack<fp32, 2> pairs[2];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        pairs[j].load(transposes ? b.at(column_of(i + j), k) : b.at(k + j, column_of(i)));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int own = j % 4, next = j / 4;
        const float factor = transposes ? pairs[own % 2][next] : pairs[next][own % 2];
        sums[i + own] = fmaf(factors[own / 2 * 2 + next], factor, sums[i + own]);
      }
    }
    if (k % 8 == 6) drop_four_words(a);
  }
}

template <class T>
FUSEJIT_DEVICE void multiply_blocks(float* sums, const unsigned* a, const unsigned* b) {
  if constexpr (is_fp16(T())) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// columns_at(words, k) gives the fragments of a's 16 columns from k on, in order.
template <bool transposes, class T, bool swizzled, class ColumnsAt>
FUSEJIT_DEVICE void multiply_columns(Sums& sums, const Tile<T, swizzled>& b, bool replaces,
                                     ColumnsAt columns_at) {
  if (replaces) sums = {};
#pragma unroll 2  // Any further, and the compiler loads so far ahead that registers spill.
  for (int k = 0; k < tile_size; k += 16) {
    unsigned columns[4];
    columns_at(columns, k);
#pragma unroll
    for (int n = 0; n < tile_size; n += 16) {
      unsigned words[4];
      load_blocks<!transposes>(words,
                               transposes ? blocks_at<true>(b, n, k) : blocks_at<false>(b, k, n));
      multiply_blocks<T>(sums.values + n / 2, columns, words);
      multiply_blocks<T>(sums.values + n / 2 + 4, columns, words + 2);
    }
  }
}

template <bool transposes, class T, bool swizzled>
FUSEJIT_DEVICE void multiply(Sums& sums, Fragments<T> a, const Tile<T, swizzled>& b,
                             bool replaces) {
  multiply_columns<transposes>(sums, b, replaces, [&](unsigned* words, int /*k*/) {
#pragma unroll
    for (int w = 0; w < 4; ++w) words[w] = a.words[w];
    drop_four_words(a);
  });
}

template <bool transposes, class T, bool a_swizzled, bool swizzled>
FUSEJIT_DEVICE void multiply(Sums& sums, const Tile<T, a_swizzled>& a, const Tile<T, swizzled>& b,
                             bool replaces) {
  if constexpr (sizeof(T) == 4) {
    multiply<transposes>(sums, Fragments<T>::of(a), b, replaces);
  } else {
    multiply_columns<transposes>(sums, b, replaces, [&](unsigned* words, int k) {
      load_blocks<false>(words, blocks_at<false>(a, first_row_of_warp(), k));
    });
  }
}

FUSEJIT_DEVICE void end_products() {}

template <int pending, class... Finished>
FUSEJIT_DEVICE void wait_for_products(Finished&... /*finished*/) {}

#endif

template <class Tile>
struct Transposed {
  const Tile& tile;
};
template <class Tile>
FUSEJIT_DEVICE Transposed<Tile> transposed(const Tile& tile) {
  return {tile};
}

// Starts sums += a b, or sums = a b if it replaces them. `a` is fragments or a tile.
template <class A, class B>
FUSEJIT_DEVICE void add_product(Sums& sums, const A& a, const B& b, bool replaces = false) {
  multiply<false>(sums, a, b, replaces);
}

template <class A, class B>
FUSEJIT_DEVICE void add_product(Sums& sums, const A& a, Transposed<B> b, bool replaces = false) {
  multiply<true>(sums, a, b.tile, replaces);
}

// Starts sums = a b, as a batch of its own.
template <class A, class B>
FUSEJIT_DEVICE void start_product(Sums& sums, const A& a, const B& b) {
  add_product(sums, a, b, true);
  end_products();
}

}  // namespace fusejit
