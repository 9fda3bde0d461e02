"""Reading and writing by an index or a slice."""

from __future__ import annotations

from typing import Any

from fusejit._fuse.axes import LEADING, STATIC, leading, leaves, mark
from fusejit._fuse.dimensions import FEW, along, bake, cat, expand, narrow, regrouped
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
    Source,
    Value,
    apply,
    as_value,
    broadcast,
    cast,
    library,
    place_of,
)
from fusejit._native import Expr, exprs


def table_of(value: Value, dim: int, index: Value) -> Source:
    """Checks that `index` can pick rows of `value`, each of which is all that follows `dim`."""
    if value.source is None or value.operands:
        raise Refusal(
            "rows can be picked only from an argument itself; make that view before the call"
        )
    if index.dtype.is_floating_point or index.dtype in (library.bool, library.uint8):
        raise Refusal(
            f"an index must be int32 or int64, not {index.dtype}; for a mask use torch.where"
        )
    mark(LEADING, *index.dims)
    mark(STATIC, *value.dims[dim + 1 :])
    return value.source


def one_index(index: Value, row: Expr) -> Expr:
    if leading(*index.dims) != leaves(*index.dims):
        raise Refusal(
            "each row of the result needs one index, but here several are part of one row"
        )
    return row


def lookup(table: Value, index: Value, wraps: bool) -> Value:
    source = table_of(table, 0, index)
    value = Value([*index.dims, *table.dims[1:]], table.dtype, (index,), None)
    value.source, value.wraps = source, wraps
    return value


@operation("take_along_dim")
def _take_along(x: Value, indices: Value, dim: int) -> Value:
    at = place_of(x, dim)
    dims = broadcast(*[[*it.dims[:at], (), *it.dims[at + 1 :]] for it in (x, indices)])
    wrapped = where(indices < 0, indices + Shape(x.dims)[at], indices)
    x, indices = (expand(it, [*dims[:at], it.dims[at], *dims[at + 1 :]]) for it in (x, wrapped))
    return _gather(x, at, indices)


@operation("gather")
def _gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    return along(lambda its, row: exprs["gather"](row, its, 1), place_of(x, dim), index, x)


@operation("scatter")
def _scatter(x: Value, dim: int, index: Value, src: Any = None, *, value: Any = None) -> Value:
    at, given = place_of(x, dim), cast(value if src is None else src, x.dtype)
    if len(index.dims) != len(x.dims) or index.shape[at] > FEW:
        raise Refusal(f"it takes up to {FEW} indices for each row, in as many dimensions as x has")
    bake(x, at)
    count, after = Shape(x.dims)[at], [()] * (len(x.dims) - at - 1)
    columns = Value([x.dims[at], *after], library.int64, (), lambda: exprs["columns"](count))
    index = _gather(expand(columns, x.dims), at, index)  # This checks their range.
    for i in range(index.shape[at]):
        new = narrow(given, at, slice(i, i + 1)) if given.dims else given
        x = where(columns.eq(narrow(index, at, slice(i, i + 1))), new, x)
    return x


def _columns_at(x: Value, dim: int, index: Value, wraps: bool) -> Value:
    """x[..., index, ...], for an index of one dimension."""
    if len(index.dims) != 1 or index.dtype not in (library.int32, library.int64):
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
        dim += (item is not None) + len(x.dims) - rank
    return x


def assigned(x: Value, key: Any, given: Any) -> Value:
    """x as it is after x[key] = given."""
    if isinstance(key, Value) and key.dtype is library.bool and not as_value(given).dims:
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
    if 0 in new.shape:
        return x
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
