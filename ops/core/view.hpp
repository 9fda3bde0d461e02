/// The host's side of templates/core/view.cuh, and the checks of ops that take many tensors.
#pragma once

#include <bit>
#include <initializer_list>
#include <span>

#include "ops/core/operand.hpp"
#include "support/error.hpp"
#include "templates/core/view.h"

namespace fusejit {

/// Kernels index each dimension with an int.
inline constexpr std::int64_t max_size = 1 << 30;

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t by) {
  return (count + by - 1) / by;
}

inline Divisor divisor(std::int64_t value) {
  const auto by = static_cast<std::uint64_t>(value);
  const auto shift = static_cast<unsigned>(std::bit_width(by - 1));
  const std::uint64_t excess = ((std::uint64_t{1} << shift) - by) << 32;
  return {static_cast<unsigned>(by), static_cast<unsigned>(excess == 0 ? 1 : excess / by + 1),
          shift};
}

/// Whether `dim` is contiguous, and each line along it starts on a multiple of `elements` elements,
/// or of 16 bytes if that is less. `elements` is a power of two.
inline bool has_aligned_lines(const Operand& tensor, std::size_t dim, int elements) {
  const int shift = size_shift(tensor.dtype());
  auto bits = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(tensor.data()) >> shift);
  for (std::size_t other = 0; other < tensor.shape().size(); ++other)
    bits |= other == dim ? 0 : tensor.stride(other);
  return (tensor.stride(dim) == 1 || tensor.shape()[dim] == 1) &&
         (bits & (std::min(elements, 16 >> shift) - 1)) == 0;
}

inline View view_of(const Operand& operand) {
  View view{};
  if (operand.empty()) return view;
  view.data = const_cast<void*>(operand.data());
  view.type = static_cast<View::Type>(std::min(operand.dtype(), DType::fp64));
  for (std::size_t dim = 0; dim < operand.shape().size(); ++dim)
    view.stride[dim] = operand.stride(dim);
  return view;
}

/// With a new dimension at `dim`.
inline View with_dimension(View view, std::size_t dim, std::int64_t stride = 0) {
  for (std::size_t i = std::size(view.stride) - 1; i > dim; --i)
    view.stride[i] = view.stride[i - 1];
  view.stride[dim] = stride;
  return view;
}

/// Throws unless the shape has `least` to `most` dimensions, each of a size that kernels can index.
inline void expect_rank(const char* op, const char* name, const Dims& shape, std::size_t least,
                        std::size_t most, const char* wanted) {
  if (shape.size() < least || shape.size() > most)
    reject("{}: {} has shape {}; it must be {}", op, name, to_text(shape), wanted);
  for (const std::int64_t size : shape) {
    if (size < 0 || size > max_size)
      reject("{}: {} has shape {}; each size must be 0 to {}", op, name, to_text(shape), max_size);
  }
}

/// A gradient that is present needs its input, and has that one's shape and type.
inline void expect_gradient_of(const char* op, const Operand& gradient, const Operand& input) {
  if (!gradient.present()) return;
  if (!input.present()) reject("{}: {} is given, but {} is not", op, gradient.name(), input.name());
  gradient.expect_like(input.dtype(), input.shape());
}

using Operands = std::initializer_list<const Operand*>;

/// No output may overlap itself, another output or an input.
inline void expect_separate(Operands outputs, Operands inputs) {
  for (const auto* output = outputs.begin(); output != outputs.end(); ++output) {
    (*output)->expect_distinct_elements();
    for (const Operand* other : std::span(outputs.begin(), output))
      (*output)->expect_apart_from(*other);
    for (const Operand* input : inputs) (*output)->expect_apart_from(*input);
  }
}

/// For the state of an update: with no indices, row i has slot i.
inline void expect_slots(const char* op, const Operand& state, const Operand& indices,
                         std::int64_t batch) {
  indices.expect_shape({batch});
  if (!indices.present() && state.shape()[0] != batch) {
    reject("{}: {} has {} slots for a batch of {}; without {} they must be as many", op,
           state.name(), state.shape()[0], batch, indices.name());
  }
}

}  // namespace fusejit
