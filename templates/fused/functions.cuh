// The elementwise functions that generated kernels call.
#pragma once

#include "templates/core/activations.cuh"
#include "templates/core/fp8.cuh"

namespace fusejit {

FUSEJIT_CONSTANT float infinity = __builtin_bit_cast(float, 0x7f800000U);
FUSEJIT_CONSTANT float not_a_number = __builtin_bit_cast(float, 0x7fc00000U);

// As an activation's type: fp32's accuracy, but with no branch, so that elements can overlap.
struct Precise : fp32 {};

// Of 1 or more, by one step of Newton's method. From 2^126 on it gives 0.
template <>
FUSEJIT_DEVICE float reciprocal<Precise>(float x) {
  const float first = reciprocal<bf16>(x);
  return first == 0.0f ? first : fmaf(first, fmaf(-x, first, 1.0f), first);
}

// The storage type of integers and bools.
template <class I>
struct Integer {
  I bits;
};

template <class T>
FUSEJIT_DEVICE float rounded(float x) {
  return round_to<T>(x);
}

// In the upper half of a word, a bf16 is a float already.
template <>
FUSEJIT_DEVICE float rounded<bf16>(float x) {
  const float values[] = {0.0f, x};
  return __uint_as_float(bf16::pack(values));
}

template <>
FUSEJIT_DEVICE float rounded<fp8_e4m3>(float x) {
  const float values[4] = {x};
  return fp8_e4m3::unpack(fp8_e4m3::pack(values), 0);
}

template <>
FUSEJIT_DEVICE float rounded<fp8_e5m2>(float x) {
  const float values[4] = {x};
  return fp8_e5m2::unpack(fp8_e5m2::pack(values), 0);
}

template <class T>
FUSEJIT_DEVICE int64 rounded(int64 x) {
  return static_cast<decltype(T::bits)>(x);
}

// These two give NaN if either operand is.
FUSEJIT_DEVICE float greater_of(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

FUSEJIT_DEVICE float lesser_of(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

FUSEJIT_DEVICE int64 greater_of(int64 a, int64 b) { return a > b ? a : b; }
FUSEJIT_DEVICE int64 lesser_of(int64 a, int64 b) { return a < b ? a : b; }
FUSEJIT_DEVICE float magnitude(float x) { return fabsf(x); }
FUSEJIT_DEVICE int64 magnitude(int64 x) { return x < 0 ? -x : x; }
FUSEJIT_DEVICE float modulo(float a, float b) { return fmodf(a, b); }
FUSEJIT_DEVICE int64 modulo(int64 a, int64 b) { return a % b; }

template <class V>
FUSEJIT_DEVICE V sign_of(V x) {
  return static_cast<V>((x > 0) - (x < 0));
}

FUSEJIT_DEVICE int64 shifted_left(int64 x, int64 by) {
  return by >= 0 && by < 64 ? static_cast<int64>(static_cast<unsigned long long>(x) << by) : 0;
}

FUSEJIT_DEVICE int64 shifted_right(int64 x, int64 by) {
  return x >> (by >= 0 && by < 64 ? by : 63);
}

// a / b, where many share b. It has no branch, and is correctly rounded for all but a few b.
FUSEJIT_DEVICE float divide_by_shared(float a, float b) {
  const float scale = fabsf(b) < 0x1p-100f ? 0x1p64f : 1.0f, inverse = 1.0f / (b * scale);
  const float first = a * scale * inverse, rest = fmaf(-first, b * scale, a * scale);
  return rest != 0.0f && fabsf(rest) < infinity ? fmaf(rest, inverse, first) : first;
}

// These two are within two units in the last place, subnormals included.
FUSEJIT_DEVICE float quick_divide(float a, float b) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

FUSEJIT_DEVICE float quick_exp(float x) {
  const float exponent = x * log2_e;
  float result;
  asm("ex2.approx.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

// An index that is out of range stops the kernel, as in PyTorch's own.
template <class Size>
FUSEJIT_DEVICE Size checked(int64 index, Size size) {
  if (index >= 0 && index < size) return static_cast<Size>(index);
  __assertfail("index out of bounds", "fusejit", 0, "a fused function", 1);
  return 0;
}

}  // namespace fusejit
