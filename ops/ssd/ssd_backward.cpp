// A forward scan leaves the state at each chunk's start, and a reverse one gives dx and leaves the
// state's gradient at each chunk's end. From those, all chunks find the other gradients at once.
#include "ops/core/partial_sums.hpp"
#include "ops/ssd/ssd.hpp"

namespace fusejit {
namespace {

using namespace ssd_op;

bool has_z(const Spec& spec) { return spec.flag("z"); }

// With a gate the forward scan gives its output too, which dz needs.
const StagedKernel states_kernel = scan_kernel({.checkpoints = true}, std::not_fn(has_z));
const StagedKernel ungated_kernel = scan_kernel({.outputs = true, .checkpoints = true}, has_z);
const StagedKernel reverse_kernel =
    scan_kernel({.outputs = true, .checkpoints = true, .reverse = true});

const StagedKernel gradients_kernel("ssd/gradients", "ssd_gradients", [](const Spec& spec) {
  const Tiling tiling = tiling_of(spec);
  Stages stages{tiling, 2 * tiling.part_panels, 2 + 2 * tiling.part_panels};
  stages.more_bytes = stages.most * 2 * static_cast<int>(sizeof(CheckpointUnits));
  return stages;
});

const OpKernel steps_kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return program(spec, "ssd/steps", "ssd_step_gradients");
}};

Program plan_gate(const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return program(spec, "ssd/gate", "ssd_gate");
}
const OpKernel gate_kernel{plan_gate, 1,
                           [](const Spec& spec, Arch /*arch*/) { return spec.flag("z"); }};

/// How the heads are shared out. It is the same on every GPU.
///
/// With 128 states the checkpoints are four times as large as x. So the heads take turns at that
/// memory, in passes of whole splits, none of which has over two fifths of them.
struct Splits {
  explicit Splits(const Sizes& sizes) : heads(sizes.heads) {
    const std::int64_t head_bytes =
        sizes.slots() * sizes.head_slices * sizes.panels * sizes.tile_bytes;
    const bool is_large = 2 * head_bytes * heads > 24 << 20;
    const int passes = is_large ? 3 : 1, turns = divide_up(passes, sizes.groups);
    // A pass has enough splits for a block on each multiprocessor. But a partial sum is as large as
    // two heads' checkpoints, so there is at most one for six heads.
    const int group_heads = heads / sizes.groups;
    const std::int64_t blocks = std::max<std::int64_t>(sizes.slots() * sizes.parts, 1);
    const auto filling = static_cast<int>(passes * (128 / blocks) / sizes.groups / turns);
    const int at_once = std::max(std::min(filling, group_heads / 6), 1);
    of_group = std::max(std::min(at_once * turns, group_heads), 1);
    count = of_group * sizes.groups;
    of_pass = is_large ? divide_up(count, divide_up(count, std::max(2 * count / 5, 1))) : count;
  }

  int partial_sums() const { return std::min(of_group, of_pass); }
  int first_head(int split) const { return static_cast<int>(std::int64_t{split} * heads / count); }
  int pass_heads() const {
    return static_cast<int>(divide_up(std::int64_t{of_pass} * heads, count));
  }

  int heads, of_group, of_pass, count;
};

class Backward {
 public:
  Backward(const Call& call, int multiprocessors)
      : call_(call),
        sizes_(sizes_of(call)),
        splits_(sizes_),
        layout_(call.workspace()),
        scan_(call, splits_.pass_heads(), multiprocessors, layout_) {
    const std::int64_t slots = sizes_.slots(), tokens = sizes_.batch * sizes_.length;
    const std::int64_t slices = std::int64_t{splits_.pass_heads()} * sizes_.head_slices;
    partial_spacing_ = tokens * sizes_.groups * sizes_.panels * tile_size;
    for (int side = 0; side < 2; ++side) {
      checkpoints_[side] = layout_.take(slots * slices * sizes_.panels * sizes_.tile_bytes);
      units_[side] = layout_.take<CheckpointUnits>(slots * slices * sizes_.parts);
      partials_[side] =
          layout_.take<float>(splits_.of_group > 1 ? splits_.partial_sums() * partial_spacing_ : 0);
    }
    gated_dy_ = layout_.take(call.flag("z") ? tokens * slices * sizes_.tile_bytes / tile_size : 0);
    const int terms_bytes =
        call.dtype() == DType::fp32 ? sizeof(StepTerms<double>) : sizeof(StepTerms<float>);
    terms_ = layout_.take(slots * sizes_.heads * sizes_.head_slices * sizes_.parts * terms_bytes);

    constexpr int filling_warps = 8192;
    run_slots_ = static_cast<int>(std::max<std::int64_t>(slots * sizes_.heads / filling_warps, 1));
    const std::int64_t count = runs() * sizes_.heads;
    dA_ = layout_.take<float>(count);
    ddt_bias_ = layout_.take<float>(count);
    dD_ = layout_.take<float>(count * call.size("head_size"));
  }

