"""An op's node in autograd's graph, and what backward passes share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from fusejit.library._op import Op


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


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


class Gradient:
    """Serves both the op's operator, which registers it, and direct calls, which attach it."""

    def __init__(self, op: Op) -> None:
        self.op = op
        methods = {  # Compiled autograd takes functions, but not bound methods.
            "forward": staticmethod(lambda ctx, *arguments: self.adopt(ctx, *arguments)),
            "backward": staticmethod(lambda ctx, *grads: self.backward(ctx, *grads)),
        }
        self.function: Any = type(f"fusejit_{op.name}", (torch.autograd.Function,), methods)

    def attach(self, inputs: Sequence[Any], output: Any) -> Any:
        """Makes `output`, which was computed without a graph, the op's result on `inputs`."""
        return self.function.apply(*inputs, [output])  # In a list, so that it is no input.

    def adopt(self, ctx: Any, *arguments: Any) -> Any:
        *inputs, (output,) = arguments
        self.setup_context(ctx, inputs, output)
        return output

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        saved = self.op.save(inputs, as_tuple(output))
        ctx.set_materialize_grads(len(self.op.outputs) == 1)
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        ctx.others = [None if isinstance(value, Tensor) else value for value in saved]

    def backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = [
            other if tensor is None else tensor
            for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        needed = ctx.needs_input_grad
        found = self.op.backward(saved, needed, grads)
        return tuple(found[i] if wanted else None for i, wanted in enumerate(needed))
