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
#include <limits>
#include <utility>

using ulong = unsigned long;

/// The parameter of what is left of a constructor that only the host may call.
template <int>
struct fusejit_host_only;

namespace std {
template <class T>
__device__ constexpr T min(initializer_list<T> values) {
  T least = *values.begin();
  for (const T& value : values) least = value < least ? value : least;
  return least;
}

template <class T>
__device__ constexpr T max(initializer_list<T> values) {
  T most = *values.begin();
  for (const T& value : values) most = most < value ? value : most;
  return most;
}

template <size_t bytes, size_t alignment = 16>
struct aligned_storage {
  struct type {
    alignas(alignment) unsigned char data[bytes];
  };
};
template <size_t bytes, size_t alignment = 16>
using aligned_storage_t = typename aligned_storage<bytes, alignment>::type;
}  // namespace std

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
