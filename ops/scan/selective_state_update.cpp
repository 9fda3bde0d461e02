#include "ops/scan/scan.hpp"

namespace fusejit {
namespace {

/// The variants. Aligned runs load whole, and in a large batch a thread takes several rows of them.
enum class Kind : std::uint8_t { general, aligned, aligned_rows };

/// The constants that selective_state_update.cuh reads from a Spec.
struct UpdateTiling {
  explicit UpdateTiling(const Spec& spec) {
    const int states = static_cast<int>(std::bit_ceil<unsigned>(spec.size("state_size")));
    run = std::clamp(16 >> size_shift(spec.dtype("state_dtype")), states / 32, states);
    parts = states / run;
  }

  int rows(Kind kind) const { return kind == Kind::aligned_rows ? 16 / std::max(run, 4) : 1; }

  static constexpr int threads = 256;
  int run, parts;
};

Program plan(const Spec& spec, int variant, Arch /*arch*/) {
  const UpdateTiling tiling(spec);
  const auto kind = static_cast<Kind>(variant);
  return spec.program("scan/selective_state_update", "selective_state_update",
                      {{"softplus", spec.flag("dt_softplus")},
                       {"aligned", kind != Kind::general},
                       {"run", tiling.run},
                       {"parts", tiling.parts},
                       {"rows", tiling.rows(kind)},
                       {"threads", UpdateTiling::threads}});
}

const OpKernel kernel{plan, 3};

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const auto [state, x, dt, A, B, C, D, z, dt_bias, indices, out] = call.tensors<11>();
  const std::int64_t batch = x.shape()[0], state_size = state.shape().back();
  // The kernel sees the channels in heads. Where the state has none, each group is one.
  const bool has_heads = state.shape().size() == 4, has_groups = B.shape().size() == 3;
  const std::int64_t groups = has_groups ? B.shape()[1] : 1;
  const std::int64_t heads = has_heads ? x.shape()[1] : groups;
  const std::int64_t head_size = has_heads ? x.shape()[2] : x.shape()[1] / groups;
  const auto in_heads = [&](const Operand& tensor, std::size_t dim) {
    const View whole = view_of(tensor);
    return has_heads ? whole : with_dimension(whole, dim, head_size * whole.stride[dim]);
  };
  const auto in_groups = [&](const Operand& tensor) {
    return has_groups ? view_of(tensor) : with_dimension(view_of(tensor), 1);
  };

  const UpdateTiling tiling(call);
  const auto has_runs = [&](const Operand& tensor) {
    return tensor.has_aligned_lines(tensor.shape().size() - 1, tiling.run);
  };
  Kind kind = Kind::general;
  if (state_size % tiling.run == 0 && has_runs(state) && has_runs(B) && has_runs(C)) {
    const bool is_large = batch >= 4 && batch * heads * head_size * state_size >= 1 << 20;
    kind = is_large ? Kind::aligned_rows : Kind::aligned;
  }
  const std::int64_t head_threads = divide_up(head_size * tiling.parts, 32) * 32;
  const std::int64_t threads = std::min<std::int64_t>(head_threads, UpdateTiling::threads);
  const std::int64_t head_blocks = divide_up(head_threads, threads);
  const StateUpdateArgs args{in_heads(out, 1),
                             in_heads(state, 1),
                             in_heads(x, 1),
                             in_heads(dt, 1),
                             in_heads(z, 1),
                             in_heads(A, 0),
                             in_groups(B),
                             in_groups(C),
                             in_heads(D, 0),
                             in_heads(dt_bias, 0),
                             view_of(indices),
                             static_cast<int>(batch),
                             static_cast<int>(state.shape()[0]),
                             static_cast<int>(head_size),
                             divisor(heads),
                             divisor(heads / groups),
                             divisor(head_blocks),
                             call.flag("a_is_log"),
                             A.dtype() == DType::fp32 && has_runs(A)};
  const std::int64_t blocks = divide_up(batch, tiling.rows(kind)) * heads * head_blocks;
  launcher.launch(kernel, kind, {blocks, threads}, args);
}

void check(Call& call) {
  const Dims& state = call.tensor(0).shape();
  expect_groups_divide(call.size("groups"), static_cast<int>(state[1]),
                       state.size() == 4 ? "heads" : "channels");
  expect_slots(call, "state_batch_indices");
}

const Op& op = add_op({
    .name = "selective_state_update",
    .summary = "one step of selective_scan, on a state that it updates",
    .signature = {R"(
        state!: state_dtype[slots, heads?, channels, state_size]
        x: dtype[batch, heads?, channels]
        dt: like x
        A: [heads?, channels, state_size]
        B: bc_dtype[batch, groups?, state_size]
        C: like B
        D?: [heads?, channels]
        z?: like x
        dt_bias?: [heads?, channels]
        state_batch_indices?: int32[batch]
        dt_softplus: bool
        a_is_log: bool
        -> out: like x)",
                  {scan_params[0],
                   {"dtype", "", "the type of x, dt and z: fp32, fp16 or bf16"},
                   {"state_dtype", "fp32", "the type of the state"},
                   {"bc_dtype", "dtype", "the type of B and C"},
                   scan_params[3],
                   {"dt_softplus", "false", "whether dt goes through softplus"}}},
    .check = check,
    .kernels = {&kernel},
    .run = run,
    .samples = {"state_size=16 dtype=bf16 dt_softplus=true",
                "state_size=256 dtype=fp32 state_dtype=bf16 z=false",
                "state_size=5 dtype=fp16 state_dtype=fp16 bc_dtype=fp32"},
});

}  // namespace

void selective_state_update(const Engine& engine, Stream stream, const Tensor& out,
                            const Tensor& state, const SelectiveStateUpdateInputs& inputs,
                            const SelectiveStateUpdateOptions& options) {
  const auto& [x, dt, A, B, C, D, z, dt_bias, indices] = inputs;
  Call(op, state, x, dt, A, B, C, D, z, dt_bias, indices, options.dt_softplus, options.a_is_log,
       out)
      .run(engine, stream);
}

}  // namespace fusejit
