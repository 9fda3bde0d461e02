"""Reading and writing by an index or a slice."""

from __future__ import annotations

from typing import Any

import torch

from fusejit._fuse.operations import operation, where
from fusejit._fuse.results import Put
from fusejit._fuse.shape import Shape
from fusejit._fuse.shaping import (
    flatten,
    select,
    unflatten,
    unsqueeze,
)
from fusejit._fuse.values import (
    Refusal,
    Value,
    along,
    apply,
    as_value,
    cast,
    cat,
    expand,
    lookup,
    narrow,
    place_of,
    regrouped,
    table_of,
)
from fusejit._native import exprs


@operation("take_along_dim")
def _take_along(x: Value, indices: Value, dim: int) -> Value:
    return _gather(x, dim, indices)


@operation("gather")
def _gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    return along(lambda its, row: exprs["gather"](row, its, 1), place_of(x, dim), index, x)


def _columns_at(x: Value, dim: int, index: Value, wraps: bool) -> Value:
    """x[..., index, ...], for an index of one dimension."""
    if len(index.dims) != 1 or index.dtype not in (torch.int32, torch.int64):
        raise Refusal(
            "it takes one list of int32 or int64 indices; otherwise use torch.gather or torch.where"
        )
    index = where(index < 0, index + Shape(x.dims)[dim], index) if wraps else index
    spread = regrouped(index, [*index.dims, *[()] * (len(x.dims) - dim - 1)])
    return _gather(x, dim, expand(spread, [*x.dims[:dim], *index.dims, *x.dims[dim + 1 :]]))


@operation("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    at = place_of(x, dim)
    return lookup(x, index, False) if at == 0 and x.source else _columns_at(x, at, index, False)


@operation("embedding")
def _embedding(
    index: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if max_norm is not None or scale_grad_by_freq or sparse or not weight.dtype.is_floating_point:
        raise Refusal(
            "use torch.nn.functional.embedding, without max_norm, scale_grad_by_freq or sparse"
        )
    rows = lookup(weight, index, False)
    if padding_idx is None:
        return rows
    padding = padding_idx if padding_idx >= 0 else padding_idx + Shape(weight.dims)[0]
    return where(unsqueeze(index, -1).eq(padding), apply("detach", rows), rows)


def _spelled_out(x: Value, key: Any) -> list[Any]:
    """With an item for each dimension, and None for each new one."""
    items = [*key] if isinstance(key, tuple) else [key]
    if (
        any(isinstance(each, (bool, list)) for each in items)
        or sum(isinstance(each, Value) for each in items) > 1
    ):
        raise Refusal(
            "it takes integers, slices and at most one tensor of indices; use torch.gather"
        )
    rest = len(x.dims) - sum(each is not None and each is not ... for each in items)
    if rest < 0:
        raise Refusal(f"there are too many indices for {x.shape}")
    at = items.index(...) if ... in items else len(items)
    return [*items[:at], *[slice(None)] * rest, *items[at + 1 :]]


@operation("__getitem__")
def get_item(x: Value, key: Any) -> Value:
    items, dim = _spelled_out(x, key), 0
    if any(isinstance(each, Value) for each in items) and any(
        isinstance(each, int) for each in items
    ):
        raise Refusal("it takes a tensor of indices or integers, not both; index in two steps")
    for item in items:
        rank = len(x.dims)
        if isinstance(item, Value):
            x = lookup(x, item, True) if dim == 0 and x.source else _columns_at(x, dim, item, True)
        elif item is None:
            x = unsqueeze(x, dim)
        else:
            x = narrow(x, dim, item) if isinstance(item, slice) else select(x, dim, item)
        dim += 1 + len(x.dims) - rank
    return x


def assigned(x: Value, key: Any, given: Any) -> Value:
    """x as it is after x[key] = given."""
    if isinstance(key, Value) and key.dtype is torch.bool and not as_value(given).dims:
        mask = regrouped(key, [*key.dims, *[()] * (len(x.dims) - len(key.dims))])
        return cast(where(mask, given, x), x.dtype)
    items = _spelled_out(x, key)
    chosen = [at for at, item in enumerate(items) if item != slice(None)]
    if len(chosen) > 1 or any(item is None or isinstance(item, Value) for item in items):
        raise Refusal(
            "only a slice of one dimension can be assigned to; use torch.cat or torch.where"
        )
    if not chosen:
        return expand(cast(given, x.dtype), x.dims)
    (at,) = chosen
    new = expand(cast(given, x.dtype), get_item(x, key).dims)
    new = unsqueeze(new, at) if isinstance(items[at], int) else new
    length = x.shape[at]
    places = range(length)[
        items[at] if isinstance(items[at], slice) else slice(items[at], items[at] + 1 or None)
    ]
    if places.step == 1:
        before = [narrow(x, at, slice(places.start))] if places.start else []
        return cat(
            [
                *before,
                new,
                *([narrow(x, at, slice(places.stop, None))] if places.stop < length else []),
            ],
            at,
        )
    if len(places) * places.step != length:
        raise Refusal("a slice with a step must run through the whole dimension")
    return flatten(
        assigned(
            unflatten(x, at, [-1, places.step]), (*items[:at], slice(None), places.start), new
        ),
        at,
        at + 1,
    )


def put(table: Value, key: Any, given: Any, wraps: bool) -> Put:
    """table[key] = given, where the table is an argument."""
    items = _spelled_out(table, key)
    chosen = [at for at, item in enumerate(items) if item != slice(None)]
    if len(chosen) != 1 or not isinstance(index := items[chosen[0]], Value):
        raise Refusal(
            "only an argument's rows at a tensor of indices can be written; return a new tensor"
        )
    (at,) = chosen
    source = table_of(table, at, index)
    rows = expand(cast(given, table.dtype), [*table.dims[:at], *index.dims, *table.dims[at + 1 :]])
    return Put(source, at, index, rows, wraps)
