#include <bit>

#include "ops/scan/scan.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "selective_state_update";

/// Aligned runs load whole, and in a large batch a thread takes several rows of them.
enum class Kind : std::uint8_t { general, aligned, aligned_rows };

struct UpdateSpec {
  std::uint16_t state_size;
  DType dtype, state_dtype, bc_dtype;
  bool z, softplus;
  Kind kind = Kind::general;
};

/// The constants that selective_state_update.cuh reads from a Spec.
struct UpdateTiling {
  explicit UpdateTiling(const UpdateSpec& spec) {
    const int states = std::bit_ceil(spec.state_size);
    run = std::clamp(16 >> size_shift(spec.state_dtype), states / 32, states);
    parts = states / run;
    rows = spec.kind == Kind::aligned_rows ? 16 / std::max(run, 4) : 1;
  }

  static constexpr int threads = 256;
  int run, parts, rows;
};

Program plan(const UpdateSpec& spec, Arch /*arch*/) {
  const UpdateTiling tiling(spec);
  return builtin_program(name, std::string("scan/") + name, name,
                         {{"state_size", int{spec.state_size}},
                          {"dtype", spec.dtype},
                          {"state_dtype", spec.state_dtype},
                          {"bc_dtype", spec.bc_dtype},
                          {"z", spec.z},
                          {"dt_softplus", spec.softplus}},
                         {{"softplus", spec.softplus},
                          {"aligned", spec.kind != Kind::general},
                          {"run", tiling.run},
                          {"parts", tiling.parts},
                          {"rows", tiling.rows},
                          {"threads", UpdateTiling::threads}});
}

std::vector<Program> variants(const Params& params, Arch arch) {
  UpdateSpec spec{checked_state_size(name, get_size(name, params, "state_size")),
                  get_storage_type(name, params, "dtype"),
                  get_storage_type(name, params, "state_dtype"),
                  get_storage_type(name, params, "bc_dtype"),
                  get<bool>(params, "z"),
                  get<bool>(params, "dt_softplus")};
  std::vector<Program> programs;
  for (const Kind kind : {Kind::aligned, Kind::aligned_rows, Kind::general}) {
    spec.kind = kind;
    programs.push_back(plan(spec, arch));
  }
  return programs;
}

constexpr std::array<OpParam, 6> parameters{{
    scan_parameters[0],
    {"dtype", OpParam::Type::dtype, "", "the type of x, dt and z: fp32, fp16 or bf16"},
    {"state_dtype", OpParam::Type::dtype, "fp32", "the type of the state"},
    {"bc_dtype", OpParam::Type::dtype, "dtype", "the type of B and C"},
    scan_parameters[3],
    {"dt_softplus", OpParam::Type::boolean, "false", "whether dt goes through softplus"},
}};

constexpr std::array<std::string_view, 3> samples{
    "state_size=16 dtype=bf16 dt_softplus=true",
    "state_size=256 dtype=fp32 state_dtype=bf16 z=false",
    "state_size=5 dtype=fp16 state_dtype=fp16 bc_dtype=fp32",
};

/// The channels of a state, as the kernel sees them: in heads. Without heads each group is one.
class Heads {
 public:
  Heads(const Dims& state, std::int64_t groups)
      : count(state.size() == 4 ? state[1] : groups), given_(state.size() == 4) {
    expect_groups_divide(name, groups, state[1], given_ ? "heads" : "channels");
    size = given_ ? state[2] : state[1] / groups;
  }

  /// The shape (before..., channels, after...) that the caller's tensors have.
  Dims shape(Dims before, const Dims& after = {}) const {
    before.push_back(given_ ? count : count * size);
    if (given_) before.push_back(size);
    for (const std::int64_t each : after) before.push_back(each);
    return before;
  }

  /// Of a tensor whose channels are at `dim`.
  View view(const Operand& tensor, std::size_t dim) const {
    const View whole = view_of(tensor);
    return given_ ? whole : with_dimension(whole, dim, size * whole.stride[dim]);
  }

  std::int64_t count, size;

 private:
  bool given_;
};

}  // namespace

extern constexpr Op selective_state_update_op{
    name, "one step of selective_scan, on a state that it updates", parameters, variants, samples};

