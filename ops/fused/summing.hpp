/// How the blocks of a generated kernel share its sums over rows.
#pragma once

#include "ops/fused/call_rows.hpp"
#include "templates/fused/arguments.h"

namespace fusejit {

/// The kernel sums along the dimensions that none of its sums has. Any that only some have are left
/// to add_fused_sums.
class Summing {
 public:
  /// More multiprocessors never need less room, so a workspace is sized for this many.
  static constexpr int most_multiprocessors = 256;

  /// The partial sums take at most `room_bytes`.
  Summing(const fusion::TiledBody& kernel, const CallRows& rows, int multiprocessors,
          bool has_clusters = true, std::size_t room_bytes = SIZE_MAX)
      : kernel_(kernel) {
    const fusion::Tiling& tiling = kernel.tiling;
    if (!tiling.sums) return;
    Set in_all = ~Set{0};
    for (const fusion::Body::Sink& sink : kernel.body.sinks) {
      if (sink.kind != fusion::Body::Sink::Kind::sum_over_rows) continue;
      const fusion::Slot slot = kernel.body.tensors[sink.target].slot;
      Set own = 0;
      for (std::size_t dim = 0; dim < rows.sizes.size(); ++dim)
        own |= rows.size(slot, dim) != 1 ? set_of(dim) : 0;
      if ((tensors & set_of(sink.target)) == 0) pitches_ += sink.pitch;
      tensors |= set_of(sink.target);
      kept |= own;
      in_all &= own;
      can_be_direct_ &= rows.output(slot).parts == 1;
    }
    can_be_direct_ &= in_all == kept && rows.count > 0;
    for (std::size_t dim = 0; dim < rows.sizes.size(); ++dim)
      ((kept & set_of(dim)) != 0 ? runs : walk.length) *= rows.sizes[dim];

    walk.steps = tiling.steps;
    lanes_ = tiling.row_threads;
    while (tiling.can_split() && should_split()) {
      ++walk.splits;
      (walk.steps > 1 ? walk.steps : lanes_) /= 2;
    }

    // A few turns take less time than a second launch.
    const std::int64_t turns = divide_up(walk.length, block_rows());
    if (turns <= (tiling.stages == 1 ? 4 : 2) || runs == 0) return;
    // The multiprocessors of a GPU do not all divide into large clusters.
    const std::int64_t resident = std::min(multiprocessors, most_multiprocessors) *
                                  tiling.resident_blocks_for(has_clusters) *
                                  (tiling.cluster > 2 ? 7 : 8) / 8 / tiling.cluster;
    const auto fitting = static_cast<std::int64_t>(room_bytes / sizeof(float) / pitches_);
    const std::int64_t all = std::min(resident / pieces(), fitting);
    walk.blocks = std::clamp<std::int64_t>(all / runs, 1, turns);
  }

  /// Has each thread walk along an axis of this size, a run's outermost, and gives the stride of
  /// that walk. It keeps the fewest blocks that take no longer.
  std::int64_t walk_along(std::int64_t size) {
    if (walk.length == 0) return 0;
    const std::int64_t across = walk.length / size;
    const std::int64_t most = std::max<std::int64_t>(walk.blocks * block_rows() / across, 1);
    const std::int64_t stride = divide_up(size, divide_up(size, most));
    walk.abreast = stride * across;
    const std::int64_t blocks = divide_up(walk.abreast, block_rows());
    walk.blocks = divide_up(blocks, divide_up(blocks, walk.blocks));
    return stride;
  }

  /// Likewise, but each thread gets the rows that it would if they were all one axis. Where those
  /// are not evenly spaced, it takes one a lap.
  std::int64_t walk_in_order(std::int64_t size) {
    if (walk_along(walk.length) == 0) return 0;
    const std::int64_t across = walk.length / size, all = walk.blocks * block_rows();
    walk.abreast = all < walk.length && all % across == 0 ? all : walk.length;
    return walk.abreast / across;
  }

  Geometry geometry() const {
    const fusion::Tiling& tiling = kernel_.tiling;
    // An H100 starts one block every 1.6 ns, so pieces with few rows share one.
    std::int64_t blocks = runs * pieces(), side_by_side = 1;
    const bool can_share = tiling.can_split() || has_many_teams();
    while (can_share && blocks % 2 == 0 && side_by_side < 64 &&
           2 * side_by_side * team_threads() <= (blocks > 256 ? tiling.block_threads() : 128)) {
      side_by_side *= 2;
      blocks /= 2;
    }
    return {{blocks * tiling.cluster, walk.blocks},
            {lanes_, block_rows(), side_by_side},
            0,
            tiling.cluster};
  }

  /// Whether the kernel writes the sums themselves, and no partial ones.
  bool is_direct() const { return can_be_direct_ && walk.blocks == 1; }

  std::int64_t partial_bytes(const fusion::Output& output) const {
    if (walk.length == 0) return 0;
    return runs * walk.blocks * output.pitch() * std::int64_t{sizeof(float)};
  }

  Set tensors = 0;  ///< The kernel's that are sums.
  Set kept = 0;     ///< Dimensions.
  Word runs = 1;
  FusedWalk walk{1, 1, 1, 0, 1};

 private:
  std::int64_t pieces() const { return kernel_.body.groups * kernel_.tiling.tiles << walk.splits; }

  /// As when a gradient is summed over only a few heads.
  bool has_many_teams() const { return kernel_.tiling.block_rows > 1 && runs * pieces() > 256; }

  /// Fewer threads start and finish sooner. Reductions need whole warps, which a piece of few rows
  /// fills together with its neighbours.
  std::int64_t block_rows() const {
    const fusion::Tiling& tiling = kernel_.tiling;
    const int least = tiling.stages == 1 ? 1 : divide_up(32, lanes_);
    if (walk.length < least && has_many_teams() && runs * pieces() % least == 0)
      return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(walk.length));
    return std::clamp<std::int64_t>(divide_up(walk.length, least) * least, least,
                                    tiling.block_threads() / lanes_);
  }
  std::int64_t team_threads() const { return lanes_ * block_rows(); }

  /// With few rows, the time is that of one thread's work. So it is spread over as many threads
  /// as an H100 holds, in tiles of at least 8 columns.
  bool should_split() const {
    const fusion::Tiling& tiling = kernel_.tiling;
    const std::int64_t room = 132 * tiling.resident_blocks * tiling.block_threads();
    if (walk.length > 128 || 2 * runs * pieces() * team_threads() > room) return false;
    if (walk.steps > 1) return walk.steps % 2 == 0;
    return walk.length > block_rows() && lanes_ % 2 == 0 && lanes_ * kernel_.body.loops[0].pack > 8;
  }

  const fusion::TiledBody& kernel_;
  int lanes_ = 1;  ///< The threads that share a piece.
  std::int64_t pitches_ = 0;
  bool can_be_direct_ = true;
};

}  // namespace fusejit
