#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>

#include "fusejit/dtype.hpp"
#include "fusejit/error.hpp"

struct CUstream_st;

namespace fusejit {

/// A `cudaStream_t` or `CUstream`. Null is the legacy default stream.
using Stream = CUstream_st*;

/// In place of a device index: the stream's device, or the calling thread's for a default stream.
inline constexpr int current_device = -1;

/// A shape or a list of strides, held inline.
class Dims {
 public:
  static constexpr std::size_t capacity = 8;

  constexpr Dims() = default;

  template <std::integral... Int>
  constexpr Dims(Int... values)
      : values_{static_cast<std::int64_t>(values)...}, size_(sizeof...(Int)) {}

  constexpr explicit Dims(std::span<const std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  constexpr void push_back(std::int64_t value) {
    if (size_ == capacity) {
      throw Error(ErrorKind::invalid_argument,
                  "a tensor has at most " + std::to_string(capacity) + " dimensions");
    }
    values_[size_++] = value;
  }

  constexpr std::size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr std::int64_t operator[](std::size_t i) const { return values_[i]; }
  constexpr std::int64_t& operator[](std::size_t i) { return values_[i]; }
  constexpr std::int64_t back() const { return values_[size_ - 1]; }
  constexpr const std::int64_t* begin() const { return values_.data(); }
  constexpr const std::int64_t* end() const { return values_.data() + size_; }
  constexpr bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, capacity> values_{};
  std::size_t size_ = 0;
};

/// A view of device memory that the caller owns: `Tensor x{pointer, DType::bf16, {rows, 4096}}`.
template <class Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::fp32;
  Dims shape = {};
  Dims strides = {};  ///< In elements. Empty means contiguous, the last dimension innermost.
  int device = current_device;

  operator BasicTensor<const void>() const
    requires std::is_same_v<Void, void>
  {
    return {data, dtype, shape, strides, device};
  }
};

using Tensor = BasicTensor<void>;             ///< What ops write. Converts to ConstTensor.
using ConstTensor = BasicTensor<const void>;  ///< What ops read.

}  // namespace fusejit
