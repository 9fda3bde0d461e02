"""One trace of a function: its graphs, the calls that it holds for, and how to run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusejit import _native
from fusejit._fuse.axes import PINNED, STATIC, Axis, Dim, choose_static, has, leaves, size
from fusejit._fuse.launch import Bound, Launch, Stage, launches_for
from fusejit._fuse.products import Product
from fusejit._fuse.results import Output, Put, finished, values_in, with_outputs
from fusejit._fuse.snapshot import unchanged
from fusejit._fuse.tracer import Tracer, refused
from fusejit._fuse.values import Recording, Source, Value
from fusejit._fuse.watch import Watch
from fusejit._runtime.graphs import Program, is_unseen
from fusejit._runtime.watchers import needs_gradient

Shapes = list[tuple[torch.dtype, Sequence[int]]]


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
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


class Trace:
    def __init__(
        self, roots: tuple[Any, ...], watch: Watch, shapes: Shapes, device: torch.device
    ) -> None:
        """Runs the function, as if the watched tensors had `shapes`."""
        self.narrowed: list[Trace] = []
        """Those for a rank's part of DTensors whose rows are divided."""
        self.bound: dict[tuple[Any, ...], Bound] = {}
        """By `kinds_of` the plain tensors that it has served."""
        self.direct: list[Launch]
        """Those of the native trace."""
        with unchanged(watch, roots):
            self.record(roots, watch, shapes, device)

    def record(
        self, roots: tuple[Any, ...], watch: Watch, shapes: Shapes, device: torch.device
    ) -> None:
        tracer = Tracer(watch, shapes, device)
        result = tracer.run(*roots)
        recording = tracer.recording
        self.values, self.puts = recording.values, tracer.puts
        self.products: list[Product] = recording.products
        self.sources = tracer.sources
        _check_writes(self.puts, self.values)
        choose_static(
            [each.dims for each in recording.sources], [each.dims for each in self.values]
        )
        self.numbers_of = _number_function(recording)

        # The launch below leaves writes to torch, so that autograd and tracers see them.
        whole = [each.by_torch() for each in self.puts], result
        self.outputs = values_in(whole)
        self.result = with_outputs(whole, self.outputs)
        self.is_plain = not self.puts and _is_plain(self.result[1])

        self.variables: dict[Axis, tuple[int, int]] = {}
        """Where a call has each size that the trace leaves free."""
        for place, source in self.sources.items():
            for dim, its in enumerate(source.dims):
                if len(axes := leaves(its)) == 1 and not axes[0].flags & (STATIC | PINNED):
                    self.variables.setdefault(axes[0], (place, dim))
        for setting in recording.settings:
            watch.add_setting(setting)
        self.native = _native.Trace(
            watch.steps,
            self.describe_shapes(len(shapes)),
            *self.describe_launches(result, len(shapes)),
        )

    @cached_property
    def stages(self) -> list[Stage]:
        """With torch doing the products: one for the factor of each, and one for the outputs."""
        known = {id(each.value): each.source for each in self.products}
        factors = {id(each.x): each.x for each in self.products}.values()
        # A factor that is only a view of an argument needs no kernel.
        given = {id(x): x.source for x in factors if x.source and not x.operands} | known
        return [
            *[Stage([x], self.values, given) for x in factors],
            Stage(self.outputs, self.values, known),
        ]

    @property
    def launches(self) -> list[Launch]:
        return [it for each in self.stages for it in each.launches]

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
        *firsts, last = [each.bind(whole, size_of, device) for each in self.stages]
        if not firsts and not self.numbers_of:
            return last
        factors = {id(it.outputs[0]): run for it, run in zip(self.stages, firsts, strict=False)}

        def compute(tensors: Sequence[Any], given: Sequence[float]) -> Sequence[Tensor]:
            numbers = self.numbers_of(given) if self.numbers_of else given
            tensors, made = [*tensors, *[None] * len(self.products)], {}
            for at, each in enumerate(self.products):
                if id(each.x) not in made:
                    (made[id(each.x)],) = factors[id(each.x)](tensors, numbers)
                tensors[-1 - at] = each.by_torch(made[id(each.x)], tensors)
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

    def finish(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], given: Sequence[float]
    ) -> Any:
        if self.is_plain:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return finished(self.result, outputs, tensors, given)[1]

    def length_of(self, tensors: Sequence[Tensor], dim: Dim) -> Any:
        return prod([self.size_of(tensors, axis) for axis in leaves(dim)])

    def size_of(self, tensors: Sequence[Tensor], axis: Axis) -> Any:
        place, dim = self.variables.get(axis, (-1, -1))
        return axis.size if place < 0 else tensors[place].shape[dim]

    def programs(self, tensors: Sequence[Tensor]) -> list[Program]:
        """Those that a call needs, and its backward pass if all of its outputs are used."""
        is_trained = needs_gradient(*[tensors[place] for place in self.sources])
        if not is_trained and self.direct and self.has_few_rows(tensors):
            return [each.program for each in self.direct]
        found, whole = [], self.with_products(tensors)
        for launch in self.launches:
            found += launch.program.for_training(
                [is_trained and source.fetch(whole).requires_grad for source, _ in launch.inputs]
            )
        return found

    def has_few_rows(self, tensors: Sequence[Tensor]) -> bool:
        """For each graph that has products."""
        return all(
            prod([self.size_of(tensors, axis) for axis in each.rows]) <= _native.max_product_rows
            for each in self.direct
            if each.program.has_products
        )

    def holds_for(self, shapes: Shapes, numbers: Sequence[float]) -> bool:
        return self.native.fits(shapes) and (
            not self.numbers_of or self.numbers_of(numbers) is not None
        )

    def describe_size(self, axis: Axis) -> int:
        return ~[*self.variables].index(axis) if axis in self.variables else axis.size

    def describe_shapes(self, count: int) -> list[Any]:
        shapes: list[Any] = [None] * count
        for place, source in self.sources.items():
            axes = [leaves(dim) for dim in source.dims]
            shapes[place] = (
                source.dtype,
                [self.describe_size(*its) if len(its) == 1 else size(its) for its in axes],
            )
        return shapes

    def describe_launches(self, result: Any, count: int) -> tuple[Any, ...]:
        """The last four arguments of a native Trace."""
        outputs = values_in(result)
        if any(has(STATIC, *each.table.dims[: each.dim]) for each in self.puts):
            return self.decline()  # Such a row is not evenly spaced.
        if any(each.is_cast for each in self.products):
            return self.decline()
        if self.puts or self.products:
            self.direct = launches_for([*outputs, *self.puts], self.values, {})
        else:
            self.direct = self.launches
        places = {id(each): count + i for i, each in enumerate(outputs)}
        places |= {id(each): each.table.place for each in self.puts}  # type: ignore[misc]
        launches = []
        for launch in self.direct:
            tensors = [(source.place, layout) for source, layout in launch.inputs]
            tensors += zip(
                [places[id(each)] for each in launch.targets], launch.outputs, strict=True
            )
            if any(
                place is None or (place >= count and not its.ends_with_row)
                for place, its in tensors
            ):
                return self.decline()
            bindings = [layout.binding(place) for place, layout in tensors]  # type: ignore[arg-type]
            launches.append(
                (
                    launch.program.graph,
                    [*map(self.describe_size, launch.rows)],
                    bindings,
                    launch.numbers,
                )
            )

        shapes = [
            (each.dtype, [[*map(self.describe_size, leaves(dim))] for dim in each.dims])
            for each in outputs
        ]
        plan = with_outputs(result, outputs)
        finish = None if _is_plain(plan) else partial(finished, plan)
        return launches, shapes, self.numbers_of, finish

    def decline(self) -> tuple[None, ...]:
        """Every call goes through `run`. Making its graphs now refuses any that cannot be made."""
        self.direct, _ = [], self.launches
        return None, None, None, None


