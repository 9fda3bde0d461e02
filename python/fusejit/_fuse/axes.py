"""Which dimensions of a function's tensors are part of a row, and which lead.

A dimension is a tuple of axes, and dimensions that broadcast together share theirs. Only once the
whole function has been seen is each axis known to be static, and so baked in as part of a row, or
leading, and so left to the launch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

STATIC = 1
PINNED = 2
"""The trace holds only for this size."""
UNIT = 4
"""Its size of 1 was broadcast, so it indexes nothing."""
LEADING = 8
"""An argument has it before its last dimension."""
BATCH = 16
"""It is the first of an argument of the highest rank."""
OUTER = 32
"""Some value has a useful row after it."""

_USEFUL_ROW = 16


class Axis:
    __slots__ = ("flags", "parts", "size")

    def __init__(self, size: int, flags: int = 0) -> None:
        self.size, self.flags = size, flags
        self.parts: Dim = ()
        """What it has been joined to, or split into."""

    def join(self, other: Axis) -> None:
        if other is not self:
            self.flags |= other.flags
            other.parts = (self,)

    def split(self, inner: int) -> None:
        flags = self.flags | PINNED
        self.parts = Axis(self.size // inner, flags), Axis(inner, flags & ~BATCH)


Dim = tuple[Axis, ...]


def leaves(*dims: Iterable[Axis]) -> list[Axis]:
    """The axes that now stand for these, from the outermost."""
    found: list[Axis] = []
    for dim in dims:
        for axis in dim:
            while len(axis.parts) == 1:
                if len(axis.parts[0].parts) == 1:  # This keeps the chains of joins short.
                    axis.parts = axis.parts[0].parts
                axis = axis.parts[0]
            if axis.parts:
                found += leaves(axis.parts)
            elif not axis.flags & UNIT:
                found.append(axis)
    return found


def size(dim: Iterable[Axis]) -> int:
    return prod([axis.size for axis in dim])


def static_size(*dims: Dim) -> int:
    return prod([axis.size for axis in leaves(*dims) if axis.flags & STATIC])


def leading(*dims: Dim) -> list[Axis]:
    return [axis for axis in leaves(*dims) if not axis.flags & STATIC]


def mark(flags: int, *dims: Iterable[Axis]) -> None:
    for axis in leaves(*dims):
        axis.flags |= flags


def has(flags: int, *dims: Dim) -> bool:
    return any(axis.flags & flags for axis in leaves(*dims))


def static_dim(length: int) -> Dim:
    return () if length == 1 else (Axis(length, STATIC),)


def unify(first: Dim, second: Dim) -> None:
    """Makes two dimensions of one size consist of the same axes."""
    a, b = leaves(first), leaves(second)
    while a and b:
        if a[-1].size < b[-1].size:
            a, b = b, a
        if a[-1].size == b[-1].size:
            a.pop().join(b.pop())
        elif b[-1].size == 1:
            b.pop().flags |= UNIT
        elif b[-1].size and a[-1].size % b[-1].size == 0:
            a[-1].split(b[-1].size)
        else:
            return mark(STATIC, a, b)
        a, b = leaves(a), leaves(b)
    mark(UNIT, a, b)


def regroup(dims: Sequence[Dim], sizes: Sequence[int]) -> list[Dim]:
    """A reshape to `sizes`, whose product is right. Only a -1 among them can take any size."""
    rest = leaves(*dims)

    def take(need: int, end: int) -> Dim:
        taken: list[Axis] = []
        while need > 1 or (not taken and rest and rest[end].size == 1):
            if need % rest[end].size == 0:
                need //= rest[end].size
                taken.append(rest.pop(end))
            elif rest[end].size % need == 0:
                rest[end].split(need if end else rest[end].size // need)
                rest[:] = leaves(rest)
            else:  # The old and new sizes cut across each other, as from [3, 4] to [4, 3].
                merged = [rest.pop(end), rest.pop(end)]
                mark(STATIC, merged)
                rest.insert(len(rest) if end else 0, Axis(size(merged), STATIC))
        mark(PINNED, taken)
        return tuple(reversed(taken) if end else taken)

    middle = sizes.index(-1) if -1 in sizes else -1
    after = [take(need, -1) for need in reversed(sizes[middle + 1 :])][::-1]
    if middle < 0:
        mark(UNIT, rest)
        return after
    return [*[take(need, 0) for need in sizes[:middle]], tuple(rest), *after]


def choose_static(sources: Sequence[Sequence[Dim]], values: Iterable[Sequence[Dim]]) -> None:
    """Any choice gives the right result. This one makes rows of the arguments' last dimensions."""
    for dims in values:
        seen: set[Axis] = set()
        width = 1
        for dim in reversed(dims):
            axes = leaves(dim)
            for axis in axes:
                # One that is there twice, as in an outer product, cannot be one index of a launch.
                axis.flags |= (STATIC if axis in seen else 0) | (
                    OUTER if width >= _USEFUL_ROW else 0
                )
                seen.add(axis)
            width *= size(axis for axis in axes if not axis.flags & LEADING)
    for dims in sources:
        for axis in reversed(next(filter(None, map(leaves, reversed(dims))), [])):
            if axis.flags & (LEADING | OUTER):
                break
            axis.flags |= STATIC
    # A row's elements must be evenly spaced.
    for dim in [dim for dims in sources for dim in dims] * 2:
        is_within = 0
        for axis in leaves(dim):
            is_within = axis.flags = axis.flags | is_within & STATIC
