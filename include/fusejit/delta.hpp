/// The gated delta rule. The rules of ops.hpp hold here too. For each value head and step, with a
/// state S of [key_size, value_size]:
///
///     S   = exp(g) * S
///     S   = S + k (beta * (v - S^T k))^T
///     out = scale * S^T q
#pragma once

#include "fusejit/ops.hpp"

namespace fusejit {

/// q, k and v have one type. Any strides do; rows that start on 16 bytes are the fastest.
struct GatedDeltaInputs {
  /// Both [batch, length, key_heads, key_size]. A key head serves a run of value heads.
  ConstTensor q;
  ConstTensor k;

  ConstTensor v;                 ///< [batch, length, heads, value_size].
  std::optional<ConstTensor> g;  ///< [batch, length, heads]. Without it nothing decays.
  ConstTensor beta;              ///< [batch, length, heads].
};

/// Where gated_delta's sequences lie, and the states that they start from.
struct GatedDeltaSequences {
  /// int32 [sequences + 1], for a batch of one: rising offsets, between which the sequences lie.
  /// Steps outside them give zeros. Without it, each row of the batch is a sequence.
  std::optional<ConstTensor> cu_seqlens = {};

  /// fp32 [sequences, heads, key_size, value_size]. Zeros if absent.
  std::optional<ConstTensor> initial_state = {};
};

/// What gated_delta writes.
struct GatedDeltaOutputs {
  Tensor out;                             ///< Has v's shape and type.
  std::optional<Tensor> last_state = {};  ///< fp32 [sequences, heads, key_size, value_size].
};

/// For gated_delta, its backward pass and its update.
struct GatedDeltaOptions {
  std::optional<float> scale = {};  ///< 1 / sqrt(key_size) if absent.
  bool l2_norm = false;             ///< First divides each q and k by sqrt(its squares + 1e-6).
};

/// Runs the rule over whole sequences, in chunks of 64 steps. It needs gated_delta_workspace()
/// bytes. No output may overlap an input.
FUSEJIT_API void gated_delta(const Engine& engine, Stream stream, const GatedDeltaOutputs& outputs,
                             const GatedDeltaInputs& inputs, const GatedDeltaSequences& sequences,
                             Workspace workspace, const GatedDeltaOptions& options = {});

/// The bytes of workspace, on any GPU. Only q's type and the shapes are read.
FUSEJIT_API std::size_t gated_delta_workspace(const GatedDeltaInputs& inputs,
                                              const GatedDeltaSequences& sequences = {});

/// Each has the shape and type of its input, and is overwritten. Leave out those not wanted.
struct GatedDeltaGradients {
  Tensor dq;
  Tensor dk;
  Tensor dv;
  std::optional<Tensor> dg = {};
  std::optional<Tensor> dbeta = {};
  std::optional<Tensor> dinitial_state = {};
};

/// The gradients of gated_delta's inputs, given those of its outputs. It needs nothing else from
/// the forward pass. `dlast_state` is fp32, and counts as zeros if absent.
FUSEJIT_API void gated_delta_backward(const Engine& engine, Stream stream,
                                      const GatedDeltaGradients& gradients, const ConstTensor& dy,
                                      const std::optional<ConstTensor>& dlast_state,
                                      const GatedDeltaInputs& inputs,
                                      const GatedDeltaSequences& sequences, Workspace workspace,
                                      const GatedDeltaOptions& options = {});

/// The bytes of workspace for gated_delta_backward, on any GPU.
FUSEJIT_API std::size_t gated_delta_backward_workspace(const GatedDeltaInputs& inputs,
                                                       const GatedDeltaSequences& sequences = {});

/// The same steps one by one, for decoding. It updates `state`, which is [slots, heads, key_size,
/// value_size] in any type. `state_indices`, int32 [batch], gives each row's slot, which no other
/// row may have. A row whose slot is negative or out of range gives zeros and touches no state.
FUSEJIT_API void gated_delta_update(const Engine& engine, Stream stream, const Tensor& out,
                                    const Tensor& state, const GatedDeltaInputs& inputs,
                                    const std::optional<ConstTensor>& state_indices = {},
                                    const GatedDeltaOptions& options = {});

}  // namespace fusejit
