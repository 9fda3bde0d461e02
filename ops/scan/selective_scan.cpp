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

const OpKernel summaries_kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return lane_blocks::program(spec, "scan/scan_segments", "summarise_states");
}};

const OpKernel join_kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return lane_blocks::program(spec, "scan/scan_segments", "join_states");
}};

/// A block's step takes as long as its states do, and as this many more.
constexpr int step_overhead = 200;

/// The steps of a segment, which are the same on every GPU. Their summaries double the work, so
/// segments pay only where even the narrowest blocks would leave most of the GPU idle.
std::int64_t span_for(const ScanSizes& sizes) {
  constexpr std::int64_t multiprocessors = 132, shortest = 128, launches = 150'000;
  const std::int64_t states = sizes.batch * sizes.channels * std::max<std::int64_t>(sizes.state, 8);
  const std::int64_t whole = sizes.length * (blocks[1].block_states + step_overhead);
  if (states == 0 || states > 24'000 ||
      5 * sizes.length * states / multiprocessors / 2 + launches > whole)
    return sizes.length;
  const std::int64_t segments = multiprocessors * blocks.back().block_states / states;
  return std::max(divide_up(sizes.chunks, segments) * scan_chunk, shortest);
}

std::size_t workspace(const Call& call) {
  const ScanSizes sizes(call);
  const std::int64_t span = span_for(sizes);
  if (span >= sizes.length) return 0;
  return divide_up(sizes.length, span) * sizes.batch * (sizes.state + 1) * sizes.channels *
         sizeof(float);
}

/// Gives the state at each segment's start, as [segments * batch, channels, state].
[[gnu::noinline]] View find_first_states(const Call& call, const Launcher& launcher,
                                         ScanForwardArgs args) {
  using namespace lane_blocks;
  const ScanSizes sizes(call);
  args.group_blocks = static_cast<unsigned>(sizes.group_blocks(block_channels));
  const Dim3 grid{sizes.blocks(block_channels) * (args.segments - 1),
                  divide_up(sizes.state, tile_states(call))};
  launcher.launch(summaries_kernel, 0, {grid, block_threads}, args);
  launcher.launch(
      join_kernel, 0,
      {{divide_up(sizes.channels, block_threads), sizes.batch * sizes.state}, block_threads}, args);
  return {
      args.summaries, {(sizes.state + 1) * sizes.channels, 1, sizes.channels}, View::Type::fp32};
}

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const ScanSizes sizes(call);
  const Device& device = launcher.device();
  const std::int64_t span = call.workspace() != nullptr ? span_for(sizes) : sizes.length;
  const std::int64_t segments = span < sizes.length ? divide_up(sizes.length, span) : 1;
  // The best is the one with which the busiest multiprocessor finishes first.
  const int width = std::ranges::min(std::views::iota(0, widths), {}, [&](int each) {
    const ScanTiling tiling(call, each, device.arch);
    return divide_up(sizes.blocks(tiling.channels) * segments, device.multiprocessors) *
           (tiling.channels * tiling.states + step_overhead);
  });
  const ScanTiling tiling(call, width, device.arch);
  ScanForwardArgs args{scan_arguments(call, sizes, tiling.channels),
                       view_of(call["out"]),
                       view_of(call["initial_state"]),
                       view_of(call["last_state"]),
                       static_cast<unsigned>(sizes.batch),
                       static_cast<int>(segments),
                       static_cast<int>(span),
                       static_cast<float*>(call.workspace())};
  if (segments > 1) args.initial_state = find_first_states(call, launcher, args);
  launcher.launch(kernel, width,
                  {sizes.blocks(tiling.channels) * segments, tiling.threads(), tiling.bytes()},
                  args);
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
    .kernels = {&kernel, &summaries_kernel, &join_kernel},
    .run = run,
    .workspace = workspace,
    .may_lack_workspace = true,
    .gradient = "selective_scan_backward",
    .samples = scan_samples,
});

auto from_shapes(const SelectiveScanInputs& inputs, auto answer) {
  const ConstTensor u{.shape = inputs.u.shape}, A{.shape = inputs.A.shape},
      B{.shape = inputs.B.shape}, C{.shape = inputs.C.shape};
  return answer(Call::of_shapes(op, u, std::nullopt, A, B, C));
}

}  // namespace

Dims selective_scan_checkpoints(const SelectiveScanInputs& inputs) {
  return from_shapes(
      inputs, [](const Call& call) { return call.shape_of(op.signature.tensors.back().forms[0]); });
}

std::size_t selective_scan_workspace(const SelectiveScanInputs& inputs) {
  return from_shapes(inputs, workspace);
}

void selective_scan(const Engine& engine, Stream stream, const SelectiveScanOutputs& outputs,
                    const SelectiveScanInputs& inputs, const SelectiveScanOptions& options,
                    Workspace workspace) {
  const auto& [u, delta, A, B, C, D, z, delta_bias, initial_state] = inputs;
  Call(op, u, delta, A, B, C, D, z, delta_bias, initial_state, options.delta_softplus,
       options.a_is_log, options.unordered, outputs.out, outputs.last_state, outputs.checkpoints)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
