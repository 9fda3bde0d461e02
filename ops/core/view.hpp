/// The host's side of templates/core/view.cuh.
#pragma once

#include <bit>

#include "ops/core/call.hpp"
#include "templates/core/view.h"

namespace fusejit {

inline Divisor divisor(std::int64_t value) {
  const auto by = static_cast<std::uint64_t>(value);
  const auto shift = static_cast<unsigned>(std::bit_width(by - 1));
  const std::uint64_t excess = ((std::uint64_t{1} << shift) - by) << 32;
  return {static_cast<unsigned>(by), static_cast<unsigned>(excess == 0 ? 1 : excess / by + 1),
          shift};
}

inline View view_of(const Operand& operand) {
  View view{};
  if (operand.empty()) return view;
  view.data = const_cast<void*>(operand.data());
  view.type = static_cast<View::Type>(std::min(operand.dtype(), DType::fp64));
  operand.for_each_stride([&](std::size_t dim, std::int64_t step) { view.stride[dim] = step; });
  return view;
}

/// With a new dimension at `dim`.
inline View with_dimension(View view, std::size_t dim, std::int64_t stride = 0) {
  for (std::size_t i = std::size(view.stride) - 1; i > dim; --i)
    view.stride[i] = view.stride[i - 1];
  view.stride[dim] = stride;
  return view;
}

/// For the state of an update: with no indices, row i has slot i.
inline void expect_slots(const Call& call, Name indices) {
  if (call.size("slots") == call.size("batch") || call[indices].present()) return;
  reject("the state has {} slots for a batch of {}; without {} they must be as many",
         call.size("slots"), call.size("batch"), indices.text);
}

}  // namespace fusejit
