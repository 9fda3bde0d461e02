/// The built-in ops. They store fp32, fp16 or bf16, compute in fp32 and need sm_80 or later.
/// Once its kernel is loaded, an op neither allocates nor synchronises.
#pragma once

#include <cstddef>
#include <optional>

#include "fusejit/activation.hpp"
#include "fusejit/engine.hpp"
#include "fusejit/export.hpp"
#include "fusejit/tensor.hpp"

namespace fusejit {

/// For rms_norm and its backward pass.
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

/// For fused_add_rms_norm and its backward pass.
struct FusedAddRmsNormOptions {
  float eps = 1e-6f;

  /// Multiplies the residual.
  float alpha = 1.0f;

  /// These two are rms_norm's.
  float weight_offset = 0.0f;
  bool round_before_weight = false;

  /// Normalise the sum as `residual_out` holds it, as a separate add and norm would.
  bool round_sum = false;
};

/// residual_out = x + alpha * residual, and out = rms_norm of that sum before it is rounded.
///
/// All four have one shape. `out` has x's type. The residuals have x's type or fp32. Each output
/// may be either input: in place is (x, residual, x, residual).
FUSEJIT_API void fused_add_rms_norm(const Engine& engine, Stream stream, const Tensor& out,
                                    const Tensor& residual_out, const ConstTensor& x,
                                    const ConstTensor& residual,
                                    const std::optional<ConstTensor>& weight,
                                    const FusedAddRmsNormOptions& options = {});

/// The gradients of fused_add_rms_norm's inputs, given those of its outputs and the `residual_out`
/// that it wrote. An absent `dresidual_out` counts as zeros.
///
/// dresidual is alpha * dx, so where alpha is 1 and the types agree, dx can serve as both.
/// `dx` and `dresidual` may each be an input. The rest is as for rms_norm_backward.
FUSEJIT_API void fused_add_rms_norm_backward(
    const Engine& engine, Stream stream, const Tensor& dx, const std::optional<Tensor>& dresidual,
    const std::optional<Tensor>& dweight, const ConstTensor& dy,
    const std::optional<ConstTensor>& dresidual_out, const ConstTensor& residual_out,
    const std::optional<ConstTensor>& weight, Workspace workspace,
    const FusedAddRmsNormOptions& options = {});

/// The bytes of workspace for a `dweight`, on any GPU. Only dy's shape and type are read.
FUSEJIT_API std::size_t fused_add_rms_norm_backward_workspace(const ConstTensor& dy);

/// For rms_norm_split_rope. Both are as rms_norm's.
struct RmsNormSplitRopeOptions {
  float eps = 1e-6f;
  float weight_offset = 0.0f;
};

/// rms_norm over each row of x, which is [batch, length, width]. Then each head, with halves p and
/// q, becomes (p cos - q sin, q cos + p sin).
///
/// `cos` and `sin` have one type, and the shape [batch or 1, heads, length, width / heads / 2].
/// `out` has x's shape, and may be x. Its type is x's, or fp8_e4m3, which saturates at 448.
FUSEJIT_API void rms_norm_split_rope(const Engine& engine, Stream stream, const Tensor& out,
                                     const ConstTensor& x, const ConstTensor& cos,
                                     const ConstTensor& sin,
                                     const std::optional<ConstTensor>& weight,
                                     const RmsNormSplitRopeOptions& options = {});

/// For act_and_mul, in all of its forms.
struct ActAndMulOptions {
  Activation activation = Activation::silu;  ///< Any but softplus.
};

/// out = activation(a) * b. All three have one shape and type, and `out` may be either input.
FUSEJIT_API void act_and_mul(const Engine& engine, Stream stream, const Tensor& out,
                             const ConstTensor& a, const ConstTensor& b,
                             const ActAndMulOptions& options = {});

/// The gradients of act_and_mul's inputs, given `dy`, that of its output. Each may be an input.
FUSEJIT_API void act_and_mul_backward(const Engine& engine, Stream stream, const Tensor& da,
                                      const Tensor& db, const ConstTensor& dy, const ConstTensor& a,
                                      const ConstTensor& b, const ActAndMulOptions& options = {});

/// act_and_mul and its backward pass, where a and b are the two halves of x's last dimension.
FUSEJIT_API void act_and_mul_packed(const Engine& engine, Stream stream, const Tensor& out,
                                    const ConstTensor& x, const ActAndMulOptions& options = {});
FUSEJIT_API void act_and_mul_packed_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                             const ConstTensor& dy, const ConstTensor& x,
                                             const ActAndMulOptions& options = {});

}  // namespace fusejit
