#include "ops/core/partial_sums.hpp"
#include "ops/scan/scan.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "selective_scan_backward";

constexpr int block_channels = 32, block_warps = 4, block_threads = 32 * block_warps;

int tile_states(const ScanSpec& spec) { return spec.state_size <= 8 ? 8 : 16; }

int shared_bytes(const ScanSpec& spec) {
  const int states = tile_states(spec);
  return 7 * tile_bytes(spec.dtype, block_channels, scan_chunk) +
         2 * tile_bytes(spec.bc_dtype, states, scan_chunk) +
         6 * float_tile_bytes(block_channels, scan_chunk) +
         2 * float_tile_bytes(states, scan_chunk) + block_warps * 2 * states * scan_chunk * 4;
}

/// Three fit an H100's shared memory, and its registers, only in the common case.
int resident_blocks(const ScanSpec& spec) {
  const bool is_light = spec.dtype != DType::fp32 && spec.bc_dtype != DType::fp32 &&
                        !spec.constant_b && !spec.constant_c;
  return is_light ? 3 : 2;
}

Program program(const ScanSpec& spec, const char* file, const char* kernel, Params variant) {
  variant.insert(variant.end(), {{"softplus", spec.softplus},
                                 {"tile_states", tile_states(spec)},
                                 {"channels", block_channels},
                                 {"threads", block_threads},
                                 {"steps", scan_chunk}});
  return builtin_program(name, std::string("scan/") + file, kernel, spec.params(),
                         std::move(variant));
}

Program plan(const ScanSpec& spec, Arch /*arch*/) {
  return program(
      spec, name, name,
      {{"resident_blocks", resident_blocks(spec)}, {"shared_bytes", shared_bytes(spec)}});
}

Program plan_summaries(const ScanSpec& spec, Arch /*arch*/) {
  return program(spec, "scan_segments", "summarise_segments", {});
}

Program plan_sums(const ScanSpec& spec, Arch /*arch*/) {
  return PartialSummer::program(name, spec.params());
}

std::vector<Program> variants(const Params& params, Arch arch) {
  const ScanSpec spec = ScanSpec::from(name, params);
  return {plan(spec, arch), plan_summaries(spec, arch), plan_sums(spec, arch)};
}

/// How the sequences are cut, and where each array of ScanBackwardArgs lies in the workspace. All
/// are in floats.
struct WorkPlan {
  /// More multiprocessors never need less room, so a workspace is sized for this many.
  static constexpr int most_multiprocessors = 256;

  WorkPlan(const ScanSizes& sizes, const SelectiveScanInputs& inputs, bool unordered,
           int multiprocessors) {
    // Summaries add about a quarter to the work, so segments pay only if they double the blocks.
    const std::int64_t blocks = sizes.batch * sizes.row_blocks(block_channels);
    const std::int64_t places = 3 * std::min(multiprocessors, most_multiprocessors);
    const std::int64_t most = std::clamp<std::int64_t>(sizes.chunks() / 8, 1, 128);
    const std::int64_t wanted =
        std::clamp<std::int64_t>(places / std::max<std::int64_t>(blocks, 1), 1, most);
    segment_chunks = std::max<std::int64_t>(divide_up(sizes.chunks(), wanted), 1);
    segments = std::max<std::int64_t>(divide_up(sizes.chunks(), segment_chunks), 1);

    const std::int64_t lanes = sizes.batch * wanted * sizes.channels;
    slab = sizes.batch * sizes.groups * sizes.state * sizes.chunks() * scan_chunk;
    slabs = std::min(sizes.group_blocks(block_channels), unordered ? 1 : max_size);
    summaries = take(wanted > 1 ? lanes * (sizes.state + 1) : 0);
    carries = take(lanes * sizes.state);
    dA = take(lanes * sizes.state);
    dB = take(inputs.B.shape.size() == 2 ? lanes * sizes.state : slabs * slab);
    dC = take(inputs.C.shape.size() == 2 ? lanes * sizes.state : slabs * slab);
    dD = take(lanes * block_warps);
    ddelta_bias = take(lanes * block_warps);
  }

  std::int64_t take(std::int64_t count) {
    return std::exchange(total, total + divide_up(count, 4) * 4);
  }

  std::int64_t segments, segment_chunks, slab, slabs;
  std::int64_t summaries, carries, dA, dB, dC, dD, ddelta_bias, total = 0;
};

/// The checked gradients of a call.
struct Gradients {
  Gradients(const ScanCall& call, const SelectiveScanGradients& given)
      : du(name, "du", given.du),
        ddelta(name, "ddelta", given.ddelta),
        dA(name, "dA", given.dA),
        dB(name, "dB", given.dB),
        dC(name, "dC", given.dC),
        dD(name, "dD", given.dD),
        dz(name, "dz", given.dz),
        ddelta_bias(name, "ddelta_bias", given.ddelta_bias),
        dinitial_state(name, "dinitial_state", given.dinitial_state) {
    for (const auto& [gradient, input] : {std::pair{&du, &call.u},
                                          {&ddelta, &call.delta},
                                          {&dA, &call.A},
                                          {&dB, &call.B},
                                          {&dC, &call.C},
                                          {&dD, &call.D},
                                          {&dz, &call.z},
                                          {&ddelta_bias, &call.delta_bias},
                                          {&dinitial_state, &call.initial_state}}) {
      expect_gradient_of(name, *gradient, *input);
    }
    if (call.z.present() && !dz.present()) reject("{}: z is given, so dz must be too", name);
  }

  Operand du, ddelta, dA, dB, dC, dD, dz, ddelta_bias, dinitial_state;
};

