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
#define __syncthreads wait_for_block
#define threadIdx (thread_place()->thread)
#define blockIdx (thread_place()->block)
#define blockDim (thread_place()->block_size)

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
inline float __frcp_rn(float x) { return 1 / x; }
inline float __frsqrt_rn(float x) { return static_cast<float>(1 / __builtin_sqrt(x)); }
inline float rsqrtf(float x) { return __frsqrt_rn(x); }
inline float normcdff(float x) {
  return static_cast<float>(__builtin_erfc(-x / __builtin_sqrt(2)) / 2);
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

namespace ptx {

inline unsigned as_fp16(float x) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
}
inline unsigned as_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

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

/// Reads it, so that an address outside the tensors would show.
inline void prefetch_global_L2(const void* address) {
  static_cast<void>(*static_cast<const volatile char*>(address));
}

}  // namespace ptx

// In place of templates/fused/cluster.cuh.
namespace fusejit {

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
