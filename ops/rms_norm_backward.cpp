#include "ops/norm.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "rms_norm_backward";

/// The threads that share a multiprocessor, which leaves each of them 128 registers: more would
/// spill.
constexpr int resident_threads = 512;

RowTiling tiling_of(std::int64_t hidden, DType dtype) { return {hidden, dtype, resident_threads}; }

int resident_blocks(const RowTiling& tiling) { return resident_threads / tiling.block_threads(); }

/// The most blocks, and so rows of partial sums, on any GPU: enough for 256 multiprocessors.
std::int64_t most_blocks(const RowTiling& tiling, std::int64_t rows) {
  return std::min<std::int64_t>(tiling.blocks_for(rows), 256 * resident_blocks(tiling));
}

Params params_of(const NormSpec& spec) { return spec.params({"weight_grad", spec.weight_grad}); }

Program plan(const NormSpec& spec, Arch /*arch*/) {
  const RowTiling tiling = tiling_of(spec.hidden, spec.dtype);
  Params variant = tiling.constants();
  variant.push_back({"resident_blocks", resident_blocks(tiling)});
  variant.push_back({"aligned", spec.aligned});
  return builtin_program(name, name, params_of(spec), std::move(variant));
}

Program plan_sum(const NormSpec& spec, Arch /*arch*/) {
  return builtin_program(name, "sum_partials", params_of(spec), {});
}

std::vector<Program> variants(const Params& params, Arch arch) {
  NormSpec spec = NormSpec::from(name, params);
  spec.weight_grad = spec.weight && get<bool>(params, "weight_grad");
  std::vector<Program> programs = both_alignments(spec, plan, arch);
  if (spec.weight_grad) programs.push_back(plan_sum(spec, arch));
  return programs;
}

constexpr auto parameters =
    norm_parameters({"weight_grad", OpParam::Type::boolean, "weight", "whether dweight is wanted"});

constexpr std::array<std::string_view, 4> samples{
    "hidden=128,4096,5120,8192 dtype=bf16",
    "hidden=111,8192,1048576 dtype=fp16 weight_dtype=fp32 weight_offset=1",
    "hidden=1,4098 dtype=fp32 weight_grad=false",
    "hidden=768 dtype=bf16 weight=false",
};

}  // namespace

extern constexpr Op rms_norm_backward_op{name, "the gradients of rms_norm's x and weight",
                                         parameters, variants, samples};

std::size_t rms_norm_backward_workspace(const ConstTensor& x) {
  const std::int64_t rows = count_rows(name, x.shape);
  const NormSpec spec(name, x.shape.back(), x.dtype, std::nullopt, 0, 0);
  if (rows == 0 || spec.hidden == 0) return 0;
  return static_cast<std::size_t>(most_blocks(tiling_of(spec.hidden, x.dtype), rows) *
                                  spec.hidden) *
         sizeof(float);
}

[[gnu::flatten]] void rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                        const std::optional<Tensor>& dweight, const ConstTensor& dy,
                                        const ConstTensor& x,
                                        const std::optional<ConstTensor>& weight,
                                        Workspace workspace, const RmsNormOptions& options) {
  const Operand input(name, "x", x);
  const Operand upstream(name, "dy", dy);
  const Operand scale(name, "weight", weight);
  const Operand input_grad(name, "dx", dx);
  const Operand scale_grad(name, "dweight", dweight);
  const Operand scratch(name, workspace, dweight ? rms_norm_backward_workspace(x) : 0);
  if (dweight && !weight) reject("{}: there is a dweight but no weight", name);
  NormSpec spec(name, x.shape.back(), x.dtype, dtype_of(weight), options.eps,
                options.weight_offset);
  spec.weight_grad = dweight.has_value();

  for (const Operand* operand : {&upstream, &input_grad}) {
    operand->expect_dtype(x.dtype);
    operand->expect_shape(x.shape);
  }
  scale.expect_shape({spec.hidden});
  scale_grad.expect_shape({spec.hidden});
  scale_grad.expect_dtype(spec.weight_dtype);
  input_grad.expect_distinct_elements();
  scale_grad.expect_distinct_elements();
  input_grad.expect_same_or_apart_from(upstream);
  input_grad.expect_same_or_apart_from(input);
  input_grad.expect_apart_from(scale);
  for (const Operand* operand : {&input, &upstream, &scale, &input_grad}) {
    scale_grad.expect_apart_from(*operand);
    scratch.expect_apart_from(*operand);
  }
  scratch.expect_apart_from(scale_grad);
  const int device = Operand::common_device(input, upstream, scale, input_grad, scale_grad);
  if (input.empty() && scale_grad.empty()) return;

  const OpLauncher launcher(engine, stream, device);
  std::int64_t blocks = 0;
  if (!input.empty()) {
    const RowTiling tiling = tiling_of(spec.hidden, spec.dtype);
    const auto map = map_rows(input_grad, upstream, input);
    blocks = std::min<std::int64_t>(most_blocks(tiling, map.rows),
                                    launcher.device().multiprocessors * resident_blocks(tiling));
    NormSpec laid_out = spec;
    laid_out.aligned = tiling.is_aligned(input, upstream, scale, input_grad);
    launcher.launch(plan, laid_out, blocks, tiling.block(), RowArgument(input_grad), workspace.data,
                    RowArgument(upstream), RowArgument(input), RowArgument(scale), map);
  }
  if (dweight) {
    launcher.launch(plan_sum, spec, (spec.hidden + 31) / 32, {32, 32}, RowArgument(scale_grad),
                    workspace.data, static_cast<int>(blocks));
  }
}

}  // namespace fusejit
