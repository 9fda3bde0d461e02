/// The host's side of templates/core/rows.cuh: a row's thread map, and where rows are.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "ops/core/launcher.hpp"
#include "templates/core/row_map.h"

namespace fusejit {

/// The constants that rows.cuh reads from a Spec. They follow from the width and the type alone.
///
/// An H100 starts about one block every 1.6 ns, so a block that moves under 5 KiB leaves memory
/// idle. That is why short rows share one.
class RowTiling {
 public:
  struct Rules {
    int loads;               ///< The 16-byte loads of a tensor that a thread makes for a slice.
    int threads;             ///< The most that share a slice.
    bool stretches = false;  ///< A warp makes twice the loads, if it can then take a row alone.
    bool sums = true;        ///< The kernel sums over rows, so only those of a warp share a block.
  };

  /// Packs do not straddle multiples of `run`, which divides `columns`.
  RowTiling(std::int64_t columns, DType dtype, Rules rules, std::int64_t run = 0)
      : columns_(static_cast<int>(columns)) {
    const int widest = 4 - size_shift(dtype);  // A 16-byte access.
    pack_log2_ = std::min(widest, std::countr_zero(static_cast<unsigned>(columns | run)));
    // Narrower packs make up the bytes, with up to eight.
    loads_log2_ = std::min(log2_of(rules.loads) + widest - pack_log2_, 3);
    int threads = ((columns_ - 1) >> (pack_log2_ + loads_log2_)) + 1;
    if (rules.stretches && threads > warp && threads <= 2 * warp && loads_log2_ < 3) {
      ++loads_log2_;
      threads = warp;
    } else if (threads > rules.threads) {
      // Equal slices leave the fewest threads idle.
      const int slices = divide_up(threads, rules.threads);
      threads = divide_up(threads, slices);
      row_blocks_ = rules.sums ? 1 : slices;
    }
    row_threads_ =
        threads <= warp ? 1 << log2_of(2 * threads - 1) : divide_up(threads, warp) * warp;
    if (!rules.sums) {
      rows_log2_ = log2_of(rules.threads / row_threads_);
    } else if (row_threads_ <= warp) {
      rows_log2_ = log2_of(shared_block) - log2_of(row_threads_);
    }
  }

  /// Whether the operands' rows suit the kernel that accesses whole packs.
  template <class... Operands>
  bool is_aligned(const Operands&... operands) const {
    return (operands.has_aligned_rows(1 << pack_log2_) && ...);
  }

  Params constants(int aligned) const {
    const int slice_packs =
        std::min(divide_up(columns_ >> pack_log2_, row_threads_), 1 << loads_log2_);
    return {{"columns", columns_},           {"pack", 1 << pack_log2_},
            {"slice_packs", slice_packs},    {"row_threads", row_threads_},
            {"block_rows", 1 << rows_log2_}, {"aligned", aligned != 0}};
  }

  /// A kernel that sums walks a row's slices in one block. The others have a block for each.
  Geometry geometry(std::int64_t rows) const {
    return {(((rows - 1) >> rows_log2_) + 1) * row_blocks_, {row_threads_, 1 << rows_log2_}};
  }

 private:
  static constexpr int warp = 32;
  static constexpr int shared_block = 128;

  static int log2_of(int value) { return 31 - std::countl_zero(static_cast<unsigned>(value)); }

  int columns_, pack_log2_, loads_log2_, row_threads_, rows_log2_ = 0, row_blocks_ = 1;
};

/// The kernel in templates/`file`.cuh that has its op's name. Its variant is whether the rows are
/// aligned.
inline OpKernel row_kernel(const char* file, RowTiling (*tiling_of)(const Spec&)) {
  const auto plan = [=](const Spec& spec, int aligned, Arch /*arch*/) {
    return spec.program(file, spec.op().name, tiling_of(spec).constants(aligned));
  };
  return {plan, 2};
}

/// The kernel's `Row<T>`.
struct RowArgument {
  RowArgument(const Operand& operand) : data(operand.data()), stride(operand.last_stride()) {}

  const void* data;
  std::int64_t stride;
};

/// Launches a row_kernel that takes a Row of each tensor, and then `map`.
void launch_rows(const Launcher& launcher, const OpKernel& kernel, const RowTiling& tiling,
                 const auto& map, const auto&... tensors) {
  launcher.launch(kernel, tiling.is_aligned(tensors...), tiling.geometry(map.rows),
                  RowArgument(tensors)..., map);
}

/// Maps the rows of tensors that have the same leading dimensions, and are not empty.
template <class... Operands>
RowMap<sizeof...(Operands)> map_rows(const Operands&... operands) {
  const Dims& shape = std::array{&operands...}[0]->shape();

  RowMap<sizeof...(Operands)> map;  // The axes past its rank are never read.
  map.rows = map.rank = map.axes[0].size = 1;
  std::ranges::copy(std::array{operands.shape().back()...}, map.axes[0].stride);
  if ((operands.contiguous() && ...)) [[likely]] {
    for (std::size_t dim = 0; dim + 1 < shape.size(); ++dim)
      map.axes[0].size = map.rows *= shape[dim];
    return map;
  }
  for (std::size_t dim = shape.size() - 1; dim-- > 0; map.rows *= shape[dim]) {
    auto* axis = &map.axes[map.rank - 1];
    const std::array strides{operands.stride(dim)...};
    const auto continued = [&](std::int64_t stride) { return axis->size * stride; };
    if (shape[dim] == 1 || std::ranges::equal(axis->stride, strides, {}, continued)) [[likely]] {
      axis->size *= shape[dim];
      continue;
    }
    if (map.rows > 1) axis = &map.axes[map.rank++];
    axis->size = shape[dim];
    std::ranges::copy(strides, axis->stride);
  }
  for (int i = 0; map.rank > 1 && i < map.rank; ++i)
    map.axes[i].reciprocal = UINT64_MAX / static_cast<std::uint64_t>(map.axes[i].size);
  return map;
}

}  // namespace fusejit
