"""Attention."""

import torch
from torch import Tensor

from fusejit._definitions.common import widened


def by_group(x: Tensor, k: Tensor) -> Tensor:
    """From [batch, heads, queries, n] to [batch, key_heads, group * queries, n], and wide."""
    rows = x.shape[1] // k.shape[1] * x.shape[2]
    return widened(x).reshape(*k.shape[:2], rows, x.shape[3])


def probabilities(
    q: Tensor, k: Tensor, mask: Tensor | None, bias: Tensor | None, scale: float
) -> Tensor:
    """By group."""
    scores = scale * by_group(q, k) @ widened(k).mT
    if bias is not None:
        scores = scores + by_group(bias, k)
    if mask is not None:
        scores = scores.masked_fill(by_group(mask, k) == 0, -torch.inf)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, scale: float
) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return (probabilities(q, k, mask, bias, scale) @ widened(v)).reshape(q.shape)
