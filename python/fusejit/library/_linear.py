"""linear and linear_allreduce. Their gradients are torch's matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects
from torch.nn import functional

from fusejit._ops import run
from fusejit._runtime.communicator import CPU_GROUPS
from fusejit.library._gate import ACTIVATIONS, value_and_slope
from fusejit.library._gradient import narrowed, restored
from fusejit.library._op import Op, widened

FACTORS = "Tensor x, Tensor weight, Tensor? bias"


def allocate_product(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    op.require(x.dim() > 0, lambda: "x has no dimensions; it needs at least one")
    op.require_rank("weight", weight, (2,), "[out_features, in_features]")
    op.require_like("weight", weight, x, [weight.shape[0], x.shape[-1]])
    op.require_like("bias", bias, x, [weight.shape[0]])
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return functional.linear(
            widened(x), widened(weight), bias if bias is None else widened(bias)
        )


def activated(a: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Its value and its slope."""
    if activation == "softplus":
        return functional.softplus(a, threshold=40), a.sigmoid()
    return value_and_slope(a, activation)


def factor_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    dy_rows, x_rows = (each[None].flatten(0, -2) for each in (dy, x))
    with torch.autocast(dy.device.type, enabled=False):
        return [
            dy @ weight if needed[0] else None,
            dy_rows.T @ x_rows if needed[1] else None,
            dy_rows.sum(0) if needed[2] else None,
        ]


class Linear(Op):
    name = "linear"
    inputs = f"{FACTORS}, Tensor? residual, str activation, bool allow_tf32"
    outputs = ("out",)
    takes_out = True

    def allocate(self, *inputs: Any) -> list[Tensor]:
        x, weight, bias, residual, activation, _ = inputs
        known = (*ACTIVATIONS, "softplus")
        self.require(
            activation in known,
            lambda: f"unknown activation {activation!r}; there are {', '.join(known)}",
        )
        out = allocate_product(self, x, weight, bias)
        self.require_like("residual", residual, out)
        return [out]

    def reference(self, *inputs: Any) -> list[Tensor]:
        x, weight, bias, residual, activation, _ = inputs
        y = activated(product(x, weight, bias), activation)[0]
        return [y if residual is None else y + residual]

    def save(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Sequence[Any]:
        return [*inputs[:3], *inputs[4:]]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        x, weight, bias, activation, allow_tf32 = saved
        dy, scale = grads[0], None
        if activation != "none" and any(needed[:3]):
            before = run("linear", x, weight, bias, None, "none", allow_tf32, None)
            # The sum may have overflowed. Each slope is 0 or 1 long before that.
            limit = torch.finfo(before.dtype).max
            slope = activated(widened(before.clamp(-limit, limit)), activation)[1]
            dy, scale = narrowed(dy * slope, dy.dtype)
        return [*restored(factor_gradients(dy, x, weight, needed), scale), grads[0]]


class LinearAllreduce(Op):
    name = "linear_allreduce"
    inputs = f"{FACTORS}, int communicator, bool allow_tf32"
    outputs = ("out",)

    def allocate(self, *inputs: Any) -> list[Tensor]:
        return [allocate_product(self, *inputs[:3])]

    def reference(self, *inputs: Any) -> list[Tensor]:
        number = inputs[3]
        self.require(number in CPU_GROUPS, lambda: "x is on the CPU, but the communicator is not")
        y = product(*inputs[:3])
        if CPU_GROUPS[number] is not None:
            torch.distributed.all_reduce(y, group=CPU_GROUPS[number])
        return [y]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        return factor_gradients(grads[0], saved[0], saved[1], needed)


# Otherwise a rank that does not use the result would have its call compiled away.
effects._register_effectful_op(
    torch.ops.fusejit.linear_allreduce.default, effects._EffectType.ORDERED
)
