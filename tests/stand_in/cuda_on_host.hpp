/// What g++ needs to compile a generated kernel. tests/python/on_host.py turns each line of inline
/// PTX into a call of the function of that name here.
#pragma once

#include "threads.hpp"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(condition) ((condition) ? void() : fail_assertion())
#define __assertfail(...) fail_assertion()
#define __trap() fail_assertion()
#define __syncthreads wait_for_block
#define threadIdx (thread_place()->thread)
#define blockIdx (thread_place()->block)
#define blockDim (thread_place()->block_size)
#define gridDim (thread_place()->grid_size)

extern "C" {
float expf(float), expm1f(float), exp2f(float), logf(float), log1pf(float), sqrtf(float),
    sinf(float), cosf(float), tanhf(float), erff(float), erfcf(float), floorf(float), ceilf(float),
    tanf(float), asinf(float), acosf(float), atanf(float), sinhf(float), coshf(float),
    asinhf(float), acoshf(float), atanhf(float), rintf(float), truncf(float), fabsf(float),
    powf(float, float), fmodf(float, float), fminf(float, float), fmaxf(float, float),
    fmaf(float, float, float);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __float2uint_rn(float value) { return static_cast<unsigned>(rintf(value)); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
inline int __clzll(unsigned long long bits) { return __builtin_clzll(bits); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __frsqrt_rn(float x) { return static_cast<float>(1 / __builtin_sqrt(x)); }
inline float rsqrtf(float x) { return __frsqrt_rn(x); }
inline float normcdff(float x) {
  return static_cast<float>(__builtin_erfc(-x / __builtin_sqrt(2)) / 2);
}

inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned>(1ULL * a * b >> 32);
}
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned long long>(static_cast<unsigned __int128>(a) * b >> 64);
}

inline long long __shfl_xor_sync(unsigned /*mask*/, long long value, int distance) {
  return static_cast<long long>(shuffle_xor(static_cast<unsigned long long>(value), distance));
}
inline int __shfl_xor_sync(unsigned mask, int value, int distance) {
  return static_cast<int>(__shfl_xor_sync(mask, static_cast<long long>(value), distance));
}
inline float __shfl_xor_sync(unsigned /*mask*/, float value, int distance) {
  return __uint_as_float(static_cast<unsigned>(shuffle_xor(__float_as_uint(value), distance)));
}

inline double __shfl_xor_sync(unsigned mask, double value, int distance) {
  return __builtin_bit_cast(double,
                            __shfl_xor_sync(mask, __builtin_bit_cast(long long, value), distance));
}

template <class Number>
Number __shfl_sync(unsigned mask, Number value, int source, unsigned width) {
  return __shfl_xor_sync(mask, value, static_cast<int>(threadIdx.x % width) ^ source);
}
inline unsigned __ballot_sync(unsigned mask, bool holds) {
  long long bits = static_cast<long long>(holds) << threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2)
    bits |= __shfl_xor_sync(mask, bits, distance);
  return static_cast<unsigned>(bits);
}
inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  long long most = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const long long other = __shfl_xor_sync(mask, most, distance);
    most = other > most ? other : most;
  }
  return static_cast<unsigned>(most);
}
inline bool __any_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds) != 0; }

alignas(1024) static thread_local char dynamic_shared[227 << 10];
inline unsigned __cvta_generic_to_shared(const void* place) {
  return static_cast<unsigned>(static_cast<const char*>(place) - dynamic_shared);
}

namespace ptx {

inline unsigned as_fp16(float x) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
}
inline unsigned as_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void bar_sync() { wait_for_block(); }
inline void cvt_f32_f16(float& out, unsigned short x) { out = __builtin_bit_cast(_Float16, x); }
inline void cvt_rn_f16x2_f32(unsigned& out, float high, float low) {
  out = as_fp16(high) << 16 | as_fp16(low);
}
inline void cvt_rn_bf16x2_f32(unsigned& out, float high, float low) {
  out = as_bf16(high) << 16 | as_bf16(low);
}
inline void ex2_approx_f32(float& out, float x) { out = exp2f(x); }
inline void ex2_approx_ftz_f32(float& out, float x) { out = x < -126 ? 0 : exp2f(x); }
inline void rcp_approx_ftz_f32(float& out, float x) { out = 1 / x; }
inline void div_full_f32(float& out, float a, float b) { out = a / b; }
inline void max_NaN_f32(float& out, float a, float b) { out = a > b || a != a ? a : b; }
inline void min_NaN_f32(float& out, float a, float b) { out = a < b || a != a ? a : b; }

struct alignas(16) Words {
  unsigned a, b, c, d;
};

inline void ld_global_L1_no_allocate_L2_256B_v4_u32(unsigned& a, unsigned& b, unsigned& c,
                                                    unsigned& d, const void* address) {
  const Words words = *static_cast<const Words*>(address);
  a = words.a, b = words.b, c = words.c, d = words.d;
}

