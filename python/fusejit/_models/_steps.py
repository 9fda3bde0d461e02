"""A layer's forward as steps, each of which appends one value to a list."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusejit._fuse.results import mapped

CONSTANTS = (bool, int, float, str, torch.dtype, torch.device, torch.Size, type(None))


@dataclass(frozen=True)
class Place:
    """Stands for a value in the list."""

    at: int


class Step:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.function, self.arguments = function, (tuple(args), kwargs)
        self.key = function, repr(self.arguments)
        is_simple = not kwargs and all(type(each) is Place for each in args)
        self.places = [each.at for each in args] if is_simple else None

    def run(self, values: list[Any]) -> Any:
        if self.places is not None:
            return self.function(*[values[at] for at in self.places])
        args, kwargs = mapped(lambda it: values[it.at] if type(it) is Place else it, self.arguments)
        return self.function(*args, **kwargs)


def as_function(steps: Sequence[Step]) -> Callable[..., Any]:
    """Its arguments start the list, and the last step gives its result."""

    def region(*given: Any) -> Any:
        values = [*given]
        for step in steps:
            values.append(step.run(values))
        return values[-1]

    return region


def same(value: Any) -> Any:
    return value


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@cache
def child_at(path: tuple[str, ...]) -> Callable[[nn.Module], Any]:
    def child(module: Any) -> Any:
        for name in path:
            module = module._modules[name]
        return module

    return child


def structure(value: Any) -> Hashable:
    """All that the code after a step can tell of its result, without another step."""
    if isinstance(value, Tensor):
        return Tensor
    kind: Any = type(value)
    if kind in CONSTANTS:
        return kind, value
    return (kind, tuple(map(structure, value))) if isinstance(value, (tuple, list)) else kind
