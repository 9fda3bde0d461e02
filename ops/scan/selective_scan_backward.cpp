#include "ops/core/partial_sums.hpp"
#include "ops/scan/scan.hpp"

namespace fusejit {
namespace {

using namespace lane_blocks;

int shared_bytes(const Spec& spec) {
  const int states = tile_states(spec);
  return 7 * tile_bytes(spec.dtype(), block_channels, scan_chunk) +
         2 * tile_bytes(spec.dtype("bc_dtype"), states, scan_chunk) +
         6 * float_tile_bytes(block_channels, scan_chunk) +
         2 * float_tile_bytes(states, scan_chunk) + block_warps * 2 * states * scan_chunk * 4;
}

/// Three fit an H100's shared memory, and its registers, only in the common case.
int resident_blocks(const Spec& spec) {
  const bool is_light = spec.dtype() != DType::fp32 && spec.dtype("bc_dtype") != DType::fp32 &&
                        !spec.flag("constant_b") && !spec.flag("constant_c");
  return is_light ? 3 : 2;
}

const OpKernel kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return program(
      spec, "scan/selective_scan_backward", "selective_scan_backward",
      {{"resident_blocks", resident_blocks(spec)}, {"shared_bytes", shared_bytes(spec)}});
}};

const OpKernel summaries_kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return program(spec, "scan/scan_segments", "summarise_gradients");
}};

/// How the sequences are cut, and where each array of ScanBackwardArgs lies in the workspace. All
/// are in floats.
struct WorkPlan {
  /// More multiprocessors never need less room, so a workspace is sized for this many.
  static constexpr int most_multiprocessors = 256;

  WorkPlan(const Call& call, int multiprocessors) : sizes(call) {
    // Summaries add about a quarter to the work, so segments pay only if they double the blocks.
    const std::int64_t blocks = sizes.blocks(block_channels);
    const std::int64_t places = 3 * std::min(multiprocessors, most_multiprocessors);
    const std::int64_t most = std::clamp<std::int64_t>(sizes.chunks / 8, 1, 128);
    const std::int64_t wanted =
        std::clamp<std::int64_t>(places / std::max<std::int64_t>(blocks, 1), 1, most);
    segment_chunks = std::max<std::int64_t>(divide_up(sizes.chunks, wanted), 1);
    segments = std::max<std::int64_t>(divide_up(sizes.chunks, segment_chunks), 1);

    const std::int64_t lanes = sizes.batch * wanted * sizes.channels;
    split_spacing = sizes.batch * sizes.groups * sizes.state * sizes.chunks * scan_chunk;
    splits = std::min<std::int64_t>(sizes.group_blocks(block_channels),
                                    call.flag("unordered") ? 1 : max_size);
    summaries = take(wanted > 1 ? lanes * (sizes.state + 1) : 0);
    carries = take(lanes * sizes.state);
    dA = take(lanes * sizes.state);
    dB = take(call.flag("constant_b") ? lanes * sizes.state : splits * split_spacing);
    dC = take(call.flag("constant_c") ? lanes * sizes.state : splits * split_spacing);
    dD = take(lanes * block_warps);
    ddelta_bias = take(lanes * block_warps);
  }

  std::int64_t take(std::int64_t count) {
    return std::exchange(total, total + divide_up(count, 4) * 4);
  }

  ScanSizes sizes;
  std::int64_t segments, segment_chunks, split_spacing, splits;
  std::int64_t summaries, carries, dA, dB, dC, dD, ddelta_bias, total = 0;
};

std::size_t workspace(const Call& call) {
  return WorkPlan(call, WorkPlan::most_multiprocessors).total * sizeof(float);
}

/// The unordered mode adds to one array for each of dB and dC, which a sum of nothing first clears.
void clear_sums(const Call& call, const Launcher& launcher, const ScanBackwardArgs& args) {
  const auto [batch, channels, length, state, groups, chunks] = ScanSizes(call);
  const std::int64_t pitch = chunks * scan_chunk;
  PartialSummer summer;
  for (const auto& [sums, is_constant] :
       {std::pair{args.dB, call.flag("constant_b")}, {args.dC, call.flag("constant_c")}}) {
    if (is_constant) continue;
    summer.add({sums, {groups * state * pitch, state * pitch, pitch, 1}, View::Type::fp32},
               {batch, groups, state, pitch}, {sums, 0, 0});
  }
  summer.launch(launcher);
}

