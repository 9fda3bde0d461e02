// The fp8 storage types.
#pragma once

#include "templates/core/prelude.cuh"

namespace fusejit {

// Rounds to nearest, ties to even, and saturates at 448. It has NaN but no infinity.
struct fp8_e4m3 {
  unsigned char bits;

  static FUSEJIT_DEVICE float unpack(unsigned word, int index) {
    const unsigned code = word >> (8 * index), magnitude = code & 0x7f;
    // As an fp16, whose exponent has one bit more, it is 2^8 times too small.
    return 256.0f *
           fp16::unpack((code & 0x80) << 8 | (magnitude == 0x7f ? 0xff : magnitude) << 7, 0);
  }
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

// The upper half of an fp16. It rounds to nearest, ties to even, and overflows to infinity.
struct fp8_e5m2 {
  unsigned char bits;

  static FUSEJIT_DEVICE float unpack(unsigned word, int index) {
    return fp16::unpack((word >> (8 * index) & 0xff) << 8, 0);
  }
  static FUSEJIT_DEVICE unsigned pack(const float* values) {
    return encode(values[0]) | encode(values[1]) << 8 | encode(values[2]) << 16 |
           encode(values[3]) << 24;
  }

 private:
  static FUSEJIT_DEVICE unsigned encode(float value) {
    constexpr int dropped_bits = 23 - 2, bias_difference = 127 - 15;
    const float magnitude = fminf(fabsf(value), 0x1p16f);
    const unsigned bits = __float_as_uint(magnitude);
    const unsigned rounded = bits + (1U << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1);
    // Subnormals count in steps of 2^-16.
    const unsigned code = magnitude < 0x1p-14f ? __float2uint_rn(magnitude * 0x1p16f)
                                               : (rounded >> dropped_bits) - (bias_difference << 2);
    return value != value ? 0x7f : (__float_as_uint(value) >> 24 & 0x80) | code;
  }
};

}  // namespace fusejit
