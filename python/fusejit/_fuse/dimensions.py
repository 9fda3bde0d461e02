"""The few operations on a Value's dimensions that torch's views and reductions are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any, NoReturn

from fusejit._fuse.axes import (
    BATCH,
    LEADING,
    PINNED,
    STATIC,
    Dim,
    has,
    leaves,
    mark,
    regroup,
    size,
    static_dim,
    static_size,
    unify,
)
from fusejit._fuse.values import Refusal, Source, Value, aligned, broadcast, cast, dtype_of, library
from fusejit._native import Expr, exprs

FEW = 16
"""A leading dimension up to this size may be baked in, so that it can be sliced or summed."""


def _as_view(result: Value, value: Value, step: Callable[[Any], Any]) -> Value:
    if (earlier := value.view) is not None:
        result.view, result.viewed = lambda tensors: step(earlier(tensors)), value.viewed
    return result


def regrouped(value: Value, dims: Sequence[Dim]) -> Value:
    """The same axes in the same order, in other dimensions."""
    result = Value(dims, value.dtype, (value,), lambda row: row)
    result.bound, shape, reshaped = value.bound, result.shape, library.reshape
    return _as_view(result, value, lambda tensor: reshaped(tensor, shape))


def reshape(value: Value, sizes: Sequence[int], begin: int = 0, end: int | None = None) -> Value:
    """Of the dimensions from `begin` to `end`."""
    old, known = value.dims[begin:end], prod([each for each in sizes if each != -1])
    count = prod(map(size, old))
    if count == 0:
        _refuse_empty()
    if known <= 0 or sizes.count(-1) > 1 or (count % known if -1 in sizes else count != known):
        raise Refusal(f"{[*map(size, old)]} cannot be reshaped to {[*sizes]}")
    return regrouped(
        value, [*value.dims[:begin], *regroup(old, sizes), *value.dims[begin + len(old) :]]
    )


def permute(value: Value, order: Sequence[int]) -> Value:
    if [*order] == [*range(len(value.dims))]:
        return regrouped(value, value.dims)

    def make(row: Expr) -> Expr:
        now = [i for i, dim in enumerate(value.dims) if static_size(dim) > 1]
        row = value.shaped(row, aligned(value, value.dims))
        for at, wanted in enumerate([i for i in order if i in now]):
            other = now.index(wanted)
            row = exprs["transpose"](row, at, other)
            now[at], now[other] = wanted, now[at]
        return row

    result = Value([value.dims[i] for i in order], value.dtype, (value,), make)
    permuted = library.permute
    return _as_view(result, value, lambda tensor: permuted(tensor, [*order]))


def expand(value: Value, dims: Sequence[Dim]) -> Value:
    result = broadcast(dims, value.dims)
    if [*map(size, result)] != [*map(size, dims)]:
        raise Refusal(f"{value.shape} cannot be expanded to {[*map(size, dims)]}")

    def make(row: Expr) -> Expr:
        shape = [each for each in map(static_size, result) if each > 1]
        return exprs["expand"](value.shaped(row, aligned(value, result)), shape)

    return Value(result, value.dtype, (value,), make)


def around(value: Value, row: Expr, dim: int) -> Expr:
    """As [outer, size, inner]."""
    dims = value.dims
    return value.shaped(
        row, [static_size(*its) for its in (dims[:dim], dims[dim : dim + 1], dims[dim + 1 :])]
    )


def bake(value: Value, dim: int) -> None:
    """Makes a dimension part of the row, unless that would bake in a batch or a length."""
    its, is_last = value.dims[dim], not leaves(*value.dims[dim + 1 :])
    if has(BATCH, its) or (not is_last and has(LEADING, its) and size(its) > FEW):
        raise Refusal(
            f"it works across dimension {dim} of {value.shape}, which is not within a row; "
            "do that before or after the call"
        )
    mark(STATIC, its)


def _match_others(operands: Sequence[Value], dim: int) -> None:
    """Operands meet row by row, so what leads in one must lead in the others."""
    first = operands[0]
    own = first.dims[:dim] + first.dims[dim + 1 :]
    for each in operands[1:]:
        others = each.dims[:dim] + each.dims[dim + 1 :]
        if [*map(size, others)] != [*map(size, own)]:
            raise Refusal(f"{each.shape} and {first.shape} may differ only in dimension {dim}")
        for pair in zip(own, others, strict=True):
            unify(*pair)


def along(
    function: Callable[..., Expr],
    dim: int,
    *operands: Value,
    length: int | None = None,
    extra: Value | None = None,
) -> Value:
    """`function` takes each operand as [outer, size, inner]. The operands differ only in that size.

    The result has the first one's size there, or else `length`. `extra` is a number, which
    `function` takes last.
    """
    first = operands[0]
    if not first.dims:
        raise Refusal("the tensor has no dimensions")
    if any(len(each.dims) != len(first.dims) for each in operands):
        raise Refusal(f"{[each.shape for each in operands]} must have as many dimensions")
    for each in operands:
        bake(each, dim)
    _match_others(operands, dim)
    dims = [*first.dims]
    if length is not None:
        dims[dim] = static_dim(length)
    inputs = [*operands, extra] if extra else operands
    dtype = dtype_of(function(*[each.stand_in(3) for each in inputs]))
    return Value(
        dims,
        dtype,
        inputs,
        lambda *rows: function(
            *[around(each, row, dim) for each, row in zip(inputs, rows, strict=True)]
        ),
    )


def _refuse_empty() -> NoReturn:
    raise Refusal("the slice is empty, so it can only be a part of a cat; leave it out")


def narrow(value: Value, dim: int, chosen: slice) -> Value:
    if chosen == slice(None):
        return regrouped(value, value.dims)
    mark(PINNED, value.dims[dim])
    begin, end, step = chosen.indices(value.shape[dim])
    length = len(range(begin, end, step))
    if step < 1:
        raise Refusal("a slice's step must be positive")
    if length == 0:
        dims = [*value.dims[:dim], static_dim(0), *value.dims[dim + 1 :]]
        return Value(dims, value.dtype, (), _refuse_empty)
    if length == value.shape[dim]:
        return regrouped(value, value.dims)
    key = (slice(None),) * dim + (slice(begin, end, step),)
    earlier, viewed = value.view, value.viewed
    # Integers are mostly labels or positions, whose last dimension leads in the other tensors.
    if earlier and viewed and (has(LEADING, value.dims[dim]) or not value.dtype.is_floating_point):
        mark(PINNED, *viewed.dims)
        shape = [*value.shape[:dim], length, *value.shape[dim + 1 :]]
        source = Source(lambda tensors: earlier(tensors)[key], value.dtype, shape, None)
        source.sliced = viewed, dim, key[-1]
        mark(PINNED, *source.dims)
        return source.value()
    bake(value, dim)
    dims = [*value.dims[:dim], static_dim(length), *value.dims[dim + 1 :]]
    result = Value(
        dims,
        value.dtype,
        (value,),
        lambda row: exprs["slice"](around(value, row, dim), begin, end, step, 1),
    )
    return _as_view(result, value, lambda tensor: tensor[key])


def cat(parts: Sequence[Value], dim: int) -> Value:
    length = sum(each.shape[dim] for each in parts)
    if length and not all(each.shape[dim] for each in parts):
        _match_others(parts, dim)
        dtype = reduce(library.promote_types, [each.dtype for each in parts])
        parts = [cast(each, dtype, rounds=False) for each in parts if each.shape[dim]]
        if len(parts) == 1:
            return parts[0]
    return along(lambda *rows: exprs["cat"](rows, 1), dim, *parts, length=length)
