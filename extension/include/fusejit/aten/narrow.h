/// Half, BFloat16 and the fp8 types, with torch's rounding and its rules of promotion.
#ifndef FUSEJIT_ATEN_NARROW_H
#define FUSEJIT_ATEN_NARROW_H

#include <cstdint>
#include <limits>
#include <type_traits>

#include <fusejit/aten/macros.h>

struct __half;
struct __nv_bfloat16;

namespace fusejit::narrow {

template <class To, class From>
C10_HOST_DEVICE inline To same_bits(From value) {
  union {
    From from;
    To to;
  } both{value};
  return both.to;
}

/// A floating-point format. The one with 4 exponent bits has no infinity, and one NaN of each sign.
template <int exponent_bits, int mantissa_bits>
struct Format {
  static constexpr int bias = (1 << (exponent_bits - 1)) - 1;
  static constexpr int dropped = 23 - mantissa_bits;
  static constexpr bool has_infinity = exponent_bits != 4;
  static constexpr unsigned sign = 1U << (exponent_bits + mantissa_bits);
  static constexpr unsigned unit = 1U << mantissa_bits;  ///< One step of the exponent.
  static constexpr unsigned overflow = has_infinity ? sign - unit : sign - 1;
  static constexpr unsigned nan = sign == 0x80 ? 0x7f : overflow + unit / 2;

  C10_HOST_DEVICE static float power_of_two(int exponent) {
    return same_bits<float>(static_cast<unsigned>(exponent + 127) << 23);
  }

  C10_HOST_DEVICE static unsigned encode(float value) {
#ifdef __CUDA_ARCH__
    if constexpr (mantissa_bits == 10 || (mantissa_bits == 7 && __CUDA_ARCH__ >= 800)) {
      unsigned short converted;
      if constexpr (mantissa_bits == 10) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(converted) : "f"(value));
      } else {
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(converted) : "f"(value));
      }
      return converted;
    }
#endif
    const unsigned magnitude = same_bits<unsigned>(value) & 0x7fffffff;
    const unsigned negative = same_bits<unsigned>(value) >> 31 != 0 ? sign : 0;
    if (magnitude > 0x7f800000) return exponent_bits == 8 ? nan : nan | negative;
    if (exponent_bits < 8 && magnitude < (128U - bias) << 23) {
      // Adding this leaves a subnormal's bits, rounded, at the end of the sum's mantissa.
      const float shifter = power_of_two(1 - bias + dropped);
      return negative | (same_bits<unsigned>(same_bits<float>(magnitude) + shifter) -
                         same_bits<unsigned>(shifter));
    }
    const unsigned to_even = (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    const unsigned rounded = (magnitude - ((127U - bias) << 23) + to_even) >> dropped;
    const unsigned most = !has_infinity && FUSEJIT_E4M3_SATURATES ? overflow - 1 : overflow;
    return negative | (rounded < most ? rounded : most);
  }

  C10_HOST_DEVICE static float decode(unsigned bits) {
    if constexpr (exponent_bits == 8) return same_bits<float>(bits << 16);
#ifdef __CUDA_ARCH__
    if constexpr (mantissa_bits == 10) {
      float converted;
      asm("cvt.f32.f16 %0, %1;" : "=f"(converted) : "h"(static_cast<unsigned short>(bits)));
      return converted;
    }
#endif
    const unsigned magnitude = bits & (sign - 1);
    unsigned wide = (magnitude << dropped) + ((127U - bias) << 23);
    if (magnitude >= overflow) wide |= 0x7f800000;
    if (magnitude < unit) {
      const float step = power_of_two(1 - bias - mantissa_bits);
      wide = same_bits<unsigned>(static_cast<float>(magnitude) * step);
    }
    return same_bits<float>(wide | ((bits & sign) != 0 ? 0x80000000 : 0));
  }
};

struct NoCudaType;

template <int exponent_bits, int mantissa_bits>
struct Float {
 private:
  using Coding = Format<exponent_bits, mantissa_bits>;
  using Bits = std::conditional_t<(mantissa_bits > 3), std::uint16_t, std::uint8_t>;
  using Cuda =
      std::conditional_t<(mantissa_bits > 7), __half,
                         std::conditional_t<mantissa_bits == 7, __nv_bfloat16, NoCudaType>>;
  using Implicit = std::conditional_t<mantissa_bits == 10, __half, NoCudaType>;
  using Explicit = std::conditional_t<mantissa_bits == 7, __nv_bfloat16, NoCudaType*>;

 public:
  Bits x;

  struct from_bits_t {};
  C10_HOST_DEVICE static constexpr from_bits_t from_bits() { return {}; }

  Float() = default;
  C10_HOST_DEVICE constexpr Float(Bits bits, from_bits_t) : x(bits) {}
  C10_HOST_DEVICE Float(float value) : x(static_cast<Bits>(Coding::encode(value))) {}
  C10_HOST_DEVICE Float(const Cuda& value) : x(*reinterpret_cast<const Bits*>(&value)) {}
  C10_HOST_DEVICE operator float() const { return Coding::decode(x); }
  C10_HOST_DEVICE operator Implicit() const { return *reinterpret_cast<const Implicit*>(&x); }
  C10_HOST_DEVICE explicit operator Explicit() const {
    return *reinterpret_cast<const Explicit*>(&x);
  }

