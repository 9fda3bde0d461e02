"""One trace of a function of another library's arrays, and its calls through that one's views."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusejit import _native
from fusejit._errors import FusionError, InvalidArgumentError
from fusejit._fuse.arrays.library import Dtype
from fusejit._fuse.arrays.tracer import ArrayTracer
from fusejit._fuse.arrays.watch import ArrayWatch
from fusejit._fuse.launch import Bound, Launch
from fusejit._fuse.layout import View
from fusejit._fuse.outline import Outline
from fusejit._fuse.performer import Shapes
from fusejit._runtime.arrays import Library, library_of
from fusejit._runtime.graphs import Program


def _shapes_of(arrays: Sequence[Any]) -> Shapes:
    names = [_native.usual_dtype_name(each.dtype) for each in arrays]
    return [(name and Dtype[name], each.shape) for name, each in zip(names, arrays, strict=True)]


class ArrayTrace(Outline):
    def __init__(self, roots: tuple[Any, ...], tracer: ArrayTracer) -> None:
        self.own, self.library = tracer.own, tracer.library
        super().__init__(roots, tracer)

    def serves(self, arrays: Sequence[Any], numbers: Sequence[float]) -> bool:
        return self.holds_for(_shapes_of(arrays), numbers)

    def planned(self, arrays: Sequence[Any]) -> list[tuple[Launch, list[Program]]]:
        return [(each, [each.program]) for each in self.direct or self.launches]

    def describe_launches(self, result: Any, count: int) -> tuple[Any, ...]:
        *rest, finish = super().describe_launches(result, count)
        return *rest, finish and partial(_finish_beside, self.own, finish)

    def run(self, arrays: Sequence[Any], given: Sequence[float]) -> Any:
        """For the calls that the native trace declines."""

        def work() -> Any:
            compute = self.stages[-1].bind(partial(self.bind, arrays))
            numbers = self.numbers_of(given) if self.numbers_of else given
            return self.finish(compute(arrays, numbers), arrays, given)

        return self.own.beside(arrays[0], work)

    def bind(self, example: Sequence[Any], launch: Launch) -> Bound:
        size_of = partial(self.size_of, example)

        def run(arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
            fetched = [(source.fetch(arrays), layout) for source, layout in launch.inputs]
            outputs = launch.program.graph.call(
                [self.viewed(it, layout.to_rows(it.shape, size_of)) for it, layout in fetched]
                or [arrays[0]],
                [*map(size_of, launch.rows)],
                [numbers[at] for at in launch.numbers],
            )
            views = [each.from_rows(size_of) for each in launch.outputs]
            return [*map(self.viewed, outputs, views)]

        return run

    def viewed(self, array: Any, views: list[View]) -> Any:
        for method, argument in views:
            array = getattr(self.library, method)(array, argument)
        return array


def _finish_beside(own: Library, finish: Any, outputs: Any, arrays: Any, numbers: Any) -> Any:
    return own.beside(arrays[0], finish, outputs, arrays, numbers)


def trace_arrays(
    roots: tuple[Any, ...], like: Any
) -> tuple[ArrayTrace, list[Any], list[float]] | None:
    """With the call's arrays and floats. None if an array is empty, and no trace holds for that."""
    own = library_of(like)
    watch = ArrayWatch(roots, own)
    for each in watch.tensors:
        if library_of(each) is not own:
            raise InvalidArgumentError(
                f"a fused function: one array is from {own.name} and another from "
                f"{library_of(each).name}; convert it with from_dlpack"
            )
    shapes = _shapes_of(watch.tensors)
    examples = [(dtype, [size or 2 for size in shape]) for dtype, shape in shapes]
    try:
        trace = ArrayTrace(roots, ArrayTracer(watch, examples, own))
    except FusionError:
        if any(0 in shape for _, shape in shapes):
            return None
        raise
    return (trace, watch.tensors, watch.numbers) if trace.native.fits([*shapes]) else None
