"""One trace of a function of torch's tensors, and its calls through torch's views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusejit import _native
from fusejit._fuse.launch import Bound, Launch
from fusejit._fuse.layout import SizeOf, viewed
from fusejit._fuse.outline import Outline
from fusejit._fuse.performer import Shapes
from fusejit._fuse.products import Product
from fusejit._fuse.tracer import Tracer
from fusejit._fuse.values import Source, Value
from fusejit._fuse.watch import Watch
from fusejit._runtime.graphs import Program
from fusejit._runtime.watchers import is_unseen, needs_gradient


def shapes_of(tensors: Sequence[Tensor]) -> list[tuple[torch.dtype, Sequence[int]]]:
    """A symbolic size gives the value that it has now, without a guard."""
    return [
        (each.dtype, [it if type(it) is int else _hint(it) for it in each.shape])
        for each in tensors
    ]


def _hint(size: Any) -> int:
    return 2 if size.node.hint is None else int(size.node.hint)


def kinds_of(tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
    """None unless all are plain, with no transform around them."""
    if not is_unseen(tensors) or forward_ad._current_level >= 0:
        return None
    return tuple([each.is_nested or (each.dtype, each.shape, each.device) for each in tensors])


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The first GPU among theirs, if any."""
    devices = [each.device for each in tensors if each.is_cuda] or [each.device for each in tensors]
    return devices[0] if devices else torch.device("cpu")


class Trace(Outline):
    def __init__(
        self, roots: tuple[Any, ...], watch: Watch, shapes: Shapes, device: torch.device
    ) -> None:
        """Runs the function, as if the watched tensors had `shapes`."""
        self.narrowed: list[Trace] = []
        """Those for a rank's part of DTensors whose rows are divided."""
        self.bound: dict[tuple[Any, ...], Bound] = {}
        """By `kinds_of` the plain tensors that it has served."""
        super().__init__(roots, Tracer(watch, shapes, device))

    def run(self, tensors: Sequence[Tensor], given: Sequence[float]) -> Any:
        """Through torch's views, for the calls that the native trace declines."""
        return self.finish(self.bind(tensors)(tensors, given), tensors, given)

    def bind(self, example: Sequence[Tensor]) -> Bound:
        """Gives the outputs for tensors of the example's shapes and devices."""
        for place, source in self.sources.items():
            for dim, its in zip(source.dims, example[place].shape, strict=True):
                if type(its) is not int:  # A tracer's symbolic size must keep to this trace.
                    torch._check(its == self.length_of(example, dim))
        device = device_of([example[place] for place in self.sources])
        size_of, whole = partial(self.size_of, example), self.with_products(example)
        *firsts, last = [each.bind(partial(_bound, whole, size_of, device)) for each in self.stages]
        if not firsts and not self.numbers_of:
            return last
        factors = {id(it.outputs[0]): run for it, run in zip(self.stages, firsts, strict=False)}

        def compute(tensors: Sequence[Any], given: Sequence[float]) -> Sequence[Tensor]:
            numbers = self.numbers_of(given) if self.numbers_of else given
            tensors, made = [*tensors, *[None] * len(self.products)], {}
            for at, each in enumerate(self.products):
                if id(each.x) not in made:
                    (made[id(each.x)],) = factors[id(each.x)](tensors, numbers)
                tensors[-1 - at] = _by_torch(each, made[id(each.x)], tensors)
            return last(tensors, numbers)

        return compute

    def with_products(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        """After them, what stands for each product: its shape, and whether it has a gradient."""
        whole: list[Any] = [*tensors, *[None] * len(self.products)]
        for at, each in enumerate(self.products):
            is_trained = any(it.fetch(whole).requires_grad for it in _sources_of(each.value))
            shape = [self.length_of(tensors, dim) for dim in each.value.dims]
            whole[-1 - at] = SimpleNamespace(shape=shape, requires_grad=is_trained)
        return whole

    def programs(self, tensors: Sequence[Tensor]) -> list[Program]:
        return [it for _, programs in self.planned(tensors) for it in programs]

    def planned(self, tensors: Sequence[Tensor]) -> list[tuple[Launch, list[Program]]]:
        """What a call needs, and its backward pass if all of its outputs are used."""
        is_trained = needs_gradient(*[tensors[place] for place in self.sources])
        if not is_trained and self.direct and self.has_few_rows(tensors):
            return [(each, [each.program]) for each in self.direct]
        found, whole = [], self.with_products(tensors)
        for launch in self.launches:
            wanted = [is_trained and it.fetch(whole).requires_grad for it, _ in launch.inputs]
            found.append((launch, launch.program.for_training(wanted)))
        return found

    def has_few_rows(self, tensors: Sequence[Tensor]) -> bool:
        """For each graph that has products."""
        return all(
            prod([self.size_of(tensors, axis) for axis in each.rows]) <= _native.max_product_rows
            for each in self.direct
            if each.program.has_products
        )


def _sources_of(value: Value) -> list[Source]:
    found, rest = {id(value): value}, [value]
    while rest:
        new = {id(each): each for each in rest.pop().operands if id(each) not in found}
        found |= new
        rest += new.values()
    return [each.source for each in found.values() if each.source]


def _by_torch(product: Product, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    weights = [each.fetch(tensors).to(x.dtype) for each in product.weights]
    if not torch.is_autocast_enabled() or torch.get_autocast_dtype("cuda") is x.dtype:
        return torch.nn.functional.linear(x, *weights)
    with torch.autocast(x.device.type, enabled=False):  # As it was within the function.
        return torch.nn.functional.linear(x, *weights)


def _bound(
    example: Sequence[Tensor], size_of: SizeOf, device: torch.device, launch: Launch
) -> Bound:
    """For tensors of the example's shapes and devices."""
    fetches = []
    for source, layout in launch.inputs:
        its = source.fetch(example)
        moves: list[Any] = [] if its.shape else [("to", device)]
        fetches.append((source.fetch, moves + layout.to_rows(its.shape, size_of)))
    rows, views = [*map(size_of, launch.rows)], [each.from_rows(size_of) for each in launch.outputs]

    program, blanks = launch.program, launch.program.blanks(rows)
    nodes: dict[Any, Any] = {}

    def run(tensors: Sequence[Tensor], numbers: Sequence[float]) -> Sequence[Tensor]:
        inputs = [viewed(fetch(tensors), its) if its else fetch(tensors) for fetch, its in fetches]
        inputs = inputs or [torch.empty(0, device=device)]
        own = [numbers[at] for at in launch.numbers]
        if not needs_gradient(*inputs) and is_unseen(inputs):
            outputs: Sequence[Tensor] = program.launch(inputs, own, blanks)
        else:
            outputs = _through_torch()(program, inputs, rows, own, nodes)
        return [*map(viewed, outputs, views)] if any(views) else outputs

    return run


@cache
def _through_torch() -> Callable[..., Sequence[Tensor]]:
    from fusejit.library._fused import call  # It takes some milliseconds to register the operators.

    return call
