/// Element types, devices, scalars and TensorOptions.
#ifndef FUSEJIT_ATEN_OPTIONS_H
#define FUSEJIT_ATEN_OPTIONS_H

#include <cstdint>
#include <limits>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>

#include <fusejit/aten/error.h>
#include <fusejit/aten/narrow.h>

/// The name, torch's number for it, the C++ type, the name in Python, and DLPack's type code.
#define FUSEJIT_SCALAR_TYPES(X)                                \
  X(Byte, 0, std::uint8_t, uint8, 1)                           \
  X(Char, 1, std::int8_t, int8, 0)                             \
  X(Short, 2, std::int16_t, int16, 0)                          \
  X(Int, 3, int, int32, 0)                                     \
  X(Long, 4, std::int64_t, int64, 0)                           \
  X(Half, 5, aten::Half, float16, 2)                           \
  X(Float, 6, float, float32, 2)                               \
  X(Double, 7, double, float64, 2)                             \
  X(ComplexFloat, 9, float[2], complex64, 5)                   \
  X(ComplexDouble, 10, double[2], complex128, 5)               \
  X(Bool, 11, bool, bool, 6)                                   \
  X(BFloat16, 15, aten::BFloat16, bfloat16, 4)                 \
  X(Float8_e5m2, 23, aten::Float8_e5m2, float8_e5m2, 12)       \
  X(Float8_e4m3fn, 24, aten::Float8_e4m3fn, float8_e4m3fn, 10) \
  X(UInt16, 27, std::uint16_t, uint16, 1)                      \
  X(UInt32, 28, std::uint32_t, uint32, 1)                      \
  X(UInt64, 29, std::uint64_t, uint64, 1)

namespace fusejit::aten {

using std::make_optional, std::nullopt, std::nullopt_t, std::optional, std::string_view;

#define FUSEJIT_ROW(name, number, ...) name = (number),
enum class ScalarType : std::int8_t { FUSEJIT_SCALAR_TYPES(FUSEJIT_ROW) Undefined = 127 };
#undef FUSEJIT_ROW
using Dtype = ScalarType;

template <class T>
struct CppTypeToScalarType;
template <ScalarType type>
struct ScalarTypeToCppType;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FUSEJIT_ROW(name, number, Type, ...)                                                  \
  inline constexpr ScalarType k##name = ScalarType::name;                                     \
  template <>                                                                                 \
  struct CppTypeToScalarType<Type> : std::integral_constant<ScalarType, ScalarType::name> {}; \
  template <>                                                                                 \
  struct ScalarTypeToCppType<ScalarType::name> {                                              \
    using type = Type;                                                                        \
  };
FUSEJIT_SCALAR_TYPES(FUSEJIT_ROW)
#undef FUSEJIT_ROW
// NOLINTEND(bugprone-macro-parentheses)

inline constexpr ScalarType kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt,
                            kInt64 = kLong, kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble,
                            kU8 = kByte, kI8 = kChar, kI16 = kShort, kI32 = kInt, kI64 = kLong,
                            kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;

const char* toString(ScalarType type);
std::size_t elementSize(ScalarType type);
bool isFloatingType(ScalarType type);
std::ostream& operator<<(std::ostream& out, ScalarType type);

/// What Tensor::dtype() gives.
class TypeMeta {
 public:
  explicit TypeMeta(ScalarType type) : type_(type) {}
  ScalarType toScalarType() const { return type_; }
  std::size_t itemsize() const { return elementSize(type_); }
  std::string_view name() const;

  friend bool operator==(TypeMeta a, TypeMeta b) { return a.type_ == b.type_; }
  friend bool operator!=(TypeMeta a, TypeMeta b) { return a.type_ != b.type_; }
  friend bool operator==(TypeMeta a, ScalarType b) { return a.type_ == b; }
  friend bool operator!=(TypeMeta a, ScalarType b) { return a.type_ != b; }
  friend bool operator==(ScalarType a, TypeMeta b) { return a == b.type_; }
  friend bool operator!=(ScalarType a, TypeMeta b) { return a != b.type_; }
  friend std::ostream& operator<<(std::ostream& out, TypeMeta type) { return out << type.name(); }

 private:
  ScalarType type_;
};

inline ScalarType typeMetaToScalarType(TypeMeta type) { return type.toScalarType(); }

enum class DeviceType : std::int8_t { CPU = 0, CUDA = 1, Meta = 9 };
inline constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA,
                            kMeta = DeviceType::Meta;
using DeviceIndex = std::int8_t;
std::ostream& operator<<(std::ostream& out, DeviceType type);

class Device {
 public:
  Device(DeviceType type, DeviceIndex index = -1) : type_(type), index_(index) {}
  Device(const std::string& name);

