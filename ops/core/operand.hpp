/// The checks that every op makes of its tensors. Their messages name the op and the argument.
///
/// They run on every call, so the common case of contiguous, separate tensors is decided inline,
/// and the rest in operand.cpp.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "fusejit/tensor.hpp"

namespace fusejit {

/// Throws unless `dtype` is one that built-in ops store: fp32, fp16 or bf16.
void check_storage_type(const char* op, const char* name, DType dtype);

/// The log2 of the size of a type that ops take.
constexpr int size_shift(DType dtype) {
  return dtype == DType::fp32 || dtype == DType::int32 ? 2 : dtype == DType::fp8_e4m3 ? 0 : 1;
}

/// "[2, 3]".
std::string to_text(const Dims& dims);

inline std::optional<DType> dtype_of(const std::optional<ConstTensor>& tensor) {
  return tensor ? std::optional(tensor->dtype) : std::nullopt;
}

/// The product of all dimensions but the last. Throws for a shape that no tensor can have.
std::int64_t count_rows(const char* op, const Dims& shape);

/// A tensor argument that has been found well-formed: a storage type, a valid shape, strides that
/// do not overflow, and an aligned pointer. It refers to the tensor that it was made from.
class Operand {
 public:
  template <class Void>
  Operand(const char* op, const char* name, const BasicTensor<Void>& tensor)
      : op_(op), name_(name) {
    adopt(tensor);
  }

  struct MayBeFp8 {};
  Operand(const char* op, const char* name, const Tensor& tensor, MayBeFp8 /*tag*/)
      : op_(op), name_(name) {
    adopt(tensor, tensor.dtype == DType::fp8_e4m3);
  }

  /// An absent operand is empty, aligned and on no device.
  template <class Void>
  Operand(const char* op, const char* name, const std::optional<BasicTensor<Void>>& tensor)
      : op_(op), name_(name) {
    if (tensor) adopt(*tensor);
  }

  struct Indices {};
  Operand(const char* op, const char* name, const std::optional<ConstTensor>& tensor,
          Indices /*tag*/)
      : op_(op), name_(name) {
    if (!tensor) return;
    dtype_ = tensor->dtype;
    if (dtype_ != DType::int32) reject_dtype(DType::int32);
    adopt(*tensor, true);
  }

  /// The first `needed` bytes of a workspace, which must have that many and be aligned.
  Operand(const char* op, const Workspace& workspace, std::size_t needed);

  const char* name() const { return name_; }
  DType dtype() const { return dtype_; }
  const void* data() const { return data_; }
  const Dims& shape() const { return *shape_; }
  bool present() const { return shape_ != nullptr; }
  bool empty() const { return begin_ == end_; }
  bool contiguous() const { return contiguous_; }

  /// In elements; 0 for a dimension of size 1, where the given stride means nothing.
  std::int64_t stride(std::size_t dim) const;
  std::int64_t last_stride() const {
    if (contiguous_) [[likely]]
      return 1;
    return stride(shape_->size() - 1);
  }

  /// Whether the last dimension is contiguous and every row starts on a multiple of `elements`
  /// elements, or of 16 bytes if that is less. `elements` is a power of two that divides the width.
  bool has_aligned_rows(int elements) const {
    const auto mask = static_cast<std::uintptr_t>(std::min(elements << size_shift(dtype_), 16) - 1);
    if (!contiguous_ && !has_aligned_strides(mask)) [[unlikely]]
      return false;
    return (reinterpret_cast<std::uintptr_t>(data_) & mask) == 0;
  }

  void expect_shape(const Dims& shape) const {
    if (shape_ != nullptr && *shape_ != shape) reject_shape(shape);
  }

  void expect_like(DType dtype, const Dims& shape) const {
    if (shape_ != nullptr && dtype_ != dtype) reject_dtype(dtype);
    expect_shape(shape);
  }

  /// For an output: no two of its elements may share memory.
  void expect_distinct_elements() const {
    if (!contiguous_) [[unlikely]]
      check_distinct_elements();
  }

  /// For an output: it may share no memory with `input`.
  void expect_apart_from(const Operand& input) const {
    if (begin_ < input.end_ && input.begin_ < end_) [[unlikely]]
      check_interleaved_with(input);
  }

  /// For an output with distinct elements that may be exactly one of `inputs`, to work in place,
  /// and must otherwise be apart from them.
  template <class... Inputs>
  void expect_writable_over(const Inputs&... inputs) const {
    if (empty()) return;
    expect_distinct_elements();
    for (const Operand* input : {&inputs...}) {
      if (data_ != input->data_ || !has_layout_of(*input)) [[likely]]
        expect_apart_from(*input);
    }
  }

  /// The device that the operands are on, or current_device if none says.
  template <class... Rest>
  static int common_device(const Operand& first, const Rest&... rest) {
    const Operand* placed = &first;
    for (const Operand* other : {&rest...}) {
      if (placed->device_ == current_device) placed = other;
      if (other->device_ != placed->device_ && other->device_ != current_device) {
        placed->reject_device_of(*other);
      }
    }
    return placed->device_;
  }

 private:
  /// Far beyond any memory, and small enough that sums over the dimensions cannot overflow.
  static constexpr std::int64_t max_span = std::int64_t{1} << 56;

  template <class Void>
  void adopt(const BasicTensor<Void>& tensor, bool has_allowed_type = false) {
    if (tensor.dtype > DType::bf16 && !has_allowed_type) [[unlikely]]
      check_storage_type(op_, name_, tensor.dtype);
    data_ = tensor.data;
    shape_ = &tensor.shape;
    strides_ = &tensor.strides;
    device_ = tensor.device;
    dtype_ = tensor.dtype;

    const std::size_t rank = tensor.shape.size();
    bool plain = rank > 0;
    std::int64_t count = 1;
    for (const std::int64_t size : tensor.shape)
      plain &= !__builtin_mul_overflow(count, size, &count) && size > 0;
    if (plain && !tensor.strides.empty()) plain = spells_contiguous_strides();
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
    if (plain && count < max_span && address != 0 && address % (1U << size_shift(dtype_)) == 0)
        [[likely]] {
      begin_ = address;
      end_ = address + static_cast<std::uintptr_t>(count << size_shift(dtype_));
    } else {
      examine();
    }
  }

  bool spells_contiguous_strides() const {
    bool dense = strides_->size() == shape_->size();
    std::int64_t inner = 1;
    for (std::size_t dim = shape_->size(); dense && dim-- > 0; inner *= shape()[dim]) {
      dense = shape()[dim] == 1 || (*strides_)[dim] == inner;
    }
    return dense;
  }

  void examine();
  bool has_aligned_strides(std::uintptr_t mask) const;
  bool has_layout_of(const Operand& other) const;
  bool interleaves_with(const Operand& other, std::int64_t period) const;
  void check_distinct_elements() const;
  void check_interleaved_with(const Operand& input) const;
  [[noreturn]] void reject_dtype(DType wanted) const;
  [[noreturn]] void reject_shape(const Dims& wanted) const;
  [[noreturn]] void reject_device_of(const Operand& other) const;

  const char* op_;
  const char* name_;
  const void* data_ = nullptr;
  const Dims* shape_ = nullptr;
  const Dims* strides_ = nullptr;
  std::uintptr_t begin_ = 0, end_ = 0;  ///< The addresses that it spans.
  int device_ = current_device;
  DType dtype_ = DType::fp32;
  bool contiguous_ = true;
};

}  // namespace fusejit
