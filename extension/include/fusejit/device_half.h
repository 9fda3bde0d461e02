/// What the device half of a split source starts with.
#include <algorithm>
#include <array>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include <fusejit/aten/accessor.h>
#include <fusejit/aten/narrow.h>

using ulong = unsigned long;

// NVRTC's pow has overloads for an int exponent, which round differently and can give a float.
__device__ inline float fusejit_pow(float x, float y) { return pow(x, y); }
__device__ inline double fusejit_pow(double x, double y) { return pow(x, y); }
template <class X, class Y,
          std::enable_if_t<std::is_arithmetic_v<X> && std::is_arithmetic_v<Y>, int> = 0>
__device__ double fusejit_pow(X x, Y y) {
  return pow(static_cast<double>(x), static_cast<double>(y));
}

// NVRTC's own give an int, and not always 0 or 1.
#define FUSEJIT_PREDICATE(name)                                        \
  __device__ inline bool fusejit_##name(float x) { return name(x); }   \
  __device__ inline bool fusejit_##name(double x) { return name(x); }  \
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0> \
  __device__ bool fusejit_##name(T x) {                                \
    return name(static_cast<double>(x));                               \
  }
FUSEJIT_PREDICATE(isfinite)
FUSEJIT_PREDICATE(isinf)
FUSEJIT_PREDICATE(isnan)
FUSEJIT_PREDICATE(signbit)
#undef FUSEJIT_PREDICATE

// Macros also reach the names that other macros paste together, and those in a library's header.
#define isfinite fusejit_isfinite
#define isinf fusejit_isinf
#define isnan fusejit_isnan
#define pow fusejit_pow
#define signbit fusejit_signbit

namespace std {
using ::isfinite, ::isinf, ::isnan, ::pow, ::signbit;
}
