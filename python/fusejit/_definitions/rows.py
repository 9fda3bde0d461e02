"""The norms and the gated activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._definitions.common import ACTIVATIONS, differentiate, widened


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, rounds: Any = False
) -> Tensor:
    """`rounds` is whether to round to x's type before weighting, or another type to round to."""
    n = widened(x) * (widened(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    if weight is None:
        return n
    if rounds:
        n = widened(n.to(x.dtype if rounds is True else rounds))
    return n * (widened(weight) + offset)


def fused_add_rms_norm(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    weight, eps, alpha, offset, rounds, round_sum = rest
    s = torch.add(widened(x), widened(residual), alpha=alpha)
    source = s.to(residual.dtype) if round_sum else s
    return rms_norm(source, weight, eps, offset, rounds and x.dtype), s


def fused_add_rms_norm_backward(dy: Tensor, ds: Tensor | None, s: Tensor, *rest: Any) -> Any:
    weight, eps, alpha, offset, _, _ = rest
    dx, dweight, _, _ = differentiate(rms_norm, [s, weight, eps, offset], [dy])
    dx = dx if ds is None else dx + ds
    return dx, alpha * dx, dweight


def halves(x: Tensor, table: Tensor) -> Sequence[Tensor]:
    """Those of each head, in the tables' shape."""
    heads = torch.unflatten(x, 2, (table.shape[1], 2, table.shape[3]))
    return heads.transpose(1, 2).unbind(3)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    p, q = halves(x, cos)
    return torch.stack([p * cos - q * sin, q * cos + p * sin], 3).transpose(1, 2).flatten(2)


def rms_norm_split_rope(x: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Tensor:
    weight, eps, offset, out_dtype = rest
    y = rotated(rms_norm(x, weight, eps, offset), cos, sin)
    return y.clamp(-448, 448) if out_dtype == torch.float8_e4m3fn else y


def act_and_mul(a: Tensor, b: Tensor | None, activation: str) -> Tensor:
    a, b = widened(a).tensor_split(2, -1) if b is None else (widened(a), widened(b))
    return ACTIVATIONS[activation](a) * b
