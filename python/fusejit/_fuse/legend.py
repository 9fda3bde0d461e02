"""Says what a graph's inputs, numbers and outputs are, in the names of the function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from inspect import signature
from typing import Any

from fusejit._fuse.launch import Launch
from fusejit._fuse.outline import Outline
from fusejit._fuse.results import Later, Output, Put, leaves_of
from fusejit._fuse.values import Source, Value
from fusejit._runtime.arrays import has_dlpack
from fusejit._runtime.graphs import Plan, Program


def plan_of(
    trace: Outline, planned: Sequence[tuple[Launch, Sequence[Program]]], roots: tuple[Any, ...]
) -> Plan:
    legend, programs, notes = _Legend(trace, roots), [], []
    for launch, (forward, *backward) in planned:
        title = "a forward pass that also saves statistics" if backward else "a forward pass"
        programs += [forward, *backward]
        notes.append([f"{forward.name}: {title}", *legend.of(launch)])
        notes += [[f"{each.name}: its backward pass"] for each in backward]
    return Plan(programs, notes)


class _Legend:
    def __init__(self, trace: Outline, roots: tuple[Any, ...]) -> None:
        self.trace = trace
        given = [it for name, each in _named_arguments(*roots) for it in _paths(each, name)]
        tensors = [name for name, each in given if has_dlpack(each)]
        self.tensors: list[str] = [*tensors, *trace.captured_names]
        floats = [_Formula(name) for name, each in given if isinstance(each, float)]
        self.numbers = [*floats, *[each.compute(floats) for each in trace.derived]]  # type: ignore[arg-type]
        self.results: dict[int, str] = {
            id(trace.outputs[each.place]): name
            for name, each in reversed([*_paths(trace.result[1], "result")])
            if isinstance(each, Output)
        }

    def of(self, launch: Launch) -> list[str]:
        return [
            *[f"input{i} = {self.read(it)}" for i, (it, _) in enumerate(launch.inputs)],
            *[f"number{i} = {self.numbers[at]}" for i, at in enumerate(launch.numbers)],
            *[f"output{i} = {self.written(it)}" for i, it in enumerate(launch.targets)],
        ]

    def read(self, source: Source) -> str:
        if source.sliced:
            whole, dim, its = source.sliced
            return f"{self.read(whole)}, with {its.start}:{its.stop}:{its.step} of dimension {dim}"
        if source.place is None:
            return "a product, which torch computes"
        return self.tensors[source.place]

    def written(self, target: Value | Put) -> str:
        if isinstance(target, Put):
            return f"{self.read(target.table)}, of which it writes some rows"
        return self.results.get(id(target), f"rows for {target.place}")


def _named_arguments(function: Any, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    names = [f"args[{i}]" for i in range(len(args))]
    with suppress(ValueError):  # Most of torch's own functions have no signature.
        for i, each in enumerate(signature(function).parameters.values()):
            if each.kind < each.VAR_POSITIONAL and i < len(names):
                names[i] = each.name
    return [*zip(names, args, strict=True), *kwargs.items()]


def _paths(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each thing in nested tuples, lists and dicts, in the order of `mapped`."""
    if isinstance(item, Later):
        for _, each in _paths(item.arguments, name):
            yield f"each row's part of a sum in {name}", each
    elif [*map(id, leaves_of(item))] != [id(item)]:
        for key, each in item.items() if type(item) is dict else enumerate(item):
            yield from _paths(each, f"{name}[{key!r}]")
    else:
        yield name, item


class _Formula(str):
    """Arithmetic on one gives the text of that arithmetic."""

    def __neg__(self) -> _Formula:
        return _Formula(f"-{_grouped(self)}")

    def __abs__(self) -> _Formula:
        return _Formula(f"abs({self})")


def _grouped(operand: object) -> str:
    text = str(operand)
    return f"({text})" if " " in text or text.startswith("-") else text


def _operator(sign: str, order: int) -> Callable[..., _Formula]:
    return lambda *operands: _Formula(f" {sign} ".join(map(_grouped, operands[::order])))


for _name, _sign in {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
}.items():  # fmt: skip
    setattr(_Formula, f"__{_name}__", _operator(_sign, 1))
    setattr(_Formula, f"__r{_name}__", _operator(_sign, -1))
