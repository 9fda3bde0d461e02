"""The backward passes that are more than one op. Each gives the gradients of the first inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._definitions.attention import by_group, probabilities
from fusejit._definitions.common import SLOPES, widened
from fusejit._definitions.rows import halves, rms_norm, rotated
from fusejit._errors import InvalidArgumentError
from fusejit.library._dispatch import call

Gradients = tuple[Tensor | None, ...]


def narrowed(gradient: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Rounds a gradient that a backward pass only passes on, without letting it overflow fp16.

    It is divided by a power of two, which is 1 if it fits. restored() multiplies results by that.
    """
    if dtype != torch.float16 or gradient.numel() == 0:
        return gradient.to(dtype), None
    largest = torch.linalg.vector_norm(gradient.detach(), math.inf)
    excess = (largest / torch.finfo(dtype).max).log2().nan_to_num(posinf=0)
    scale = 2 ** excess.ceil().clamp(0, 15)
    return (gradient / scale).to(dtype), scale


def restored(gradients: Sequence[Tensor | None], scale: Tensor | None) -> list[Tensor | None]:
    return [each if each is None or scale is None else each * scale for each in gradients]


def fused_add_rms_norm(
    dy: Tensor, dresidual_out: Tensor | None, residual_out: Tensor, weight: Tensor | None,
    eps: float, alpha: float, weight_offset: float, residual_grad: bool, weight_grad: bool,
) -> Gradients:  # fmt: skip
    """Where the two would be equal, dx serves as dresidual too."""
    differs = residual_grad and (alpha != 1 or residual_out.dtype != dy.dtype)
    dx, dresidual, dweight = call(
        "fused_add_rms_norm_backward",
        dy, dresidual_out, residual_out, weight, eps, alpha, weight_offset, differs, weight_grad,
    )  # fmt: skip
    return dx, dresidual if differs else dx, dweight


def rms_norm_split_rope(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float,
    weight_offset: float, x_grad: bool, cos_grad: bool, sin_grad: bool, weight_grad: bool,
) -> Gradients:  # fmt: skip
    """Undoes the rotation in PyTorch, and then is rms_norm's."""
    if dy.dtype == torch.float8_e4m3fn:
        raise InvalidArgumentError(
            "rms_norm_split_rope: an fp8 output has no gradient, since autograd would round that "
            "to fp8 too; train with x's type, or use torch.no_grad()"
        )
    dy, dx, dcos, dsin, dweight = widened(dy), None, None, None, None
    if x_grad or weight_grad:
        dv, scale = narrowed(rotated(dy, cos, -sin), x.dtype)
        found = call("rms_norm_backward", dv, x, weight, eps, weight_offset, weight_grad)
        dx, dweight = restored(found, scale)
    if cos_grad or sin_grad:
        (dp, dq), (p, q) = halves(dy, cos), halves(rms_norm(x, weight, eps, weight_offset), cos)
        dcos = (dp * p + dq * q).sum_to_size(cos.shape).to(cos.dtype)
        dsin = (dq * p - dp * q).sum_to_size(cos.shape).to(cos.dtype)
    return dx, dcos, dsin, dweight


def product(
    dy: Tensor, x: Tensor, weight: Tensor, x_grad: bool, weight_grad: bool, bias_grad: bool
) -> Gradients:
    dy_rows, x_rows = (each[None].flatten(0, -2) for each in (dy, x))
    with torch.autocast(dy.device.type, enabled=False):
        return (
            dy @ weight if x_grad else None,
            dy_rows.T @ x_rows if weight_grad else None,
            dy_rows.sum(0) if bias_grad else None,
        )


def linear(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, allow_tf32: bool,
    x_grad: bool, weight_grad: bool, bias_grad: bool,
) -> Gradients:  # fmt: skip
    dsum, scale = dy, None
    if activation != "none" and (x_grad or weight_grad or bias_grad):
        before = call("linear", x, weight, bias, None, "none", allow_tf32)
        # The sum may have overflowed. Each slope is 0 or 1 long before that.
        limit = torch.finfo(before.dtype).max
        dsum, scale = narrowed(
            dy * SLOPES[activation](widened(before.clamp(-limit, limit))), dy.dtype
        )
    return (*restored(product(dsum, x, weight, x_grad, weight_grad, bias_grad), scale), dy)


def decode_attention(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None,
    scale: float,
) -> Gradients:  # fmt: skip
    with torch.autocast(dy.device.type, enabled=False):
        p, dy = probabilities(q, k, mask, bias, scale), by_group(dy, k)
        dp = dy @ widened(v).mT
        dscores = p * (dp - (p * dp).sum(-1, keepdim=True))
        dq, dk, dv = scale * dscores @ widened(k), scale * dscores.mT @ by_group(q, k), p.mT @ dy
    dbias = None if bias is None else dscores.reshape(bias.shape).to(bias.dtype)
    return dq.reshape(q.shape).to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, dbias


COMPOSITES: dict[str, Callable[..., Any]] = {
    "decode_attention": decode_attention,
    "fused_add_rms_norm": fused_add_rms_norm,
    "rms_norm_split_rope": rms_norm_split_rope,
    "linear": linear,
    "linear_allreduce": product,
}