[[gnu::flatten]] void selective_state_update(const Engine& engine, Stream stream, const Tensor& out,
                                             const Tensor& state,
                                             const SelectiveStateUpdateInputs& inputs,
                                             const SelectiveStateUpdateOptions& options) {
  const Operand h(name, "state", state), output(name, "out", out);
  const Operand x(name, "x", inputs.x), dt(name, "dt", inputs.dt), z(name, "z", inputs.z);
  const Operand A(name, "A", inputs.A), B(name, "B", inputs.B), C(name, "C", inputs.C);
  const Operand D(name, "D", inputs.D), dt_bias(name, "dt_bias", inputs.dt_bias);
  const Operand indices(name, "state_batch_indices", inputs.state_batch_indices,
                        Operand::Indices{});
  expect_rank(name, "state", state.shape, 3, 4,
              "[slots, channels, state] or [slots, heads, channels, state]");
  expect_rank(name, "B", B.shape(), 2, 3, "[batch, state] or [batch, groups, state]");
  UpdateSpec spec{checked_state_size(name, state.shape.back()),
                  x.dtype(),
                  h.dtype(),
                  B.dtype(),
                  z.present(),
                  options.dt_softplus};
  const bool has_groups = B.shape().size() == 3;
  const std::int64_t batch = x.shape()[0], groups = has_groups ? B.shape()[1] : 1;
  const Heads heads(state.shape, groups);
  for (const Operand* operand : {&x, &dt, &z, &output})
    operand->expect_like(x.dtype(), heads.shape({batch}));
  for (const Operand* operand : {&B, &C}) {
    operand->expect_like(B.dtype(), has_groups ? Dims(batch, groups, spec.state_size)
                                               : Dims(batch, spec.state_size));
  }
  A.expect_shape(heads.shape({}, {spec.state_size}));
  for (const Operand* operand : {&D, &dt_bias}) operand->expect_shape(heads.shape({}));
  expect_slots(name, h, indices, batch);
  expect_separate({&output, &h}, {&x, &dt, &z, &A, &B, &C, &D, &dt_bias, &indices});
  const int device = Operand::common_device(x, h, dt, A, B, C, D, z, dt_bias, indices, output);
  if (x.empty()) return;

  const int run = UpdateTiling(spec).run;
  const auto has_runs = [run](const Operand& tensor) {
    return has_aligned_lines(tensor, tensor.shape().size() - 1, run);
  };
  if (spec.state_size % run == 0 && has_runs(h) && has_runs(B) && has_runs(C)) {
    const bool is_large =
        batch >= 4 && batch * heads.count * heads.size * spec.state_size >= 1 << 20;
    spec.kind = is_large ? Kind::aligned_rows : Kind::aligned;
  }
  const UpdateTiling tiling(spec);
  const std::int64_t head_threads = divide_up(heads.size * tiling.parts, 32) * 32;
  const std::int64_t threads = std::min<std::int64_t>(head_threads, UpdateTiling::threads);
  const std::int64_t head_blocks = divide_up(head_threads, threads);
  const auto grouped = [&](const Operand& tensor) {
    return has_groups ? view_of(tensor) : with_dimension(view_of(tensor), 1);
  };
  const StateUpdateArgs args{heads.view(output, 1),
                             heads.view(h, 1),
                             heads.view(x, 1),
                             heads.view(dt, 1),
                             heads.view(z, 1),
                             heads.view(A, 0),
                             grouped(B),
                             grouped(C),
                             heads.view(D, 0),
                             heads.view(dt_bias, 0),
                             view_of(indices),
                             static_cast<int>(batch),
                             static_cast<int>(state.shape[0]),
                             static_cast<int>(heads.size),
                             divisor(heads.count),
                             divisor(heads.count / groups),
                             divisor(head_blocks),
                             options.a_is_log,
                             A.dtype() == DType::fp32 && has_runs(A)};
  const std::int64_t blocks = divide_up(batch, tiling.rows) * heads.count * head_blocks;
  OpLauncher(engine, stream, device).launch(plan, spec, {blocks, threads}, args);
}

}  // namespace fusejit
