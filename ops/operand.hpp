/// The checks that every op makes of its tensors. Their messages name the op and the argument.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "fusejit/tensor.hpp"

namespace fusejit {

std::string to_text(const Dims& dims);

/// Throws unless `dtype` is one that built-in ops store: fp32, fp16 or bf16.
void check_storage_type(const char* op, const char* name, DType dtype);

/// A tensor argument that has been found well-formed: a storage type, a valid shape, strides that
/// do not overflow, and an aligned pointer. It refers to the tensor that it was made from.
class Operand {
 public:
  template <class Void>
  Operand(const char* op, const char* name, const BasicTensor<Void>& tensor)
      : Operand(op, name, tensor.data, tensor.dtype, tensor.shape, tensor.strides, tensor.device) {}

  const void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  const Dims& shape() const { return shape_; }
  bool empty() const { return begin_ == end_; }

  /// In elements; 0 for a dimension of size 1, where the given stride means nothing.
  std::int64_t stride(std::size_t dim) const { return strides_[dim]; }

  /// Whether the last dimension is contiguous and every row starts on a multiple of `elements`
  /// elements, or of 16 bytes if that is less. `elements` is a power of two.
  bool has_aligned_rows(int elements) const;

  void expect_dtype(DType dtype) const;
  void expect_shape(const Dims& shape) const;

  /// For an output: no two of its elements may share memory.
  void expect_distinct_elements() const;

  /// For an output: it may share no memory with `input`.
  void expect_apart_from(const Operand& input) const;

  /// For an output that may also be exactly `input`, to work in place.
  void expect_same_or_apart_from(const Operand& input) const;

  /// The device that the operands are on, or current_device if none says. Null ones are skipped.
  static int common_device(std::initializer_list<const Operand*> operands);

 private:
  Operand(const char* op, const char* name, const void* data, DType dtype, const Dims& shape,
          const Dims& strides, int device);

  bool interleaves_with(const Operand& other, std::int64_t period) const;

  const char* op_;
  const char* name_;
  const void* data_;
  DType dtype_;
  std::int64_t element_bytes_;
  const Dims& shape_;
  std::array<std::int64_t, Dims::capacity> strides_;
  int device_;
  std::uintptr_t begin_ = 0, end_ = 0;  ///< The addresses that it spans.
};

}  // namespace fusejit
