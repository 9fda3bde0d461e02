/// The part of the DLPack 1.x binary interface that the package and its extensions read.
/// Distributions package its header only in versions that lack the exchange API.
#pragma once

#include <cstdint>

namespace fusejit::python::dlpack {

inline constexpr std::uint32_t major_version = 1;

enum class DeviceType : std::int32_t { cpu = 1, cuda = 2, cuda_managed = 13 };

enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  floating = 2,
  opaque = 3,
  bfloat = 4,
  boolean = 6,
  fp8_e4m3 = 10,
  fp8_e5m2 = 12,
};

struct Type {
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  bool operator==(const Type& other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
};

struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device;
  std::int32_t rank;
  Type type;
  const std::int64_t* shape;
  const std::int64_t* strides;  ///< Null means contiguous.
  std::uint64_t byte_offset;
};

/// What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with its Tensor.
struct VersionedTensor {
  static constexpr std::uint64_t read_only = 1, is_copy = 2;

  std::uint32_t major, minor;
  void* owner;
  void* deleter;
  std::uint64_t flags;
  Tensor tensor;
};

/// What the capsule `__dlpack_c_exchange_api__` holds. Its functions return 0, or else set a Python
/// error.
struct ExchangeApi {
  std::uint32_t major, minor;
  const ExchangeApi* older;
  void* owning_functions[3];
  int (*borrow)(void* object, Tensor* out);  ///< May be null.
  int (*current_stream)(DeviceType type, std::int32_t device, void** out);
};

}  // namespace fusejit::python::dlpack
