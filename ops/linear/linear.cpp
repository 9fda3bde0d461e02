#include "ops/core/activation.hpp"
#include "ops/linear/product.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "linear";
constexpr int finish_threads = 256, finish_depth = 8;
constexpr int head_start_bytes = 1024;

/// The sizes are not baked in. The kernels reach memory's speed without that, and each of a
/// model's many shapes would need its own.
struct LinearSpec {
  LinearSpec(DType dtype, Activation activation) : dtype(dtype), activation(activation) {
    if (static_cast<std::size_t>(activation) >= activation_names.size())
      reject("{}: {} is not an Activation", name, static_cast<int>(activation));
  }

  Params params() const {
    return {{"dtype", dtype},
            {"activation", std::string(activation_names.at(static_cast<std::size_t>(activation)))}};
  }

  DType dtype;
  Activation activation;
  ProductKind kind = {};
};

Program plan(const LinearSpec& spec, Arch /*arch*/) {
  return builtin_program(name, std::string("linear/") + name, name, spec.params(),
                         ProductTiling::of(spec.kind, spec.dtype).constants());
}

Program plan_finish(const LinearSpec& spec, Arch /*arch*/) {
  return builtin_program(name, std::string("linear/") + name, "finish_linear", spec.params(),
                         {{"threads", finish_threads}, {"depth", finish_depth}});
}

std::vector<Program> variants(const Params& params, Arch arch) {
  using enum ProductKind;
  LinearSpec spec(get_storage_type(name, params, "dtype"),
                  parse_activation(get<std::string>(params, "activation")));
  std::vector<Program> programs{plan_finish(spec, arch)};
  for (const ProductKind kind : {short_narrow, short_wide, tall_narrow, tall_wide, strided}) {
    spec.kind = kind;
    programs.push_back(plan(spec, arch));
  }
  return programs;
}

constexpr std::array<OpParam, 2> parameters{{
    {"dtype", OpParam::Type::dtype, "", "the type of all tensors: fp32, fp16 or bf16"},
    {"activation", OpParam::Type::choice, "none", "none, silu, gelu, gelu_tanh, relu or softplus",
     activation_names},
}};

constexpr std::array<std::string_view, 2> samples{"dtype=bf16 activation=gelu",
                                                  "dtype=fp32 activation=softplus"};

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
std::optional<MatrixProduct> whole_product(const Tensor& out, const LinearInputs& inputs,
                                           const LinearOptions& options) {
  if (options.activation != Activation::none) return std::nullopt;
  return as_matrix_product(out, inputs, options.allow_tf32);
}

bool run_by_library(const OpLauncher& launcher, const LinearSpec& spec, const ProductCall& call,
                    const Tensor& out, const LinearInputs& inputs, void* workspace,
                    const LinearOptions& options) {
  std::optional<MatrixProduct> product = whole_product(out, inputs, options);
  const bool is_whole = product.has_value();
  const void* sums = static_cast<std::byte*>(workspace) + Cublas::workspace_bytes;
  if (!is_whole) {
    product = as_matrix_product({sums, DType::fp32, out.shape}, {inputs.x, inputs.weight},
                                options.allow_tf32);
  }
  if (!call.multiply_by_library(launcher, product, workspace)) return false;
  // An empty grid runs nothing, but it has the op recorded.
  if (is_whole && launcher.config().record.empty()) return true;
  const std::int64_t elements = is_whole ? 0 : call.rows * call.out_features;
  launcher.launch(
      plan_finish, spec,
      {divide_up(elements, std::int64_t{finish_threads} * finish_depth), finish_threads},
      call.arguments(1), static_cast<const float*>(sums));
  return true;
}

}  // namespace

extern constexpr Op linear_op{name,       "out = activation(x weight^T + bias) + residual",
                              parameters, variants,
                              samples,    open_cublas};

std::size_t linear_workspace(const Tensor& out, const LinearInputs& inputs,
                             const LinearOptions& options) {
  const std::int64_t rows = count_rows(name, inputs.x.shape);
  if (rows <= few_rows) return 0;
  expect_rank(name, "weight", inputs.weight.shape, 2, 2, "[out_features, in_features]");
  count_rows(name, out.shape);
  for (const auto& addend : {inputs.bias, inputs.residual}) {
    if (addend) count_rows(name, addend->shape);
  }
  const std::int64_t sums = whole_product(out, inputs, options) ? 0 : rows * inputs.weight.shape[0];
  return Cublas::workspace_bytes + static_cast<std::size_t>(sums) * sizeof(float);
}

[[gnu::flatten]] void linear(const Engine& engine, Stream stream, const Tensor& out,
                             const LinearInputs& inputs, Workspace workspace,
                             const LinearOptions& options) {
  const ProductCall call(name, out, inputs);
  LinearSpec spec(out.dtype, options.activation);
  if (call.out.empty()) return;
  if (call.rows > few_rows) call.expect_room(workspace, linear_workspace(out, inputs, options));

  const OpLauncher launcher(engine, stream, call.device);
  if (call.rows > few_rows &&
      run_by_library(launcher, spec, call, out, inputs, workspace.data, options)) {
    return;
  }
  const std::int64_t multiprocessors = launcher.device().multiprocessors;
  spec.kind = call.kind(suits_wide_tiles(call, multiprocessors));
  const ProductTiling tiling = ProductTiling::of(spec.kind, spec.dtype);
  const std::int64_t resident = multiprocessors * tiling.resident_blocks;
  const LinearArgs args = call.arguments(tiling.even_columns(call.out_features, resident));
  launcher.launch(plan, spec,
                  {divide_up(call.rows, tiling.rows) * args.row_tiles.value, tiling.threads()},
                  args, HeadStart{static_cast<unsigned>(resident), head_start_bytes});
}

}  // namespace fusejit
