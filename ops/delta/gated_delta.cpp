// The chunked rule and its backward pass. Both first prepare each chunk. In the backward pass a
// forward scan then leaves the errors and the state at each chunk's start, and a reverse one gives
// dv and leaves the state's gradient at each chunk's end. From those, all chunks find the rest at
// once.
#include "ops/delta/delta.hpp"

namespace fusejit {
namespace {

using namespace chunks;
using namespace delta_op;

Tiling tiling_of(const Spec& spec) {
  return {spec, spec.size("value_size"), spec.size("key_size"), true};
}

/// It has the room of two fp32 tiles, and Steps for two heads.
const StagedKernel steps_kernel("delta/steps", "delta_steps", [](const Spec& spec) {
  const Tiling tiling = tiling_of(spec);
  return Stages{.tiling = tiling,
                .tiles = 8 * tile_elements / tiling.tile_bytes,
                .stage_tiles = 0,
                .most = 2,
                .threads = 128,
                .more_bytes = 512};
});

StagedKernel scan_kernel(ScanKind kind) {
  return {"delta/scan", "delta_scan",
          [kind](const Spec& spec) { return scan_stages(tiling_of(spec), kind); }};
}

const StagedKernel forward_kernel = scan_kernel({.outputs = true, .mixes = true});
const StagedKernel errors_kernel = scan_kernel({.outputs = true, .checkpoints = true});
const StagedKernel reverse_kernel =
    scan_kernel({.outputs = true, .mixes = true, .checkpoints = true, .reverse = true});

const StagedKernel gradients_kernel("delta/gradients", "delta_gradients", [](const Spec& spec) {
  const Tiling tiling = tiling_of(spec);
  return Stages{tiling, 2 * tiling.part_panels,
                spec.dtype() == DType::fp32 ? 3 : 3 + 2 * tiling.part_panels};
});

auto plain_kernel(const char* file, const char* entry) {
  return [file, entry](const Spec& spec, int /*variant*/, Arch /*arch*/) {
    return tiling_of(spec).program(spec, file, entry);
  };
}

bool norms_come_first(const Spec& spec, Arch /*arch*/ = {}) { return spec.dtype() == DType::fp16; }
bool norms_are_apart(const Spec& spec, Arch /*arch*/ = {}) {
  return norms_come_first(spec) || tiling_of(spec).parts > 1;
}

const OpKernel step_gradients_kernel{plain_kernel("delta/step_gradients", "delta_step_gradients")};
const OpKernel norms_kernel{plain_kernel("delta/norms", "delta_norms"), 1, norms_come_first};
const OpKernel norm_gradients_kernel{plain_kernel("delta/norms", "delta_norm_gradients"), 1,
                                     norms_are_apart};

/// The scans' rows are values' columns.
View transposed_state(const Operand& state) {
  View view = view_of(state);
  std::swap(view.stride[2], view.stride[3]);
  return view;
}

class Forward {
 public:
  explicit Forward(const Call& call) : call_(call) {}

  std::size_t workspace_bytes() const { return layout_.bytes(); }

  void find_outputs(const Launcher& launcher) const {
    ChunkScanArgs args = prepare(launcher);
    args.out = rows_of(call_["out"]);
    args.last_state = transposed_state(call_["last_state"]);
    scan(launcher, forward_kernel, args);
  }

 protected:
  DeltaStepsArgs steps_arguments() const {
    return {{vectors(call_["q"], 0), vectors(call_["k"], 1)},
            view_of(call_["g"]),
            view_of(call_["beta"]),
            sizes_.for_kernels,
            steps_,
            inverses_,
            sizes_.heads,
            sizes_.groups,
            call_.real_option(0),
            call_.flag("l2_norm") && !normalises_first()};
  }

  bool normalises_first() const { return call_.flag("l2_norm") && norms_come_first(call_); }

  RowsView vectors(const Operand& given, std::size_t side) const {
    if (!normalises_first()) return rows_of(given);
    const std::int64_t head = std::int64_t{sizes_.panels} * tile_size, step = sizes_.groups * head;
    return {{normalised_.at(side), {sizes_.length * step, step, head, 1}, {}},
            sizes_.state_size % 8 == 0};
  }

  void run_norms(const Launcher& launcher, const OpKernel& kernel, const View& of_q,
                 const View& of_k) const {
    if (vectors_ == 0) return;
    launcher.launch(kernel, 0, {{divide_up(vectors_, block_warps), 2}, block_threads},
                    DeltaNormArgs{{view_of(call_["q"]), view_of(call_["k"])},
                                  {of_q, of_k},
                                  vectors_,
                                  sizes_.length,
                                  sizes_.groups,
                                  normalises_first()});
  }