  friend C10_HOST_DEVICE Float operator-(const Float& a) { return -static_cast<float>(a); }

  // With a float or a double the result has that type. An integer is first rounded to this one.
  // NOLINTBEGIN(bugprone-macro-parentheses)
#define FUSEJIT_MIXED(op, Result, Other, Wide)                                                    \
  friend C10_HOST_DEVICE Result operator op(Float a, Other b) {                                   \
    return static_cast<Wide>(static_cast<float>(a)) op static_cast<Wide>(static_cast<Result>(b)); \
  }                                                                                               \
  friend C10_HOST_DEVICE Result operator op(Other a, Float b) {                                   \
    return static_cast<Wide>(static_cast<Result>(a)) op static_cast<Wide>(static_cast<float>(b)); \
  }
#define FUSEJIT_ARITHMETIC(op, assign)                                                             \
  friend C10_HOST_DEVICE Float operator op(const Float& a, const Float& b) {                       \
    return static_cast<float>(a) op static_cast<float>(b);                                         \
  }                                                                                                \
  friend C10_HOST_DEVICE Float& operator assign(Float & a, const Float & b) { return a = a op b; } \
  friend C10_HOST_DEVICE float& operator assign(float& a, const Float & b) {                       \
    return a assign static_cast<float>(b);                                                         \
  }                                                                                                \
  FUSEJIT_MIXED(op, float, float, float)                                                           \
  FUSEJIT_MIXED(op, double, double, double)                                                        \
  FUSEJIT_MIXED(op, Float, int, float)                                                             \
  FUSEJIT_MIXED(op, Float, std::int64_t, float)
  FUSEJIT_ARITHMETIC(+, +=)
  FUSEJIT_ARITHMETIC(-, -=)
  FUSEJIT_ARITHMETIC(*, *=)
  FUSEJIT_ARITHMETIC(/, /=)
#undef FUSEJIT_ARITHMETIC
#undef FUSEJIT_MIXED
  // NOLINTEND(bugprone-macro-parentheses)
};

#ifdef __CUDACC__
template <int exponent_bits, int mantissa_bits>
__device__ inline Float<exponent_bits, mantissa_bits> __ldg(
    const Float<exponent_bits, mantissa_bits>* address) {
  return {::__ldg(&address->x), {}};
}
#endif

}  // namespace fusejit::narrow

namespace fusejit::aten {
using Half = narrow::Float<5, 10>;
using BFloat16 = narrow::Float<8, 7>;
using Float8_e4m3fn = narrow::Float<4, 3>;
using Float8_e5m2 = narrow::Float<5, 2>;

template <class T>
struct OpMathType {
  using type = T;
};
template <int exponent_bits, int mantissa_bits>
struct OpMathType<narrow::Float<exponent_bits, mantissa_bits>> {
  using type = float;
};
template <class T>
using opmath_type = typename OpMathType<T>::type;

/// What sums are kept in.
template <class T, bool is_cuda>
using acc_type =
    std::conditional_t<std::is_integral_v<T>,
                       std::conditional_t<std::is_same_v<T, bool>, bool, std::int64_t>,
                       std::conditional_t<std::is_same_v<T, float> && !is_cuda, double,
                                          std::conditional_t<std::is_class_v<T>, float, T>>>;
}  // namespace fusejit::aten

namespace std {

template <int exponent_bits, int mantissa_bits>
class numeric_limits<fusejit::narrow::Float<exponent_bits, mantissa_bits>> {
  using Format = fusejit::narrow::Format<exponent_bits, mantissa_bits>;
  using T = fusejit::narrow::Float<exponent_bits, mantissa_bits>;
  C10_HOST_DEVICE static constexpr T of(unsigned bits) {
    return {static_cast<decltype(T::x)>(bits), {}};
  }

 public:
  static constexpr bool is_specialized = true, is_signed = true, is_integer = false;
  static constexpr bool has_infinity = Format::has_infinity, has_quiet_NaN = true;
  static constexpr int digits = mantissa_bits + 1;
  C10_HOST_DEVICE static constexpr T min() { return of(Format::unit); }
  C10_HOST_DEVICE static constexpr T max() { return of(Format::overflow - 1); }
  C10_HOST_DEVICE static constexpr T lowest() { return of(Format::sign | (Format::overflow - 1)); }
  C10_HOST_DEVICE static constexpr T epsilon() {
    return of((Format::bias - mantissa_bits) * Format::unit);
  }
  C10_HOST_DEVICE static constexpr T denorm_min() { return of(1); }
  C10_HOST_DEVICE static constexpr T quiet_NaN() { return of(Format::nan); }
  C10_HOST_DEVICE static constexpr T infinity() {
    static_assert(Format::has_infinity);
    return of(Format::overflow);
  }
};

}  // namespace std

#endif
