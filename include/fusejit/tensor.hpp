#pragma once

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

  Dims() {}

  template <std::integral... Int>
    requires(sizeof...(Int) > 0 && sizeof...(Int) <= capacity)
  Dims(Int... values) {
    ((values_[size_++] = static_cast<std::int64_t>(values)), ...);
  }

  explicit Dims(std::span<const std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  void push_back(std::int64_t value) {
    if (size_ == capacity) {
      throw Error(ErrorKind::invalid_argument,
                  "a tensor has at most " + std::to_string(capacity) + " dimensions");
    }
    values_[size_++] = value;
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::int64_t operator[](std::size_t i) const { return values_[i]; }
  std::int64_t& operator[](std::size_t i) { return values_[i]; }
  std::int64_t back() const { return values_[size_ - 1]; }
  const std::int64_t* begin() const { return values_; }
  const std::int64_t* end() const { return values_ + size_; }

  bool operator==(const Dims& other) const {
    bool equal = size_ == other.size_;
    for (std::size_t i = 0; equal && i < size_; ++i) equal = values_[i] == other.values_[i];
    return equal;
  }

 private:
  std::size_t size_ = 0;
  // Clearing the unused tail would cost a call more than checking it does. A union may be copied
  // with parts of it unset.
  union {
    std::int64_t values_[capacity];
  };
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

/// Device memory that an op may scribble on, aligned to 16 bytes. Its contents do not matter,
/// before or after; calls that may run at the same time need one each.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace fusejit
