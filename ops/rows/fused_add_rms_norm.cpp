#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "fused_add_rms_norm";

RowTiling tiling_of(const NormSpec& spec) {
  return {spec.hidden, spec.dtype, {.loads = 2, .threads = 512, .stretches = true}};
}

Program plan(const AddNormSpec& spec, Arch /*arch*/) {
  return builtin_program(name, std::string("rows/") + name, name,
                         spec.add_params({{"round_before_weight", spec.round_before_weight},
                                          {"round_sum", spec.round_sum}}),
                         tiling_of(spec).constants(spec.aligned));
}

void set_rounding(AddNormSpec& spec, bool before_weight, bool sum) {
  spec.round_before_weight = spec.weight && before_weight;
  spec.round_sum = sum && spec.residual_dtype != DType::fp32;
}

std::vector<Program> variants(const Params& params, Arch arch) {
  AddNormSpec spec = AddNormSpec::from(name, params);
  set_rounding(spec, get<bool>(params, "round_before_weight"), get<bool>(params, "round_sum"));
  return both_alignments(spec, plan, arch);
}

constexpr auto parameters = add_norm_parameters(
    round_before_weight_parameter, OpParam{"round_sum", OpParam::Type::boolean, "false",
                                           "normalise the sum as it is stored, rounded"});

constexpr std::array<std::string_view, 3> samples{
    "hidden=4096,32768 dtype=bf16",
    "hidden=111,65536 dtype=fp16 weight_offset=1 alpha=0.5 round_sum=true round_before_weight=true",
    "hidden=18944 dtype=bf16 residual_dtype=fp32 weight_dtype=fp32",
};

}  // namespace

extern constexpr Op fused_add_rms_norm_op{
    name, "residual_out = x + alpha * residual; out = rms_norm of that", parameters, variants,
    samples};

[[gnu::flatten]] void fused_add_rms_norm(const Engine& engine, Stream stream, const Tensor& out,
                                         const Tensor& residual_out, const ConstTensor& x,
                                         const ConstTensor& residual,
                                         const std::optional<ConstTensor>& weight,
                                         const FusedAddRmsNormOptions& options) {
  const Operand input(name, "x", x);
  const Operand addend(name, "residual", residual);
  const Operand scale(name, "weight", weight);
  const Operand output(name, "out", out);
  const Operand sum(name, "residual_out", residual_out);
  AddNormSpec spec(
      name, {name, x.shape.back(), x.dtype, dtype_of(weight), options.eps, options.weight_offset},
      residual.dtype, options.alpha);
  set_rounding(spec, options.round_before_weight, options.round_sum);

  scale.expect_shape({spec.hidden});
  addend.expect_shape(x.shape);
  output.expect_like(x.dtype, x.shape);
  sum.expect_like(residual.dtype, x.shape);
  for (const Operand* written : {&output, &sum}) {
    written->expect_writable_over(input, addend);
    written->expect_apart_from(scale);
  }
  output.expect_apart_from(sum);
  const int device = Operand::common_device(input, addend, scale, output, sum);
  if (input.empty()) return;

  const RowTiling tiling = tiling_of(spec);
  spec.aligned = tiling.is_aligned(input, addend, scale, output, sum);
  const auto map = map_rows(output, sum, input, addend);
  OpLauncher(engine, stream, device)
      .launch(plan, spec, {tiling.blocks_for(map.rows), tiling.block()}, RowArgument(output),
              RowArgument(sum), RowArgument(input), RowArgument(addend), RowArgument(scale), map);
}

}  // namespace fusejit
