// Activations, each with its value and slope. Where the result is stored as a 16-bit T they use the
// hardware's approximations, whose error is below a hundredth of T's rounding.
#pragma once

#include "templates/core/prelude.cuh"

namespace fusejit {

FUSEJIT_CONSTANT float log2_e = 1.44269504f;

// 2^x, to two units in the last place of fp32.
FUSEJIT_DEVICE float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <class T>
FUSEJIT_DEVICE float exponential(float x) {
  return sizeof(T) == 4 ? expf(x) : power_of_two(x * log2_e);
}

template <class T>
FUSEJIT_DEVICE float reciprocal(float x) {
  if constexpr (sizeof(T) == 4) return __frcp_rn(x);
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <class T>
FUSEJIT_DEVICE float logistic(float x) {
  return reciprocal<T>(1.0f + exponential<T>(-x));
}

struct none {
  template <class T>
  static FUSEJIT_DEVICE float value(float x) {
    return x;
  }
  template <class T>
  static FUSEJIT_DEVICE float slope(float /*x*/) {
    return 1.0f;
  }
};

struct relu {
  template <class T>
  static FUSEJIT_DEVICE float value(float x) {
    return x <= 0.0f ? 0.0f : x;
  }
  template <class T>
  static FUSEJIT_DEVICE float slope(float x) {
    return x <= 0.0f ? 0.0f : 1.0f;
  }
};

struct silu {
  template <class T>
  static FUSEJIT_DEVICE float value(float x) {
    return x * logistic<T>(x);
  }
  template <class T>
  static FUSEJIT_DEVICE float slope(float x) {
    const float s = logistic<T>(x);
    return s * fmaf(x, 1.0f - s, 1.0f);
  }
};

// max(x, 0) + log(1 + e), with e = exp(-|x|). The hardware's logarithm loses a small e, so this one
// is e times a minimax polynomial, to a relative 4e-8.
struct softplus {
  template <class T>
  static FUSEJIT_DEVICE float value(float x) {
    constexpr float coefficients[] = {0.00536481058f, -0.0300657395f, 0.079204455f,
                                      -0.137537956f,  0.191536516f,   -0.248571634f,
                                      0.33321324f,    -0.499996483f,  1.0f};
    const float e = exponential<T>(-fabsf(x));
    float sum = coefficients[0];
#pragma unroll
    for (int i = 1; i < 9; ++i) sum = fmaf(sum, e, coefficients[i]);
    return fmaf(sum, e, fmaxf(x, 0.0f));
  }
  template <class T>
  static FUSEJIT_DEVICE float slope(float x) {
    return logistic<T>(x);
  }
};

// x (1 + tanh(u)) / 2 is x logistic(2u), which does not cancel for negative x.
struct gelu_tanh {
  template <class T>
  static FUSEJIT_DEVICE float value(float x) {
    return x * gate<T>(x);
  }
  template <class T>
  static FUSEJIT_DEVICE float slope(float x) {
    const float s = gate<T>(x);
    // Long before the cap, s (1 - s) is 0. Without it that could meet an infinity.
    const float inner_slope = fmaf(3.0f * cubic, fminf(x * x, 1e4f), linear);
    return fmaf(x * s * (1.0f - s), inner_slope, s);
  }

 private:
  FUSEJIT_CONSTANT float linear = 1.59576912f;  // 2 sqrt(2 / pi)
  FUSEJIT_CONSTANT float cubic = linear * 0.044715f;

  template <class T>
  static FUSEJIT_DEVICE float gate(float x) {
    return logistic<T>(x * fmaf(cubic, x * x, linear));
  }
};

struct gelu {
  template <class T>
  static FUSEJIT_DEVICE float value(float x) {
    return x * normal_cdf<T>(x);
  }
  template <class T>
  static FUSEJIT_DEVICE float slope(float x) {
    return fmaf(x * 0.39894228f, bell<T>(x), normal_cdf<T>(x));  // The factor is 1 / sqrt(2 pi).
  }

 private:
  template <class T>
  static FUSEJIT_DEVICE float bell(float x) {
    return exponential<T>(-0.5f * x * x);
  }

  // normcdff is too slow to keep up with 16-bit data, and 1 + erf cancels in the tail. The tail is
  // the bell times a minimax polynomial in t, to a relative 2e-6 for |x| up to 14.
  template <class T>
  static FUSEJIT_DEVICE float normal_cdf(float x) {
    if constexpr (sizeof(T) == 4) return normcdff(x);
    constexpr float coefficients[] = {0.0482550375f, -0.163791001f, 0.127913579f, 0.0548940897f,
                                      0.13391687f,   0.149201304f,  0.149611011f};
    const float t = reciprocal<T>(fmaf(0.375f, fabsf(x), 1.0f));
    float sum = coefficients[0];
#pragma unroll
    for (int i = 1; i < 7; ++i) sum = fmaf(sum, t, coefficients[i]);
    const float tail = bell<T>(x) * t * sum;
    return x < 0.0f ? tail : 1.0f - tail;
  }
};

}  // namespace fusejit
