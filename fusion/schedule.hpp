/// The kernels of a graph, and how their threads share the work.
#pragma once

#include "fusion/body.hpp"

namespace fusejit::fusion {

/// A kernel's thread map. It follows from the graph alone, so a row gives the same bits however
/// many others there are and however they lie in memory.
struct Tiling {
  int block_threads() const { return row_threads * block_rows; }

  /// The threads that share a row, or a tile of one.
  std::int64_t team() const { return std::int64_t{row_threads} * cluster; }

  /// For a GPU without clusters, the compiler keeps floats across a reduction and needs more room.
  int resident_blocks_for(bool has_clusters) const {
    return has_clusters || stages == 1 ? resident_blocks : resident_blocks - resident_blocks / 3;
  }

  /// Whether a call with few rows may cut its pieces into narrower ones.
  bool can_split() const { return sums && stages == 1 && block_rows > 1; }

  int row_threads = 1, block_rows = 1;
  int steps = 1;             ///< The packs that a thread has at once.
  int stages = 1;            ///< Reductions come between them.
  int cluster = 1;           ///< The blocks that share a row.
  std::int64_t tiles = 1;    ///< Without reductions, a wide row is cut into this many.
  bool is_streamed = false;  ///< The row is too wide to hold, so each stage reads it again.
  bool holds_all = true;     ///< Or only what is reduced, and the rest is read where it is used.

  /// How many of its blocks a multiprocessor should hold, which limits their registers.
  int resident_blocks = 1;
  bool sums = false;  ///< Over rows. Its blocks then stay, and each takes many.
};

/// One kernel.
struct TiledBody {
  /// The loads that are made once, as early as they can be. One that is cheap to repeat, or that
  /// has no room, is made in each stage that uses it instead.
  std::vector<int> held_loads() const;

  bool has_products() const { return body.factor >= 0; }

  Body body;
  Tiling tiling;

  /// With products, `body` is their epilogue. This makes their factor, unless that is in memory.
  std::shared_ptr<const TiledBody> prologue = {};
};

/// A kernel with products takes up to this many rows, and this many segments.
inline constexpr int max_product_rows = 16, max_segments = 8;

/// How many rows of a prologue's result fit in a block's shared memory. For a call with more, a
/// launch of its own leaves them in the workspace.
inline int held_factor_rows(const Body& epilogue) {
  const auto bytes = epilogue.factor_width * size_of(epilogue.tensors[epilogue.factor].dtype);
  return static_cast<int>(std::min<std::size_t>((32 << 10) / bytes, 2));
}

/// Most graphs need one kernel. One that reduces over groups of several sizes needs more.
struct Schedule {
  Schedule(const Graph& graph, bool has_clusters);

  /// Whether an output of rows may be an input of the same type and width, to work in place.
  bool can_overwrite(Slot input, Slot output) const;

  std::vector<TiledBody> kernels;  ///< In the order of their launches.
  std::vector<NodePtr> stored;     ///< The values in the workspace, by their slots.
};

/// None if the kernel sums over rows, and a row is too wide to hold.
std::optional<Tiling> choose_tiling(const Body& body, bool has_clusters);

/// A block of a kernel with products makes each row by itself. None if it cannot hold one.
std::optional<Tiling> prologue_tiling(const Body& body);
inline constexpr Tiling product_tiling{.row_threads = 256, .resident_blocks = 2};

/// The one that its source includes.
inline std::string_view template_of(const TiledBody& kernel) {
  if (kernel.has_products()) return "fused/products";
  return kernel.tiling.sums ? "fused/row_walk" : "fused/kernel";
}

/// The CUDA of a template `name<Spec>`, which takes one FusedArguments or ProductArguments.
std::string source_of(const TiledBody& kernel, std::string_view name, std::size_t numbers);

}  // namespace fusejit::fusion
