"""One trace of a function: its graphs, the calls that it holds for, and how to run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusejit import _native
from fusejit._errors import InvalidArgumentError
from fusejit._fuse.axes import PINNED, STATIC, Axis, Dim, choose_static, has, leading, leaves, size
from fusejit._fuse.indexing import one_index
from fusejit._fuse.layout import Layout, SizeOf, viewed
from fusejit._fuse.results import Output, Put, finished, values_in, with_outputs
from fusejit._fuse.snapshot import unchanged
from fusejit._fuse.tracer import Tracer, refused
from fusejit._fuse.values import Recording, Source, Value
from fusejit._fuse.watch import Watch
from fusejit._runtime.graphs import Program, is_unseen
from fusejit._runtime.watchers import needs_gradient

Shapes = list[tuple[torch.dtype, Sequence[int]]]
Bound = Callable[[Sequence[Tensor], Sequence[float]], Sequence[Tensor]]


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


class Launch:
    """One graph: it gives the `targets`, which all have the same leading axes."""

    def __init__(
        self, rows: list[Axis], targets: Sequence[Value | Put], values: Sequence[Value]
    ) -> None:
        self.rows, self.targets = rows, targets
        sources: list[tuple[Source, Layout]] = []
        needed = {
            id(it)
            for each in targets
            for it in ((each.rows, each.index) if isinstance(each, Put) else (each,))
        }
        for value in reversed(values):
            if id(value) in needed:
                needed.update(map(id, value.operands))

        made: dict[int, _native.Expr] = {}
        place = ""
        try:
            for value in [each for each in values if id(each) in needed]:
                place, operands = (
                    value.place or "an argument",
                    [made[id(each)] for each in value.operands],
                )
                if value.source is None:
                    made[id(value)] = value.make(*operands)  # type: ignore[misc]
                    continue
                layout = Layout(value.source.dims, rows, 0 if operands else -1)
                index = one_index(value.operands[0], *operands) if operands else None
                made[id(value)] = _native.exprs["input"](
                    len(sources), value.dtype, layout.width, layout.is_broadcast, index, value.wraps
                )
                sources.append((value.source, layout))
            graph = _native.Graph.traced(
                [
                    (made[id(each.rows)], one_index(each.index, made[id(each.index)]), each.wraps)
                    if isinstance(each, Put)
                    else (made[id(each)], None, False)
                    for each in targets
                ]
            )
            self.program = Program.of(graph)
        except InvalidArgumentError as error:
            raise refused(place, error) from None
        inputs, self.numbers = graph.places
        self.inputs = [sources[at] for at in inputs]
        self.outputs = [
            Layout(each.table.dims, rows, each.dim)
            if isinstance(each, Put)
            else Layout(each.dims, rows)
            for each in targets
        ]

    def bind(self, example: Sequence[Tensor], size_of: SizeOf, device: torch.device) -> Bound:
        """For tensors of the example's shapes and devices."""
        fetches = []
        for source, layout in self.inputs:
            its = source.fetch(example)
            moves: list[Any] = [] if its.dim() else [("to", device)]
            fetches.append((source.fetch, moves + layout.to_rows(its.shape, size_of)))
        rows, views = [*map(size_of, self.rows)], [each.from_rows(size_of) for each in self.outputs]

        program, blanks = self.program, self.program.blanks(rows)
        nodes: dict[Any, Any] = {}

        def run(tensors: Sequence[Tensor], numbers: Sequence[float]) -> Sequence[Tensor]:
            inputs = [viewed(fetch(tensors), its) if its else fetch(tensors) for fetch, its in fetches]
            inputs = inputs or [torch.empty(0, device=device)]
            own = [numbers[at] for at in self.numbers]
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


def _launches(targets: Sequence[Value | Put], values: Sequence[Value]) -> list[Launch]:
    groups: dict[frozenset[Axis], tuple[list[Axis], list[Value | Put]]] = {}
    for each in targets:
        rows = leading(*(each.rows if isinstance(each, Put) else each).dims)
        groups.setdefault(frozenset(rows), (rows, []))[1].append(each)
    return [Launch(rows, its, values) for rows, its in groups.values()]


class Trace:
    def __init__(
        self, roots: tuple[Any, ...], watch: Watch, shapes: Shapes, device: torch.device
    ) -> None:
        """Runs the function, as if the watched tensors had `shapes`."""
        self.narrowed: list[Trace] = []
        """Those for a rank's part of DTensors whose rows are divided."""
        self.bound: dict[tuple[Any, ...], Bound] = {}
        """By `kinds_of` the plain tensors that it has served."""
        with unchanged(watch, roots):
            self.record(roots, watch, shapes, device)

    def record(
        self, roots: tuple[Any, ...], watch: Watch, shapes: Shapes, device: torch.device
    ) -> None:
        tracer = Tracer(watch, shapes, device)
        result = tracer.run(*roots)
        recording = tracer.recording
        self.values, self.puts = recording.values, tracer.puts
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
    def launches(self) -> list[Launch]:
        return _launches(self.outputs, self.values)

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
        runs = [
            each.bind(example, partial(self.size_of, example), device) for each in self.launches
        ]
        targets = [id(it) for each in self.launches for it in each.targets]
        order = [targets.index(id(each)) for each in self.outputs]

        if len(runs) == 1 and not self.numbers_of:
            return runs[0]

        def compute(tensors: Sequence[Tensor], given: Sequence[float]) -> list[Tensor]:
            numbers = self.numbers_of(given) if self.numbers_of else given
            made = [each for run in runs for each in run(tensors, numbers)]
            return [made[at] for at in order]

        return compute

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
        if not needs_gradient(*[tensors[place] for place in self.sources]):
            return [each.program for each in self.direct]
        found = []
        for launch in self.launches:
            found += launch.program.for_training(
                [source.fetch(tensors).requires_grad for source, _ in launch.inputs]
            )
        return found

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
            self.direct = self.launches  # Such a row is not evenly spaced.
            return None, None, None, None
        self.direct = _launches([*outputs, *self.puts], self.values) if self.puts else self.launches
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
                return None, None, None, None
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
