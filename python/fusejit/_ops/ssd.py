"""Mamba-2's scan."""

from __future__ import annotations

from fusejit._ops import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torch import Tensor


def ssd(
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
    dt_min: float = 0.0,
    dt_max: float = float("inf"),
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_last_state: bool = False,
) -> Any:
    """S = exp(d A) S + d x B^T and out = (S C + D x) silu(z), with d = dt + dt_bias, clamped.

    x and z are [batch, length, heads, head_size], dt is [batch, length, heads], and B and C are
    [batch, length, groups, state]. A and dt_bias are [heads], and D that or [heads, head_size].
    The state restarts from zero where `seq_idx` changes. With `cu_seqlens`, a batch of one holds
    a sequence between each two offsets. States are fp32 [sequences, heads, head_size, state], and
    with `return_last_state` it returns (out, those).
    """
    out, last_state = run(
        "ssd",
        x, dt, A, B, C, D, z, dt_bias, seq_idx, cu_seqlens, initial_state,
        dt_softplus, dt_min, dt_max, return_last_state,
    )  # fmt: skip
    return (out, last_state) if return_last_state else out
