"""The graphs that give some of a trace's values, and their calls through torch's views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusejit import _native
from fusejit._errors import InvalidArgumentError
from fusejit._fuse.axes import Axis, leading
from fusejit._fuse.indexing import one_index
from fusejit._fuse.layout import Layout, SizeOf, viewed
from fusejit._fuse.results import Put
from fusejit._fuse.tracer import refused
from fusejit._fuse.values import Source, Value
from fusejit._runtime.graphs import Program, is_unseen
from fusejit._runtime.watchers import needs_gradient

Bound = Callable[[Sequence[Tensor], Sequence[float]], Sequence[Tensor]]


class Launch:
    """One graph: it gives the `targets`, which all have the same leading axes."""

    def __init__(
        self,
        rows: list[Axis],
        targets: Sequence[Value | Put],
        values: Sequence[Value],
        known: dict[int, Source],
    ) -> None:
        """It reads the `known` values, by their ids, and does not compute them."""
        self.rows, self.targets = rows, targets
        sources: list[tuple[Source, Layout]] = []
        needed = {
            id(it)
            for each in targets
            for it in ((each.rows, each.index) if isinstance(each, Put) else (each,))
        }
        for value in reversed(values):
            if id(value) in needed and id(value) not in known:
                needed.update(map(id, value.operands))

        made: dict[int, _native.Expr] = {}
        place = ""
        try:
            for value in [each for each in values if id(each) in needed]:
                place, source = value.place or "an argument", known.get(id(value), value.source)
                operands = [made[id(each)] for each in value.operands if id(value) not in known]
                if source is None:
                    made[id(value)] = value.make(*operands)  # type: ignore[misc]
                    continue
                layout = Layout(source.dims, rows, 0 if operands else -1)
                index = one_index(value.operands[0], *operands) if operands else None
                made[id(value)] = _native.exprs["input"](
                    len(sources), value.dtype, layout.width, layout.is_broadcast, index, value.wraps
                )
                sources.append((source, layout))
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
            moves: list[Any] = [] if its.shape else [("to", device)]
            fetches.append((source.fetch, moves + layout.to_rows(its.shape, size_of)))
        rows, views = [*map(size_of, self.rows)], [each.from_rows(size_of) for each in self.outputs]

        program, blanks = self.program, self.program.blanks(rows)
        nodes: dict[Any, Any] = {}

        def run(tensors: Sequence[Tensor], numbers: Sequence[float]) -> Sequence[Tensor]:
            inputs = [
                viewed(fetch(tensors), its) if its else fetch(tensors) for fetch, its in fetches
            ]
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


def launches_for(
    targets: Sequence[Value | Put], values: Sequence[Value], known: dict[int, Source]
) -> list[Launch]:
    groups: dict[frozenset[Axis], tuple[list[Axis], list[Value | Put]]] = {}
    for each in targets:
        rows = leading(*(each.rows if isinstance(each, Put) else each).dims)
        groups.setdefault(frozenset(rows), (rows, []))[1].append(each)
    return [Launch(rows, its, values, known) for rows, its in groups.values()]


class Stage:
    """All that it takes to give some values."""

    def __init__(
        self, outputs: Sequence[Value], values: Sequence[Value], known: dict[int, Source]
    ) -> None:
        self.outputs, self.known = outputs, known
        self.launches = launches_for([it for it in outputs if id(it) not in known], values, known)

    def bind(self, example: Sequence[Tensor], size_of: SizeOf, device: torch.device) -> Bound:
        runs = [each.bind(example, size_of, device) for each in self.launches]
        targets = [id(it) for each in self.launches for it in each.targets]
        if len(runs) == 1 and len(targets) == len(self.outputs):
            return runs[0]
        places = [self.known.get(id(each)) or targets.index(id(each)) for each in self.outputs]

        def compute(tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
            made = [each for run in runs for each in run(tensors, numbers)]
            return [made[at] if isinstance(at, int) else at.fetch(tensors) for at in places]

        return compute
