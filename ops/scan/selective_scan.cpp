#include <bit>

#include "ops/scan/scan.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "selective_scan";

/// How much a block takes on. Wider blocks do more in the same time, but may leave the GPU idle.
enum class BlockWidth : std::uint16_t { narrowest, narrow, wide, widest };

constexpr std::array block_widths{BlockWidth::narrowest, BlockWidth::narrow, BlockWidth::wide,
                                  BlockWidth::widest};

struct ForwardSpec : ScanSpec {
  int tile_states() const { return std::max(static_cast<int>(std::bit_ceil(state_size)), 8); }

  BlockWidth block_width;
};

/// The constants that selective_scan.cuh reads from a Spec.
struct ScanTiling {
  ScanTiling(const ForwardSpec& spec, Arch arch) : states(spec.tile_states()) {
    struct Row {
      int block_states, scanners, own_channels, feeders, steps, stretch, resident_blocks;
    };
    constexpr std::array<Row, block_widths.size() + 1> table{{{128, 64, 1, 256, 64, 16, 1},
                                                              {256, 128, 1, 256, 64, 16, 1},
                                                              {512, 128, 1, 256, 64, 16, 1},
                                                              {1024, 128, 1, 128, 32, 8, 2},
                                                              {4096, 256, 2, 256, 16, 4, 1}}};
    // With 8 states, blocks start a row earlier. They then have as many channels as with 16, and a
    // call is spread over as many multiprocessors.
    const bool starts_earlier = states == 8 && spec.block_width != BlockWidth::widest;
    const Row& row = table[static_cast<std::size_t>(spec.block_width) + (starts_earlier ? 0 : 1)];
    prefetches = row.block_states <= 512;
    own_channels = row.own_channels;
    feeders = row.feeders;
    resident_blocks = row.resident_blocks;
    channels = std::clamp(row.block_states / states, 8, row.scanners * own_channels / 2);
    parts = row.scanners * own_channels / channels;

    // Architectures that share cubins get the same answer.
    const bool has_large_shared = arch.number / 10 == 9 || arch.number / 10 == 10;
    const int room = has_large_shared ? (226 << 10) / resident_blocks : 99 << 10;
    steps = row.steps;
    while (steps > 8 && bytes(spec) > room) steps /= 2;
    while (channels > 8 && bytes(spec) > room) channels /= 2;
    if (bytes(spec) > room) {
      parts /= own_channels;
      own_channels = 1;
    }
    stretch = std::clamp(64 * parts / states / own_channels, 4, std::min(row.stretch, steps));
  }

  int threads() const { return feeders + channels / own_channels * parts; }

  /// Of the kernel's ScanShared.
  int bytes(const ScanSpec& spec) const {
    const int by_channel = (parts > 2 ? 2 + parts : 2) * (float_tile_bytes(channels, steps) + 64);
    return 4 * tile_bytes(spec.dtype, channels, steps) +
           2 * tile_bytes(spec.bc_dtype, states, steps) +
           2 * (by_channel + 2 * float_tile_bytes(states, steps)) + 8 * channels;
  }

  int states, parts, channels, own_channels, feeders, steps, stretch, resident_blocks;
  bool prefetches;
};

Program plan(const ForwardSpec& spec, Arch arch) {
  const ScanTiling tiling(spec, arch);
  return builtin_program(name, std::string("scan/") + name, name, spec.params(),
                         {{"softplus", spec.softplus},
                          {"chunk", scan_chunk},
                          {"tile_states", tiling.states},
                          {"parts", tiling.parts},
                          {"channels", tiling.channels},
                          {"own_channels", tiling.own_channels},
                          {"feeders", tiling.feeders},
                          {"threads", tiling.threads()},
                          {"prefetches", tiling.prefetches},
                          {"steps", tiling.steps},
                          {"stretch", tiling.stretch},
                          {"resident_blocks", tiling.resident_blocks},
                          {"shared_bytes", tiling.bytes(spec)}});
}

std::vector<Program> variants(const Params& params, Arch arch) {
  std::vector<Program> programs;
  for (const BlockWidth block_width : block_widths)
    programs.push_back(plan({ScanSpec::from(name, params), block_width}, arch));
  return programs;
}

/// The one with which the busiest multiprocessor finishes first.
BlockWidth quickest_block_width(const ScanCall& call, const Device& device) {
  // A block's step takes as long as its states do, and as this many more.
  constexpr int overhead = 200;
  return std::ranges::min(block_widths, {}, [&](BlockWidth block_width) {
    const ScanTiling tiling({call.spec, block_width}, device.arch);
    const std::int64_t blocks = call.sizes.batch * call.sizes.row_blocks(tiling.channels);
    return divide_up(blocks, device.multiprocessors) * (tiling.channels * tiling.states + overhead);
  });
}

}  // namespace

extern constexpr Op selective_scan_op{name, "Mamba's recurrence over a sequence", scan_parameters,
                                      variants, scan_samples};

Dims selective_scan_checkpoints(const SelectiveScanInputs& inputs) {
  return ScanSizes(name, inputs).checkpoints();
}

void selective_scan(const Engine& engine, Stream stream, const SelectiveScanOutputs& outputs,
                    const SelectiveScanInputs& inputs, const SelectiveScanOptions& options) {
  const ScanCall call(name, inputs, options);
  const Operand out(name, "out", outputs.out), last_state(name, "last_state", outputs.last_state);
  const Operand checkpoints(name, "checkpoints", outputs.checkpoints);
  out.expect_like(inputs.u.dtype, inputs.u.shape);
  last_state.expect_like(DType::fp32, call.sizes.states());
  call.expect_checkpoints(checkpoints);
  expect_separate({&out, &last_state, &checkpoints},
                  {&call.A, &call.B, &call.C, &call.D, &call.delta_bias});
  expect_separate({&last_state, &checkpoints}, {&call.u, &call.delta, &call.z});
  expect_separate({&out, &checkpoints}, {&call.initial_state});
  out.expect_writable_over(call.u, call.delta, call.z);
  last_state.expect_writable_over(call.initial_state);
  const int device = call.common_device(out, last_state, checkpoints);
  if (out.empty() && last_state.empty()) return;

  const OpLauncher launcher(engine, stream, device);
  const ForwardSpec spec{call.spec, quickest_block_width(call, launcher.device())};
  const ScanTiling tiling(spec, launcher.device().arch);
  const ScanForwardArgs args{call.arguments(checkpoints, tiling.channels), view_of(out),
                             view_of(call.initial_state), view_of(last_state)};
  launcher.launch(plan, spec,
                  {call.sizes.batch * call.sizes.row_blocks(tiling.channels), tiling.threads(),
                   static_cast<std::size_t>(tiling.bytes(spec))},
                  args);
}

}  // namespace fusejit
