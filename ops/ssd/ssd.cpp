#include "ops/ssd/ssd.hpp"

namespace fusejit {
namespace {

using namespace ssd_op;

const StagedKernel kernel = scan_kernel({.outputs = true});

std::size_t workspace(const Call& call) {
  WorkspaceLayout layout(nullptr);
  const Scan scan(call, call.size("heads"), most_multiprocessors, layout);
  return layout.bytes();
}

void run(const Call& call, const Launcher& launcher) {
  WorkspaceLayout layout(call.workspace());
  const Scan scan(call, call.size("heads"), launcher.device().multiprocessors, layout);
  ChunkScanArgs args = scan.arguments(0, call.size("heads"));
  args.out = rows_of(call["out"]);
  args.last_state = view_of(call["last_state"]);
  scan.find_steps(launcher);
  scan.launch(launcher, kernel, args);
}

const Op& op = add_op({
    .name = "ssd",
    .summary = "Mamba-2's recurrence over a sequence, in chunks",
    .signature = {inputs + state_form + options + R"(
        return_last_state: bool
        -> out: dtype[batch, length, heads, head_size]
        -> last_state?: )" +
                      state_form + "; if return_last_state",
                  params},
    .check = check,
    .kernels = all_kernels({&kernel}),
    .loads_together = true,
    .run = run,
    .workspace = workspace,
    .wants_copy = wants_copy,
    .gradient = "ssd_backward",
    .samples = samples,
});

}  // namespace

std::size_t ssd_workspace(const SsdInputs& inputs) { return workspace(call_of_shapes(op, inputs)); }

void ssd(const Engine& engine, Stream stream, const SsdOutputs& outputs, const SsdInputs& inputs,
         Workspace workspace, const SsdOptions& options) {
  const auto& [x, dt, A, B, C, D, z, dt_bias, seq_idx, cu_seqlens, initial_state] = inputs;
  Call(op, x, dt, A, B, C, D, z, dt_bias, seq_idx, cu_seqlens, initial_state, options.dt_softplus,
       options.dt_min, options.dt_max, outputs.out, outputs.last_state)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
