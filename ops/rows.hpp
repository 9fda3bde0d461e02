/// The host's side of templates/rows.cuh: how to deal a row to threads, and where rows are.
#pragma once

#include <array>
#include <cstdint>

#include "fusejit/kernel.hpp"
#include "fusejit/source.hpp"
#include "ops/operand.hpp"
#include "templates/row_map.h"

namespace fusejit {

inline constexpr std::int64_t max_row_width = 1 << 20;

/// The constants that rows.cuh reads from a Spec. They follow from the width and the type alone.
struct RowTiling {
  RowTiling(std::int64_t width, DType dtype);

  Params constants() const;
  LaunchConfig launch_config(std::int64_t rows, Stream stream, int device) const;

  int pack;         ///< Elements per access.
  int slice_packs;  ///< Packs that a thread holds at once.
  int row_threads;
  int block_rows;
};

/// The kernel's `Row<T>`.
struct RowArgument {
  RowArgument() = default;
  explicit RowArgument(const Operand& operand)
      : data(operand.data()), stride(operand.stride(operand.shape().size() - 1)) {}

  const void* data = nullptr;
  std::int64_t stride = 0;
};

/// Maps the rows of tensors that have one shape.
template <class... Operands>
RowMap<sizeof...(Operands)> map_rows(const Operands&... operands) {
  const std::array tensors{&operands...};
  const Dims& shape = tensors[0]->shape();
  RowMap<sizeof...(Operands)> map{.rows = 1, .rank = 1, .axes = {{.size = 1, .stride = {}}}};
  for (std::size_t dim = shape.size() - 1; dim-- > 0;) {
    if (shape[dim] == 1) continue;
    auto* axis = &map.axes[map.rank - 1];
    bool continues = map.rows > 1;
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      continues = continues && tensors[t]->stride(dim) == axis->size * axis->stride[t];
    }
    if (continues) {
      axis->size *= shape[dim];
    } else {
      if (map.rows > 1) axis = &map.axes[map.rank++];
      axis->size = shape[dim];
      for (std::size_t t = 0; t < tensors.size(); ++t) axis->stride[t] = tensors[t]->stride(dim);
    }
    map.rows *= shape[dim];
  }
  return map;
}

}  // namespace fusejit
