/// Matrix products with a fused ending, on one GPU or summed over several. The rules of ops.hpp
/// hold here too.
#pragma once

#include "fusejit/communicator.hpp"
#include "fusejit/ops.hpp"

namespace fusejit {

/// What linear reads. All have one type.
struct LinearInputs {
  ConstTensor x;                             ///< [..., in_features].
  ConstTensor weight;                        ///< [out_features, in_features].
  std::optional<ConstTensor> bias = {};      ///< [out_features].
  std::optional<ConstTensor> residual = {};  ///< [..., out_features].
};

/// For linear and linear_workspace.
struct LinearOptions {
  Activation activation = Activation::none;

  /// Lets a product of over 16 rows round fp32 inputs to 10 bits, for the tensor cores.
  bool allow_tf32 = false;
};

/// out = activation(x weight^T + bias) + residual, rounded once. `out` may be the residual.
///
/// Up to 16 rows, fusejit's own kernel runs. Above that cuBLASLt does the product. If there is
/// none, or it cannot take the layout of x or the weight, our kernel goes through 16 rows at a
/// time, which is far slower, and a warning is logged once.
FUSEJIT_API void linear(const Engine& engine, Stream stream, const Tensor& out,
                        const LinearInputs& inputs, Workspace workspace = {},
                        const LinearOptions& options = {});

/// The bytes of workspace, on any GPU: 0 for up to 16 rows. It depends on the tensors' layouts, on
/// whether they are aligned to 16 bytes, as a null pointer is, and on whether `out` is the
/// residual.
FUSEJIT_API std::size_t linear_workspace(const Tensor& out, const LinearInputs& inputs,
                                         const LinearOptions& options = {});

/// What a rank gives linear_allreduce.
struct LinearAllreduceInputs {
  ConstTensor x;       ///< [..., in_features]. Each rank has its own in_features.
  ConstTensor weight;  ///< [out_features, in_features].

  /// [out_features]. Every rank's is added, so give it on one.
  std::optional<ConstTensor> bias = {};
};

/// For linear_allreduce.
struct LinearAllreduceOptions {
  bool allow_tf32 = false;  ///< As for linear.
};

/// out = the sum over the ranks of x weight^T + bias, with the same bits on each. `out` is
/// contiguous.
///
/// All ranks make the same calls in the same order, and a rank's calls must not overlap on its GPU.
/// If a rank is missing or its call differs, unfinished sums become NaN and the communicator fails.
FUSEJIT_API void linear_allreduce(const Communicator& communicator, Stream stream,
                                  const Tensor& out, const LinearAllreduceInputs& inputs,
                                  Workspace workspace = {},
                                  const LinearAllreduceOptions& options = {});

/// The bytes of workspace, on any GPU: 0 for up to 16 rows. Only x's shape is read.
FUSEJIT_API std::size_t linear_allreduce_workspace(const LinearAllreduceInputs& inputs);

}  // namespace fusejit
