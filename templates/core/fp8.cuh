// The fp8 storage type, which kernels only write.
#pragma once

#include "templates/core/prelude.cuh"

namespace fusejit {

// Rounds to nearest, ties to even, and saturates at 448. It has NaN but no infinity.
struct fp8_e4m3 {
  unsigned char bits;

  static FUSEJIT_DEVICE unsigned pack(const float* values) {
    return pack_two(values[0], values[1]) | pack_two(values[2], values[3]) << 16;
  }

 private:
#if __CUDA_ARCH__ >= 890
  static FUSEJIT_DEVICE unsigned pack_two(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
#else
  static FUSEJIT_DEVICE unsigned pack_two(float low, float high) {
    return encode(low) | encode(high) << 8;
  }

  static FUSEJIT_DEVICE unsigned encode(float value) {
    constexpr int dropped_bits = 23 - 3, bias_difference = 127 - 7;
    if (value != value) return 0x7f;
    const float magnitude = fminf(fabsf(value), 448.0f);
    const unsigned bits = __float_as_uint(magnitude);
    const unsigned rounded = bits + (1U << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1);
    // Subnormals count in steps of 2^-9.
    const unsigned code = magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f)
                                              : (rounded >> dropped_bits) - (bias_difference << 3);
    return (__float_as_uint(value) >> 24 & 0x80) | code;
  }
#endif
};

}  // namespace fusejit
