#include "fusejit/fused_ops.hpp"

#include "fusejit/fuse.hpp"
#include "support/error.hpp"

namespace fusejit {
namespace {

using Maybe = std::optional<Expr>;

std::vector<Expr> layer_norm_of(const Expr& x, const Maybe& weight, const Maybe& bias,
                                const Maybe& residual, const Number& eps) {
  const Expr sum = residual ? x + *residual : x;
  const Expr out = cast(layer_norm(sum, eps) * weight.value_or(1) + bias.value_or(0), x.dtype());
  return residual ? std::vector{out, sum} : std::vector{out};
}

Expr rope_of(const Expr& x, const Expr& cos, const Expr& sin, bool interleaved, bool inverse) {
  const std::int64_t pairs = cos.width();
  if (2 * pairs > x.width() || sin.width() != pairs)
    reject("cos and sin must both have a column for each pair, of at most {}", x.width() / 2);
  const Expr p = interleaved ? slice(x, 0, 2 * pairs, 2) : slice(x, 0, pairs);
  const Expr q = interleaved ? slice(x, 1, 2 * pairs, 2) : slice(x, pairs, 2 * pairs);
  const Expr s = inverse ? -sin : sin;
  const Dims shape = interleaved ? Dims{pairs, 1} : Dims{pairs};
  Expr out = reshape(
      fusion::cat({reshape(p * cos - q * s, shape), reshape(q * cos + p * s, shape)}), {-1});
  if (2 * pairs < x.width()) out = fusion::cat({out, slice(x, 2 * pairs, x.width())});
  return cast(out, x.dtype());
}

Expr cross_entropy_of(const Expr& logits, const Expr& label, int ignore_index, bool smooths,
                      const Number& smoothing, bool caps, const Number& cap, bool has_z,
                      const Number& z_loss) {
  Expr x = cast(logits, DType::fp32);
  if (caps) x = cap * tanh(x * (1 / cap));
  const Expr loss = cross_entropy(x, label, ignore_index, smooths ? Maybe(smoothing) : Maybe());
  return has_z ? loss + where(label == ignore_index, 0.0f, z_loss * square(logsumexp(x))) : loss;
}

std::vector<Expr> quantize_fp8_of(const Expr& x, std::int64_t groups) {
  const Expr values = reshape(cast(x, DType::fp32), {groups, -1});
  const Expr scale = clamp(amax(abs(values)), 1e-10f, {}) / 448;
  return {cast(values / scale, DType::fp8_e4m3), scale};
}

/// Made at its first use, and never destroyed.
template <auto function>
const Fused& fused() {
  static const Fused& its = *new Fused(fuse(function));
  return its;
}

Expr softmax_of(const Expr& x) { return softmax(x); }

std::array<double, 7> numbers_of(const CrossEntropyOptions& its) {
  const bool is_fraction = its.label_smoothing >= 0 && its.label_smoothing <= 1;
  if (!is_fraction) reject("label_smoothing is {}; it must be 0 to 1", its.label_smoothing);
  const auto flag = [](float value) { return value != 0 ? 1.0 : 0.0; };
  return {static_cast<double>(its.ignore_index),
          flag(its.label_smoothing),
          its.label_smoothing,
          flag(its.soft_cap),
          its.soft_cap,
          flag(its.z_loss),
          its.z_loss};
}

/// Calls `use` with the arguments of layer_norm's backward pass.
auto with_gradients(const LayerNormGradients& its, const ConstTensor& dy,
                    const LayerNormInputs& inputs, const std::optional<ConstTensor>& dsum,
                    auto use) {
  const auto& [x, weight, bias, residual, eps] = inputs;
  const std::array<std::optional<ConstTensor>, 2> doutputs{dy, dsum};
  return within("layer_norm_backward", [&] {
    return use(Fused::Gradients{its.dx, its.dweight, its.dbias, its.dresidual},
               Fused::Tensors(doutputs.data(), residual || dsum ? 2 : 1),
               Fused::Tensors{x, weight, bias, residual}, Fused::Numbers{eps});
  });
}

}  // namespace

void layer_norm(const Engine& engine, Stream stream, const Tensor& out,
                const LayerNormInputs& inputs, const std::optional<Tensor>& sum) {
  const std::array outputs{out, sum.value_or(out)};
  within("layer_norm", [&] {
    fused<layer_norm_of>()(engine, stream, List<Tensor>(outputs.data(), sum ? 2 : 1),
                           {inputs.x, inputs.weight, inputs.bias, inputs.residual}, {inputs.eps});
  });
}

std::size_t layer_norm_backward_workspace(const LayerNormGradients& gradients,
                                          const ConstTensor& dy, const LayerNormInputs& inputs,
                                          const std::optional<ConstTensor>& dsum) {
  return with_gradients(gradients, dy, inputs, dsum, [](auto... all) {
    return fused<layer_norm_of>().backward_workspace(all...);
  });
}

void layer_norm_backward(const Engine& engine, Stream stream, const LayerNormGradients& gradients,
                         const ConstTensor& dy, const LayerNormInputs& inputs, Workspace workspace,
                         const std::optional<ConstTensor>& dsum) {
  with_gradients(gradients, dy, inputs, dsum, [&](auto... all) {
    fused<layer_norm_of>().backward(engine, stream, all..., workspace);
  });
}

void rope(const Engine& engine, Stream stream, const Tensor& out, const ConstTensor& x,
          const ConstTensor& cos, const ConstTensor& sin, const RopeOptions& options) {
  within("rope", [&] {
    fused<rope_of>()(engine, stream, {out}, {x, cos, sin},
                     {options.interleaved ? 1.0 : 0.0, options.inverse ? 1.0 : 0.0});
  });
}

void softmax(const Engine& engine, Stream stream, const Tensor& out, const ConstTensor& x) {
  within("softmax", [&] { fused<softmax_of>()(engine, stream, {out}, {x}); });
}

void softmax_backward(const Engine& engine, Stream stream, const Tensor& dx, const ConstTensor& dy,
                      const ConstTensor& x) {
  within("softmax_backward",
         [&] { fused<softmax_of>().backward(engine, stream, {dx}, {dy}, {x}); });
}

void cross_entropy(const Engine& engine, Stream stream, const Tensor& losses,
                   const ConstTensor& logits, const ConstTensor& labels,
                   const CrossEntropyOptions& options) {
  within("cross_entropy", [&] {
    fused<cross_entropy_of>()(engine, stream, {losses}, {logits, labels}, numbers_of(options));
  });
}

void cross_entropy_backward(const Engine& engine, Stream stream, const Tensor& dlogits,
                            const ConstTensor& dlosses, const ConstTensor& logits,
                            const ConstTensor& labels, const CrossEntropyOptions& options) {
  within("cross_entropy_backward", [&] {
    fused<cross_entropy_of>().backward(engine, stream, {dlogits, std::nullopt}, {dlosses},
                                       {logits, labels}, numbers_of(options));
  });
}

void quantize_fp8(const Engine& engine, Stream stream, const Tensor& out, const Tensor& scales,
                  const ConstTensor& x) {
  const auto groups = static_cast<double>(scales.shape.empty() ? 1 : scales.shape.back());
  within("quantize_fp8",
         [&] { fused<quantize_fp8_of>()(engine, stream, {out, scales}, {x}, {groups}); });
}

}  // namespace fusejit
