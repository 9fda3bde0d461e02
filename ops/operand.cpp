#include "ops/operand.hpp"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// Far beyond any memory, and small enough that sums over the dimensions cannot overflow.
constexpr std::int64_t max_span = std::int64_t{1} << 56;

bool product_fits(std::int64_t a, std::int64_t b, std::int64_t& product) {
  return !__builtin_mul_overflow(a, b, &product) && product < max_span && product > -max_span;
}

}  // namespace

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

Operand::Operand(const char* op, const char* name, const void* data, DType dtype, const Dims& shape,
                 const Dims& strides, int device)
    : op_(op),
      name_(name),
      data_(data),
      dtype_(dtype),
      element_bytes_(dtype == DType::fp32 ? 4 : 2),
      shape_(shape),
      device_(device) {
  check_storage_type(op, name, dtype);
  if (shape.empty()) reject("{}: {} has no dimensions; it needs at least one", op, name);
  if (!strides.empty() && strides.size() != shape.size()) {
    reject("{}: {} has shape {} but strides {}; give one stride per dimension, or none", op, name,
           to_text(shape), to_text(strides));
  }

  std::int64_t count = 1, lowest = 0, highest = 0;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides_[dim] = shape[dim] == 1 ? 0 : strides.empty() ? count : strides[dim];
    std::int64_t reach = 0;
    if (shape[dim] < 0 || !product_fits(shape[dim] - 1, strides_[dim], reach) ||
        !product_fits(count, shape[dim], count)) {
      reject("{}: {} has shape {} and strides {}; no tensor in memory can", op, name,
             to_text(shape), to_text(strides));
    }
    (reach < 0 ? lowest : highest) += reach;
  }
  if (count == 0) return;

  const auto address = reinterpret_cast<std::uintptr_t>(data);
  if (address == 0) reject("{}: {} has shape {} but a null pointer", op, name, to_text(shape));
  if ((address & static_cast<std::uintptr_t>(element_bytes_ - 1)) != 0) {
    reject("{}: {} is at {}, which is not a multiple of its element size", op, name, data);
  }
  begin_ = address + static_cast<std::uintptr_t>(lowest * element_bytes_);
  end_ = address + static_cast<std::uintptr_t>((highest + 1) * element_bytes_);
}

bool Operand::has_aligned_rows(int elements) const {
  const std::size_t last = shape_.size() - 1;
  auto low_bits = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data_));
  for (std::size_t dim = 0; dim < last; ++dim) low_bits |= strides_[dim] * element_bytes_;
  const std::int64_t alignment = std::min<std::int64_t>(elements * element_bytes_, 16);
  return (strides_[last] == 1 || shape_[last] == 1) && (low_bits & (alignment - 1)) == 0;
}

void Operand::expect_dtype(DType dtype) const {
  if (dtype_ == dtype) return;
  reject("{}: {} is {}; it must be {}", op_, name_, name_of(dtype_), name_of(dtype));
}

void Operand::expect_shape(const Dims& shape) const {
  if (std::ranges::equal(shape_, shape)) return;
  reject("{}: {} has shape {}; it must have {}", op_, name_, to_text(shape_), to_text(shape));
}

void Operand::expect_distinct_elements() const {
  // Each dimension must step over all that the dimensions with smaller strides reach.
  for (std::size_t dim = 0; dim < shape_.size() && !empty(); ++dim) {
    const std::int64_t step = std::abs(strides_[dim]);
    std::int64_t reach = 0;
    for (std::size_t other = 0; other < shape_.size(); ++other) {
      const std::int64_t other_step = std::abs(strides_[other]);
      if (other != dim && other_step <= step) reach += (shape_[other] - 1) * other_step;
    }
    if (shape_[dim] > 1 && step <= reach) {
      reject("{}: {} has shape {} and strides {}, so its elements overlap; an output's must not",
             op_, name_, to_text(shape_), to_text(Dims({strides_.data(), shape_.size()})));
    }
  }
}

/// Whether the two keep to different parts of every `period` bytes, as slices of packed QKV do.
bool Operand::interleaves_with(const Operand& other, std::int64_t period) const {
  if (period == 0) return false;
  const auto width = [period](const Operand& operand) {
    std::int64_t bytes = operand.element_bytes_;
    for (std::size_t dim = 0; dim < operand.shape_.size(); ++dim) {
      const std::int64_t step = std::abs(operand.strides_[dim]) * operand.element_bytes_;
      if (step % period != 0) bytes += (operand.shape_[dim] - 1) * step;
    }
    return bytes;
  };
  const std::int64_t gap =
      (static_cast<std::int64_t>(other.begin_ - begin_) % period + period) % period;
  return width(*this) <= gap && gap + width(other) <= period;
}

void Operand::expect_apart_from(const Operand& input) const {
  if (end_ <= input.begin_ || input.end_ <= begin_) return;
  for (const Operand* operand : {this, &input}) {
    for (std::size_t dim = 0; dim < operand->shape_.size(); ++dim) {
      if (interleaves_with(input, std::abs(operand->strides_[dim]) * operand->element_bytes_))
        return;
    }
  }
  reject("{}: {} overlaps {} in memory", op_, name_, input.name_);
}

void Operand::expect_same_or_apart_from(const Operand& input) const {
  const bool same =
      data_ == input.data_ && dtype_ == input.dtype_ && shape_ == input.shape_ &&
      std::equal(strides_.begin(), strides_.begin() + shape_.size(), input.strides_.begin());
  if (!same) expect_apart_from(input);
}

int Operand::common_device(std::initializer_list<const Operand*> operands) {
  const Operand* first = nullptr;
  for (const Operand* operand : operands) {
    if (operand == nullptr || operand->device_ == current_device) continue;
    if (first == nullptr) first = operand;
    if (operand->device_ != first->device_) {
      reject("{}: {} is on device {}, but {} is on device {}", first->op_, first->name_,
             first->device_, operand->name_, operand->device_);
    }
  }
  return first != nullptr ? first->device_ : current_device;
}

}  // namespace fusejit