/// The unordered mode adds to its one slab, which a sum of no slabs first clears.
void clear_slabs(const OpLauncher& launcher, const ScanCall& call, const ScanBackwardArgs& args) {
  const std::int64_t pitch = call.sizes.chunks() * scan_chunk, state = call.sizes.state;
  const std::int64_t groups = call.sizes.groups;
  PartialSummer summer;
  for (const auto& [slab, is_constant] :
       {std::pair{args.dB, call.spec.constant_b}, {args.dC, call.spec.constant_c}}) {
    if (is_constant) continue;
    summer.add({slab, {groups * state * pitch, state * pitch, pitch, 1}, View::Type::fp32},
               {call.sizes.batch, groups, state, pitch}, {slab, 0, 0});
  }
  summer.launch(launcher, plan_sums, call.spec);
}

void sum_slabs(const OpLauncher& launcher, const ScanCall& call, const Gradients& gradients,
               const WorkPlan& work, const ScanBackwardArgs& args) {
  const auto [batch, channels, length, state, groups] = call.sizes;
  const std::int64_t sequences = batch * work.segments;
  PartialSummer summer;
  const auto add_over_time = [&, channels = channels](const Operand& out, const float* slabs,
                                                      std::int64_t count, std::int64_t rows) {
    summer.add(with_channels_last(view_of(out)), {1, 1, rows, channels},
               {slabs, count, rows * channels});
  };
  add_over_time(gradients.dA, args.dA, sequences, state);
  add_over_time(gradients.dD, args.dD, sequences * block_warps, 1);
  add_over_time(gradients.ddelta_bias, args.ddelta_bias, sequences * block_warps, 1);
  for (const auto& [out, slabs] : {std::pair{&gradients.dB, args.dB}, {&gradients.dC, args.dC}}) {
    if (out->present() && out->shape().size() == 2) {
      add_over_time(*out, slabs, sequences, state);
    } else {
      summer.add(ScanCall::grouped_view(*out), {batch, groups, state, length},
                 {slabs, work.slabs, work.slab, call.sizes.chunks() * scan_chunk});
    }
  }
  // What each row's first segment carries out is the initial state's gradient.
  summer.add(with_channels_last(view_of(gradients.dinitial_state), true),
             {1, batch, state, channels}, {args.carries, 1, 0});
  summer.launch(launcher, plan_sums, call.spec);
}

}  // namespace

extern constexpr Op selective_scan_backward_op{name, "the gradients of selective_scan's inputs",
                                               scan_parameters, variants, scan_samples};

std::size_t selective_scan_backward_workspace(const SelectiveScanInputs& inputs,
                                              const SelectiveScanOptions& options) {
  const WorkPlan work({name, inputs}, inputs, options.unordered, WorkPlan::most_multiprocessors);
  return static_cast<std::size_t>(work.total) * sizeof(float);
}

void selective_scan_backward(const Engine& engine, Stream stream,
                             const SelectiveScanGradients& gradients, const ConstTensor& dy,
                             const std::optional<ConstTensor>& dlast_state,
                             const SelectiveScanInputs& inputs, const ConstTensor& checkpoints,
                             Workspace workspace, const SelectiveScanOptions& options) {
  const ScanCall call(name, inputs, options);
  const Gradients out(call, gradients);
  const Operand upstream(name, "dy", dy), dlast(name, "dlast_state", dlast_state);
  const Operand saved(name, "checkpoints", checkpoints);
  const Operand scratch(name, workspace, selective_scan_backward_workspace(inputs, options));
  upstream.expect_like(inputs.u.dtype, inputs.u.shape);
  dlast.expect_shape(call.sizes.states());
  call.expect_checkpoints(saved);
  expect_separate({&out.du, &out.ddelta, &out.dA, &out.dB, &out.dC, &out.dD, &out.dz,
                   &out.ddelta_bias, &out.dinitial_state, &scratch},
                  {&call.u, &call.delta, &call.A, &call.B, &call.C, &call.D, &call.z,
                   &call.delta_bias, &call.initial_state, &upstream, &dlast, &saved});
  const int device =
      call.common_device(upstream, dlast, saved, out.du, out.ddelta, out.dA, out.dB, out.dC, out.dD,
                         out.dz, out.ddelta_bias, out.dinitial_state);

  const OpLauncher launcher(engine, stream, device);
  const WorkPlan work(call.sizes, inputs, options.unordered, launcher.device().multiprocessors);
  auto* const floats = static_cast<float*>(workspace.data);
  const bool adds = work.slabs < call.sizes.group_blocks(block_channels);
  const ScanBackwardArgs args{call.arguments(saved, block_channels),
                              view_of(upstream),
                              view_of(dlast),
                              view_of(out.du),
                              view_of(out.ddelta),
                              view_of(out.dz),
                              static_cast<unsigned>(call.sizes.batch),
                              static_cast<unsigned>(work.segments),
                              static_cast<int>(work.segment_chunks),
                              floats + work.summaries,
                              floats + work.carries,
                              floats + work.dA,
                              floats + work.dB,
                              floats + work.dC,
                              floats + work.dD,
                              floats + work.ddelta_bias,
                              adds ? 0 : work.slab};
  const std::int64_t row_blocks = call.sizes.batch * call.sizes.row_blocks(block_channels);
  if (adds) clear_slabs(launcher, call, args);
  if (work.segments > 1) {
    const Dim3 grid{row_blocks * (work.segments - 1),
                    divide_up(call.sizes.state, tile_states(call.spec))};
    launcher.launch(plan_summaries, call.spec, {grid, block_threads}, args);
  }
  const auto bytes = static_cast<std::size_t>(shared_bytes(call.spec));
  launcher.launch(plan, call.spec, {row_blocks * work.segments, block_threads, bytes}, args);
  sum_slabs(launcher, call, out, work, args);
}

}  // namespace fusejit