  std::size_t workspace_bytes() const { return layout_.bytes(); }

  void run(const Launcher& launcher) const {
    if (sizes_.sequences > 0 && sizes_.heads > 0) {
      scan_.find_steps(launcher);
      for (int split = 0; split < splits_.count; split += splits_.of_pass)
        run_pass(launcher, split, std::min(splits_.of_pass, splits_.count - split));
      find_step_gradients(launcher);
    }
    add_partial_sums(launcher);
  }

 private:
  std::int64_t runs() const { return divide_up(sizes_.slots(), run_slots_); }
  bool has_channel_d() const { return call_["D"].present() && call_["D"].shape().size() == 2; }

  void run_pass(const Launcher& launcher, int first_split, int splits) const {
    const int first_head = splits_.first_head(first_split);
    const int heads = splits_.first_head(first_split + splits) - first_head;
    ChunkScanArgs forward = scan_.arguments(first_head, heads), reverse = forward;
    forward.out = rows_of(call_["dz"]);
    forward.checkpoints = checkpoints_[0];
    forward.units = units_[0];
    scan_.launch(launcher, call_.flag("z") ? ungated_kernel : states_kernel, forward);

    reverse.x = call_.flag("z") ? take_out_gate(launcher, first_head, heads) : rows_of(call_["dy"]);
    std::swap(reverse.B, reverse.C);
    reverse.out = rows_of(call_["dx"]);
    reverse.first_state = view_of(call_["dlast_state"]);
    reverse.last_state = view_of(call_["dinitial_state"]);
    reverse.checkpoints = checkpoints_[1];
    reverse.units = units_[1];
    reverse.reverse = true;
    scan_.launch(launcher, reverse_kernel, reverse);

    gradients_kernel.launch(call_, launcher, sizes_.slots() * splits * sizes_.parts,
                            SsdProductsArgs{{reverse.x, forward.x},
                                            {forward.C, forward.B},
                                            {rows_of(call_["dC"]), rows_of(call_["dB"])},
                                            forward.sequences,
                                            forward.steps,
                                            {checkpoints_[0], checkpoints_[1]},
                                            {units_[0], units_[1]},
                                            {partials_[0], partials_[1]},
                                            partial_spacing_,
                                            terms_,
                                            sizes_.heads,
                                            sizes_.groups,
                                            splits_.of_group,
                                            splits_.partial_sums(),
                                            first_split,
                                            splits,
                                            first_head,
                                            forward.slices,
                                            has_channel_d()});
  }

  /// Gives dy silu(z) for these heads, whose rows are padded to whole slices.
  RowsView take_out_gate(const Launcher& launcher, int first_head, int heads) const {
    const int shift = size_shift(call_.dtype()), head_size = call_.size("head_size");
    const RowsView gated = rows_in(gated_dy_, sizes_, heads, first_head);
    const std::int64_t packets =
        sizes_.batch * sizes_.length * heads * divide_up(head_size, 16 >> shift);
    launcher.launch(
        gate_kernel, 0,
        {std::max<std::int64_t>(divide_up(packets, block_threads), 1), block_threads},
        SsdGateArgs{rows_of(call_["dy"]), rows_of(call_["z"]), rows_of(call_["dz"]), gated, packets,
                    static_cast<unsigned>(first_head), static_cast<unsigned>(heads),
                    static_cast<unsigned>(std::max(sizes_.length, 1))});
    return gated;
  }

