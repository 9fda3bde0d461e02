"""Attention."""

from __future__ import annotations

from fusejit import _native
from fusejit._ops import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torch import Tensor


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float | None = None
) -> Tensor:
    """scaled_dot_product_attention with `enable_gqa`, for a few queries.

    q is [batch, heads, queries, head_size], and k and v are [batch, key_heads, length, head_size].
    The mask broadcasts to the scores. It is true where a key is seen, or else is added.
    """
    masks: list[Tensor | None] = [None, None]
    if mask is not None and hasattr(mask, "expand"):
        masks[mask.is_floating_point()] = mask.expand(*q.shape[:-1], k.shape[-2])
    elif mask is not None:
        from fusejit._runtime.arrays import library_of

        is_added = _native.usual_dtype_name(mask.dtype) != "bool"
        masks[is_added] = library_of(mask).broadcast(mask, (*q.shape[:-1], k.shape[-2]))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    y: Tensor = run("decode_attention", q, k, v, *masks, scale)
    return y
