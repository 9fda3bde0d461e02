"""An op's node in autograd's graph. Op::gradient, in C++, says how arguments are found by name."""

from collections.abc import Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from fusejit import _native
from fusejit._errors import InvalidArgumentError
from fusejit.library._composites import COMPOSITES
from fusejit.library._dispatch import call


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


class Gradient:
    """Serves both the op's operator, which registers it, and direct calls, which attach it."""

    def __init__(self, name: str) -> None:
        inputs, flags, backward, _, _ = _native.describe_op(name)
        self.name, self.inputs, self.flags = name, [*inputs], flags
        arguments, results = [], [f"d{each}" for each in inputs]
        if name in COMPOSITES:
            self.compute, arguments = COMPOSITES[name], [*signature(COMPOSITES[name]).parameters]
        elif backward:
            self.compute = partial(call, backward)
            arguments, results = map(list, _native.describe_op(backward)[:2])
        kept = {*arguments, *flags.values()}
        self.saved = {each: i for i, each in enumerate([*inputs, *flags]) if each in kept}
        known = [*self.saved, "dy", *[f"d{each}" for each in flags][1:]]
        known += [f"{each}_grad" for each in inputs]
        self.arguments = [known.index(each) for each in arguments]
        self.results = {
            i: results.index(f"d{each}") for i, each in enumerate(inputs) if f"d{each}" in results
        }
        methods = {  # Compiled autograd takes functions, but not bound methods.
            "forward": staticmethod(lambda ctx, *arguments: self.adopt(ctx, *arguments)),
            "backward": staticmethod(lambda ctx, *grads: self.backward(ctx, *grads)),
        }
        self.function: Any = type(f"fusejit_{name}", (torch.autograd.Function,), methods)

    def attach(self, inputs: Sequence[Any], output: Any) -> Any:
        """Makes `output`, which was computed without a graph, the op's result on `inputs`."""
        return self.function.apply(*inputs, [output])  # In a list, so that it is no input.

    def adopt(self, ctx: Any, *arguments: Any) -> Any:
        *inputs, (output,) = arguments
        self.setup_context(ctx, inputs, output)
        return output

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = (*inputs, *as_tuple(output))
        saved = [values[i] for i in self.saved.values()]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        ctx.others = [None if isinstance(value, Tensor) else value for value in saved]
        if len(self.flags) > 1:
            ctx.set_materialize_grads(False)
            ctx.first_output = output[0].shape, output[0].dtype, output[0].device

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not self.arguments:
            raise InvalidArgumentError(f"fusejit's {self.name} cannot be differentiated")
        pairs, needed = zip(ctx.saved_tensors, ctx.others, strict=True), ctx.needs_input_grad
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        if len(grads) > 1:
            saved, grads = self.completed(ctx, dict(zip(self.saved, saved, strict=True)), [*grads])
        known = (*saved, *grads, *needed)
        found = as_tuple(self.compute(*[known[i] for i in self.arguments]))
        return tuple([found[self.results[i]] if it else None for i, it in enumerate(needed)])

    def completed(self, ctx: Any, saved: dict[str, Any], grads: list[Any]) -> tuple[Any, Any]:
        """Makes up for outputs that went unused, or were not made."""
        if grads[0] is None:
            shape, dtype, device = ctx.first_output
            grads[0] = torch.zeros((), dtype=dtype, device=device).expand(shape)
        for i, (output, flag) in enumerate(self.flags.items()):
            if flag and not saved[flag]:
                grads[i] = None
                if output in saved:  # As in a program that was exported without gradients.
                    again = [each == flag or saved[each] for each in self.inputs]
                    saved[output] = call(self.name, *again)[i]
        return [*saved.values()], grads
