"""What the definitions share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusejit import _native
from fusejit._errors import InvalidArgumentError


def _function_of(formula: str) -> Callable[[Tensor], Tensor]:
    """The formulas are ours, from include/fusejit/activation.hpp.

    Dynamo finds a function's globals through their module's name, so they must be a real module's.
    """
    return eval(f"lambda x: {formula}", vars(torch))  # type: ignore[no-any-return]


ACTIVATIONS = {name: _function_of(value) for name, (value, _) in _native.activations.items()}
SLOPES = {name: _function_of(slope) for name, (_, slope) in _native.activations.items()}


def widened(tensor: Tensor) -> Tensor:
    """In the type that definitions compute in: fp32, or fp64 if it is that already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def rows_and_slots(state: Tensor, indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows of the batch that have a slot in an update's state, and those slots."""
    slots = torch.arange(len(state)) if indices is None else indices.long()
    rows = ((slots >= 0) & (slots < len(state))).nonzero()[:, 0]
    return rows, slots[rows]


def offsets_of(op: str, cu_seqlens: Tensor | None, length: int) -> list[int]:
    offsets = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    if any(end < begin for begin, end in pairwise([0, *offsets, length])):
        raise InvalidArgumentError(f"{op}: cu_seqlens must rise, from 0 to at most {length}")
    return offsets


@torch.inference_mode(False)  # This also turns autograd back on, inside an operator.
def differentiate(function: Any, inputs: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
    """The wide gradient of each floating input, given those of the first outputs."""
    inputs, leaves = [*inputs], {}
    for i, each in enumerate(inputs):
        if torch.is_tensor(each) and each.is_floating_point():
            inputs[i] = leaves[i] = widened(each.detach().clone()).requires_grad_()
    outputs = function(*inputs)
    pairs = zip(outputs if isinstance(outputs, tuple) else [outputs], grads, strict=False)
    ends = [(y, dy.to(y.dtype)) for y, dy in pairs if dy is not None and y.requires_grad]
    ys, dys = zip(*ends, strict=True)
    found = iter(torch.autograd.grad(ys, [*leaves.values()], dys, materialize_grads=True))
    return [next(found) if i in leaves else None for i in range(len(inputs))]
