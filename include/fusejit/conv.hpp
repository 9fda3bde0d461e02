/// The depthwise causal convolution of Mamba and its kin. The rules of ops.hpp hold here too.
#pragma once

#include "fusejit/ops.hpp"

namespace fusejit {

/// What causal_conv1d reads.
struct CausalConv1dInputs {
  /// [batch, channels, length]. Any strides work; a unit stride on either of the last two is fast.
  ConstTensor x;

  /// [channels, width], with a width of 2 to 8. The last tap meets the newest sample.
  ConstTensor weight;

  /// [channels], of the weight's type.
  std::optional<ConstTensor> bias = {};

  /// int32 [batch, length]. A sample reaches only outputs that have its id, and a negative id gives
  /// 0. It excludes initial and final states.
  std::optional<ConstTensor> seq_idx = {};

  /// [batch, channels, width - 1], of x's type: the samples before x, oldest first. Zeros if
  /// absent.
  std::optional<ConstTensor> initial_states = {};
};

/// What causal_conv1d writes.
struct CausalConv1dOutputs {
  Tensor out;  ///< Has x's shape and type, and is fastest in x's layout.

  /// The last width - 1 samples of (initial states, x).
  std::optional<Tensor> final_states = {};
};

/// For causal_conv1d, its backward pass and its update.
struct CausalConv1dOptions {
  Activation activation = Activation::none;  ///< none or silu.
};

/// out[t] = activation(bias + the sum over k of weight[k] * x[t - (width - 1) + k]).
/// No output may overlap an input.
FUSEJIT_API void causal_conv1d(const Engine& engine, Stream stream,
                               const CausalConv1dOutputs& outputs, const CausalConv1dInputs& inputs,
                               const CausalConv1dOptions& options = {});

/// Each has the shape and type of its input, and is overwritten. Leave out those not wanted.
struct CausalConv1dGradients {
  Tensor dx;
  std::optional<Tensor> dweight = {};
  std::optional<Tensor> dbias = {};
  std::optional<Tensor> dinitial_states = {};
};

/// The gradients of causal_conv1d's inputs, given those of its outputs. An absent `dfinal_states`
/// counts as zeros. Without `dweight` and `dbias` no workspace is needed.
FUSEJIT_API void causal_conv1d_backward(const Engine& engine, Stream stream,
                                        const CausalConv1dGradients& gradients,
                                        const ConstTensor& dy,
                                        const std::optional<ConstTensor>& dfinal_states,
                                        const CausalConv1dInputs& inputs, Workspace workspace,
                                        const CausalConv1dOptions& options = {});

/// The bytes of workspace, on any GPU. Only the shapes of x and the weight are read.
FUSEJIT_API std::size_t causal_conv1d_backward_workspace(const CausalConv1dInputs& inputs);

/// What causal_conv1d_update reads. The weight and the bias are as for causal_conv1d.
struct CausalConv1dUpdateInputs {
  ConstTensor x;  ///< [batch, channels] or [batch, channels, length].
  ConstTensor weight;
  std::optional<ConstTensor> bias = {};

  /// int32 [batch]. It makes the state a ring: the history lies just before cache_seqlens modulo
  /// the state's length, and the new samples go from there on. The caller advances it.
  std::optional<ConstTensor> cache_seqlens = {};

  /// int32 [batch]: each row's slot, which no other row may have. A row whose slot is negative or
  /// out of range gives zeros and touches no state. If absent, row i has slot i.
  std::optional<ConstTensor> conv_state_indices = {};
};

/// causal_conv1d of new samples, whose history is in `conv_state`. That has x's type and the shape
/// [slots, channels, width - 1 or more]; unless it is a ring, it becomes the last samples of
/// (conv_state, x). `out` has x's shape and type, and may be x.
FUSEJIT_API void causal_conv1d_update(const Engine& engine, Stream stream, const Tensor& out,
                                      const Tensor& conv_state,
                                      const CausalConv1dUpdateInputs& inputs,
                                      const CausalConv1dOptions& options = {});

}  // namespace fusejit