void add_partial_sums(const Call& call, const Launcher& launcher, const WorkPlan& work,
                      const ScanBackwardArgs& args) {
  const auto [batch, channels, length, state, groups, chunks] = work.sizes;
  const std::int64_t sequences = batch * work.segments;
  PartialSummer summer;
  summer.add_by_channel(call["dA"], {args.dA, sequences, state * channels});
  summer.add_by_channel(call["dD"], {args.dD, sequences * block_warps, channels});
  summer.add_by_channel(call["ddelta_bias"], {args.ddelta_bias, sequences * block_warps, channels});
  for (const auto& [out, sums] : {std::pair{&call["dB"], args.dB}, {&call["dC"], args.dC}}) {
    if (out->present() && out->shape().size() == 2) {
      summer.add_by_channel(*out, {sums, sequences, state * channels});
    } else {
      summer.add(grouped_view(*out), {batch, groups, state, length},
                 {sums, work.splits, work.split_spacing, chunks * scan_chunk});
    }
  }
  // What each row's first segment carries out is the initial state's gradient.
  summer.add_by_channel(call["dinitial_state"], {args.carries, 1, 0});
  summer.launch(launcher);
}

void run(const Call& call, const Launcher& launcher) {
  const WorkPlan work(call, launcher.device().multiprocessors);
  auto* const floats = static_cast<float*>(call.workspace());
  const bool adds = work.splits < work.sizes.group_blocks(block_channels);
  const ScanBackwardArgs args{scan_arguments(call, work.sizes, block_channels),
                              view_of(call["dy"]),
                              view_of(call["dlast_state"]),
                              view_of(call["du"]),
                              view_of(call["ddelta"]),
                              view_of(call["dz"]),
                              static_cast<unsigned>(work.sizes.batch),
                              static_cast<unsigned>(work.segments),
                              static_cast<int>(work.segment_chunks),
                              floats + work.summaries,
                              floats + work.carries,
                              floats + work.dA,
                              floats + work.dB,
                              floats + work.dC,
                              floats + work.dD,
                              floats + work.ddelta_bias,
                              adds ? 0 : work.split_spacing};
  const std::int64_t blocks = work.sizes.blocks(block_channels);
  if (adds) clear_sums(call, launcher, args);
  if (work.segments > 1) {
    const Dim3 grid{blocks * (work.segments - 1), divide_up(work.sizes.state, tile_states(call))};
    launcher.launch(summaries_kernel, 0, {grid, block_threads}, args);
  }
  launcher.launch(kernel, 0, {blocks * work.segments, block_threads, shared_bytes(call)}, args);
  add_partial_sums(call, launcher, work, args);
}

const Op& op = add_op({
    .name = "selective_scan_backward",
    .summary = "the gradients of selective_scan's inputs",
    .signature = {R"(
        dy: like u
        dlast_state?: [batch, channels, state_size]
        checkpoints: fp32[batch, length / 32, state_size, channels])" +
                      scan_inputs + R"(
        -> du: like u; same layout
        -> ddelta: like delta; same layout
        -> dA?: like A
        -> dB?: like B
        -> dC?: like C
        -> dD?: like D
        -> dz: like z; same layout
        -> ddelta_bias?: like delta_bias
        -> dinitial_state?: like initial_state)",
                  scan_params},
    .settle = settle_scan,
    .check = check_scan,
    .kernels = {&kernel, &summaries_kernel, &PartialSummer::kernel},
    .run = run,
    .workspace = workspace,
    .samples = scan_samples,
});

}  // namespace

std::size_t selective_scan_backward_workspace(const SelectiveScanInputs& inputs,
                                              const SelectiveScanOptions& options) {
  constexpr auto none = std::nullopt;
  const ConstTensor u{.shape = inputs.u.shape}, A{.shape = inputs.A.shape},
      B{.shape = inputs.B.shape}, C{.shape = inputs.C.shape};
  return workspace(Call::of_shapes(op, none, none, none, u, none, A, B, C, options.delta_softplus,
                                   options.a_is_log, options.unordered));
}

void selective_scan_backward(const Engine& engine, Stream stream,
                             const SelectiveScanGradients& gradients, const ConstTensor& dy,
                             const std::optional<ConstTensor>& dlast_state,
                             const SelectiveScanInputs& inputs, const ConstTensor& checkpoints,
                             Workspace workspace, const SelectiveScanOptions& options) {
  const auto& [u, delta, A, B, C, D, z, delta_bias, initial_state] = inputs;
  const auto& [du, ddelta, dA, dB, dC, dD, dz, ddelta_bias, dinitial_state] = gradients;
  Call(op, dy, dlast_state, checkpoints, u, delta, A, B, C, D, z, delta_bias, initial_state,
       options.delta_softplus, options.a_is_log, options.unordered, du, ddelta, dA, dB, dC, dD, dz,
       ddelta_bias, dinitial_state)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
