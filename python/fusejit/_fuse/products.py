"""Products with a weight. Our kernel takes a few rows with no gradient, and torch all others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter

from fusejit._fuse.axes import STATIC, mark, size, static_dim, static_size, unify
from fusejit._fuse.dimensions import bake
from fusejit._fuse.operations import operation
from fusejit._fuse.values import Dtype, Refusal, Source, Value, cast, library, recording
from fusejit._native import Expr, exprs


class Product:
    """How torch computes a Value: `source` then reads it, from the end of the call's tensors."""

    def __init__(self, value: Value, x: Value, weights: Sequence[Source]) -> None:
        """`weights` may have a bias after the matrix."""
        self.value, self.x, self.weights = value, x, weights
        self.is_cast = any(each.dtype is not value.dtype for each in weights)
        """By autocast. Our kernel takes weights only as they lie."""
        products = recording().products
        self.source = Source(itemgetter(-1 - len(products)), value.dtype, (), None)
        self.source.dims = [*value.dims]
        products.append(self)


def _multiplied(x: Value, shape: list[int], row: Expr, weight: Expr, *bias: Expr) -> Expr:
    if static_size(*x.dims) != shape[1]:
        raise Refusal("x's other dimensions have become part of its row; do the product outside")
    y = exprs["linear"](x.shaped(row, shape[1:]), x.shaped(weight, shape))
    return exprs["apply"]("add", y, *bias) if bias else y


@operation("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    recording().settings.add(library.is_autocast_enabled)
    if library.is_autocast_enabled():
        autocast_dtype = _autocast_setting(library.get_autocast_dtype)
        recording().settings.add(autocast_dtype)
        x = x if x.dtype is autocast_dtype() else cast(x, autocast_dtype())
    elif any(each.dtype is not x.dtype for each in (weight, bias or weight)):
        raise Refusal(f"its weight and its bias must be of x's type, {x.dtype}")
    if weight.source is None or weight.operands or len(weight.dims) != 2:
        raise Refusal("its weight must be an argument itself, and a matrix")
    if not x.dims or size(x.dims[-1]) != weight.shape[1] or not weight.dtype.is_floating_point:
        raise Refusal(f"{x.shape} cannot be multiplied by a {weight.dtype} {weight.shape}")
    if bias is not None and (not bias.source or bias.operands or bias.shape != weight.shape[:1]):
        return _linear(x, weight) + cast(bias, x.dtype)
    bake(x, len(x.dims) - 1)
    mark(STATIC, *weight.dims)
    dims = [*x.dims[:-1], static_dim(weight.shape[0])]
    if bias is not None:
        unify(dims[-1], bias.dims[0])
    weights = [weight] if bias is None else [weight, bias]
    value = Value(dims, x.dtype, [x, *weights], partial(_multiplied, x, weight.shape))
    Product(value, x, [each.source for each in weights if each.source])
    return value


@cache
def _autocast_setting(read: Callable[[str], Dtype]) -> Callable[[], Dtype]:
    return partial(read, "cuda")
