/// Built-in ops whose kernels are generated. Their tensors follow the rules of a Fused: leading
/// dimensions broadcast, and an output may be an input of its type and shape, though a rope may
/// refuse that unless it turns a whole row of a multiple of 16 columns. A gradient that is absent
/// is not computed.
#pragma once

#include <optional>

#include "fusejit/engine.hpp"
#include "fusejit/tensor.hpp"

namespace fusejit {

/// What layer_norm reads.
struct LayerNormInputs {
  ConstTensor x;
  std::optional<ConstTensor> weight = {}, bias = {};
  std::optional<ConstTensor> residual = {};  ///< It is added to x first.
  float eps = 1e-5f;
};

/// What layer_norm_backward writes. Each has the shape and type of its input.
struct LayerNormGradients {
  std::optional<Tensor> dx = {}, dweight = {}, dbias = {}, dresidual = {};
};

/// out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last dimension.
///
/// `out` has x's type. With a residual, `sum` gets x + residual, in the type that they promote to.
FUSEJIT_API void layer_norm(const Engine& engine, Stream stream, const Tensor& out,
                            const LayerNormInputs& inputs, const std::optional<Tensor>& sum = {});

/// The bytes of workspace for layer_norm_backward.
FUSEJIT_API std::size_t layer_norm_backward_workspace(const LayerNormGradients& gradients,
                                                      const ConstTensor& dy,
                                                      const LayerNormInputs& inputs,
                                                      const std::optional<ConstTensor>& dsum = {});

/// The gradients of layer_norm's inputs, given `dy` and `dsum`, those of its outputs.
FUSEJIT_API void layer_norm_backward(const Engine& engine, Stream stream,
                                     const LayerNormGradients& gradients, const ConstTensor& dy,
                                     const LayerNormInputs& inputs, Workspace workspace,
                                     const std::optional<ConstTensor>& dsum = {});

/// Which columns rope pairs, and which way it turns them.
struct RopeOptions {
  bool interleaved = false;  ///< A pair is two neighbours, rather than one column of each half.
  bool inverse = false;      ///< Rotates the other way, which also gives x's gradient from out's.
};

/// Rotates as many pairs at the start of each row as `cos` has columns, and copies the rest.
FUSEJIT_API void rope(const Engine& engine, Stream stream, const Tensor& out, const ConstTensor& x,
                      const ConstTensor& cos, const ConstTensor& sin,
                      const RopeOptions& options = {});

/// The softmax over the last dimension.
FUSEJIT_API void softmax(const Engine& engine, Stream stream, const Tensor& out,
                         const ConstTensor& x);

/// The gradient of softmax's input, given `dy`, that of its output.
FUSEJIT_API void softmax_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                  const ConstTensor& dy, const ConstTensor& x);

/// For cross_entropy and its backward pass. The first two are as in PyTorch.
struct CrossEntropyOptions {
  int ignore_index = -100;
  float label_smoothing = 0;
  float soft_cap = 0;  ///< Unless it is 0, a logit becomes soft_cap * tanh(logit / soft_cap).
  float z_loss = 0;    ///< This times logsumexp(logits)^2 is added.
};

/// The loss of each row of logits.
///
/// `labels` are integers and `losses` are fp32, both [..., 1]. An ignored row's loss is 0.
FUSEJIT_API void cross_entropy(const Engine& engine, Stream stream, const Tensor& losses,
                               const ConstTensor& logits, const ConstTensor& labels,
                               const CrossEntropyOptions& options = {});

/// The gradient of the logits, given `dlosses`, that of each row's loss.
FUSEJIT_API void cross_entropy_backward(const Engine& engine, Stream stream, const Tensor& dlogits,
                                        const ConstTensor& dlosses, const ConstTensor& logits,
                                        const ConstTensor& labels,
                                        const CrossEntropyOptions& options = {});

/// x is about out * scale. `out` is fp8_e4m3, and `scales` is fp32 [..., groups]: each of that many
/// equal parts of a row has the scale that takes its largest magnitude to 448.
FUSEJIT_API void quantize_fp8(const Engine& engine, Stream stream, const Tensor& out,
                              const Tensor& scales, const ConstTensor& x);

}  // namespace fusejit
