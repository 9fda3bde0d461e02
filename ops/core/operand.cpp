#include "ops/core/operand.hpp"

#include <cstdlib>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {

std::string to_text(const Dims& dims) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : dims) sizes.push_back(std::to_string(size));
  return '[' + join(sizes, ", ") + ']';
}

void Operand::measure_strided(const std::string& name) {
  const Dims &shape = *shape_, &strides = *strides_;
  if (!strides.empty() && strides.size() != shape.size()) {
    reject("{} has shape {} but strides {}; give one stride per dimension, or none", name,
           to_text(shape), to_text(strides));
  }
  const auto multiply = [&](std::int64_t a, std::int64_t b) {
    if (__builtin_mul_overflow(a, b, &a) || a >= max_span || a <= -max_span) [[unlikely]] {
      reject("{} has shape {} and strides {}; no tensor in memory can", name, to_text(shape),
             to_text(strides));
    }
    return a;
  };
  std::int64_t count = 1, lowest = 0, highest = 0;
  bool dense = true;
  for (std::size_t dim = shape.size(); dim-- > 0; count = multiply(shape[dim], count)) {
    const std::int64_t step = strides.empty() ? count : strides[dim];
    const std::int64_t reach = multiply(shape[dim] - 1, step);
    (reach < 0 ? lowest : highest) += reach;
    dense &= shape[dim] == 1 || step == count;
  }
  contiguous_ = dense || count == 0;
  if (count == 0) return;

  const int shift = size_shift(dtype_);
  if (data_ == nullptr) reject("{} has shape {} but a null pointer", name, to_text(shape));
  if (address(0) % (1U << shift) != 0)
    reject("{} is at {}, which is not a multiple of its element size", name, data_);
  first_ = lowest << shift;
  end_ = (highest + 1) << shift;
}

std::int64_t Operand::stride(std::size_t dim) const {
  if (shape()[dim] == 1) return 0;
  if (!strides_->empty()) return (*strides_)[dim];
  std::int64_t inner = 1;
  while (++dim < shape().size()) inner *= shape()[dim];
  return inner;
}

bool Operand::has_aligned_lines(std::size_t dim, int elements) const {
  const int shift = size_shift(dtype_);
  auto bits = static_cast<std::int64_t>(address(0) >> shift);
  bool is_line = shape()[dim] == 1;
  for_each_stride([&](std::size_t other, std::int64_t step) {
    other == dim ? is_line |= step == 1 : bits |= step;
  });
  return is_line && (bits & (std::min(elements, 16 >> shift) - 1)) == 0;
}

bool Operand::has_distinct_elements() const {
  // Each dimension must step over all that the dimensions with smaller strides reach.
  for (std::size_t dim = 0; !contiguous_ && dim < shape().size(); ++dim) {
    const std::int64_t step = std::abs(stride(dim));
    std::int64_t reach = 0;
    for (std::size_t other = 0; other < shape().size(); ++other) {
      const std::int64_t other_step = std::abs(stride(other));
      if (other != dim && other_step <= step) reach += (shape()[other] - 1) * other_step;
    }
    if (shape()[dim] > 1 && step <= reach) return false;
  }
  return true;
}

bool Operand::is_part_of(const Operand& whole) const {
  if (contiguous_ && whole.contiguous_ && shape() == whole.shape())
    return data_ == whole.data_ && dtype_ == whole.dtype_;
  const std::size_t last = shape().size() - 1;
  bool fits = dtype_ == whole.dtype_ && shape().size() == whole.shape().size();
  for (std::size_t dim = 0; fits && dim < last; ++dim)
    fits = shape()[dim] == whole.shape()[dim] && stride(dim) == whole.stride(dim);
  if (!fits || (shape()[last] > 1 && stride(last) != whole.stride(last))) return false;
  const std::int64_t width = shape()[last], step = whole.stride(last) << size_shift(dtype_);
  const std::int64_t offset =
      static_cast<const char*>(data_) - static_cast<const char*>(whole.data_);
  if (width == whole.shape()[last]) return offset == 0;
  return whole.shape()[last] % width == 0 && whole.has_distinct_elements() &&
         offset % (width * step) == 0 && offset / step >= 0 && offset / step < whole.shape()[last];
}

/// Whether the two keep to different parts of every so many bytes, as slices of packed QKV do.
bool Operand::interleaves_with(const Operand& other) const {
  const auto step = [](const Operand& operand, std::size_t dim) {
    return std::abs(operand.stride(dim)) << size_shift(operand.dtype_);
  };
  const auto width = [&](const Operand& operand, std::int64_t period) {
    std::int64_t bytes = 1 << size_shift(operand.dtype_);
    for (std::size_t dim = 0; dim < operand.shape().size(); ++dim) {
      if (step(operand, dim) % period != 0)
        bytes += (operand.shape()[dim] - 1) * step(operand, dim);
    }
    return bytes;
  };
  const auto apart = static_cast<std::int64_t>(other.address(other.first_) - address(first_));
  for (const Operand* operand : {this, &other}) {
    for (std::size_t dim = 0; dim < operand->shape().size(); ++dim) {
      const std::int64_t period = step(*operand, dim);
      if (period == 0) continue;
      const std::int64_t gap = (apart % period + period) % period;
      if (width(*this, period) <= gap && gap + width(other, period) <= period) return true;
    }
  }
  return false;
}

}  // namespace fusejit
