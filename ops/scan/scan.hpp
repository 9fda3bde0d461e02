/// What the selective scan and its backward pass share: their parameters, and their inputs' checks.
#pragma once

#include "fusejit/scan.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/op.hpp"
#include "ops/core/view.hpp"
#include "templates/scan/scan_args.h"

namespace fusejit {

/// The steps between checkpoints.
inline constexpr int scan_chunk = 32;

/// Throws unless it is 1 to 256.
std::uint16_t checked_state_size(const char* op, std::int64_t size);

/// Throws unless `groups` divides `count`, which is a number of `what`.
void expect_groups_divide(const char* op, std::int64_t groups, std::int64_t count,
                          const char* what);

struct ScanSpec {
  static ScanSpec from(const char* op, const Params& params);

  Params params() const;

  std::uint16_t state_size;
  DType dtype, bc_dtype;
  bool z, softplus, constant_b, constant_c;
};

inline constexpr std::array<OpParam, 7> scan_parameters{{
    {"state_size", OpParam::Type::integer, "", "the states of a channel: 1 to 256"},
    {"dtype", OpParam::Type::dtype, "", "the type of u, delta and z: fp32, fp16 or bf16"},
    {"bc_dtype", OpParam::Type::dtype, "dtype", "the type of B and C, where they vary"},
    {"z", OpParam::Type::boolean, "true", "whether there is a gate"},
    {"delta_softplus", OpParam::Type::boolean, "false", "whether delta goes through softplus"},
    {"constant_b", OpParam::Type::boolean, "false", "whether B is [channels, state]"},
    {"constant_c", OpParam::Type::boolean, "false", "whether C is [channels, state]"},
}};

inline constexpr std::array<std::string_view, 3> scan_samples{
    "state_size=16 dtype=bf16 delta_softplus=true",
    "state_size=256 dtype=fp32 delta_softplus=true",
    "state_size=5 dtype=fp16 z=false constant_b=true",
};

/// The sizes of a call, from the shapes of u, A, B and C, which it checks.
struct ScanSizes {
  ScanSizes(const char* op, const SelectiveScanInputs& inputs);

  std::int64_t chunks() const { return divide_up(length, scan_chunk); }
  Dims states() const { return {batch, channels, state}; }
  Dims checkpoints() const { return {batch, chunks(), state, channels}; }

  /// The blocks of a group, and of a row of the batch, if a block takes this many channels.
  std::int64_t group_blocks(int width) const { return divide_up(channels / groups, width); }
  std::int64_t row_blocks(int width) const { return groups * group_blocks(width); }

  std::int64_t batch, channels, length, state, groups = 1;
};

/// The checked inputs of a call.
struct ScanCall {
  ScanCall(const char* op, const SelectiveScanInputs& inputs, const SelectiveScanOptions& options);

  void expect_checkpoints(const Operand& checkpoints) const;

  template <class... Others>
  int common_device(const Others&... others) const {
    return Operand::common_device(u, delta, A, B, C, D, z, delta_bias, initial_state, others...);
  }

  /// For blocks of `width` channels.
  ScanArgs arguments(const Operand& checkpoints, int width) const;

  /// Of B, C or their gradients, with a dimension for the groups unless it is constant.
  static View grouped_view(const Operand& tensor);

  const char* op;
  Operand u, delta, A, B, C, D, z, delta_bias, initial_state;
  ScanSizes sizes;
  ScanSpec spec;
  bool a_is_log;
};

/// The sizes of templates/scan/tile.cuh's Tile and FloatTile.
constexpr int tile_bytes(DType dtype, int rows, int steps) {
  return (rows * steps << size_shift(dtype)) + 32 * std::max(rows, steps) + 48;
}
constexpr int float_tile_bytes(int rows, int steps) { return rows * (steps + 4) * 4; }

}  // namespace fusejit
