#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

RowTiling tiling_of(const Spec& spec) {
  // A multiprocessor needs three blocks to overlap one row's loads with another's stores. It fits
  // them up to 448 threads; past that, fewer threads hold more each. 256 can hold 64 KiB.
  const int bytes = spec.size("hidden") << size_shift(spec.dtype());
  const int threads = bytes <= 448 * 32 ? 448 : bytes <= 64 << 10 ? 256 : 512;
  return {spec.size("hidden"), spec.dtype(), {.loads = 2, .threads = threads, .stretches = true}};
}

const OpKernel kernel = row_kernel("rows/rms_norm", tiling_of);

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const auto [x, weight, out] = call.tensors<3>();
  launch_rows(launcher, kernel, tiling_of(call), map_rows(out, x), out, x, weight);
}

const Op& op = add_op({
    .name = "rms_norm",
    .summary = "out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset)",
    .signature = {R"(
        x: dtype[..., hidden]
        weight?: weight_dtype[hidden]
        eps: float
        weight_offset: float
        round_before_weight: bool
        -> out: like x; over x)",
                  norm_params({rounding_param})},
    .settle = [](Spec& spec) { settle_norm(spec, {"round_before_weight"}); },
    .kernels = {&kernel},
    .run = run,
    .gradient = "rms_norm_backward",
    .takes_out = true,
    .samples =
        {"hidden=128,4096,18944 dtype=bf16",
         "hidden=111,1048576 dtype=fp16 weight_dtype=fp32 weight_offset=1 round_before_weight=true",
         "hidden=1,4098,16384 dtype=fp32", "hidden=768 dtype=bf16 weight=false"},
});

}  // namespace

void rms_norm(const Engine& engine, Stream stream, const Tensor& out, const ConstTensor& x,
              const std::optional<ConstTensor>& weight, const RmsNormOptions& options) {
  Call(op, x, weight, options.eps, options.weight_offset, options.round_before_weight, out)
      .run(engine, stream);
}

}  // namespace fusejit
