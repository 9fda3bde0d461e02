"""What the stand-ins for a traced function's tensors hold, and what they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fusejit._fuse.indexing import assigned, get_item
from fusejit._fuse.results import Later
from fusejit._fuse.shaping import reshape_as
from fusejit._fuse.values import Number, Source, Value, library


class Memory:
    """What a tensor shares with its views."""

    def __init__(self, argument: Source | None = None) -> None:
        self.argument, self.version = argument, 0
        self.has_gradient = library.is_grad_enabled()
        """Whether it may have one: it was made or changed outside no_grad."""


class Origin(NamedTuple):
    """What a view can be written through to."""

    base: Holder
    read: Callable[[Value], Value]
    """Gives the view of the base."""
    written: Callable[[Value, Value], Value]
    """Gives the base, from what it was and what the view has become."""


def slice_of(base: Holder, key: Any) -> Origin:
    return Origin(base, lambda old: get_item(old, key), lambda old, new: assigned(old, key, new))


def reshape_of(base: Holder, view: Value) -> Origin:
    return Origin(
        base, lambda old: reshape_as(old, view.dims), lambda old, new: reshape_as(new, old.dims)
    )


class Holder:
    """The base of each library's proxy."""

    _held: Value | Number | Later
    _memory: Memory
    _seen: int
    """The version of its memory that it shows."""
    _origin: Origin | None
    _constant: Later | None
    """How torch would make it, if no argument has a part in it."""

    def _hold(self, held: Value | Number | Later, memory: Memory | None) -> Any:
        self._held, self._memory, self._origin = held, memory or Memory(), None
        self._seen, self._constant = self._memory.version, None
        return self
