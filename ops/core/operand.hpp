#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "fusejit/tensor.hpp"

namespace fusejit {

/// The log2 of a type's size. The constant has a hexadecimal digit for each, the first lowest.
constexpr int size_shift(DType dtype) {
  return static_cast<int>(0x0'3210'3210'00'3112 >> 4 * static_cast<int>(dtype) & 3);
}

constexpr auto divide_up(std::integral auto count, std::integral auto by) {
  return (count + by - 1) / by;
}

/// "[2, 3]".
std::string to_text(const Dims& dims);

/// A tensor argument, and where it lies in memory. It refers to the tensor that it was made from.
class Operand {
 public:
  Operand() {}  // NOLINT: a call has room for many, and sets only those that it uses.

  /// An absent operand is empty, aligned and on no device.
  Operand(std::nullopt_t /*absent*/) : Operand(nullptr, nullptr, nullptr, {}, current_device) {}
  template <class Void>
  Operand(const BasicTensor<Void>& its)
      : Operand(its.data, &its.shape, &its.strides, its.dtype, its.device) {}
  template <class Void>
  Operand(const std::optional<BasicTensor<Void>>& its)
      : Operand(its ? Operand(*its) : Operand(std::nullopt)) {}

  /// Finds the addresses that it spans. Throws unless its strides and pointer are well-formed.
  void measure(const std::string& name) {
    const auto address = reinterpret_cast<std::uintptr_t>(data_);
    std::int64_t bytes = 1 << size_shift(dtype_);
    bool is_plain = strides_->empty() && address != 0 && (address & (bytes - 1)) == 0;
    for (const std::int64_t size : *shape_)
      is_plain &= !__builtin_mul_overflow(bytes, size, &bytes);
    if (!is_plain || bytes == 0 || bytes >= max_span) [[unlikely]]
      return measure_strided(name);
    begin_ = address;
    end_ = address + bytes;
    contiguous_ = true;
  }

  bool present() const { return shape_ != nullptr; }
  const void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  int device() const { return device_; }
  const Dims& shape() const { return *shape_; }
  ConstTensor tensor() const { return {data_, dtype_, *shape_, *strides_, device_}; }
  bool empty() const { return begin_ == end_; }  ///< These two hold once it is measured.
  bool contiguous() const { return contiguous_; }

  /// In elements; 0 for a dimension of size 1, where the given stride means nothing.
  std::int64_t stride(std::size_t dim) const;
  std::int64_t last_stride() const { return contiguous_ ? 1 : stride(shape_->size() - 1); }

  /// Whether `dim` is contiguous, and each line along it starts on a multiple of `elements`
  /// elements, or of 16 bytes if that is less. `elements` is a power of two.
  bool has_aligned_lines(std::size_t dim, int elements) const;

  /// The same for the last dimension, whose size `elements` divides.
  bool has_aligned_rows(int elements) const {
    if (!contiguous_) [[unlikely]]
      return has_aligned_lines(shape_->size() - 1, elements);
    const auto mask = static_cast<std::uintptr_t>(std::min(elements << size_shift(dtype_), 16) - 1);
    return (reinterpret_cast<std::uintptr_t>(data_) & mask) == 0;
  }

  [[gnu::noinline]] bool has_distinct_elements() const;
  bool spans(std::uintptr_t begin, std::uintptr_t end) const {
    return begin_ < end && begin < end_;
  }
  bool overlaps(const Operand& other) const {
    return spans(other.begin_, other.end_) && !interleaves_with(other);
  }

  /// Whether it is `whole`, or one of the equal parts that `whole`'s last dimension can be cut
  /// into.
  [[gnu::noinline]] bool is_part_of(const Operand& whole) const;

 private:
  Operand(const void* data, const Dims* shape, const Dims* strides, DType dtype, int device)
      : data_(data),
        shape_(shape),
        strides_(strides),
        begin_(0),
        end_(0),
        device_(device),
        dtype_(dtype),
        contiguous_(shape == nullptr) {}

  /// Far beyond any memory, and small enough that sums over the dimensions cannot overflow.
  static constexpr std::int64_t max_span = std::int64_t{1} << 56;

  [[gnu::noinline]] void measure_strided(const std::string& name);
  [[gnu::noinline]] bool interleaves_with(const Operand& other) const;

  const void* data_;
  const Dims *shape_, *strides_;
  std::uintptr_t begin_, end_;
  int device_;
  DType dtype_;
  bool contiguous_;
};

}  // namespace fusejit
