#include "ops/core/operand.hpp"

#include <cstdlib>
#include <vector>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {

std::string to_text(const Dims& dims) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : dims) sizes.push_back(std::to_string(size));
  return '[' + join(sizes, ", ") + ']';
}

void check_storage_type(const char* op, const char* name, DType dtype) {
  if (dtype != DType::fp32 && dtype != DType::fp16 && dtype != DType::bf16) {
    reject("{}: {} is {}; it must be fp32, fp16 or bf16", op, name, name_of(dtype));
  }
}

std::int64_t count_rows(const char* op, const Dims& shape) {
  std::int64_t rows = 1;
  bool valid = !shape.empty() && shape.back() >= 0;
  for (std::size_t dim = 0; valid && dim + 1 < shape.size(); ++dim) {
    valid = shape[dim] >= 0 && !__builtin_mul_overflow(rows, shape[dim], &rows);
  }
  if (!valid) reject("{}: no tensor in memory has the shape {}", op, to_text(shape));
  return rows;
}

Operand::Operand(const char* op, const Workspace& workspace, std::size_t needed)
    : op_(op), name_("the workspace") {
  if (needed == 0) return;
  data_ = workspace.data;
  begin_ = reinterpret_cast<std::uintptr_t>(data_);
  end_ = begin_ + needed;
  if (workspace.bytes < needed || begin_ == 0 || begin_ % 16 != 0) {
    reject("{}: the workspace is {} bytes at {}; it must be {} bytes, aligned to 16", op,
           workspace.bytes, static_cast<const void*>(workspace.data), needed);
  }
}

/// For a tensor that is strided, empty or malformed.
void Operand::examine() {
  const Dims& shape = *shape_;
  const Dims& strides = *strides_;
  if (shape.empty()) reject("{}: {} has no dimensions; it needs at least one", op_, name_);
  if (!strides.empty() && strides.size() != shape.size()) {
    reject("{}: {} has shape {} but strides {}; give one stride per dimension, or none", op_, name_,
           to_text(shape), to_text(strides));
  }

  const auto product_fits = [](std::int64_t a, std::int64_t b, std::int64_t& product) {
    return !__builtin_mul_overflow(a, b, &product) && product < max_span && product > -max_span;
  };
  std::int64_t count = 1, lowest = 0, highest = 0;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    std::int64_t reach = 0;
    if (shape[dim] < 0 || !product_fits(shape[dim] - 1, stride(dim), reach) ||
        !product_fits(count, shape[dim], count)) {
      reject("{}: {} has shape {} and strides {}; no tensor in memory can", op_, name_,
             to_text(shape), to_text(strides));
    }
    (reach < 0 ? lowest : highest) += reach;
  }
  if (count == 0) return;

  const auto address = reinterpret_cast<std::uintptr_t>(data_);
  if (address == 0) reject("{}: {} has shape {} but a null pointer", op_, name_, to_text(shape));
  if (address % (1U << size_shift(dtype_)) != 0) {
    reject("{}: {} is at {}, which is not a multiple of its element size", op_, name_, data_);
  }
  contiguous_ = false;
  begin_ = address + static_cast<std::uintptr_t>(lowest << size_shift(dtype_));
  end_ = address + static_cast<std::uintptr_t>((highest + 1) << size_shift(dtype_));
}

std::int64_t Operand::stride(std::size_t dim) const {
  if (shape()[dim] == 1) return 0;
  if (!strides_->empty()) return (*strides_)[dim];
  std::int64_t inner = 1;
  while (++dim < shape().size()) inner *= shape()[dim];
  return inner;
}

bool Operand::has_aligned_strides(std::uintptr_t mask) const {
  const std::size_t last = shape().size() - 1;
  std::int64_t bits = 0;
  for (std::size_t dim = 0; dim < last; ++dim) bits |= stride(dim);
  return (stride(last) == 1 || shape()[last] == 1) &&
         (static_cast<std::uintptr_t>(bits << size_shift(dtype_)) & mask) == 0;
}

bool Operand::has_layout_of(const Operand& other) const {
  if (dtype_ != other.dtype_ || shape() != other.shape()) return false;
  for (std::size_t dim = 0; dim < shape().size(); ++dim) {
    if (stride(dim) != other.stride(dim)) return false;
  }
  return true;
}

void Operand::check_distinct_elements() const {
  // Each dimension must step over all that the dimensions with smaller strides reach.
  for (std::size_t dim = 0; dim < shape().size(); ++dim) {
    const std::int64_t step = std::abs(stride(dim));
    std::int64_t reach = 0;
    for (std::size_t other = 0; other < shape().size(); ++other) {
      const std::int64_t other_step = std::abs(stride(other));
      if (other != dim && other_step <= step) reach += (shape()[other] - 1) * other_step;
    }
    if (shape()[dim] > 1 && step <= reach) {
      reject("{}: {} has shape {} and strides {}, so its elements overlap; an output's must not",
             op_, name_, to_text(shape()), to_text(*strides_));
    }
  }
}

/// Whether the two keep to different parts of every `period` bytes, as slices of packed QKV do.
bool Operand::interleaves_with(const Operand& other, std::int64_t period) const {
  if (period == 0) return false;
  const auto width = [period](const Operand& operand) {
    const int shift = size_shift(operand.dtype_);
    std::int64_t bytes = 1 << shift;
    for (std::size_t dim = 0; dim < operand.shape().size(); ++dim) {
      const std::int64_t step = std::abs(operand.stride(dim)) << shift;
      if (step % period != 0) bytes += (operand.shape()[dim] - 1) * step;
    }
    return bytes;
  };
  const std::int64_t gap =
      (static_cast<std::int64_t>(other.begin_ - begin_) % period + period) % period;
  return width(*this) <= gap && gap + width(other) <= period;
}

void Operand::check_interleaved_with(const Operand& input) const {
  for (const Operand* operand : {this, &input}) {
    if (shape_ == nullptr) break;  // A workspace has no gaps.
    for (std::size_t dim = 0; dim < operand->shape().size(); ++dim) {
      if (interleaves_with(input, std::abs(operand->stride(dim)) << size_shift(operand->dtype_)))
        return;
    }
  }
  reject("{}: {} overlaps {} in memory", op_, name_, input.name_);
}

void Operand::reject_dtype(DType wanted) const {
  reject("{}: {} is {}; it must be {}", op_, name_, name_of(dtype_), name_of(wanted));
}

void Operand::reject_shape(const Dims& wanted) const {
  reject("{}: {} has shape {}; it must have {}", op_, name_, to_text(shape()), to_text(wanted));
}

void Operand::reject_device_of(const Operand& other) const {
  reject("{}: {} is on device {}, but {} is on device {}", op_, name_, device_, other.name_,
         other.device_);
}

}  // namespace fusejit
