/// What the selective scan, its backward pass and its update share.
#pragma once

#include "fusejit/scan.hpp"
#include "ops/core/launcher.hpp"
#include "ops/core/view.hpp"
#include "templates/scan/scan_args.h"

namespace fusejit {

/// The steps between checkpoints.
inline constexpr int scan_chunk = 32;

inline const std::string scan_inputs = R"(
    u: dtype[batch, channels, length]
    delta: like u
    A: [channels, state_size]
    B: bc_dtype[batch, b_groups?, state_size, length] | [channels, state_size]
    C: bc_dtype[batch, c_groups?, state_size, length] | [channels, state_size]
    D?: [channels]
    z?: like u
    delta_bias?: [channels]
    initial_state?: [batch, channels, state_size]
    delta_softplus: bool
    a_is_log: bool
    unordered: bool)";

inline const std::vector<Variable> scan_params{
    {"state_size", "", "the states of a channel: 1 to 256", 1, 256},
    {"dtype", "", "the type of u, delta and z: fp32, fp16 or bf16"},
    {"bc_dtype", "dtype", "the type of B and C, where they vary"},
    {"z", "true", "whether there is a gate"},
    {"delta_softplus", "false", "whether delta goes through softplus"},
    {"constant_b", "false", "whether B is [channels, state]"},
    {"constant_c", "false", "whether C is [channels, state]"}};

inline const std::vector<std::string> scan_samples{
    "state_size=16 dtype=bf16 delta_softplus=true", "state_size=256 dtype=fp32 delta_softplus=true",
    "state_size=5 dtype=fp16 z=false constant_b=true"};

inline void expect_groups_divide(int groups, int count, const char* what) {
  if (groups < 1 || count % groups != 0)
    reject("{} {} cannot be divided into {} groups", count, what, groups);
}

inline void check_scan(Call& call) {
  const bool constant_b = call["B"].shape().size() == 2, constant_c = call["C"].shape().size() == 2;
  const int b = call.size("b_groups"), c = call.size("c_groups");
  if (!constant_b) expect_groups_divide(b, call.size("channels"), "channels");
  if (!constant_c) expect_groups_divide(c, call.size("channels"), "channels");
  if (!constant_b && !constant_c && b != c) reject("B has {} groups, but C has {}", b, c);
  call.set("constant_b", constant_b);
  call.set("constant_c", constant_c);
}

inline void settle_scan(Spec& spec) {
  if (spec.flag("constant_b") && spec.flag("constant_c")) spec.set("bc_dtype", spec.dtype());
}

struct ScanSizes {
  explicit ScanSizes(const Call& call)
      : batch(call.size("batch")),
        channels(call.size("channels")),
        length(call.size("length")),
        state(call.size("state_size")),
        groups(std::max({call.size("b_groups"), call.size("c_groups"), 1})),
        chunks(divide_up(length, scan_chunk)) {}

  /// The blocks of a group, and of the batch, if a block takes this many channels.
  std::int64_t group_blocks(int width) const { return divide_up(channels / groups, width); }
  std::int64_t blocks(int width) const { return batch * groups * group_blocks(width); }

  std::int64_t batch, channels, length, state, groups, chunks;
};

/// Of B, C or their gradients, with a dimension for the groups unless it is constant.
inline View grouped_view(const Operand& tensor) {
  const View view = view_of(tensor);
  return tensor.present() && tensor.shape().size() == 3 ? with_dimension(view, 1) : view;
}

/// For blocks of `width` channels.
inline ScanArgs scan_arguments(const Call& call, const ScanSizes& sizes, int width) {
  const Operand& checkpoints = call["checkpoints"];
  if (!checkpoints.contiguous()) reject("{}: the checkpoints must be contiguous", call.op().name);
  return {view_of(call["u"]),
          view_of(call["delta"]),
          view_of(call["z"]),
          view_of(call["A"]),
          grouped_view(call["B"]),
          grouped_view(call["C"]),
          view_of(call["D"]),
          view_of(call["delta_bias"]),
          static_cast<float*>(view_of(checkpoints).data),
          static_cast<int>(sizes.channels),
          static_cast<int>(sizes.length),
          static_cast<int>(sizes.chunks),
          static_cast<int>(sizes.channels / sizes.groups),
          static_cast<unsigned>(sizes.groups),
          static_cast<unsigned>(sizes.group_blocks(width)),
          call.flag("a_is_log")};
}

/// The kernels in which a lane has a channel: the backward pass and the segments' summaries.
namespace lane_blocks {

inline constexpr int block_channels = 32, block_warps = 4, block_threads = 32 * block_warps;

inline int tile_states(const Spec& spec) { return spec.size("state_size") <= 8 ? 8 : 16; }

inline Program program(const Spec& spec, const char* file, const char* entry,
                       Params constants = {}) {
  constants.insert(constants.end(), {{"softplus", spec.flag("delta_softplus")},
                                     {"tile_states", tile_states(spec)},
                                     {"channels", block_channels},
                                     {"threads", block_threads},
                                     {"steps", scan_chunk}});
  return spec.program(file, entry, std::move(constants));
}

}  // namespace lane_blocks

/// The sizes of templates/scan/tile.cuh's Tile and FloatTile.
constexpr int tile_bytes(DType dtype, int rows, int steps) {
  return (rows * steps << size_shift(dtype)) + 32 * std::max(rows, steps) + 48;
}
constexpr int float_tile_bytes(int rows, int steps) { return rows * (steps + 4) * 4; }

}  // namespace fusejit
