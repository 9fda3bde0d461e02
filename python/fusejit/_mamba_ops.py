"""The causal convolution and the selective scan, on torch tensors."""

from __future__ import annotations

from fusejit import _lazy
from fusejit._run import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    from torch import Tensor

    ConvActivation = Literal["none", "silu"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ConvActivation = "none",
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Any:
    """Filters each channel of x, [batch, channels, length], with its row of `weight`.

    The result has x's layout. The states are [batch, channels, width - 1]: the samples
    before x, and the last ones. With `return_final_states` it returns (out, final_states).
    With `seq_idx`, int32 [batch, length], a sample reaches only outputs that have its id.
    """
    outputs = run(
        "causal_conv1d", x, weight, bias, seq_idx, initial_states, activation, return_final_states
    )
    return outputs if return_final_states else outputs[0]


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ConvActivation = "none",
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """causal_conv1d of new samples, whose history is in `conv_state`, which it updates in place.

    x is [batch, channels] or [batch, channels, length], and the state [slots, channels, width - 1
    or more]. `cache_seqlens` makes the state a ring, and `conv_state_indices` picks each row's
    slot; both are int32 [batch]. It has no gradient.
    """
    y: Tensor = run(
        "causal_conv1d_update",
        x, conv_state, weight, bias, cache_seqlens, conv_state_indices, activation,
    )  # fmt: skip
    return y


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    *,
    delta_softplus: bool = False,
    a_is_log: bool = False,
    initial_state: Tensor | None = None,
    return_last_state: bool = False,
    unordered: bool = False,
) -> Any:
    """h = exp(dt A) h + dt u B and out = (C . h + D u) silu(z), with dt = delta + delta_bias.

    u, delta and z are [batch, channels, length], each in either layout; the result has u's.
    A is [channels, state], or with `a_is_log` it is log(-A). B and C are [batch, state, length],
    [batch, groups, state, length] or [channels, state]. With `return_last_state` it returns
    (out, the fp32 state). `unordered` lets the gradients of B and C vary in their last bits.
    """
    tensors = (u, delta, A, B, C, D, z, delta_bias, initial_state)
    out, last_state, _ = run(
        "selective_scan",
        *tensors, delta_softplus, a_is_log, unordered, return_last_state,
        _lazy.needs_gradient(*tensors),
    )  # fmt: skip
    return (out, last_state) if return_last_state else out


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    a_is_log: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One step of selective_scan, with x for u and dt for delta. It updates `state` in place.

    The state is [slots, channels, state] or [slots, heads, channels, state], and B and C are
    [batch, state] or [batch, groups, state]. `state_batch_indices`, int32 [batch], picks each row's
    slot. It has no gradient.
    """
    y: Tensor = run(
        "selective_state_update",
        state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices, dt_softplus, a_is_log,
    )  # fmt: skip
    return y
