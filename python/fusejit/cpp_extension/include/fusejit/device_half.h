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

using fusejit_uint64_t = unsigned long;

// NVRTC's pow has overloads for an int exponent, which round differently and can give a float.
__device__ inline float fusejit_pow(float x, float y) { return pow(x, y); }
__device__ inline double fusejit_pow(double x, double y) { return pow(x, y); }
template <class X, class Y,
          std::enable_if_t<std::is_arithmetic_v<X> && std::is_arithmetic_v<Y>, int> = 0>
__device__ double fusejit_pow(X x, Y y) {
  return pow(static_cast<double>(x), static_cast<double>(y));
}

namespace std {
using ::fusejit_int64_t, ::fusejit_pow, ::fusejit_uint64_t;
}
