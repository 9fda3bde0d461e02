// act_and_mul and its gradients, on two tensors or on the halves of one.
#include "ops/core/activation.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/op.hpp"
#include "ops/core/rows.hpp"

namespace fusejit {
namespace {

constexpr const char* forward_name = "act_and_mul";
constexpr const char* backward_name = "act_and_mul_backward";

constexpr std::int64_t max_width = 1 << 30;

struct GateSpec {
  GateSpec(bool backward, std::int64_t width, DType dtype, Activation activation)
      : width(static_cast<int>(width)), dtype(dtype), activation(activation), backward(backward) {
    if (width > max_width)
      reject("{}: the width is {}; it must be at most {}", name(), width, max_width);
    if (activation == Activation::softplus) reject("{}: softplus is no gate", name());
    if (static_cast<std::size_t>(activation) >= activation_names.size())
      reject("{}: {} is not an Activation", name(), static_cast<int>(activation));
  }

  const char* name() const { return backward ? backward_name : forward_name; }
  RowTiling tiling() const { return {width, dtype, {.loads = 1, .threads = 256, .sums = false}}; }

  int width;
  DType dtype;
  Activation activation;
  bool backward;
  bool aligned = true;
};

Program plan(const GateSpec& spec, Arch /*arch*/) {
  const std::string activation(activation_names.at(static_cast<std::size_t>(spec.activation)));
  return builtin_program(spec.name(), "rows/act_and_mul", spec.name(),
                         {{"width", spec.width}, {"dtype", spec.dtype}, {"activation", activation}},
                         spec.tiling().constants(spec.aligned));
}

template <bool backward>
std::vector<Program> variants(const Params& params, Arch arch) {
  const char* op = backward ? backward_name : forward_name;
  return both_alignments(
      GateSpec(backward, get_size(op, params, "width"), get_storage_type(op, params, "dtype"),
               parse_activation(get<std::string>(params, "activation"))),
      plan, arch);
}

constexpr std::array<OpParam, 3> parameters{{
    {"width", OpParam::Type::integer, "", "the width of a and of b: half that of a packed input"},
    {"dtype", OpParam::Type::dtype, "", "the type of all tensors: fp32, fp16 or bf16"},
    {"activation", OpParam::Type::choice, "silu", "silu, gelu, gelu_tanh, relu or none",
     std::span(activation_names).first(5)},
}};

constexpr std::array<std::string_view, 3> samples{
    "width=14336 dtype=bf16 activation=silu,gelu",
    "width=111 dtype=fp16 activation=gelu_tanh,relu",
    "width=6 dtype=fp32 activation=gelu,none",
};

/// Launches on the kernel's tensors, which have been checked and have one shape.
template <class... Operands>
void launch(const Engine& engine, Stream stream, GateSpec spec, const Operand& first,
            const Operands&... rest) {
  const int device = Operand::common_device(first, rest...);
  if (first.empty()) return;
  const RowTiling tiling = spec.tiling();
  spec.aligned = tiling.is_aligned(first, rest...);
  const auto map = map_rows(first, rest...);
  OpLauncher(engine, stream, device)
      .launch(plan, spec, {tiling.blocks_for(map.rows) * tiling.slices(), tiling.block()},
              RowArgument(first), RowArgument(rest)..., map);
}

/// A packed tensor, and the first and second half of its last dimension.
struct Packed {
  template <class Void>
  Packed(const char* op, const char* name, const BasicTensor<Void>& tensor)
      : whole(op, name, tensor),
        halves(split(op, name, tensor, whole)),
        first(op, name, halves[0]),
        second(op, name, halves[1]) {}
  Packed(const Packed&) = delete;

  static std::array<ConstTensor, 2> split(const char* op, const char* name, ConstTensor half,
                                          const Operand& whole) {
    const std::size_t last = half.shape.size() - 1;
    if (half.shape[last] % 2 != 0)
      reject("{}: {} has shape {}; its width must be even", op, name, to_text(half.shape));
    half.shape[last] /= 2;
    if (whole.empty()) return {half, half};
    half.strides = {};
    for (std::size_t dim = 0; dim <= last; ++dim) half.strides.push_back(whole.stride(dim));
    ConstTensor other = half;
    other.data = static_cast<const std::byte*>(half.data) +
                 (half.shape[last] * half.strides[last] << size_shift(half.dtype));
    return {half, other};
  }

  Operand whole;
  std::array<ConstTensor, 2> halves;
  Operand first, second;
};

}  // namespace

extern constexpr Op act_and_mul_op{forward_name, "out = activation(a) * b", parameters,
                                   variants<false>, samples};

extern constexpr Op act_and_mul_backward_op{backward_name, "the gradients of act_and_mul's a and b",
                                            parameters, variants<true>, samples};

[[gnu::flatten]] void act_and_mul(const Engine& engine, Stream stream, const Tensor& out,
                                  const ConstTensor& a, const ConstTensor& b,
                                  const ActAndMulOptions& options) {
  const Operand gate(forward_name, "a", a);
  const Operand factor(forward_name, "b", b);
  const Operand output(forward_name, "out", out);
  for (const Operand* operand : {&factor, &output}) operand->expect_like(a.dtype, a.shape);
  output.expect_writable_over(gate, factor);
  launch(engine, stream, {false, a.shape.back(), a.dtype, options.activation}, output, gate,
         factor);
}

[[gnu::flatten]] void act_and_mul_backward(const Engine& engine, Stream stream, const Tensor& da,
                                           const Tensor& db, const ConstTensor& dy,
                                           const ConstTensor& a, const ConstTensor& b,
                                           const ActAndMulOptions& options) {
  const Operand gate(backward_name, "a", a);
  const Operand factor(backward_name, "b", b);
  const Operand upstream(backward_name, "dy", dy);
  const Operand gate_grad(backward_name, "da", da);
  const Operand factor_grad(backward_name, "db", db);
  for (const Operand* operand : {&factor, &upstream, &gate_grad, &factor_grad})
    operand->expect_like(a.dtype, a.shape);
  for (const Operand* written : {&gate_grad, &factor_grad})
    written->expect_writable_over(gate, factor, upstream);
  gate_grad.expect_apart_from(factor_grad);
  launch(engine, stream, {true, a.shape.back(), a.dtype, options.activation}, gate_grad,
         factor_grad, upstream, gate, factor);
}

[[gnu::flatten]] void act_and_mul_packed(const Engine& engine, Stream stream, const Tensor& out,
                                         const ConstTensor& x, const ActAndMulOptions& options) {
  const Packed input(forward_name, "x", x);
  const Operand output(forward_name, "out", out);
  output.expect_like(x.dtype, input.first.shape());
  output.expect_writable_over(input.first, input.second);
  launch(engine, stream, {false, out.shape.back(), x.dtype, options.activation}, output,
         input.first, input.second);
}

[[gnu::flatten]] void act_and_mul_packed_backward(const Engine& engine, Stream stream,
                                                  const Tensor& dx, const ConstTensor& dy,
                                                  const ConstTensor& x,
                                                  const ActAndMulOptions& options) {
  const Packed input(backward_name, "x", x);
  const Packed input_grad(backward_name, "dx", dx);
  const Operand upstream(backward_name, "dy", dy);
  input_grad.whole.expect_like(x.dtype, x.shape);
  upstream.expect_like(x.dtype, input.first.shape());
  input_grad.whole.expect_writable_over(input.whole, upstream);
  launch(engine, stream, {true, dy.shape.back(), x.dtype, options.activation}, input_grad.first,
         input_grad.second, upstream, input.first, input.second);
}

}  // namespace fusejit
