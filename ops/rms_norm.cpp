#include <cmath>

#include "fusejit/ops.hpp"
#include "ops/launch.hpp"
#include "ops/op.hpp"
#include "ops/rows.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "rms_norm";

/// All that the kernel bakes in.
struct Spec {
  std::int64_t hidden;
  SpecFloat eps;
  SpecFloat weight_offset;
  DType dtype;
  DType weight_dtype;
  bool weight;
  bool round_before_weight;
  bool aligned = true;
  std::array<char, 3> unused = {};
};

/// The one gate that calls and manifests both pass, so that they accept and name the same kernels.
Spec make_spec(std::int64_t hidden, DType dtype, std::optional<DType> weight,
               const RmsNormOptions& options) {
  if (hidden < 0 || hidden > max_row_width) {
    reject("{}: the width is {}; it must be at most {}", name, hidden, max_row_width);
  }
  if (!std::isfinite(options.eps) || options.eps < 0) {
    reject("{}: eps is {}; it must be finite and not negative", name, options.eps);
  }
  if (!std::isfinite(options.weight_offset) || (!weight && options.weight_offset != 0)) {
    reject("{}: weight_offset is {}; it must be finite, and 0 without a weight", name,
           options.weight_offset);
  }
  return {.hidden = hidden,
          .eps = options.eps,
          .weight_offset = options.weight_offset,
          .dtype = dtype,
          .weight_dtype = weight.value_or(dtype),
          .weight = weight.has_value(),
          .round_before_weight = weight && options.round_before_weight};
}

Program plan(const Spec& spec, Arch /*arch*/) {
  Params variant = RowTiling(spec.hidden, spec.dtype).constants();
  variant.push_back({"aligned", spec.aligned});
  return builtin_program(name,
                         {{"hidden", spec.hidden},
                          {"dtype", spec.dtype},
                          {"eps", float{spec.eps}},
                          {"weight", spec.weight},
                          {"weight_dtype", spec.weight_dtype},
                          {"weight_offset", float{spec.weight_offset}},
                          {"round_before_weight", spec.round_before_weight}},
                         std::move(variant));
}

std::vector<Program> variants(const Params& params, Arch arch) {
  const auto hidden = get<std::int64_t>(params, "hidden");
  if (hidden < 1) reject("{}: hidden is {}; it must be at least 1", name, hidden);
  for (const char* type : {"dtype", "weight_dtype"}) {
    check_storage_type(name, type, get<DType>(params, type));
  }
  std::optional<DType> weight;
  if (get<bool>(params, "weight")) weight = get<DType>(params, "weight_dtype");
  const Spec aligned = make_spec(hidden, get<DType>(params, "dtype"), weight,
                                 {.eps = get<float>(params, "eps"),
                                  .weight_offset = get<float>(params, "weight_offset"),
                                  .round_before_weight = get<bool>(params, "round_before_weight")});
  Spec strided = aligned;
  strided.aligned = false;
  return {plan(aligned, arch), plan(strided, arch)};
}

using enum OpParam::Type;
constexpr std::array<OpParam, 7> parameters{{
    {"hidden", integer, "", "the width of a row, from 1 to 1048576"},
    {"dtype", dtype, "", "the type of x and out: fp32, fp16 or bf16"},
    {"eps", real, "1e-6", "added to the mean square"},
    {"weight", boolean, "true", "whether there is a weight"},
    {"weight_dtype", dtype, "dtype", "the weight's type"},
    {"weight_offset", real, "0", "added to the weight: 1 for Gemma"},
    {"round_before_weight", boolean, "false", "round to dtype before weighting, as Llama does"},
}};

constexpr std::array<std::string_view, 4> samples{
    "hidden=128,4096,5120,8192 dtype=bf16",
    "hidden=111,32768,1048576 dtype=fp16 weight_dtype=fp32 weight_offset=1 "
    "round_before_weight=true",
    "hidden=1,4098,16384 dtype=fp32",
    "hidden=768 dtype=bf16 weight=false",
};

}  // namespace

extern constexpr Op rms_norm_op{name, "out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset)",
                                parameters, variants, samples};

[[gnu::flatten]] void rms_norm(const Engine& engine, Stream stream, const Tensor& out,
                               const ConstTensor& x, const std::optional<ConstTensor>& weight,
                               const RmsNormOptions& options) {
  const Operand input(name, "x", x);
  const Operand output(name, "out", out);
  const Operand scale(name, "weight", weight);
  scale.expect_shape({x.shape.back()});
  output.expect_dtype(x.dtype);
  output.expect_shape(x.shape);
  output.expect_distinct_elements();
  output.expect_same_or_apart_from(input);
  output.expect_apart_from(scale);
  const int device = Operand::common_device(input, output, scale);
  Spec spec = make_spec(x.shape.back(), x.dtype,
                        weight ? std::optional(weight->dtype) : std::nullopt, options);
  if (input.empty()) return;

  const RowTiling tiling(spec.hidden, spec.dtype);
  spec.aligned = input.has_aligned_rows(tiling.pack()) && output.has_aligned_rows(tiling.pack()) &&
                 scale.has_aligned_rows(tiling.pack());
  const auto map = map_rows(output, input);
  launch_op(engine, plan, spec, tiling.launch_config(map.rows, stream, device), RowArgument(output),
            RowArgument(input), RowArgument(scale), map);
}

}  // namespace fusejit