  /// Gives the arguments of a forward scan, with no output.
  ChunkScanArgs prepare(const Launcher& launcher) const {
    const DeltaStepsArgs steps = steps_arguments();
    if (normalises_first()) run_norms(launcher, norms_kernel, steps.qk[0], steps.qk[1]);
    const int pairs = divide_up(sizes_.heads / sizes_.groups, 2);
    steps_kernel.launch(call_, launcher, sizes_.slots() * sizes_.groups * pairs, steps);
    ChunkScanArgs args{};
    args.x = rows_of(call_["v"]);
    args.B = steps.qk[1];
    args.C = steps.qk[0];
    args.first_state = transposed_state(call_["initial_state"]);
    args.sequences = sizes_.for_kernels;
    args.steps = steps_;
    args.inverses = inverses_;
    args.heads = sizes_.heads;
    args.group_heads = sizes_.heads / sizes_.groups;
    args.slices = sizes_.heads * sizes_.head_slices;
    args.span = (sizes_.length / tile_size + 1) * tile_size;
    return args;
  }

  void scan(const Launcher& launcher, const StagedKernel& kernel, const ChunkScanArgs& args) const {
    kernel.launch(call_, launcher, sizes_.slots(args.span) * args.slices, args);
  }

  const Call& call_;
  Sizes sizes_{call_, tiling_of(call_), call_.size("key_heads")};
  WorkspaceLayout layout_{call_.workspace()};
  std::int64_t places_ = sizes_.slots() * sizes_.heads;
  void* steps_ = layout_.take(places_ * sizes_.steps_bytes);
  void* inverses_ = layout_.take(places_ * sizes_.tile_bytes);
  std::int64_t vectors_ = sizes_.batch * sizes_.length * sizes_.groups;
  std::int64_t norm_bytes_ =
      norms_come_first(call_) ? vectors_ * sizes_.panels * sizes_.tile_bytes / tile_size : 0;
  std::array<void*, 2> normalised_{layout_.take(norm_bytes_), layout_.take(norm_bytes_)};
};

class Backward : public Forward {
 public:
  using Forward::Forward;

  void find_gradients(const Launcher& launcher) const {
    ChunkScanArgs forward = prepare(launcher), reverse = forward;
    forward.out = rows_in(errors_, sizes_, sizes_.heads);
    forward.checkpoints = states_;
    scan(launcher, errors_kernel, forward);

    std::swap(reverse.B, reverse.C);
    reverse.x = rows_of(call_["dy"]);
    reverse.out = rows_of(call_["dv"]);
    reverse.first_state = transposed_state(call_["dlast_state"]);
    reverse.last_state = transposed_state(call_["dinitial_state"]);
    reverse.checkpoints = dstates_;
    scan(launcher, reverse_kernel, reverse);

    const DeltaGradientsArgs args{steps_arguments(),
                                  {reverse.x, reverse.out, forward.out},
                                  {rows_of(call_["dq"]), rows_of(call_["dk"])},
                                  view_of(call_["dg"]),
                                  view_of(call_["dbeta"]),
                                  {states_, dstates_},
                                  terms_};
    gradients_kernel.launch(call_, launcher, sizes_.slots() * sizes_.groups * sizes_.parts, args);
    launcher.launch(step_gradients_kernel, 0,
                    {{sizes_.slots(), divide_up(sizes_.heads, block_warps)}, block_threads}, args);
    if (call_.flag("l2_norm") && norms_are_apart(call_))
      run_norms(launcher, norm_gradients_kernel, args.dqk[0], args.dqk[1]);
  }

