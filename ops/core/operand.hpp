#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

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
    std::int64_t bytes = 1 << size_shift(dtype_);
    bool is_plain = strides_->empty() && data_ != nullptr && (address(0) & (bytes - 1)) == 0;
    for (const std::int64_t size : *shape_)
      is_plain &= !__builtin_mul_overflow(bytes, size, &bytes);
    if (!is_plain || bytes == 0 || bytes >= max_span) [[unlikely]]
      return measure_strided(name);
    end_ = bytes;
    contiguous_ = true;
  }

  /// Gives `add` words that hold all that its checks depend on, apart from overlaps.
  void describe(auto add) const {
    if (!present()) return add(1 << 7);  // No tensor has so many strides.
    const std::size_t rank = shape_->size(), strides = strides_->size();
    const std::uint64_t alignment = std::min(address(0), 8 + address(0) % 8);  // 0 if it is null.
    const auto device = static_cast<std::uint64_t>(device_),
               type = static_cast<std::uint64_t>(dtype_);
    add(device << 32 | type << 24 | alignment << 16 | rank << 8 | strides);
    for (std::size_t dim = 0; dim < rank; ++dim) add((*shape_)[dim]);
    for (std::size_t dim = 0; dim < strides; ++dim) add((*strides_)[dim]);
  }

  auto findings() { return std::tie(first_, end_, contiguous_); }  ///< What measure() sets.

  bool present() const { return shape_ != nullptr; }
  const void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  int device() const { return device_; }
  const Dims& shape() const { return *shape_; }
  ConstTensor tensor() const { return {data_, dtype_, *shape_, *strides_, device_}; }
  bool empty() const { return end_ == 0; }  ///< These two hold once it is measured.
  bool contiguous() const { return contiguous_; }

  /// In elements; 0 for a dimension of size 1, where the given stride means nothing.
  std::int64_t stride(std::size_t dim) const;
  void for_each_stride(auto visit) const {
    std::int64_t inner = 1;
    for (std::size_t dim = shape_->size(); dim-- > 0; inner *= shape()[dim])
      visit(dim, shape()[dim] == 1 ? 0 : strides_->empty() ? inner : (*strides_)[dim]);
  }
  std::int64_t last_stride() const { return contiguous_ ? 1 : stride(shape_->size() - 1); }

  /// Whether `dim` is contiguous, and each line along it starts on a multiple of `elements`
  /// elements, or of 16 bytes if that is less. `elements` is a power of two.
  bool has_aligned_lines(std::size_t dim, int elements) const;

  /// The same for the last dimension, whose size `elements` divides.
  bool has_aligned_rows(int elements) const {
    if (!contiguous_) [[unlikely]]
      return has_aligned_lines(shape_->size() - 1, elements);
    const std::uintptr_t past = address(0) % 16;
    return past == 0 || (past & ((elements << size_shift(dtype_)) - 1)) == 0;
  }

  [[gnu::noinline]] bool has_distinct_elements() const;
  bool spans(std::uintptr_t begin, std::uintptr_t end) const {
    return address(first_) < end && begin < address(end_) && !empty();
  }
  bool spans(const Operand& other) const {
    return other.spans(address(first_), address(end_)) && !empty();
  }
  bool overlaps(const Operand& other) const { return spans(other) && !interleaves_with(other); }

  /// Whether it is `whole`, or one of the equal parts that `whole`'s last dimension can be cut
  /// into.
  [[gnu::noinline]] bool is_part_of(const Operand& whole) const;

 private:
  Operand(const void* data, const Dims* shape, const Dims* strides, DType dtype, int device)
      : data_(data),
        shape_(shape),
        strides_(strides),
        first_(0),
        end_(0),
        device_(device),
        dtype_(dtype),
        contiguous_(shape == nullptr) {}

  /// Far beyond any memory, and small enough that sums over the dimensions cannot overflow.
  static constexpr std::int64_t max_span = std::int64_t{1} << 56;

  std::uintptr_t address(std::int64_t offset) const {
    return reinterpret_cast<std::uintptr_t>(data_) + offset;
  }
  [[gnu::noinline]] void measure_strided(const std::string& name);
  [[gnu::noinline]] bool interleaves_with(const Operand& other) const;

  const void* data_;
  const Dims *shape_, *strides_;
  std::int64_t first_, end_;  ///< The bytes that it spans, counted from `data_`.
  int device_;
  DType dtype_;
  bool contiguous_;
};

}  // namespace fusejit
