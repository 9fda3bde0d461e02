"""The selective scan."""

from __future__ import annotations

from fusejit._ops import lazy, run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torch import Tensor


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
        lazy.needs_gradient(*tensors),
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
