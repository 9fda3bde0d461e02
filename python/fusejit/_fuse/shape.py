"""What `x.shape` gives while a function is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from fusejit._fuse.axes import PINNED, Dim, mark, size


class Length:
    """A dimension's size, for torch's own C++ to read."""

    def __init__(self, dim: Dim) -> None:
        self.dim = dim

    def __index__(self) -> int:
        mark(PINNED, self.dim)
        return size(self.dim)


class Shape(tuple[Any, ...]):
    """A tensor's shape. The trace holds for any value of the sizes that are not looked at."""

    def __new__(cls, dims: Sequence[Dim]) -> Shape:
        return super().__new__(cls, map(Length, dims))

    @property
    def dims(self) -> list[Dim]:
        return [each.dim for each in super().__iter__()]

    def __getitem__(self, key: Any) -> Any:
        return (
            Shape(self.dims[key]) if isinstance(key, slice) else Length(self.dims[key]).__index__()
        )

    def __iter__(self) -> Iterator[int]:
        return (self[i] for i in range(len(self)))

    def numel(self) -> int:
        return prod(self)


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    """A tuple's own methods would see Lengths."""
    return lambda *its: method(*[(*each,) if isinstance(each, Shape) else each for each in its])


for _name in "add mul rmul eq ne lt le gt ge contains hash repr".split():
    setattr(Shape, f"__{_name}__", _reading(getattr(tuple, f"__{_name}__")))
for _name, _method in (
    ("__radd__", lambda own, other: other + own),
    ("index", tuple.index),
    ("count", tuple.count),
):
    setattr(Shape, _name, _reading(_method))
