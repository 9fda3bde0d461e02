#include <ranges>

#include "ops/scan/scan.hpp"

namespace fusejit {
namespace {

/// The variants, from narrow blocks to wide. Wider ones do more in the same time, but may leave the
/// GPU idle.
constexpr int widths = 4;

/// A block of one of those widths, before it is fitted to the states and to shared memory.
struct Block {
  int block_states, scanners, own_channels, feeders, steps, stretch, resident_blocks;
};

constexpr std::array<Block, widths + 1> blocks{{{128, 64, 1, 256, 64, 16, 1},
                                                {256, 128, 1, 256, 64, 16, 1},
                                                {512, 128, 1, 256, 64, 16, 1},
                                                {1024, 128, 1, 128, 32, 8, 2},
                                                {4096, 256, 2, 256, 16, 4, 1}}};

/// The constants that selective_scan.cuh reads from a Spec.
struct ScanTiling : Block {
  // With 8 states, blocks start a row earlier. They then have as many channels as with 16, and a
  // call is spread over as many multiprocessors.
  ScanTiling(const Spec& spec, int width, Arch arch)
      : Block(blocks[spec.size("state_size") <= 8 && width < widths - 1 ? width : width + 1]),
        dtype(spec.dtype()),
        bc_dtype(spec.dtype("bc_dtype")),
        states(std::max(static_cast<int>(std::bit_ceil<unsigned>(spec.size("state_size"))), 8)),
        channels(std::clamp(block_states / states, 8, scanners * own_channels / 2)),
        parts(scanners * own_channels / channels) {
    const int room = has_large_shared_memory(arch) ? (226 << 10) / resident_blocks : 99 << 10;
    while (steps > 8 && bytes() > room) steps /= 2;
    while (channels > 8 && bytes() > room) channels /= 2;
    if (bytes() > room) {
      parts /= own_channels;
      own_channels = 1;
    }
    stretch = std::clamp(64 * parts / states / own_channels, 4, std::min(stretch, steps));
  }

  int threads() const { return feeders + channels / own_channels * parts; }

  /// Of the kernel's ScanShared.
  int bytes() const {
    const int by_channel = (parts > 2 ? 2 + parts : 2) * (float_tile_bytes(channels, steps) + 64);
    return 4 * tile_bytes(dtype, channels, steps) + 2 * tile_bytes(bc_dtype, states, steps) +
           2 * (by_channel + 2 * float_tile_bytes(states, steps)) + 8 * channels;
  }

  DType dtype, bc_dtype;
  int states, channels, parts;
};

Program plan(const Spec& spec, int width, Arch arch) {
  const ScanTiling tiling(spec, width, arch);
  return spec.program("scan/selective_scan", "selective_scan",
                      {{"softplus", spec.flag("delta_softplus")},
                       {"chunk", scan_chunk},
                       {"tile_states", tiling.states},
                       {"parts", tiling.parts},
                       {"channels", tiling.channels},
                       {"own_channels", tiling.own_channels},
                       {"feeders", tiling.feeders},
                       {"threads", tiling.threads()},
                       {"prefetches", tiling.block_states <= 512},
                       {"steps", tiling.steps},
                       {"stretch", tiling.stretch},
                       {"resident_blocks", tiling.resident_blocks},
                       {"shared_bytes", tiling.bytes()}});
}

const OpKernel kernel{plan, widths};

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const ScanSizes sizes(call);
  const Device& device = launcher.device();
  // The best is the one with which the busiest multiprocessor finishes first.
  const int width = std::ranges::min(std::views::iota(0, widths), {}, [&](int each) {
    // A block's step takes as long as its states do, and as this many more.
    constexpr int overhead = 200;
    const ScanTiling tiling(call, each, device.arch);
    return divide_up(sizes.blocks(tiling.channels), device.multiprocessors) *
           (tiling.channels * tiling.states + overhead);
  });
  const ScanTiling tiling(call, width, device.arch);
  launcher.launch(
      kernel, width, {sizes.blocks(tiling.channels), tiling.threads(), tiling.bytes()},
      ScanForwardArgs{scan_arguments(call, sizes, tiling.channels), view_of(call["out"]),
                      view_of(call["initial_state"]), view_of(call["last_state"])});
}

const Op& op = add_op({
    .name = "selective_scan",
    .summary = "Mamba's recurrence over a sequence",
    .signature = {scan_inputs + R"(
        return_last_state: bool
        keep_checkpoints: bool
        -> out: like u; same layout; over u, delta, z
        -> last_state?: fp32[batch, channels, state_size]; if return_last_state; over initial_state
        -> checkpoints?: fp32[batch, length / 32, state_size, channels]; if keep_checkpoints)",
                  scan_params},
    .settle = settle_scan,
    .check = check_scan,
    .kernels = {&kernel},
    .run = run,
    .gradient = "selective_scan_backward",
    .samples = scan_samples,
});

}  // namespace

Dims selective_scan_checkpoints(const SelectiveScanInputs& inputs) {
  const ConstTensor u{.shape = inputs.u.shape}, A{.shape = inputs.A.shape},
      B{.shape = inputs.B.shape}, C{.shape = inputs.C.shape};
  const Call call = Call::of_shapes(op, u, std::nullopt, A, B, C);
  return call.shape_of(op.signature.tensors.back().forms[0]);
}

void selective_scan(const Engine& engine, Stream stream, const SelectiveScanOutputs& outputs,
                    const SelectiveScanInputs& inputs, const SelectiveScanOptions& options) {
  const auto& [u, delta, A, B, C, D, z, delta_bias, initial_state] = inputs;
  Call(op, u, delta, A, B, C, D, z, delta_bias, initial_state, options.delta_softplus,
       options.a_is_log, options.unordered, outputs.out, outputs.last_state, outputs.checkpoints)
      .run(engine, stream);
}

}  // namespace fusejit
