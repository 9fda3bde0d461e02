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

}  // namespace fusejit
