"""Products with a weight. Our kernel takes a few rows with no gradient, and torch all others."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from fusejit._fuse.axes import STATIC, mark, size, static_dim, static_size, unify
from fusejit._fuse.dimensions import bake
from fusejit._fuse.operations import operation
from fusejit._fuse.values import Fetch, Refusal, Source, Value, cast, recording
from fusejit._native import Expr, exprs


class Product:
    """How torch computes a Value: `source` then reads it, from the end of the call's tensors."""

    def __init__(self, value: Value, x: Value, weight: Fetch, bias: Fetch | None) -> None:
        self.value, self.x, self.weight, self.bias = value, x, weight, bias
        products = recording().products
        self.source = Source(itemgetter(-1 - len(products)), value.dtype, (), None)
        self.source.dims = [*value.dims]
        products.append(self)

    def by_torch(self, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        bias = None if self.bias is None else self.bias(tensors)
        return torch.nn.functional.linear(x, self.weight(tensors), bias)


def _multiplied(x: Value, shape: list[int], row: Expr, weight: Expr, *bias: Expr) -> Expr:
    if static_size(*x.dims) != shape[1]:
        raise Refusal("x's other dimensions have become part of its row; do the product outside")
    y = exprs["linear"](x.shaped(row, shape[1:]), x.shaped(weight, shape))
    return exprs["apply"]("add", y, *bias) if bias else y


@operation("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    recording().settings.add(torch.is_autocast_enabled)
    if torch.is_autocast_enabled():
        recording().settings.add(_autocast_dtype)
    dtype = _autocast_dtype() if torch.is_autocast_enabled() else x.dtype
    if weight.source is None or weight.operands or len(weight.dims) != 2 or weight.dtype != dtype:
        raise Refusal(f"its weight must be an argument itself, a matrix of {dtype}")
    if not x.dims or size(x.dims[-1]) != weight.shape[1]:
        raise Refusal(f"{x.shape} cannot be multiplied by a weight of {weight.shape}")
    if bias is not None and (bias.source is None or bias.operands or bias.dtype != dtype):
        raise Refusal(f"its bias must be an argument itself, of {dtype}; or add that afterwards")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise Refusal(f"its bias is {bias.shape}, but its weight is {weight.shape}")
    bake(x, len(x.dims) - 1)
    mark(STATIC, *weight.dims)
    dims = [*x.dims[:-1], static_dim(weight.shape[0])]
    if bias is not None:
        unify(dims[-1], bias.dims[0])
    x = x if x.dtype is dtype else cast(x, dtype)
    operands = [x, weight] if bias is None else [x, weight, bias]
    value = Value(dims, dtype, operands, partial(_multiplied, x, weight.shape))
    Product(value, x, weight.source.fetch, bias.source.fetch if bias and bias.source else None)
    return value


def _autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cuda")