def _sources_of(value: Value) -> list[Source]:
    found, rest = {id(value): value}, [value]
    while rest:
        new = {id(each): each for each in rest.pop().operands if id(each) not in found}
        found |= new
        rest += new.values()
    return [each.source for each in found.values() if each.source]


def _is_plain(plan: Any) -> bool:
    """Whether the result is one output, or a tuple of all of them."""
    return isinstance(plan, Output) or (
        type(plan) is tuple
        and len(plan) > 1
        and [each.place for each in plan if isinstance(each, Output)] == [*range(len(plan))]
    )


def _number_function(recording: Recording) -> Callable[[Sequence[float]], Any] | None:
    """Gives the graphs' numbers from a call's, or None if the function would go another way."""
    numbers, conditions = recording.numbers, recording.conditions
    if not conditions and [each.place for each in numbers] == [*range(len(numbers))]:
        return None

    def numbers_of(given: Sequence[float]) -> list[float] | None:
        if all(compute(given) == result for compute, result in conditions):
            return [each.compute(given) for each in numbers]
        return None

    return numbers_of


def _check_writes(puts: Sequence[Put], values: Sequence[Value]) -> None:
    """Rows are written in no order, so a table may be neither read nor written twice."""
    read = {each.source for value in values for each in value.operands}
    read |= {value.source for value in values if value.operands}
    for put in puts:
        if put.table in read:
            raise refused(
                put.rows.place,
                "the function also reads this argument, or writes it twice; split it in two",
            )
        read.add(put.table)
