/// What the device half of a split source starts with.
#include <algorithm>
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

// GCC's, which sources use in constants.
#define FUSEJIT_BIT_COUNTS(suffix, Bits)                              \
  __device__ constexpr int fusejit_popcount##suffix(Bits x) {         \
    if (!__builtin_is_constant_evaluated()) return __popc##suffix(x); \
    int count = 0;                                                    \
    for (; x != 0; x &= x - 1) ++count;                               \
    return count;                                                     \
  }                                                                   \
  __device__ constexpr int fusejit_ctz##suffix(Bits x) {              \
    return fusejit_popcount##suffix(~x & (x - 1));                    \
  }                                                                   \
  __device__ constexpr int fusejit_clz##suffix(Bits x) {              \
    if (!__builtin_is_constant_evaluated()) return __clz##suffix(x);  \
    int count = 8 * sizeof x;                                         \
    for (; x != 0; x >>= 1) --count;                                  \
    return count;                                                     \
  }
FUSEJIT_BIT_COUNTS(, unsigned)
FUSEJIT_BIT_COUNTS(ll, unsigned long long)
#undef FUSEJIT_BIT_COUNTS
#define __builtin_clz fusejit_clz
#define __builtin_clzll fusejit_clzll
#define __builtin_ctz fusejit_ctz
#define __builtin_ctzll fusejit_ctzll
#define __builtin_popcount fusejit_popcount
#define __builtin_popcountll fusejit_popcountll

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