  DeviceType type() const { return type_; }
  DeviceIndex index() const { return index_; }
  bool has_index() const { return index_ != -1; }
  bool is_cuda() const { return type_ == kCUDA; }
  bool is_cpu() const { return type_ == kCPU; }
  std::string str() const;

  bool operator==(const Device& other) const {
    return type_ == other.type_ && index_ == other.index_;
  }
  bool operator!=(const Device& other) const { return !(*this == other); }

 private:
  DeviceType type_;
  DeviceIndex index_;
};

inline std::ostream& operator<<(std::ostream& out, const Device& device) {
  return out << device.str();
}

enum class MemoryFormat : std::int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
enum class Layout : std::int8_t { Strided };
inline constexpr Layout kStrided = Layout::Strided;

/// A number that remembers whether it is a bool, an integer or a real.
class Scalar {
 public:
  Scalar() = default;
  Scalar(bool value) : kind_(kBool), integer_(value ? 1 : 0) {}
  Scalar(double value) : kind_(kDouble), real_(value) {}
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  Scalar(T value) : integer_(static_cast<std::int64_t>(value)) {
    if (std::is_unsigned_v<T> && integer_ < 0) kind_ = kUInt64;
  }
  template <int exponent_bits, int mantissa_bits>
  Scalar(narrow::Float<exponent_bits, mantissa_bits> value) : Scalar(static_cast<float>(value)) {}

  ScalarType type() const { return kind_; }
  bool isFloatingPoint() const { return kind_ == kDouble; }

  /// Throws if the value is beyond T's range.
  template <class T>
  T to() const {
    using Limits = std::numeric_limits<T>;
    if constexpr (!std::is_same_v<T, bool>) {
      check_range(static_cast<double>(Limits::lowest()), static_cast<double>(Limits::max()),
                  CppTypeToScalarType<T>::value);
    }
    if (kind_ == kUInt64) return static_cast<T>(static_cast<std::uint64_t>(integer_));
    return isFloatingPoint() ? static_cast<T>(real_) : static_cast<T>(integer_);
  }
  bool toBool() const { return isFloatingPoint() ? real_ != 0 : integer_ != 0; }
  int toInt() const;
  std::int64_t toLong() const;
  float toFloat() const;
  double toDouble() const;

 private:
  void check_range(double lowest, double highest, ScalarType type) const;

  ScalarType kind_ = kLong;
  std::int64_t integer_ = 0;
  double real_ = 0;
};

class TensorOptions {
 public:
  TensorOptions() = default;
  TensorOptions(ScalarType type) : dtype_(type) {}
  TensorOptions(TypeMeta type) : dtype_(type.toScalarType()) {}
  TensorOptions(Device device) : device_(device) {}
  TensorOptions(DeviceType type) : device_(type) {}
  /// A template, so that a literal 0 is not taken for a name.
  template <class Char, std::enable_if_t<std::is_same_v<Char, char>, int> = 0>
  TensorOptions(const Char* device) : device_(device) {}
  TensorOptions(MemoryFormat format) : memory_format_(format) {}

  [[nodiscard]] TensorOptions dtype(optional<ScalarType> type) const;
  [[nodiscard]] TensorOptions dtype(TypeMeta type) const { return dtype(type.toScalarType()); }
  [[nodiscard]] TensorOptions device(Device device) const;
  [[nodiscard]] TensorOptions device(const char* name) const { return device(Device(name)); }
  [[nodiscard]] TensorOptions device(DeviceType type, DeviceIndex index) const {
    return device(Device(type, index));
  }
  [[nodiscard]] TensorOptions layout(Layout) const { return *this; }
  [[nodiscard]] TensorOptions requires_grad(bool wanted) const;
  [[nodiscard]] TensorOptions pinned_memory(bool wanted) const;
  [[nodiscard]] TensorOptions memory_format(MemoryFormat format) const;

  TypeMeta dtype() const;
  Device device() const;
  bool requires_grad() const { return requires_grad_; }
  bool pinned_memory() const { return pinned_; }
  optional<ScalarType> given_dtype() const { return dtype_; }
  optional<Device> device_opt() const { return device_; }
  optional<MemoryFormat> memory_format_opt() const { return memory_format_; }

 private:
  optional<ScalarType> dtype_;
  optional<Device> device_;
  optional<MemoryFormat> memory_format_;
  bool requires_grad_ = false;
  bool pinned_ = false;
};

std::ostream& operator<<(std::ostream& out, const TensorOptions& options);

inline TensorOptions dtype(ScalarType type) { return type; }
inline TensorOptions dtype(TypeMeta type) { return type; }
template <class T>
TensorOptions dtype() {
  return CppTypeToScalarType<T>::value;
}
inline TensorOptions device(Device device) { return device; }
inline TensorOptions requires_grad(bool wanted = true) {
  return TensorOptions().requires_grad(wanted);
}

}  // namespace fusejit::aten

#endif
