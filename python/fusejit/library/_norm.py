"""rms_norm, fused_add_rms_norm and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._ops import run
from fusejit.library._op import Op, empty_like, widened


def check_norm(op: Op, x: Tensor, weight: Tensor | None, eps: float, offset: float) -> None:
    op.require(x.dim() > 0, lambda: "x has no dimensions; it needs at least one")
    op.require_shape("weight", weight, x.shape[-1:])
    op.require(0 <= eps < math.inf, lambda: f"eps is {eps}; it must be finite and not negative")
    op.require(
        math.isfinite(offset) and (weight is not None or offset == 0),
        lambda: f"weight_offset is {offset}; it must be finite, and 0 without a weight",
    )


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def weighted(x: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return x if weight is None else x * (widened(weight) + offset)


def normalised(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, round_to: torch.dtype | None = None
) -> Tensor:
    n = widened(x) * inverse_rms(widened(x), eps)
    return weighted(
        n if round_to is None or weight is None else widened(n.to(round_to)), weight, offset
    )


def norm_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    dy, x = widened(dy), widened(x)
    r = inverse_rms(x, eps)
    n, g = x * r, weighted(dy, weight, offset)
    return r * (g - n * (g * n).mean(-1, keepdim=True)), (dy * n).sum_to_size(x.shape[-1])


def check_add(op: Op, x: Tensor, residual: Tensor, alpha: float) -> None:
    op.require_shape("residual", residual, x.shape)
    op.require(
        residual.dtype in (x.dtype, torch.float32),
        lambda: f"the residual is {residual.dtype}; it must be fp32 or x's type, {x.dtype}",
    )
    op.require(math.isfinite(alpha), lambda: f"alpha is {alpha}; it must be finite")


def empty_like_if(wanted: bool, tensor: Tensor | None) -> Tensor | None:
    return empty_like(tensor) if wanted and tensor is not None else None


class RmsNorm(Op):
    name = "rms_norm"
    inputs = "Tensor x, Tensor? weight, float eps, float weight_offset, bool round_before_weight"
    outputs = ("out",)
    takes_out = True

    def allocate(
        self, x: Tensor, weight: Tensor | None, eps: float, offset: float, rounds: bool
    ) -> list[Tensor]:
        check_norm(self, x, weight, eps, offset)
        return [empty_like(x)]

    def reference(
        self, x: Tensor, weight: Tensor | None, eps: float, offset: float, rounds: bool
    ) -> list[Tensor]:
        return [normalised(x, weight, eps, offset, x.dtype if rounds else None)]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        x, weight, eps, offset, _ = saved
        dx, dweight = run("rms_norm_backward", grads[0], x, weight, eps, offset, needed[1])
        return dx, dweight


class RmsNormBackward(Op):
    name = "rms_norm_backward"
    inputs = "Tensor dy, Tensor x, Tensor? weight, float eps, float weight_offset, bool weight_grad"
    outputs = ("dx", "dweight")

    def allocate(
        self, dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, wanted: bool
    ) -> list[Tensor | None]:
        check_norm(self, x, weight, eps, offset)
        self.require_like("dy", dy, x)
        return [empty_like(x), empty_like_if(wanted, weight)]

    def reference(
        self, dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, wanted: bool
    ) -> Sequence[Tensor]:
        return norm_gradients(dy, x, weight, eps, offset)


class FusedAddRmsNorm(Op):
    name = "fused_add_rms_norm"
    inputs = (
        "Tensor x, Tensor residual, Tensor? weight, float eps, float alpha, float weight_offset, "
        "bool round_before_weight, bool round_sum"
    )
    outputs = ("out", "residual_out")
    takes_out = True

    def allocate(self, x: Tensor, residual: Tensor, *rest: Any) -> list[Tensor]:
        weight, eps, alpha, offset, _, _ = rest
        check_norm(self, x, weight, eps, offset)
        check_add(self, x, residual, alpha)
        return [empty_like(x), empty_like(residual)]

    def reference(self, x: Tensor, residual: Tensor, *rest: Any) -> list[Tensor]:
        weight, eps, alpha, offset, rounds, round_sum = rest
        s = torch.add(widened(x), widened(residual), alpha=alpha)
        source = s.to(residual.dtype) if round_sum else s
        return [normalised(source, weight, eps, offset, x.dtype if rounds else None), s]

    def save(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Sequence[Any]:
        return outputs[0].dtype, outputs[1], *inputs[2:6]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Any]
    ) -> Sequence[Tensor | None]:
        dtype, s, weight, eps, alpha, offset = saved
        dy = s.new_zeros((), dtype=dtype).expand_as(s) if grads[0] is None else grads[0]
        differs = needed[1] and (alpha != 1 or s.dtype != dtype)
        dx, dresidual, dweight = run(
            "fused_add_rms_norm_backward",
            dy, grads[1], s, weight, eps, alpha, offset, differs, needed[2],
        )  # fmt: skip
        return dx, dresidual if differs else dx, dweight


class FusedAddRmsNormBackward(Op):
    name = "fused_add_rms_norm_backward"
    inputs = (
        "Tensor dy, Tensor? dresidual_out, Tensor residual_out, Tensor? weight, float eps, "
        "float alpha, float weight_offset, bool residual_grad, bool weight_grad"
    )
    outputs = ("dx", "dresidual", "dweight")

    def allocate(self, dy: Tensor, ds: Tensor | None, s: Tensor, *rest: Any) -> list[Tensor | None]:
        weight, eps, alpha, offset, residual_grad, weight_grad = rest
        check_norm(self, dy, weight, eps, offset)
        check_add(self, dy, s, alpha)
        if ds is not None:
            self.require_like("dresidual_out", ds, s)
        return [empty_like(dy), empty_like_if(residual_grad, s), empty_like_if(weight_grad, weight)]

    def reference(self, dy: Tensor, ds: Tensor | None, s: Tensor, *rest: Any) -> list[Tensor]:
        weight, eps, alpha, offset, _, _ = rest
        dx, dweight = norm_gradients(dy, s, weight, eps, offset)
        dx = dx if ds is None else dx + ds
        return [dx, alpha * dx, dweight]
