// act_and_mul and its gradients, on two tensors or on the halves of one.
#include "fusejit/ops.hpp"
#include "ops/core/rows.hpp"

namespace fusejit {
namespace {

RowTiling tiling_of(const Spec& spec) {
  return {spec.size("width"), spec.dtype(), {.loads = 1, .threads = 256, .sums = false}};
}

const OpKernel kernel = row_kernel("rows/act_and_mul", tiling_of);

void launch(const Call& call, const Launcher& launcher, const auto&... tensors) {
  launch_rows(launcher, kernel, tiling_of(call), map_rows(tensors...), tensors...);
}

/// The first or second half of its last dimension.
ConstTensor half_of(const Operand& whole, int which) {
  ConstTensor half{whole.data(), whole.dtype(), whole.shape(), whole.shape()};
  whole.for_each_stride([&](std::size_t dim, std::int64_t step) { half.strides[dim] = step; });
  const std::int64_t width = half.shape[half.shape.size() - 1] /= 2;
  half.data = static_cast<const std::byte*>(half.data) +
              (which * width * half.strides.back() << size_shift(half.dtype));
  return half;
}

[[gnu::flatten]] void run_forward(const Call& call, const Launcher& launcher) {
  const auto [a, b, out] = call.tensors<3>();
  if (b.present()) return launch(call, launcher, out, a, b);
  launch(call, launcher, out, Operand(half_of(a, 0)), Operand(half_of(a, 1)));
}

[[gnu::flatten]] void run_backward(const Call& call, const Launcher& launcher) {
  const auto [dy, a, b, da, db] = call.tensors<5>();
  if (b.present()) return launch(call, launcher, da, db, dy, a, b);
  launch(call, launcher, Operand(half_of(da, 0)), Operand(half_of(da, 1)), dy,
         Operand(half_of(a, 0)), Operand(half_of(a, 1)));
}

const std::string inputs = R"(
    a: dtype[..., width] if b | dtype[..., width * 2]
    b?: like a
    activation: activation)";

const std::vector<Variable> params{
    {"width", "", "the width of a and of b: half that of a packed input"},
    {"dtype", "", "the type of all tensors: fp32, fp16 or bf16"},
    {.name = "activation", .fallback = "silu", .activations = ~set_of(Activation::softplus)}};

const std::vector<std::string> samples{"width=14336 dtype=bf16 activation=silu,gelu",
                                       "width=111 dtype=fp16 activation=gelu_tanh,relu",
                                       "width=6 dtype=fp32 activation=gelu,none"};

const Op& forward = add_op({
    .name = "act_and_mul",
    .summary = "out = activation(a) * b",
    .signature = {inputs + "\n-> out: dtype[..., width]; over a, b", params},
    .kernels = {&kernel},
    .run = run_forward,
    .gradient = "act_and_mul_backward",
    .takes_out = true,
    .samples = samples,
});

const Op& backward = add_op({
    .name = "act_and_mul_backward",
    .summary = "the gradients of act_and_mul's a and b",
    .signature = {"dy: dtype[..., width]" + inputs + R"(
        -> da: like a; over dy, a, b
        -> db: like b; over dy, a, b)",
                  params},
    .kernels = {&kernel},
    .run = run_backward,
    .samples = samples,
});

}  // namespace

void act_and_mul(const Engine& engine, Stream stream, const Tensor& out, const ConstTensor& a,
                 const ConstTensor& b, const ActAndMulOptions& options) {
  Call(forward, a, b, options.activation, out).run(engine, stream);
}

void act_and_mul_packed(const Engine& engine, Stream stream, const Tensor& out,
                        const ConstTensor& x, const ActAndMulOptions& options) {
  Call(forward, x, std::nullopt, options.activation, out).run(engine, stream);
}

void act_and_mul_backward(const Engine& engine, Stream stream, const Tensor& da, const Tensor& db,
                          const ConstTensor& dy, const ConstTensor& a, const ConstTensor& b,
                          const ActAndMulOptions& options) {
  Call(backward, dy, a, b, options.activation, da, db).run(engine, stream);
}

void act_and_mul_packed_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                 const ConstTensor& dy, const ConstTensor& x,
                                 const ActAndMulOptions& options) {
  Call(backward, dy, x, std::nullopt, options.activation, dx, std::nullopt).run(engine, stream);
}

}  // namespace fusejit
