/// Mamba's selective scan. The rules of ops.hpp hold here too. For each channel and step:
///
///     dt  = delta + delta_bias, and then its softplus if that is asked for
///     h   = exp(dt * A) * h + dt * u * B
///     out = (C . h + D * u) * silu(z)
#pragma once

#include "fusejit/ops.hpp"

namespace fusejit {

/// What selective_scan reads.
struct SelectiveScanInputs {
  /// u, delta and z are [batch, channels, length], of one type. Each has its own strides, and is
  /// fast with a unit stride on either of the last two.
  ConstTensor u;
  ConstTensor delta;

  ConstTensor A;  ///< [channels, state], with a state of 1 to 256.

  /// Each is [batch, state, length], [batch, groups, state, length], or a constant [channels,
  /// state]. A group is a run of channels / groups channels. If both vary, they have one shape
  /// (counting no groups as one) and one type.
  ConstTensor B;
  ConstTensor C;

  std::optional<ConstTensor> D = {};  ///< [channels].
  std::optional<ConstTensor> z = {};
  std::optional<ConstTensor> delta_bias = {};     ///< [channels].
  std::optional<ConstTensor> initial_state = {};  ///< [batch, channels, state]. Zeros if absent.
};

/// What selective_scan writes.
struct SelectiveScanOutputs {
  Tensor out;  ///< Has u's shape and type, and may be u, delta or z.

  /// fp32 [batch, channels, state]. It may be the initial state.
  std::optional<Tensor> last_state = {};

  /// For the backward pass: contiguous fp32, in the shape that selective_scan_checkpoints() gives.
  std::optional<Tensor> checkpoints = {};
};

/// For selective_scan and its backward pass.
struct SelectiveScanOptions {
  bool delta_softplus = false;

  /// The input `A` holds log(-A), and `dA` is the gradient of that.
  bool a_is_log = false;

  /// Lets the backward pass sum dB and dC in any order. That needs less workspace, but their
  /// last bits then vary between calls.
  bool unordered = false;
};

/// Runs the scan over whole sequences. With a workspace, a long sequence of few channels is cut
/// among blocks, which is several times as fast.
FUSEJIT_API void selective_scan(const Engine& engine, Stream stream,
                                const SelectiveScanOutputs& outputs,
                                const SelectiveScanInputs& inputs,
                                const SelectiveScanOptions& options = {}, Workspace workspace = {});

/// The bytes of workspace, on any GPU. Only the shapes of u, A, B and C are read.
FUSEJIT_API std::size_t selective_scan_workspace(const SelectiveScanInputs& inputs);

/// The shape of the checkpoints. It and their contents may differ between releases.
FUSEJIT_API Dims selective_scan_checkpoints(const SelectiveScanInputs& inputs);

/// Each has the shape and type of its input, and is overwritten. `dz` goes with `z`; leave out any
/// of the others that is not wanted. None may overlap an input.
struct SelectiveScanGradients {
  Tensor du;
  Tensor ddelta;
  std::optional<Tensor> dA = {};
  std::optional<Tensor> dB = {};
  std::optional<Tensor> dC = {};
  std::optional<Tensor> dD = {};
  std::optional<Tensor> dz = {};
  std::optional<Tensor> ddelta_bias = {};
  std::optional<Tensor> dinitial_state = {};
};

/// The gradients of selective_scan's inputs, given those of its outputs and the checkpoints that it
/// wrote. An absent `dlast_state` counts as zeros.
FUSEJIT_API void selective_scan_backward(const Engine& engine, Stream stream,
                                         const SelectiveScanGradients& gradients,
                                         const ConstTensor& dy,
                                         const std::optional<ConstTensor>& dlast_state,
                                         const SelectiveScanInputs& inputs,
                                         const ConstTensor& checkpoints, Workspace workspace,
                                         const SelectiveScanOptions& options = {});

/// The bytes of workspace, on any GPU. Only the shapes of u, A, B and C are read.
FUSEJIT_API std::size_t selective_scan_backward_workspace(const SelectiveScanInputs& inputs,
                                                          const SelectiveScanOptions& options = {});

/// For a state with heads, each `channels` below stands for `heads, channels`, and a group is a run
/// of heads.
struct SelectiveStateUpdateInputs {
  /// x, dt and z are [batch, channels], of one type.
  ConstTensor x;
  ConstTensor dt;

  ConstTensor A;  ///< [channels, state].

  /// Both [batch, state] or [batch, groups, state], of one type.
  ConstTensor B;
  ConstTensor C;

  std::optional<ConstTensor> D = {};  ///< [channels].
  std::optional<ConstTensor> z = {};
  std::optional<ConstTensor> dt_bias = {};  ///< [channels].

  /// int32 [batch]: each row's slot, which no other row may have. A row whose slot is negative or
  /// out of range gives zeros and touches no state. If absent, row i has slot i.
  std::optional<ConstTensor> state_batch_indices = {};
};

/// As selective_scan's `delta_softplus` and `a_is_log`.
struct SelectiveStateUpdateOptions {
  bool dt_softplus = false;
  bool a_is_log = false;
};

/// One step of the scan, with x for u and dt for delta. It updates `state`, which is [slots,
/// channels, state] or [slots, heads, channels, state]. `out` has x's shape and type.
FUSEJIT_API void selective_state_update(const Engine& engine, Stream stream, const Tensor& out,
                                        const Tensor& state,
                                        const SelectiveStateUpdateInputs& inputs,
                                        const SelectiveStateUpdateOptions& options = {});

}  // namespace fusejit
