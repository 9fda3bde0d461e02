"""What a traced function gets in place of tensors: what each holds, shares, and is made from."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusejit._errors import FusionError
from fusejit._fuse.indexing import assigned, get_item
from fusejit._fuse.operations import OPERATIONS
from fusejit._fuse.results import Later, finished, leaves_of, mapped
from fusejit._fuse.shape import Shape
from fusejit._fuse.shaping import reshape_as
from fusejit._fuse.values import (
    Number,
    Source,
    Value,
)

FOLDED = frozenset(
    """__bool__ __float__ __int__ item _is_all_true _is_any_true erfinv special_erfinv special_ndtri
    lgamma digamma logit""".split()
)
"""No kernel has these, but torch can do them to a constant."""

_BLANK = torch.empty((), device="cpu")


class Memory:
    """What a tensor shares with its views."""

    def __init__(self, argument: Source | None = None) -> None:
        self.argument, self.version = argument, 0
        self.has_gradient = torch.is_grad_enabled()
        """Whether it may have one: it was made or changed outside no_grad."""


class Origin(NamedTuple):
    """What a view can be written through to."""

    base: Proxy
    read: Callable[[Value], Value]
    """Gives the view of the base."""
    written: Callable[[Value, Value], Value]
    """Gives the base, from what it was and what the view has become."""


def slice_of(base: Proxy, key: Any) -> Origin:
    return Origin(base, lambda old: get_item(old, key), lambda old, new: assigned(old, key, new))


def reshape_of(base: Proxy, view: Value) -> Origin:
    return Origin(
        base, lambda old: reshape_as(old, view.dims), lambda old, new: reshape_as(new, old.dims)
    )


class Proxy(Tensor):
    """As a Tensor, it has all of the methods, and torch's own functions take it."""

    _held: Value | Number | Later
    _memory: Memory
    _seen: int
    """The version of its memory that it shows."""
    _origin: Origin | None
    _constant: Later | None
    """How torch would make it, if no argument has a part in it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise FusionError("a tensor of a fused function was kept after the call; return it instead")

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def is_integer(self) -> bool:
        return float(self).is_integer()

    def __array__(self, dtype: Any = None) -> Any:
        return sys.modules["numpy"].asarray(float(self), dtype)

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return array[()]

    def __hash__(self) -> int:
        return hash(float(self._held)) if isinstance(self._held, Number) else id(self)


def as_proxy(held: Any, memory: Memory | None = None) -> Any:
    if not isinstance(held, (Value, Number, Later)):
        return held
    proxy = Tensor._make_subclass(Proxy, _BLANK)
    proxy._held, proxy._memory, proxy._origin = held, memory or Memory(), None
    proxy._seen, proxy._constant = proxy._memory.version, None
    return proxy


def as_constant(func: Any, args: Any, kwargs: dict[str, Any]) -> Later | None:
    """The same call on the CPU, if all of its tensors are constants that nothing has changed."""
    for each in leaves_of((args, kwargs)):
        if isinstance(each, Shape) or (
            isinstance(each, Tensor)
            and not (isinstance(each, Proxy) and each._constant and each._memory.version == 0)
        ):
            return None

    def real(item: Any) -> Any:
        item = torch.device("cpu") if isinstance(item, torch.device) else item
        return item._constant if isinstance(item, Proxy) else item

    return Later(func, *mapped(real, (args, kwargs)))


def folded(constant: Later) -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        result = finished(constant, (), (), ())
        if not isinstance(result, Tensor):
            return result
        values = result.tolist()
    proxy = as_proxy(OPERATIONS["tensor"](values, result.dtype))
    proxy._constant = constant
    return proxy
