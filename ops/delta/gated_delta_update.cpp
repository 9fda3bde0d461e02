#include "ops/delta/delta.hpp"

namespace fusejit {
namespace {

using namespace delta_op;

/// A warp takes 32 rows and 32 columns of a state.
int threads(const Spec& spec) { return divide_up(spec.size("key_size"), 32) * 32; }

const OpKernel kernel{[](const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return spec.program("delta/update", "delta_update", {{"threads", threads(spec)}});
}};

RowsView runs_of(const Operand& tensor, int count) {
  return {view_of(tensor),
          !tensor.empty() && tensor.shape()[3] % count == 0 && tensor.has_aligned_rows(count)};
}

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const auto [state, q, k, v, g, beta, indices, out] = call.tensors<8>();
  const int heads = call.size("heads");
  const std::int64_t blocks =
      std::int64_t{call.size("batch")} * heads * divide_up(call.size("value_size"), 32);
  if (call.size("length") == 0) return;
  launcher.launch(
      kernel, 0, {blocks, threads(call)},
      DeltaUpdateArgs{runs_of(q, 8), runs_of(k, 8), runs_of(v, 4), runs_of(state, 4), view_of(g),
                      view_of(beta), view_of(out), view_of(indices), call.size("length"),
                      call.size("slots"), divisor(heads), divisor(heads / call.size("key_heads")),
                      call.real_option(0), call.flag("l2_norm")});
}

const Op& op = add_op({
    .name = "gated_delta_update",
    .summary = "a few steps of the gated delta rule, on a state in place",
    .signature =
        {"state!: state_dtype[slots, heads, key_size, value_size]" + inputs +
             "\n state_indices?: int32[batch]" + options + "\n -> out: like v",
         {params[0], params[1], params[2], {"state_dtype", "fp32", "the type of the state"}}},
    .check =
        [](Call& call) {
          check_heads(call);
          expect_slots(call, "state_indices");
        },
    .kernels = {&kernel},
    .run = run,
    .samples = {samples[0], samples[1] + " state_dtype=bf16"},
});

}  // namespace

void gated_delta_update(const Engine& engine, Stream stream, const Tensor& out, const Tensor& state,
                        const GatedDeltaInputs& inputs,
                        const std::optional<ConstTensor>& state_indices,
                        const GatedDeltaOptions& options) {
  const auto& [q, k, v, g, beta] = inputs;
  Call(op, state, q, k, v, g, beta, state_indices, scale_of(inputs, options), options.l2_norm, out)
      .run(engine, stream);
}

}  // namespace fusejit
