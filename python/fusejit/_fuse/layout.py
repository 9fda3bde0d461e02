"""How a graph sees a tensor: as leading dimensions and one row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any

from fusejit._fuse.axes import STATIC, Axis, Dim, leaves, size

if TYPE_CHECKING:
    from torch import Tensor

SizeOf = Callable[[Axis], Any]
View = tuple[str, list[Any]]
"""A method of a tensor, and its argument."""


class Layout:
    """Of a tensor with `dims`, in a launch over `rows`. An index picks along dimension `table`."""

    def __init__(self, dims: Sequence[Dim], rows: Sequence[Axis], table: int = -1) -> None:
        self.dims, self.rows, self.table = [leaves(dim) for dim in dims], rows, table
        self.axes = [axis for dim in self.dims for axis in dim]

        # Places among self.axes. A static axis may be there twice.
        is_picked = [i == table for i, dim in enumerate(self.dims) for _ in dim]
        places = [at for at in range(len(self.axes)) if not is_picked[at]]
        own = {self.axes[at]: at for at in places if not self.axes[at].flags & STATIC}
        self.leading = [own.get(axis) for axis in rows]
        self.static = [at for at in places if self.axes[at].flags & STATIC]
        self.order = [
            *[at for at in self.leading if at is not None],
            *[at for at, it in enumerate(is_picked) if it],
            *self.static,
        ]
        self.width = size(self.axes[at] for at in self.static)
        self.ends_with_row = all(at >= len(self.axes) - len(self.static) for at in self.static)
        self.is_in_order = all(a < b for a, b in pairwise(self.order))
        self.is_broadcast = None in self.leading and table < 0

    def to_rows(self, given: Sequence[Any], size_of: SizeOf) -> list[View]:
        """From a tensor of that shape. They copy only if a row's elements are not evenly spaced."""
        shape = [
            1 if at is None else size_of(axis)
            for axis, at in zip(self.rows, self.leading, strict=True)
        ]
        shape = shape[
            next((i for i, at in enumerate(self.leading) if at is not None), len(shape)) :
        ]
        shape += [self.width] if self.table < 0 else [given[self.table], self.width]
        if self.is_in_order:
            return _reshaping(given, shape)
        apart = [*map(size_of, self.axes)]
        permuted = [apart[at] for at in self.order]
        return [*_reshaping(given, apart), ("permute", self.order), *_reshaping(permuted, shape)]

    def from_rows(self, size_of: SizeOf) -> list[View]:
        given = [*map(size_of, self.rows), self.width]
        shape = [prod(map(size_of, dim)) for dim in self.dims]
        if self.is_in_order:
            return _reshaping(given, shape)
        apart = [*map(size_of, self.axes)]
        back = [self.order.index(at) for at in range(len(self.order))]
        permuted = [apart[at] for at in self.order]
        return [*_reshaping(given, permuted), ("permute", back), *_reshaping(apart, shape)]

    def binding(self, tensor: int) -> tuple[Any, ...]:
        """A Binding, in native/trace.cpp."""
        steps = [
            (i, size(dim[at + 1 :])) for i, dim in enumerate(self.dims) for at in range(len(dim))
        ]
        leading = [(-1, 0) if at is None else steps[at] for at in self.leading]
        row = [
            (steps[at], self.axes[at].size)
            for at in reversed(self.static)
            if self.axes[at].size > 1
        ]
        return tensor, leading, self.table, row, self.is_in_order


def _reshaping(old: Sequence[Any], new: list[Any]) -> list[View]:
    """A view costs autograd some microseconds. Comparing symbolic sizes would add guards."""
    is_plain = all(type(each) is int for each in (*old, *new))
    return [] if is_plain and [*old] == new else [("reshape", new)]


def viewed(tensor: Tensor, views: list[View]) -> Tensor:
    for method, argument in views:
        tensor = getattr(tensor, method)(argument)
    return tensor
