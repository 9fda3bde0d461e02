/// The built-in ops. They store fp32, fp16 or bf16, compute in fp32 and need sm_80 or later.
/// Once its kernel is loaded, an op neither allocates nor synchronises.
#pragma once

#include <optional>

#include "fusejit/engine.hpp"
#include "fusejit/export.hpp"
#include "fusejit/tensor.hpp"

namespace fusejit {

struct RmsNormOptions {
  float eps = 1e-6f;

  /// Added to the weight: 1 for Gemma.
  float weight_offset = 0.0f;

  /// Round the normalised value to x's type before weighting it, as Llama's module does.
  bool round_before_weight = false;
};

/// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), over the last dimension.
///
/// `out` has x's shape and type, and may be x itself. The width is at most 2^20. Any strides work;
/// rows that are contiguous and 16-byte aligned are fastest. A row's result depends on neither
/// its layout nor the other rows.
FUSEJIT_API void rms_norm(const Engine& engine, Stream stream, const Tensor& out,
                          const ConstTensor& x, const std::optional<ConstTensor>& weight,
                          const RmsNormOptions& options = {});

/// The gradients of rms_norm's x and weight, given `dy`, that of its output. The same inputs give
/// the same bits on the same model of GPU.
///
/// `dx` and `dy` have x's shape and type, and `dx` may be either of the others. `dweight` has the
/// weight's, and is overwritten; without it no workspace is needed. Rounding has no gradient, so
/// `round_before_weight` changes nothing here.
FUSEJIT_API void rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                   const std::optional<Tensor>& dweight, const ConstTensor& dy,
                                   const ConstTensor& x, const std::optional<ConstTensor>& weight,
                                   Workspace workspace, const RmsNormOptions& options = {});

/// The bytes of workspace for a `dweight`, on any GPU. Only x's shape and type are read.
FUSEJIT_API std::size_t rms_norm_backward_workspace(const ConstTensor& x);

}  // namespace fusejit