 private:
  std::int64_t slices_ = places_ * sizes_.head_slices;
  void* errors_ = layout_.take(sizes_.batch * sizes_.length * sizes_.heads * sizes_.head_slices *
                               sizes_.tile_bytes / tile_size);
  void* states_ = layout_.take(slices_ * sizes_.panels * sizes_.tile_bytes);
  void* dstates_ = layout_.take(slices_ * sizes_.panels * sizes_.tile_bytes);
  int terms_bytes_ =
      call_.dtype() == DType::fp32 ? sizeof(DeltaTerms<double>) : sizeof(DeltaTerms<float>);
  void* terms_ = layout_.take(slices_ * sizes_.parts * terms_bytes_);
};

void check(Call& call) {
  check_heads(call);
  check_sequences(call);
}

const std::string state_form =
    "fp32[offsets - 1, heads, key_size, value_size] if cu_seqlens | fp32[batch, heads, key_size, "
    "value_size]";
const std::string all_inputs =
    inputs + "\n cu_seqlens?: int32[offsets]\n initial_state?: " + state_form;

const Op& op = add_op({
    .name = "gated_delta",
    .summary = "the gated delta rule over a sequence, in chunks",
    .signature = {all_inputs + options + R"(
        return_last_state: bool
        -> out: like v
        -> last_state?: )" +
                      state_form + "; if return_last_state",
                  params},
    .check = check,
    .kernels = with_kernels({&steps_kernel, &forward_kernel}, {&norms_kernel}),
    .loads_together = true,
    .run = [](const Call& call, const Launcher& launcher) { Forward(call).find_outputs(launcher); },
    .workspace = [](const Call& call) { return Forward(call).workspace_bytes(); },
    .wants_copy = wants_copy,
    .gradient = "gated_delta_backward",
    .samples = samples,
});

const Op& backward_op = add_op({
    .name = "gated_delta_backward",
    .summary = "the gradients of gated_delta's inputs",
    .signature = {"dy: like v" + all_inputs + "\n dlast_state?: " + state_form + options + R"(
        -> dq: like q
        -> dk: like k
        -> dv: like v
        -> dg?: like g
        -> dbeta?: like beta
        -> dinitial_state?: like initial_state)",
                  params},
    .check = check,
    .kernels = with_kernels({&steps_kernel, &errors_kernel, &reverse_kernel, &gradients_kernel},
                            {&step_gradients_kernel, &norms_kernel, &norm_gradients_kernel}),
    .loads_together = true,
    .run = [](const Call& call,
              const Launcher& launcher) { Backward(call).find_gradients(launcher); },
    .workspace = [](const Call& call) { return Backward(call).workspace_bytes(); },
    .wants_copy = wants_copy,
    .samples = samples,
});

std::size_t workspace_of(const Op& its, const GatedDeltaInputs& given,
                         const GatedDeltaSequences& sequences, auto... leading) {
  constexpr auto none = std::nullopt;
  const ConstTensor q{.dtype = given.q.dtype, .shape = given.q.shape},
      v{.dtype = given.q.dtype, .shape = given.v.shape};
  std::optional<ConstTensor> offsets;
  if (sequences.cu_seqlens)
    offsets = ConstTensor{.dtype = DType::int32, .shape = sequences.cu_seqlens->shape};
  return its.workspace(Call::of_shapes(its, leading..., q, none, v, none, none, offsets));
}

}  // namespace

std::size_t gated_delta_workspace(const GatedDeltaInputs& inputs,
                                  const GatedDeltaSequences& sequences) {
  return workspace_of(op, inputs, sequences);
}

std::size_t gated_delta_backward_workspace(const GatedDeltaInputs& inputs,
                                           const GatedDeltaSequences& sequences) {
  return workspace_of(backward_op, inputs, sequences, std::nullopt);
}

void gated_delta(const Engine& engine, Stream stream, const GatedDeltaOutputs& outputs,
                 const GatedDeltaInputs& inputs, const GatedDeltaSequences& sequences,
                 Workspace workspace, const GatedDeltaOptions& options) {
  const auto& [q, k, v, g, beta] = inputs;
  Call(op, q, k, v, g, beta, sequences.cu_seqlens, sequences.initial_state,
       scale_of(inputs, options), options.l2_norm, outputs.out, outputs.last_state)
      .run(engine, stream, workspace);
}

void gated_delta_backward(const Engine& engine, Stream stream, const GatedDeltaGradients& gradients,
                          const ConstTensor& dy, const std::optional<ConstTensor>& dlast_state,
                          const GatedDeltaInputs& inputs, const GatedDeltaSequences& sequences,
                          Workspace workspace, const GatedDeltaOptions& options) {
  const auto& [q, k, v, g, beta] = inputs;
  const auto& [dq, dk, dv, dg, dbeta, dinitial_state] = gradients;
  Call(backward_op, dy, q, k, v, g, beta, sequences.cu_seqlens, sequences.initial_state,
       dlast_state, scale_of(inputs, options), options.l2_norm, dq, dk, dv, dg, dbeta,
       dinitial_state)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
