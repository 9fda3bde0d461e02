#include "fusejit/fused_ops.hpp"

#include "ops/fused/definitions.hpp"
#include "support/error.hpp"

namespace fusejit {
namespace {

using definitions::numbers_of;

/// With each of that many equal parts of a row as a row of its own.
template <class Void>
BasicTensor<Void> in_groups(BasicTensor<Void> tensor, std::int64_t groups) {
  const std::int64_t size = tensor.shape.back() / groups;
  tensor.shape[tensor.shape.size() - 1] = groups;
  tensor.shape.push_back(size);
  if (Dims& strides = tensor.strides; !strides.empty()) {
    strides.push_back(strides.back());
    strides[strides.size() - 2] *= size;
  }
  return tensor;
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
    definitions::layer_norm()(engine, stream, List<Tensor>(outputs.data(), sum ? 2 : 1),
                              {inputs.x, inputs.weight, inputs.bias, inputs.residual},
                              {inputs.eps});
  });
}

std::size_t layer_norm_backward_workspace(const LayerNormGradients& gradients,
                                          const ConstTensor& dy, const LayerNormInputs& inputs,
                                          const std::optional<ConstTensor>& dsum) {
  return with_gradients(gradients, dy, inputs, dsum, [](auto... all) {
    return definitions::layer_norm().backward_workspace(all...);
  });
}

void layer_norm_backward(const Engine& engine, Stream stream, const LayerNormGradients& gradients,
                         const ConstTensor& dy, const LayerNormInputs& inputs, Workspace workspace,
                         const std::optional<ConstTensor>& dsum) {
  with_gradients(gradients, dy, inputs, dsum, [&](auto... all) {
    definitions::layer_norm().backward(engine, stream, all..., workspace);
  });
}

void rope(const Engine& engine, Stream stream, const Tensor& out, const ConstTensor& x,
          const ConstTensor& cos, const ConstTensor& sin, const RopeOptions& options) {
  within("rope",
         [&] { definitions::rope()(engine, stream, {out}, {x, cos, sin}, numbers_of(options)); });
}

void softmax(const Engine& engine, Stream stream, const Tensor& out, const ConstTensor& x) {
  within("softmax", [&] { definitions::softmax()(engine, stream, {out}, {x}); });
}

void softmax_backward(const Engine& engine, Stream stream, const Tensor& dx, const ConstTensor& dy,
                      const ConstTensor& x) {
  within("softmax_backward",
         [&] { definitions::softmax().backward(engine, stream, {dx}, {dy}, {x}); });
}

void cross_entropy(const Engine& engine, Stream stream, const Tensor& losses,
                   const ConstTensor& logits, const ConstTensor& labels,
                   const CrossEntropyOptions& options) {
  within("cross_entropy", [&] {
    definitions::cross_entropy()(engine, stream, {losses}, {logits, labels}, numbers_of(options));
  });
}

void cross_entropy_backward(const Engine& engine, Stream stream, const Tensor& dlogits,
                            const ConstTensor& dlosses, const ConstTensor& logits,
                            const ConstTensor& labels, const CrossEntropyOptions& options) {
  within("cross_entropy_backward", [&] {
    definitions::cross_entropy().backward(engine, stream, {dlogits, std::nullopt}, {dlosses},
                                          {logits, labels}, numbers_of(options));
  });
}

void quantize_fp8(const Engine& engine, Stream stream, const Tensor& out, const Tensor& scales,
                  const ConstTensor& x) {
  const std::int64_t groups = scales.shape.empty() ? 1 : scales.shape.back();
  const bool splits = groups > 1 && !x.shape.empty() && out.shape == x.shape &&
                      std::max(x.shape.size(), scales.shape.size()) < Dims::capacity &&
                      x.shape.back() % groups == 0 &&
                      x.shape.back() / groups >= definitions::least_row_group;
  within("quantize_fp8", [&] {
    const Fused& quantize = definitions::quantize_fp8();
    if (!splits) return quantize(engine, stream, {out, scales}, {x}, {static_cast<double>(groups)});
    quantize(engine, stream, {in_groups(out, groups), in_groups(scales, groups)},
             {in_groups(x, groups)}, {1});
  });
}

}  // namespace fusejit
