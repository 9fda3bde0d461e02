"""Puts back what a function changed while it was traced, so that a refusal loses nothing."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from fusejit._errors import FusionError
from fusejit._fuse.bytecode import reads_of
from fusejit._fuse.memory import Holder
from fusejit._fuse.results import leaves_of
from fusejit._fuse.watch import MODULE_STORES, Watch, of_torch

CHANGES_CAPTURED = (
    "the function changes something that it captured, which later calls would not; "
    "return the value instead, or change it outside"
)

_ABSENT = object()
_CACHED_FUNCTION = type(cache(id))


class Place:
    """Holds values by key. `read` gives a copy of them."""

    def __init__(
        self,
        read: Callable[[], dict[Any, Any]],
        write: Callable[[Any, Any], object],
        delete: Callable[[Any], object],
    ) -> None:
        self.read, self.write, self.delete, self.old = read, write, delete, read()

    def new_values(self) -> list[Any]:
        return [it for key, it in self.read().items() if self.old.get(key, _ABSENT) is not it]

    def restore(self) -> None:
        now = self.read()
        for key in reversed([each for each in now if each not in self.old]):
            self.delete(key)
        for key, value in self.old.items():
            if now.get(key, _ABSENT) is not value:
                self.write(key, value)


def _items(store: dict[Any, Any], keys: Iterable[Any] | None = None) -> Place:
    def read() -> dict[Any, Any]:
        return dict(dict.items(store)) if keys is None else _some(store, keys)

    return Place(read, store.__setitem__, store.__delitem__)


def _some(store: Any, keys: Iterable[Any]) -> dict[Any, Any]:
    return {key: store[key] for key in keys if key in store}


def _elements(store: list[Any]) -> Place:
    def write(at: int, value: Any) -> None:
        store[at : at + 1] = [value]

    return Place(lambda: dict(enumerate(store)), write, store.pop)


def _attributes(owner: Any, read: Callable[[], dict[str, Any]]) -> Place:
    return Place(read, partial(setattr, owner), partial(delattr, owner))


def _slots(owner: Any, names: Iterable[str]) -> Place:
    def read() -> dict[str, Any]:
        found = {}
        for name in names:
            with suppress(AttributeError, ValueError):  # The second is an empty cell's.
                found[name] = getattr(owner, name)
        return found

    return _attributes(owner, read)


def places_in(value: Any, names: list[str]) -> Iterator[Place]:
    """Other threads use modules, classes and globals too, so of those only what the code names."""
    if isinstance(value, ModuleType):
        yield _items(vars(value), names)
    elif isinstance(value, type):
        yield _attributes(value, lambda: _some(vars(value), names))
    elif isinstance(value, FunctionType):
        yield _items(vars(value))
        yield _items(value.__globals__, reads_of(value.__code__).globals)
        yield from [_slots(cell, ["cell_contents"]) for cell in value.__closure__ or ()]
    else:
        if isinstance(value, (dict, list)):
            yield _items(value) if isinstance(value, dict) else _elements(value)
        if isinstance(own := getattr(value, "__dict__", None), dict):
            yield _items(own)
        if isinstance(value, of_torch("nn.Module")):
            yield from [_items(getattr(value, store)) for store in MODULE_STORES]
        if hasattr(kind := type(value), "__slots__"):
            slots = [it for it in names if type(getattr(kind, it, None)) is MemberDescriptorType]
            yield _slots(value, slots)


def _has_proxy(values: list[Any]) -> bool:
    return any(isinstance(each, Holder) for each in leaves_of(values))


@contextmanager
def unchanged(watch: Watch, roots: tuple[Any, ...]) -> Iterator[None]:
    """Refuses a function that changes a watched value, or keeps one of its proxies."""
    reached = {id(value): value for value, _, _ in watch.objects}
    reached |= {id(value): value for _, value in watch.seen.values()}
    reached |= {id(type(value)): type(value) for value in reached.values()}
    names = watch.wanted()
    places = [place for value in reached.values() for place in places_in(value, names)]
    try:
        yield
        found = watch.guard().gather(roots)
        if (
            found is None
            or [*map(id, found[0])] != [*map(id, watch.tensors)]
            or _has_proxy([each.new_values() for each in places])
        ):
            raise FusionError(CHANGES_CAPTURED)
    except BaseException:
        for each in places:
            each.restore()
        raise
    finally:
        for value in reached.values():
            if isinstance(value, _CACHED_FUNCTION) and _has_proxy(gc.get_referents(value)):
                value.cache_clear()