  void find_step_gradients(const Launcher& launcher) const {
    launcher.launch(
        steps_kernel, 0, {{runs(), divide_up(sizes_.heads, block_warps)}, block_threads},
        SsdStepGradientsArgs{scan_.steps_arguments(), view_of(call_["ddt"]), terms_, dA_, ddt_bias_,
                             dD_, static_cast<int>(sizes_.slots()), run_slots_, has_channel_d()});
  }

  void add_partial_sums(const Launcher& launcher) const {
    const std::int64_t heads = sizes_.heads,
                       channels = has_channel_d() ? call_.size("head_size") : 1;
    PartialSummer summer;
    summer.add_by_channel(call_["dA"], {dA_, runs(), heads});
    summer.add_by_channel(call_["ddt_bias"], {ddt_bias_, runs(), heads});
    summer.add(with_dimension(with_dimension(view_of(call_["dD"]), 0), 0), {1, 1, heads, channels},
               {dD_, runs(), heads * channels});
    for (int side = 0; side < 2 && (splits_.partial_sums() > 1 || heads == 0); ++side) {
      summer.add(view_of(side == 0 ? call_["dC"] : call_["dB"]),
                 {sizes_.batch, sizes_.length, sizes_.groups, call_.size("state_size")},
                 {partials_[side], heads == 0 ? 0 : splits_.partial_sums(), partial_spacing_,
                  std::int64_t{sizes_.panels} * tile_size});
    }
    summer.launch(launcher);
  }

  const Call& call_;
  Sizes sizes_;
  Splits splits_;
  WorkspaceLayout layout_;
  Scan scan_;
  std::array<void*, 2> checkpoints_{};
  std::array<CheckpointUnits*, 2> units_{};
  std::array<float*, 2> partials_{};
  std::int64_t partial_spacing_;
  void *gated_dy_, *terms_;
  float *dA_, *ddt_bias_, *dD_;
  int run_slots_;
};

std::size_t workspace(const Call& call) {
  return Backward(call, most_multiprocessors).workspace_bytes();
}

void run(const Call& call, const Launcher& launcher) {
  Backward(call, launcher.device().multiprocessors).run(launcher);
}

const Op& op = add_op({
    .name = "ssd_backward",
    .summary = "the gradients of ssd's inputs",
    .signature = {"dy: like x" + inputs + state_form + "\n dlast_state?: " + state_form + options +
                      R"(
        -> dx: dtype[batch, length, heads, head_size]
        -> ddt?: like dt
        -> dA?: like A
        -> dB?: like B
        -> dC?: like C
        -> dD?: like D
        -> dz: like z
        -> ddt_bias?: like dt_bias
        -> dinitial_state?: like initial_state)",
                  params},
    .check = check,
    .kernels = all_kernels({&states_kernel, &reverse_kernel, &ungated_kernel, &gradients_kernel},
                           {&steps_kernel, &gate_kernel, &PartialSummer::kernel}),
    .loads_together = true,
    .run = run,
    .workspace = workspace,
    .wants_copy = wants_copy,
    .samples = samples,
});

}  // namespace

std::size_t ssd_backward_workspace(const SsdInputs& inputs) {
  return workspace(call_of_shapes(op, inputs, std::nullopt));
}

void ssd_backward(const Engine& engine, Stream stream, const SsdGradients& gradients,
                  const ConstTensor& dy, const std::optional<ConstTensor>& dlast_state,
                  const SsdInputs& inputs, Workspace workspace, const SsdOptions& options) {
  const auto& [x, dt, A, B, C, D, z, dt_bias, seq_idx, cu_seqlens, initial_state] = inputs;
  const auto& [dx, ddt, dA, dB, dC, dD, dz, ddt_bias, dinitial_state] = gradients;
  Call(op, dy, x, dt, A, B, C, D, z, dt_bias, seq_idx, cu_seqlens, initial_state, dlast_state,
       options.dt_softplus, options.dt_min, options.dt_max, dx, ddt, dA, dB, dC, dD, dz, ddt_bias,
       dinitial_state)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
