// The sizes are not baked in. The kernels reach memory's speed without that, and each of a model's
// many shapes would need its own.
#include "ops/linear/product.hpp"

namespace fusejit {
namespace {

constexpr int finish_threads = 256, finish_depth = 8;
constexpr int head_start_bytes = 1024;

Program plan(const Spec& spec, int kind, Arch /*arch*/) {
  const ProductTiling tiling = ProductTiling::of(static_cast<ProductKind>(kind), spec.dtype());
  return spec.program("linear/linear", "linear", tiling.constants());
}

Program plan_finish(const Spec& spec, int /*variant*/, Arch /*arch*/) {
  return spec.program("linear/linear", "finish_linear",
                      {{"threads", finish_threads}, {"depth", finish_depth}});
}

const OpKernel kernel{plan, 5}, finish_kernel{plan_finish};

/// On the tensor cores they are a little slower, unless they do in one wave what would take two.
bool suits_wide_tiles(const ProductCall& call, std::int64_t multiprocessors) {
  const auto takes_one_wave = [&](bool wide) {
    const ProductTiling tiling = ProductTiling::of(call.kind(wide), call.x.dtype());
    return call.out_features <= multiprocessors * tiling.resident_blocks * tiling.columns;
  };
  return !takes_one_wave(false) && (call.x.dtype() == DType::fp32 || takes_one_wave(true));
}

/// The call, if cuBLASLt can do all of it. It has neither silu nor softplus, and its gelu is the
/// tanh one. Otherwise it leaves fp32 sums in the workspace, and our kernel finishes.
std::optional<MatrixProduct> whole_product(const Call& call) {
  if (call.activation() != Activation::none) return std::nullopt;
  return ProductCall{call, call["residual"]}.whole_product();
}

std::size_t workspace(const Call& call) {
  if (call.rows() <= few_rows) return 0;
  const std::int64_t sums = whole_product(call) ? 0 : call.rows() * call.size("out_features");
  return Cublas::workspace_bytes + sums * sizeof(float);
}

[[gnu::noinline]] bool run_by_library(const Call& call, const Launcher& launcher,
                                      const ProductCall& its) {
  std::optional<MatrixProduct> product = whole_product(call);
  const bool is_whole = product.has_value();
  const void* sums = static_cast<std::byte*>(call.workspace()) + Cublas::workspace_bytes;
  if (!is_whole) product = its.bare_product({sums, DType::fp32, its.out.shape()});
  if (!its.multiply_by_library(launcher, product)) return false;
  // An empty grid runs nothing, but it has the op recorded.
  if (is_whole && launcher.config().record.empty()) return true;
  const std::int64_t elements = is_whole ? 0 : its.rows * its.out_features;
  launcher.launch(finish_kernel, 0,
                  {divide_up(elements, finish_threads * finish_depth), finish_threads},
                  its.arguments(1), static_cast<const float*>(sums));
  return true;
}

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const ProductCall its{call, call["residual"]};
  if (its.rows > few_rows && run_by_library(call, launcher, its)) return;
  const std::int64_t multiprocessors = launcher.device().multiprocessors;
  const ProductKind kind = its.kind(suits_wide_tiles(its, multiprocessors));
  const ProductTiling tiling = ProductTiling::of(kind, its.x.dtype());
  const std::int64_t resident = multiprocessors * tiling.resident_blocks;
  const LinearArgs args = its.arguments(tiling.even_columns(its.out_features, resident));
  launcher.launch(kernel, kind,
                  {divide_up(its.rows, tiling.rows) * args.row_tiles.value, tiling.threads()}, args,
                  HeadStart{static_cast<unsigned>(resident), head_start_bytes});
}

const Op& op = add_op({
    .name = "linear",
    .summary = "out = activation(x weight^T + bias) + residual",
    .signature = {product_inputs + R"(
        residual?: dtype[..., out_features]
        activation: activation
        allow_tf32: bool
        -> out: dtype[..., out_features]; over residual)",
                  {product_dtype, {"activation", "none"}}},
    .kernels = {&kernel, &finish_kernel},
    .run = run,
    .workspace = workspace,
    .wants_copy = is_unreadable_factor,
    .prepare = open_cublas,
    .takes_out = true,
    .samples = {"dtype=bf16 activation=gelu", "dtype=fp32 activation=softplus"},
});

}  // namespace

std::size_t linear_workspace(const Tensor& out, const LinearInputs& inputs,
                             const LinearOptions& options) {
  if (Call::of_shapes(op, ConstTensor{.shape = inputs.x.shape}).rows() <= few_rows) return 0;
  // Only the type's size matters, and a caller may have left some at the default of fp32.
  const bool is_narrow =
      std::ranges::any_of(std::array{out.dtype, inputs.x.dtype, inputs.weight.dtype},
                          [](DType each) { return size_shift(each) == 1; });
  const auto typed = [&](std::optional<ConstTensor> tensor) {
    if (tensor) tensor->dtype = is_narrow ? DType::bf16 : DType::fp32;
    return tensor;
  };
  return workspace(Call::of_shapes(op, typed(inputs.x), typed(inputs.weight), typed(inputs.bias),
                                   typed(inputs.residual), options.activation, options.allow_tf32,
                                   typed(out)));
}

void linear(const Engine& engine, Stream stream, const Tensor& out, const LinearInputs& inputs,
            Workspace workspace, const LinearOptions& options) {
  Call(op, inputs.x, inputs.weight, inputs.bias, inputs.residual, options.activation,
       options.allow_tf32, out)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
