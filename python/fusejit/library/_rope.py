"""rms_norm_split_rope. Its backward pass undoes the rotation in PyTorch, and then is rms_norm's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._ops import run
from fusejit.library._gradient import narrowed, restored
from fusejit.library._norm import check_norm, normalised
from fusejit.library._op import Op, widened

FP8 = torch.float8_e4m3fn


def halves(x: Tensor, table: Tensor) -> Sequence[Tensor]:
    """Each in the tables' shape."""
    heads = torch.unflatten(x, 2, (table.shape[1], 2, table.shape[3]))
    return heads.transpose(1, 2).unbind(3)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    p, q = halves(x, cos)
    return torch.stack([p * cos - q * sin, q * cos + p * sin], 3).transpose(1, 2).flatten(2)


class RmsNormSplitRope(Op):
    name = "rms_norm_split_rope"
    inputs = (
        "Tensor x, Tensor cos, Tensor sin, Tensor? weight, float eps, float weight_offset, "
        "ScalarType? out_dtype"
    )
    outputs = ("out",)
    takes_out = True

    def allocate(self, x: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> list[Tensor]:
        weight, eps, offset, out_dtype = rest
        self.require(
            x.dim() == 3, lambda: f"x has shape {list(x.shape)}; it must be [batch, length, width]"
        )
        check_norm(self, x, weight, eps, offset)
        batch, length, width = x.shape
        self.require(
            cos.dim() == 4
            and cos.shape[0] in (batch, 1)
            and cos.shape[2] == length
            and 2 * cos.shape[1] * cos.shape[3] == width,
            lambda: (
                f"cos has shape {list(cos.shape)}; for x of {list(x.shape)} it must be "
                f"[{batch} or 1, heads, {length}, {width} / heads / 2]"
            ),
        )
        self.require_like("sin", sin, cos)
        self.require(
            out_dtype in (None, x.dtype, FP8),
            lambda: f"out is {out_dtype}; it must be {FP8} or x's type, {x.dtype}",
        )
        return [x.new_empty(x.shape, dtype=out_dtype)]

    def reference(self, x: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> list[Tensor]:
        weight, eps, offset, out_dtype = rest
        y = rotated(normalised(x, weight, eps, offset), cos, sin)
        return [y.clamp(-448, 448) if out_dtype == FP8 else y]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        x, cos, sin, weight, eps, offset, _ = saved
        self.require(
            grads[0].dtype != FP8,
            lambda: (
                "an fp8 output has no gradient, since autograd would round that to fp8 too; train "
                "with x's type, or use torch.no_grad()"
            ),
        )
        dy = widened(grads[0])
        dx = dcos = dsin = dweight = None
        if needed[0] or needed[3]:
            dv, scale = narrowed(rotated(dy, cos, -sin), x.dtype)
            found = run("rms_norm_backward", dv, x, weight, eps, offset, needed[3])
            dx, dweight = restored(found, scale)
        if needed[1] or needed[2]:
            (dp, dq), (p, q) = halves(dy, cos), halves(normalised(x, weight, eps, offset), cos)
            dcos = (dp * p + dq * q).sum_to_size(cos.shape).to(cos.dtype)
            dsin = (dq * p - dp * q).sum_to_size(cos.shape).to(cos.dtype)
        return dx, dcos, dsin, dweight
