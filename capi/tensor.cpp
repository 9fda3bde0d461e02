#include "capi/tensor.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "capi/boundary.hpp"
#include "ops/core/operand.hpp"

namespace fusejit::capi {
namespace {

/// In the order of DType.
constexpr std::array<std::uint8_t, 15> dtype_codes{
    FUSEJIT_DTYPE_FLOAT,    FUSEJIT_DTYPE_FLOAT,    FUSEJIT_DTYPE_BFLOAT, FUSEJIT_DTYPE_FLOAT,
    FUSEJIT_DTYPE_FP8_E4M3, FUSEJIT_DTYPE_FP8_E5M2, FUSEJIT_DTYPE_INT,    FUSEJIT_DTYPE_INT,
    FUSEJIT_DTYPE_INT,      FUSEJIT_DTYPE_INT,      FUSEJIT_DTYPE_UINT,   FUSEJIT_DTYPE_UINT,
    FUSEJIT_DTYPE_UINT,     FUSEJIT_DTYPE_UINT,     FUSEJIT_DTYPE_BOOL};
static_assert(dtype_codes.size() == static_cast<std::size_t>(DType::boolean) + 1);

}  // namespace

fusejit_dtype to_dlpack(DType dtype) {
  return {dtype_codes[static_cast<std::size_t>(dtype)],
          static_cast<std::uint8_t>(8 << size_shift(dtype)), 1};
}

DType from_dlpack(fusejit_dtype dtype) {
  for (std::size_t i = 0; i < dtype_codes.size(); ++i) {
    const auto [code, bits, lanes] = to_dlpack(static_cast<DType>(i));
    if (code == dtype.code && bits == dtype.bits && lanes == dtype.lanes)
      return static_cast<DType>(i);
  }
  reject("fusejit has no type with code {}, {} bits and {} lane(s)", dtype.code, dtype.bits,
         dtype.lanes);
}

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  std::uint64_t inner = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; inner *= shape[dim])
    strides[dim] = static_cast<std::int64_t>(inner);
  return strides;
}

Tensor from_dlpack(const fusejit_tensor* given) {
  fusejit_tensor its;
  std::memcpy(&its, given, sizeof its);  // Its real type may be DLTensor.
  if (its.device_type != FUSEJIT_DEVICE_CUDA && its.device_type != FUSEJIT_DEVICE_CUDA_MANAGED) {
    reject("device_type is {}; it must be 2 for a GPU's memory, or 13 for managed memory",
           its.device_type);
  }
  if (its.device_id < 0) reject("device_id is {}; it must be a GPU's index", its.device_id);
  const auto rank = static_cast<std::size_t>(its.ndim);
  if (rank > Dims::capacity) reject("ndim is {}; it must be 0 to {}", its.ndim, Dims::capacity);
  if (rank > 0) required(its.shape, "shape");

  auto address = reinterpret_cast<std::uintptr_t>(its.data);
  if (address != 0 && __builtin_add_overflow(address, its.byte_offset, &address))
    reject("byte_offset is {}, which leads out of memory", its.byte_offset);
  Tensor tensor{reinterpret_cast<void*>(address), from_dlpack(its.dtype),
                Dims(std::span(its.shape, rank)), Dims(), its.device_id};

  const Dims plain = contiguous_strides(tensor.shape);
  bool is_strided = false;
  for (std::size_t dim = 0; dim < rank; ++dim) {
    if (its.shape[dim] < 0) reject("the shape {} has a negative size", to_text(tensor.shape));
    is_strided |= its.strides != nullptr && its.shape[dim] != 1 && its.strides[dim] != plain[dim];
  }
  if (is_strided && std::ranges::count(tensor.shape, 0) == 0)
    tensor.strides = Dims(std::span(its.strides, rank));
  return tensor;
}

}  // namespace fusejit::capi
