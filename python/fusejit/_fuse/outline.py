"""One trace of a function, for any library: its graphs, and the calls that it holds for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any

from fusejit import _native
from fusejit._fuse.axes import PINNED, STATIC, Axis, Dim, choose_static, has, leaves, size
from fusejit._fuse.launch import Launch, Stage, launches_for
from fusejit._fuse.performer import Performer, Shapes, refused
from fusejit._fuse.products import Product
from fusejit._fuse.results import Output, Put, finished, values_in, with_outputs
from fusejit._fuse.snapshot import unchanged
from fusejit._fuse.values import Recording, Value


class Outline:
    def __init__(self, roots: tuple[Any, ...], tracer: Performer) -> None:
        self.direct: list[Launch]
        """Those of the native trace."""
        with unchanged(tracer.watch, roots):
            self.record(roots, tracer)

    def record(self, roots: tuple[Any, ...], tracer: Performer) -> None:
        watch, shapes = tracer.watch, tracer.shapes
        result = tracer.run(*roots)
        recording = tracer.recording
        self.values, self.puts = recording.values, tracer.puts
        self.products: list[Product] = recording.products
        self.sources, self.derived = tracer.sources, recording.derived
        self.captured_names = [path for it, _, path in watch.objects if id(it) in watch.captured]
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

    def finish(self, outputs: Sequence[Any], tensors: Sequence[Any], given: Sequence[float]) -> Any:
        if self.is_plain:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return finished(self.result, outputs, tensors, given)[1]

    def length_of(self, tensors: Sequence[Any], dim: Dim) -> Any:
        return prod([self.size_of(tensors, axis) for axis in leaves(dim)])

    def size_of(self, tensors: Sequence[Any], axis: Axis) -> Any:
        place, dim = self.variables.get(axis, (-1, -1))
        return axis.size if place < 0 else tensors[place].shape[dim]

    def holds_for(self, shapes: Shapes, numbers: Sequence[float]) -> bool:
        return self.native.fits([*shapes]) and (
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


def _is_plain(plan: Any) -> bool:
    """Whether the result is one output, or a tuple of all of them."""
    return isinstance(plan, Output) or (
        type(plan) is tuple
        and len(plan) > 1
        and [each.place for each in plan if isinstance(each, Output)] == [*range(len(plan))]
    )


def _number_function(recording: Recording) -> Callable[[Sequence[float]], Any] | None:
    """Gives the graphs' numbers from a call's, or None if the function would go another way."""
    derived, conditions = recording.derived, recording.conditions
    if not conditions and not derived:
        return None

    def numbers_of(given: Sequence[float]) -> list[float] | None:
        if all(compute(given) == result for compute, result in conditions):
            return [*given, *(each.compute(given) for each in derived)]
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
