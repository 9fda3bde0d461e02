"""The gated delta rule."""

from __future__ import annotations

from fusejit._ops import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torch import Tensor


def _scale(q: Tensor, scale: float | None) -> float:
    sizes = getattr(q, "shape", ())  # The op names what is wrong with q.
    return scale if scale is not None else max(sizes[-1] if sizes else 1, 1) ** -0.5


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_last_state: bool = False,
) -> Any:
    """S = exp(g) S, then S += k (beta (v - S^T k))^T, and out = scale S^T q.

    q and k are [batch, length, key_heads, key_size], v is [batch, length, heads, value_size], and g
    and beta are [batch, length, heads]. The scale is 1 / sqrt(key_size) by default, and `l2_norm`
    first normalises q and k. With `cu_seqlens`, a batch of one holds a sequence between each two
    offsets. States are fp32 [sequences, heads, key_size, value_size], and with `return_last_state`
    it returns (out, those).
    """
    out, last_state = run(
        "gated_delta",
        q, k, v, g, beta, cu_seqlens, initial_state, _scale(q, scale), l2_norm, return_last_state,
    )  # fmt: skip
    return (out, last_state) if return_last_state else out


def gated_delta_update(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
    state_indices: Tensor | None = None,
) -> Tensor:
    """gated_delta's steps one by one, for decoding. It updates `state` in place.

    The state is [slots, heads, key_size, value_size], and `state_indices`, int32 [batch], picks
    each row's slot. It has no gradient.
    """
    out: Tensor = run(
        "gated_delta_update", state, q, k, v, g, beta, state_indices, _scale(q, scale), l2_norm
    )
    return out
