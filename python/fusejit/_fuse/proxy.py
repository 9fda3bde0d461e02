"""What a traced function gets in place of torch's tensors."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import FusionError
from fusejit._fuse.memory import Holder, Memory
from fusejit._fuse.operations import OPERATIONS
from fusejit._fuse.results import Later, finished, leaves_of, mapped
from fusejit._fuse.shape import Shape
from fusejit._fuse.values import (
    Number,
    Value,
)

FOLDED = frozenset(
    """__bool__ __float__ __int__ item _is_all_true _is_any_true erfinv special_erfinv special_ndtri
    lgamma digamma logit""".split()
)
"""No kernel has these, but torch can do them to a constant."""

# The first trace imports this, perhaps among fake tensors.
with torch.utils._python_dispatch._disable_current_modes(), torch.inference_mode(False):
    _BLANK = torch.empty((), device="cpu")


class Proxy(Tensor, Holder):
    """As a Tensor, it has all of the methods, and torch's own functions take it."""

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
    return Tensor._make_subclass(Proxy, _BLANK)._hold(held, memory)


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
