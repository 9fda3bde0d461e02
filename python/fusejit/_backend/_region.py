"""Some nodes of a graph as one fused function."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusejit._backend import _nodes
from fusejit._backend._nodes import example, hints, is_symbolic, label, memory_order, name_of
from fusejit._backend._report import report
from fusejit._backend._residuals import unrounded
from fusejit._errors import FusionError
from fusejit._fuse.axes import STATIC, has
from fusejit._fuse.function import Fused
from fusejit._runtime.graphs import Plan

_TRANSPOSES = frozenset("permute transpose swapaxes swapdims movedim moveaxis t T mT".split())


class Place:
    """Stands for an input, or for a step's result after those."""

    def __init__(self, at: int) -> None:
        self.at = at

    def __repr__(self) -> str:
        return f"<{self.at}>"


class Failure(NamedTuple):
    step: int
    """The one to leave to torch."""
    reason: str


class Region:
    """`nodes` are in order. Its function gives the `outputs` in their dimensions' memory order.

    Inputs and outputs that are `in_fp32` have that type in place of their own.
    """

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Node], in_fp32: Container[Node]
    ) -> None:
        self.nodes, self.outputs, inside = nodes, outputs, set(nodes)
        used = [it for each in nodes for it in each.all_input_nodes if it not in inside]
        self.inputs = [*dict.fromkeys(used)]
        places = {each: Place(at) for at, each in enumerate([*self.inputs, *nodes])}
        self.steps = [
            (each.op, each.target, *_replaced((each.args, each.kwargs), Node, places.__getitem__))
            for each in nodes
        ]
        self.results = [(places[each].at, memory_order(example(each))) for each in outputs]
        self.widened = {
            places[it].at: example(it).dtype for it in [*self.inputs, *outputs] if it in in_fp32
        }

    @property
    def key(self) -> Hashable:
        """Equal for the same part of identical layers."""
        settings = torch.is_grad_enabled(), torch.is_autocast_enabled()
        steps = tuple([(target, repr(arguments)) for _, target, *arguments in self.steps])
        inputs = [_kind(example(each)) for each in self.inputs]
        return steps, repr((inputs, self.results, self.widened, settings))

    def trace(self) -> tuple[Fused[..., Any], Plan] | Failure:
        if failure := self._check_layouts():
            return failure
        progress = [0]
        fused = _Fused(_function(self.steps, self.results, self.widened, progress))
        try:
            given = [_stand_in(example(each)) for each in self.inputs]
            plan = fused.plan(*_in_fp32(given, self.widened))
        except Exception as error:  # Torch has run each step on the examples, so it can take it.
            reason = str(error).rpartition(": ")[2].partition(";")[0]
            return Failure(progress[0], reason) if progress[0] >= 0 else self._blame_last(reason)
        (trace,) = fused._traces
        for place, source in trace.sources.items():
            sizes = _nodes.tensors_of(self.inputs)[place].shape
            if any(
                is_symbolic(n) and has(STATIC, it) for n, it in zip(sizes, source.dims, strict=True)
            ):
                return self._blame_last("a dynamic size would be part of its rows")
        if not trace.direct:
            return self._blame_last("it moves columns among rows")
        return fused, plan

    def _check_layouts(self) -> Failure | None:
        reason = "its last dimension is not the innermost in memory"
        for at, node in enumerate(self.nodes):
            given = [each for each in node.all_input_nodes if each in self.inputs]
            for each in _nodes.tensors_of([*given, *[node] * (node in self.outputs)]):
                strides = hints(each.stride())
                if strides[-1:] > [1] and memory_order(each)[-1] != each.dim() - 1:
                    return Failure(at, reason)
        return None

    def _blame_last(self, reason: str) -> Failure:
        turns = [at for at, each in enumerate(self.nodes) if name_of(each) in _TRANSPOSES]
        return Failure(turns[-1] if turns else len(self.nodes) - 1, reason)

    def __str__(self) -> str:
        names = [label(each) for each in self.nodes if not _nodes.is_view(each)]
        return ", ".join(dict.fromkeys(names))


def _replaced(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """A copy in plain containers, with `function` of each thing of that kind."""
    inner = partial(_replaced, kind=kind, function=function)
    if isinstance(item, slice):
        return slice(*map(inner, (item.start, item.stop, item.step)))
    if isinstance(item, dict):
        return {key: inner(each) for key, each in item.items()}
    if isinstance(item, (list, tuple)):
        return (list if isinstance(item, list) else tuple)(map(inner, item))
    return function(item) if isinstance(item, kind) else item


def _kind(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return type(value)
    sizes = [(*hints([each]), is_symbolic(each)) for each in value.shape]
    return value.dtype, sizes, memory_order(value), value.requires_grad, value.device


def _stand_in(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_stand_in, value))
    if not isinstance(value, Tensor):
        return hints([value])[0]
    made = torch.empty(hints(value.shape), dtype=value.dtype, device="meta")
    return made.requires_grad_(value.requires_grad)


def _in_fp32(values: Sequence[Any], places: Container[int]) -> list[Any]:
    return [each.float() if at in places else each for at, each in enumerate(values)]


def _function(
    steps: Sequence[tuple[Any, ...]],
    results: Sequence[tuple[int, list[int]]],
    widened: dict[int, torch.dtype],
    progress: list[int],
) -> Callable[..., Any]:
    """`progress` gets the step in hand, and -1 after the last."""

    def region(*given: Any) -> Any:
        values = [unrounded(x, widened[at]) if at in widened else x for at, x in enumerate(given)]
        written: list[Tensor] = []

        for at, (op, target, *arguments) in enumerate(steps):
            progress[0] = at
            args, kwargs = _replaced(arguments, Place, lambda it: values[it.at])
            values.append(_nodes.call(op, target, args, kwargs))
            written += args[3:] if target == "index_copy_" else []
        progress[0] = -1
        # Tables whose rows broadcast together are written by one kernel.
        if len(written) > 1 and all(each.shape == written[0].shape for each in written):
            torch.broadcast_tensors(*written)
        values = _in_fp32(values, widened)
        outputs = [
            values[at].permute(order).clone(memory_format=torch.contiguous_format)
            if order
            else values[at]
            for at, order in results
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return region


class _Fused(Fused[..., Any]):
    """It was traced for the example. Only other values of a dynamic size can be refused."""

    def _prepare(self, roots: tuple[Any, ...]) -> Callable[[], Any]:
        try:
            return super()._prepare(roots)
        except FusionError as error:
            report.left[f"a region at some sizes: {error}"] = 1
            return partial(roots[0], *roots[1])
