"""The graphs that give some of a trace's values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusejit import _native
from fusejit._errors import InvalidArgumentError
from fusejit._fuse.axes import Axis, leading
from fusejit._fuse.indexing import one_index
from fusejit._fuse.layout import Layout
from fusejit._fuse.performer import refused
from fusejit._fuse.results import Put
from fusejit._fuse.values import Source, Value
from fusejit._runtime.graphs import Program

Bound = Callable[[Sequence[Any], Sequence[float]], Sequence[Any]]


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

    def bind(self, bind_launch: Callable[[Launch], Bound]) -> Bound:
        runs = [*map(bind_launch, self.launches)]
        targets = [id(it) for each in self.launches for it in each.targets]
        if len(runs) == 1 and len(targets) == len(self.outputs):
            return runs[0]
        places = [self.known.get(id(each)) or targets.index(id(each)) for each in self.outputs]

        def compute(tensors: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
            made = [each for run in runs for each in run(tensors, numbers)]
            return [made[at] if isinstance(at, int) else at.fetch(tensors) for at in places]

        return compute
