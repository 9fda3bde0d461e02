"""Gives a fused layer's results the order in memory that torch would, where an input is transposed.

Later code may view them, and attention would otherwise copy its output and its gradients.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Order = tuple[int, ...]


def order_of(tensor: Any) -> Order:
    """Its dimensions, from the outermost in memory. Empty if that is as usual."""
    if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.is_contiguous():
        return ()
    strides = tensor.stride()
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return () if order == sorted(order) else tuple(order)


def orders_in(result: Any) -> tuple[Order, ...]:
    return tuple(map(order_of, result if type(result) is tuple else (result,)))


def permuted(result: Any, orders: tuple[Order, ...]) -> Any:
    if type(result) is not tuple:
        return result.permute(orders[0])
    pairs = zip(result, orders, strict=True)
    return tuple([each.permute(order) if order else each for each, order in pairs])


def inverted(orders: tuple[Order, ...]) -> tuple[Order, ...]:
    return tuple([tuple(map(each.index, range(len(each)))) for each in orders])


def in_memory_order(
    self: Any, function: Callable[..., Any], orders: tuple[Order, ...], /, *args: Any, **kwargs: Any
) -> Any:
    """A fused function's outputs are contiguous. `self` is just the function's first argument."""
    return permuted(function(self, *args, **kwargs), orders)
