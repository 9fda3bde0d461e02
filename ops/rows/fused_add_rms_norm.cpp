#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

RowTiling tiling_of(const Spec& spec) {
  return {spec.size("hidden"), spec.dtype(), {.loads = 2, .threads = 512, .stretches = true}};
}

const OpKernel kernel = row_kernel("rows/fused_add_rms_norm", tiling_of);

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const auto [x, residual, weight, out, sum] = call.tensors<5>();
  const auto map = map_rows(out, sum, x, residual);
  launch_rows(launcher, kernel, tiling_of(call), map, out, sum, x, residual, weight);
}

void settle(Spec& spec) {
  settle_add_norm(spec, {"round_before_weight"});
  if (spec.dtype("residual_dtype") == DType::fp32) spec.set("round_sum", false);
}

const Op& op = add_op({
    .name = "fused_add_rms_norm",
    .summary = "residual_out = x + alpha * residual; out = rms_norm of that",
    .signature = {R"(
        x: dtype[..., hidden]
        residual: residual_dtype[..., hidden]
        weight?: weight_dtype[hidden]
        eps: float
        alpha: float
        weight_offset: float
        round_before_weight: bool
        round_sum: bool
        -> out: like x; over x, residual
        -> residual_out: like residual; over x, residual)",
                  add_norm_params(
                      {rounding_param,
                       {"round_sum", "false", "normalise the sum as it is stored, rounded"}})},
    .settle = settle,
    .kernels = {&kernel},
    .run = run,
    .gradient = "fused_add_rms_norm_backward",
    .takes_out = true,
    .samples = {"hidden=4096,32768 dtype=bf16",
                "hidden=111,65536 dtype=fp16 weight_offset=1 alpha=0.5 round_sum=true "
                "round_before_weight=true",
                "hidden=18944 dtype=bf16 residual_dtype=fp32 weight_dtype=fp32"},
});

}  // namespace

void fused_add_rms_norm(const Engine& engine, Stream stream, const Tensor& out,
                        const Tensor& residual_out, const ConstTensor& x,
                        const ConstTensor& residual, const std::optional<ConstTensor>& weight,
                        const FusedAddRmsNormOptions& options) {
  Call(op, x, residual, weight, options.eps, options.alpha, options.weight_offset,
       options.round_before_weight, options.round_sum, out, residual_out)
      .run(engine, stream);
}

}  // namespace fusejit
