"""A KernelOp's node in autograd's graph.

Tracers see its backward pass as one operator. torch.compile's disk cache knows a gradient only by
the forward operator's name, so it would otherwise keep serving one that has since been edited.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._runtime.watchers import is_unseen, needs_gradient
from fusejit.library._gradient import as_tuple
from fusejit.library._operators import define, library
from fusejit.library._signature import OPTIONS, Argument, Signature


class KernelGradient:
    """`compute` takes the values called `takes`, and returns the gradients called `gives`."""

    def __init__(
        self,
        signature: Signature,
        compute: Callable[..., Any] | None,
        takes: Sequence[str],
        gives: Sequence[str],
    ) -> None:
        self.signature, self.compute, self.takes, self.gives = signature, compute, takes, gives
        self.name = signature.op
        values = [*signature.inputs, *signature.outputs]
        self.known = values + [each._replace(name=f"d{each.name}") for each in signature.outputs]
        names = [each.name for each in self.known]
        for name in takes:
            if names.count(name) != 1:
                raise InvalidArgumentError(
                    f"{self.name}: backward takes {name}, which must be just one of "
                    + ", ".join(names)
                )
        self.places = [names.index(name) for name in takes]
        self.saved = [at for at in self.places if at < len(values)]
        self.untrained = [i for i, it in enumerate(signature.outputs) if f"d{it.name}" not in takes]
        if compute is None:
            self.untrained = []  # So that a backward pass gets here, and is refused.
        elif len(self.untrained) == len(signature.outputs):
            raise InvalidArgumentError(
                f"{self.name}: backward must take an output's gradient, such as {names[-1]}"
            )
        elif not {f"d{each.name}" for each in signature.tensors} & {*gives}:
            raise InvalidArgumentError(
                f"{self.name}: backward must give an input's gradient, such as "
                f"d{signature.tensors[0].name}"
            )

    def register(self, operator: str) -> None:
        torch.library.register_autograd(
            f"fusejit::{operator}", self.backward, setup_context=self.setup_context, lib=library
        )
        if self.compute is None:
            return
        taken = [declared(self.known[at], f"a{at}") for at in self.places]
        taken += [f"SymInt[]? s{i}, ScalarType? t{i}" for i in range(len(self.signature.inputs))]
        name, schema = f"{operator}_backward", f"({', '.join(taken)}) -> Tensor[]"
        self.operator = define(name, schema, self.fake, CUDA=self.run_apart, CPU=self.run_apart)
        torch.library.register_autograd(f"fusejit::{name}", self.refuse_second, lib=library)

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = as_tuple(output)
        values = (*inputs, *outputs)
        saved = [values[at] for at in self.saved]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in saved])
        ctx.options = [None if isinstance(each, Tensor) else each for each in saved]
        ctx.looks = [(it.shape, it.dtype) if isinstance(it, Tensor) else None for it in inputs]
        if self.untrained:
            ctx.mark_non_differentiable(*[outputs[i] for i in self.untrained])

    def backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if self.compute is None:
            raise InvalidArgumentError(f"{self.name} has no gradient; give its KernelOp a backward")
        known = dict(enumerate(grads, len(self.known) - len(grads)))
        for at, tensor, option in zip(self.saved, ctx.saved_tensors, ctx.options, strict=True):
            known[at] = option if tensor is None else tensor
        taken, needed = [known[at] for at in self.places], ctx.needs_input_grad
        looks: list[Any] = []
        for look, is_needed in zip(ctx.looks, needed, strict=True):
            looks += look if is_needed else (None, None)
        tensors = [each for each in taken if isinstance(each, Tensor)]
        is_direct = is_unseen(tensors) and not needs_gradient(*tensors)
        found = iter((self.run if is_direct else self.operator)(*taken, *looks))
        return tuple([next(found) if is_needed else None for is_needed in needed])

    def wanted(self, arguments: Sequence[Any]) -> list[tuple[str, Any, torch.dtype]]:
        """What is taken is followed by each input's shape and type, if it needs a gradient."""
        looks, names = arguments[len(self.takes) :], [each.name for each in self.signature.inputs]
        triples = zip(names, looks[::2], looks[1::2], strict=True)
        return [each for each in triples if each[2] is not None]

    def fake(self, *arguments: Any) -> list[Tensor]:
        like = next(each for each in arguments if isinstance(each, Tensor))
        return [like.new_empty(shape, dtype=dtype) for _, shape, dtype in self.wanted(arguments)]

    def run(self, *arguments: Any) -> list[Tensor]:
        assert self.compute is not None
        results = self.compute(*arguments[: len(self.takes)])
        results = results if isinstance(results, (tuple, list)) else [results]
        if len(results) != len(self.gives):
            raise InvalidArgumentError(
                f"{self.name}: backward gave {len(results)} values; it must give "
                + ", ".join(self.gives)
            )
        found = dict(zip(self.gives, results, strict=True))
        return [self.fitted(found.get(f"d{it[0]}"), *it) for it in self.wanted(arguments)]

    def fitted(self, gradient: Any, name: str, shape: Sequence[int], dtype: Any) -> Tensor:
        if not isinstance(gradient, Tensor):
            raise InvalidArgumentError(
                f"{self.name}: {name} needs a gradient, and backward gives no d{name}"
            )
        leading = gradient.dim() - len(shape)
        if leading < 0 or gradient.shape[leading:] != tuple(shape):
            raise InvalidArgumentError(
                f"{self.name}: d{name} has shape {[*gradient.shape]}; it must end in {[*shape]}"
            )
        summed = gradient.sum([*range(leading)]) if leading else gradient
        return summed if summed.dtype == dtype else summed.to(dtype)

    def run_apart(self, *arguments: Any) -> list[Tensor]:
        """An operator's results must lie as its fake ones do, in memory of their own."""
        results = self.run(*arguments)
        used = {it.untyped_storage().data_ptr() for it in arguments if isinstance(it, Tensor)}
        for i, each in enumerate(results):
            memory = each.untyped_storage().data_ptr()
            if memory in used or each.storage_offset() or not each.is_contiguous():
                results[i] = each.clone(memory_format=torch.contiguous_format)
            used.add(memory)
        return results

    def refuse_second(self, *_: Any) -> None:
        raise InvalidArgumentError(f"{self.name}'s backward pass cannot be differentiated")


def declared(argument: Argument, name: str) -> str:
    """As in torch's schemas."""
    return f"{OPTIONS[argument.kind] if argument.sizes is None else 'Tensor'} {name}"
