#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "rms_norm";

RowTiling tiling_of(const NormSpec& spec) {
  // A multiprocessor needs three blocks to overlap one row's loads with another's stores. It fits
  // them up to 448 threads; past that, fewer threads hold more each. 256 can hold 64 KiB.
  const std::int64_t bytes = spec.hidden << size_shift(spec.dtype);
  const int threads = bytes <= 448 * 32 ? 448 : bytes <= 64 << 10 ? 256 : 512;
  return {spec.hidden, spec.dtype, {.loads = 2, .threads = threads, .stretches = true}};
}

Program plan(const NormSpec& spec, Arch /*arch*/) {
  return builtin_program(name, std::string("rows/") + name, name,
                         spec.params({{"round_before_weight", spec.round_before_weight}}),
                         tiling_of(spec).constants(spec.aligned));
}

std::vector<Program> variants(const Params& params, Arch arch) {
  NormSpec spec = NormSpec::from(name, params);
  spec.round_before_weight = spec.weight && get<bool>(params, "round_before_weight");
  return both_alignments(spec, plan, arch);
}

constexpr auto parameters = norm_parameters(round_before_weight_parameter);

constexpr std::array<std::string_view, 4> samples{
    "hidden=128,4096,18944 dtype=bf16",
    "hidden=111,1048576 dtype=fp16 weight_dtype=fp32 weight_offset=1 "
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
  output.expect_like(x.dtype, x.shape);
  output.expect_writable_over(input);
  output.expect_apart_from(scale);
  const int device = Operand::common_device(input, output, scale);
  NormSpec spec(name, x.shape.back(), x.dtype, dtype_of(weight), options.eps,
                options.weight_offset);
  spec.round_before_weight = spec.weight && options.round_before_weight;
  if (input.empty()) return;

  const RowTiling tiling = tiling_of(spec);
  spec.aligned = tiling.is_aligned(input, output, scale);
  const auto map = map_rows(output, input);
  OpLauncher(engine, stream, device)
      .launch(plan, spec, {tiling.blocks_for(map.rows), tiling.block()}, RowArgument(output),
              RowArgument(input), RowArgument(scale), map);
}

}  // namespace fusejit
