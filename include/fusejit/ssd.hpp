/// Mamba-2's scan, in chunks on the tensor cores. The rules of ops.hpp hold here too. For each head
/// and step, with a state S of [head_size, state]:
///
///     d   = dt + dt_bias, then its softplus if that is asked for, clamped to [dt_min, dt_max]
///     S   = exp(d * A) * S + d * x B^T
///     out = (S C + D * x) * silu(z)
#pragma once

#include <limits>

#include "fusejit/ops.hpp"

namespace fusejit {

/// x, B, C and z have one type. Any strides do; rows that start on 16 bytes are the fastest.
struct SsdInputs {
  ConstTensor x;   ///< [batch, length, heads, head_size].
  ConstTensor dt;  ///< [batch, length, heads].
  ConstTensor A;   ///< [heads].

  /// Both [batch, length, groups, state], with a state of 1 to 256. A group is a run of heads.
  ConstTensor B;
  ConstTensor C;

  std::optional<ConstTensor> D = {};        ///< [heads] or [heads, head_size].
  std::optional<ConstTensor> z = {};        ///< As x.
  std::optional<ConstTensor> dt_bias = {};  ///< [heads].

  /// int32 [batch, length]. The state starts again from zero wherever it changes.
  std::optional<ConstTensor> seq_idx = {};

  /// int32 [sequences + 1], for a batch of one: rising offsets, between which the sequences lie.
  /// Steps outside them give zeros. Without it, each row of the batch is a sequence.
  std::optional<ConstTensor> cu_seqlens = {};

  /// fp32 [sequences, heads, head_size, state]. Zeros if absent.
  std::optional<ConstTensor> initial_state = {};
};

/// What ssd writes.
struct SsdOutputs {
  Tensor out;                             ///< Has x's shape and type.
  std::optional<Tensor> last_state = {};  ///< fp32 [sequences, heads, head_size, state].
};

/// How ssd and its backward pass make the step d from dt.
struct SsdOptions {
  bool dt_softplus = false;
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();
};

/// Runs the scan over whole sequences, in chunks of 64 steps. It needs ssd_workspace() bytes. No
/// output may overlap an input.
FUSEJIT_API void ssd(const Engine& engine, Stream stream, const SsdOutputs& outputs,
                     const SsdInputs& inputs, Workspace workspace, const SsdOptions& options = {});

/// The bytes of workspace, on any GPU. Only x's type and the inputs' shapes are read.
FUSEJIT_API std::size_t ssd_workspace(const SsdInputs& inputs);

/// Each has the shape and type of its input, and is overwritten. `dz` goes with `z`; leave out any
/// of the others that is not wanted.
struct SsdGradients {
  Tensor dx;
  std::optional<Tensor> ddt = {};
  std::optional<Tensor> dA = {};
  std::optional<Tensor> dB = {};
  std::optional<Tensor> dC = {};
  std::optional<Tensor> dD = {};
  std::optional<Tensor> dz = {};
  std::optional<Tensor> ddt_bias = {};
  std::optional<Tensor> dinitial_state = {};
};

/// The gradients of ssd's inputs, given those of its outputs. It needs nothing else from the
/// forward pass. `dlast_state` is fp32, and counts as zeros if absent.
FUSEJIT_API void ssd_backward(const Engine& engine, Stream stream, const SsdGradients& gradients,
                              const ConstTensor& dy, const std::optional<ConstTensor>& dlast_state,
                              const SsdInputs& inputs, Workspace workspace,
                              const SsdOptions& options = {});

/// The bytes of workspace for ssd_backward, on any GPU.
FUSEJIT_API std::size_t ssd_backward_workspace(const SsdInputs& inputs);

}  // namespace fusejit