inline void st_global_v4_u32(void* address, unsigned a, unsigned b, unsigned c, unsigned d) {
  *static_cast<Words*>(address) = {a, b, c, d};
}

/// Lane 4 i + j has columns 2 j, 2 j + 1, 2 j + 8 and 2 j + 9 of A's rows i and i + 8, the same of
/// B's column i, and gets those two rows' sums in columns 2 j and 2 j + 1.
template <float (*widen)(unsigned short)>
void multiply_tiles(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1,
                    unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  struct Lane {
    unsigned words[2][6];  // A lane may be one product ahead of another.
    int turn;
  };
  static thread_local Lane lanes[1024];
  Lane* const warp = lanes + threadIdx.x / 32 * 32;
  const unsigned own = threadIdx.x % 32, given[]{a0, a1, a2, a3, b0, b1};
  const int turn = warp[own].turn ^= 1;
  for (int i = 0; i < 6; ++i) warp[own].words[turn][i] = given[i];
  shuffle_xor(0, 0);
  float* const sums[]{&d0, &d1, &d2, &d3};
  for (unsigned out = 0; out < 4; ++out) {
    for (unsigned k = 0; k < 16; ++k) {
      const unsigned a = warp[own / 4 * 4 + k % 8 / 2].words[turn][out / 2 + k / 8 * 2];
      const unsigned b = warp[(own % 4 * 2 + out % 2) * 4 + k % 8 / 2].words[turn][4 + k / 8];
      *sums[out] += widen(a >> k % 2 * 16) * widen(b >> k % 2 * 16);
    }
  }
}

inline float from_fp16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline float from_bf16(unsigned short x) { return __uint_as_float(unsigned{x} << 16); }
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = multiply_tiles<from_fp16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = multiply_tiles<from_bf16>;

/// Lane 8 m + i names row i of block m, and lane 4 i + j gets columns 2 j and 2 j + 1 of each
/// block's row i, or of its transpose's.
template <bool transposes>
void load_blocks(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned address) {
  static thread_local unsigned addresses[1024];
  addresses[threadIdx.x] = address;
  shuffle_xor(0, 0);
  const unsigned *rows = addresses + threadIdx.x / 32 * 32, own = threadIdx.x % 32;
  const auto element = [&](unsigned block, unsigned row, unsigned column) -> unsigned {
    const char* start = dynamic_shared + rows[8 * block + (transposes ? column : row)];
    return reinterpret_cast<const unsigned short*>(start)[transposes ? row : column];
  };
  unsigned* const words[]{&a, &b, &c, &d};
  for (unsigned m = 0; m < 4; ++m)
    *words[m] = element(m, own / 4, own % 4 * 2) | element(m, own / 4, own % 4 * 2 + 1) << 16;
  shuffle_xor(0, 0);
}
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = load_blocks<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = load_blocks<true>;

/// Reads it, so that an address outside the tensors would show.
inline void prefetch_global_L2(const void* address) {
  static_cast<void>(*static_cast<const volatile char*>(address));
}

}  // namespace ptx

// In place of templates/core/async_copy.cuh and templates/fused/cluster.cuh.
namespace fusejit {

/// A copy spoils its target at once, and arrives only when it is waited for.
struct Copies {
  using Packet = ptx::Words;
  struct Copy {
    Packet *target, value;
    unsigned batch;
  };

  static Copies& own() {
    static thread_local Copies all[256];
    return all[threadIdx.x];
  }

  Copy queue[256];
  unsigned char first, end;
  unsigned batches;
};

inline void copy_or_clear(void* target, const void* source, bool exists) {
  using Packet = Copies::Packet;
  Copies& own = Copies::own();
  own.queue[own.end++] = {static_cast<Packet*>(target),
                          exists ? *static_cast<const Packet*>(source) : Packet{}, own.batches};
  *static_cast<Packet*>(target) = {~0U, ~0U, ~0U, ~0U};
}
inline void copy_to_shared(void* target, const void* source) {
  copy_or_clear(target, source, true);
}
inline void end_batch() { ++Copies::own().batches; }
template <unsigned pending>
void wait_for_batches() {
  Copies& own = Copies::own();
  for (; own.first != own.end && own.queue[own.first].batch + pending < own.batches; ++own.first)
    *own.queue[own.first].target = own.queue[own.first].value;
}

struct Mailbox {
  void open() {}
  void expect(int /*bytes*/) {}
  void send(unsigned* place, unsigned block, unsigned word) {
    *static_cast<unsigned*>(in_block(place, block)) = word;
  }
  void wait(int /*round*/) { wait_for_cluster(); }
};

inline void join_cluster() { wait_for_cluster(); }

}  // namespace fusejit
