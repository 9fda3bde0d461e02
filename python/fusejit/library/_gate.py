"""act_and_mul and its gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._ops import run
from fusejit.library._op import Op, empty_like, widened

Gate = tuple[Tensor, Tensor]
"""An activation is a * gate(a). This is that gate, and its slope."""


def silu(a: Tensor) -> Gate:
    return a.sigmoid(), a.sigmoid() * (-a).sigmoid()


def gelu(a: Tensor) -> Gate:
    return (-a * math.sqrt(0.5)).erfc() / 2, (-a.square() / 2).exp() / math.sqrt(2 * math.pi)


def gelu_tanh(a: Tensor) -> Gate:
    linear, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate, slope = silu(linear * a * (1 + cubic * a.square()))
    return gate, slope * linear * (1 + 3 * cubic * a.square().clamp(max=1e4))


GATES: dict[str, Callable[[Tensor], Gate]] = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}
ACTIVATIONS = (*GATES, "relu", "none")


def value_and_slope(a: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    if activation == "none":
        return a, torch.ones_like(a)
    if activation == "relu":
        return a.relu(), (~(a <= 0)).to(a.dtype)
    gate, slope = GATES[activation](a)
    return a * gate, gate + a * slope


def output_shape(op: Op, a: Tensor, b: Tensor | None, activation: str) -> Sequence[int]:
    op.require(
        activation in ACTIVATIONS,
        lambda: f"unknown activation {activation!r}; there are {', '.join(ACTIVATIONS)}",
    )
    op.require(a.dim() > 0, lambda: "a has no dimensions; it needs at least one")
    if b is not None:
        op.require_like("b", b, a)
        return a.shape
    op.require(a.shape[-1] % 2 == 0, lambda: f"a has shape {list(a.shape)}; its width must be even")
    return (*a.shape[:-1], a.shape[-1] // 2)


def factors(a: Tensor, b: Tensor | None) -> Sequence[Tensor]:
    return widened(a).tensor_split(2, -1) if b is None else (widened(a), widened(b))


class ActAndMul(Op):
    name = "act_and_mul"
    inputs = "Tensor a, Tensor? b, str activation"
    outputs = ("out",)
    takes_out = True

    def allocate(self, a: Tensor, b: Tensor | None, activation: str) -> list[Tensor]:
        return [a.new_empty(output_shape(self, a, b, activation))]

    def reference(self, a: Tensor, b: Tensor | None, activation: str) -> list[Tensor]:
        a, b = factors(a, b)
        return [value_and_slope(a, activation)[0] * b]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        da, db = run("act_and_mul_backward", grads[0], *saved)
        return da, db


class ActAndMulBackward(Op):
    name = "act_and_mul_backward"
    inputs = "Tensor dy, Tensor a, Tensor? b, str activation"
    outputs = ("da", "db")

    def allocate(
        self, dy: Tensor, a: Tensor, b: Tensor | None, activation: str
    ) -> list[Tensor | None]:
        self.require_shape("dy", dy, output_shape(self, a, b, activation))
        return [empty_like(a), None if b is None else empty_like(b)]

    def reference(
        self, dy: Tensor, a: Tensor, b: Tensor | None, activation: str
    ) -> list[Tensor | None]:
        gate, factor = factors(a, b)
        value, slope = value_and_slope(gate, activation)
        da, db = dy * slope * factor, dy * value
        return [torch.cat([da, db], -1), None] if b is None else [da, db]
