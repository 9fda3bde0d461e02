"""The values of a trace, and the few operations that all of torch's are written in.

A Value knows its dimensions and type at once. It makes its Expr later, when the rows are known.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._fuse.axes import (
    BATCH,
    LEADING,
    PINNED,
    STATIC,
    UNIT,
    Axis,
    Dim,
    has,
    leading,
    leaves,
    mark,
    regroup,
    size,
    static_dim,
    static_size,
    unify,
)
from fusejit._native import Expr, exprs

MAX_OPERATIONS = 20_000
FEW = 16
"""A leading dimension up to this size may be baked in, so that it can be sliced or summed."""

_NUMBER, _NO_DIMENSIONS, _TENSOR = range(3)
"""Expr::Strength."""

Fetch = Callable[[Sequence[Tensor]], Tensor]


class Refusal(InvalidArgumentError):
    """Says why an operation cannot be fused, and what to do instead."""


class Number:
    """A float argument, or arithmetic on some. The host computes it, in fp64, for each call."""

    def __init__(self, compute: Callable[[Sequence[float]], Any], place: int | None = None) -> None:
        self.compute, self.place = compute, place

    def __float__(self) -> float:
        return float(recording().observe(self.compute))

    def __bool__(self) -> bool:
        return bool(recording().observe(lambda numbers: bool(self.compute(numbers))))


class Source:
    """A tensor that a graph can read: one of the call's, or a view that torch makes of one."""

    def __init__(
        self, fetch: Fetch, dtype: torch.dtype, shape: Sequence[int], place: int | None
    ) -> None:
        self.fetch, self.dtype, self.place = fetch, dtype, place
        self.dims: list[Dim] = [(Axis(each, LEADING),) for each in shape[:-1]]
        self.dims += [(Axis(each),) for each in shape[-1:]]
        recording().sources.append(self)

    def value(self) -> Value:
        value = Value(self.dims, self.dtype, (), None)
        value.source = value.viewed = self
        value.view = self.fetch
        return value


class Recording:
    """All that one run of a function has made and assumed."""

    def __init__(self, numbers: Sequence[float], device: torch.device) -> None:
        self.given_numbers, self.device = numbers, device
        self.values: list[Value] = []
        self.sources: list[Source] = []
        self.numbers: list[Number] = []
        """Those that graphs take."""
        self.conditions: list[tuple[Callable[[Sequence[float]], Any], Any]] = []
        """What the function has learnt of its float arguments."""
        self.settings: set[Callable[[], Any]] = set()
        """Those of torch's that it depends on."""
        self.place = ""
        """The operation in hand, and the user's line."""

    def observe(self, compute: Callable[[Sequence[float]], Any]) -> Any:
        result = compute(self.given_numbers)
        self.conditions.append((compute, result))
        return result


class _Active(threading.local):
    recording: Recording | None = None


active = _Active()


def recording() -> Recording:
    if active.recording is None:
        raise Refusal("a tensor of a fused function was kept after the call; return it instead")
    return active.recording


def default_dtype() -> torch.dtype:
    recording().settings.add(torch.get_default_dtype)
    return torch.get_default_dtype()


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


class Value:
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__ = _operator("and"), _operator("or")
    eq, ne = _operator("equal"), _operator("unequal")

    strength: int | None = None
    constant: Expr | None = None
    bound = float("inf")
    """Of its magnitude, where that is plain to see."""

    source: Source | None = None
    """What it is read from. With an operand, that picks a row of it."""
    wraps = False

    view: Fetch | None = None
    """Makes it with torch's views of `viewed`, if that is all that it is."""
    viewed: Source | None = None

    def __init__(
        self,
        dims: Sequence[Dim],
        dtype: torch.dtype,
        operands: Sequence[Value],
        make: Callable[..., Expr] | None,
    ) -> None:
        self.dims, self.dtype, self.operands, self.make = tuple(dims), dtype, operands, make
        its = recording()
        self.place = its.place
        its.values.append(self)
        if len(its.values) > MAX_OPERATIONS:
            raise Refusal(f"the function has over {MAX_OPERATIONS} steps; split it in two")

    @property
    def shape(self) -> list[int]:
        """The sizes in this call. A trace that depends on one must pin it."""
        return [size(dim) for dim in self.dims]

    def shaped(self, expr: Expr, shape: Sequence[int]) -> Expr:
        strength = self.strength
        if strength is None:
            strength = _TENSOR if self.dims else _NO_DIMENSIONS
        return expr.shaped(shape, strength)

    def stand_in(self, rank: int = 0) -> Expr:
        """An Expr that promotes as this does, to find a result's type with."""
        return self.shaped(self.constant or _input_of(self.dtype), [1] * rank)

    def __truediv__(self, other: Any) -> Value:
        return elementwise(exprs["divide"], self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return elementwise(exprs["divide"], other, self)

    def __neg__(self) -> Value:
        return apply("negate", self)


@cache
def _input_of(dtype: torch.dtype) -> Expr:
    return exprs["input"](0, dtype, 1, False, None, False)


def as_value(given: Any) -> Value:
    if isinstance(given, Value):
        return given
    if isinstance(given, Number):
        numbers = recording().numbers
        if given not in numbers:
            numbers.append(given)
        expr = exprs["number"](numbers.index(given))
    elif isinstance(given, (int, float)):
        expr = Expr(given)
    elif (numpy := sys.modules.get("numpy")) and isinstance(given, (numpy.number, numpy.bool_)):
        expr = Expr(given.item())
    else:
        raise Refusal(f"it cannot take a {type(given).__name__}; give it a tensor or a number")
    value = Value((), expr.dtype, (), lambda: expr)
    value.strength, value.constant = _NUMBER, expr
    return value


def place_of(value: Value, dim: int, extra: int = 0) -> int:
    """A dimension as torch takes it, counted from the start."""
    rank = max(len(value.dims) + extra, 1)
    if not -rank <= dim < rank:
        raise Refusal(f"a tensor of {len(value.dims)} dimensions has no dimension {dim}")
    return dim % rank


def broadcast(*operands: Sequence[Dim]) -> list[Dim]:
    dims = []
    for back in range(max(map(len, operands)), 0, -1):
        all_dims = [each[-back] for each in operands if len(each) >= back]
        longest = max(all_dims, key=lambda dim: (size(dim), len(leaves(dim))))
        for dim in all_dims:
            if size(dim) == size(longest) and leaves(dim):
                unify(longest, dim)
            elif size(dim) == 1:
                mark(UNIT, dim)
            else:
                raise Refusal(f"sizes {size(dim)} and {size(longest)} do not broadcast")
        dims.append(longest)
    return dims


def _aligned(value: Value, dims: Sequence[Dim]) -> list[int]:
    """Its row's shape, with a size for each of `dims` that is part of the row."""
    own = ((),) * (len(dims) - len(value.dims)) + value.dims
    return [static_size(its) for its, dim in zip(own, dims, strict=True) if static_size(dim) > 1]


def elementwise(function: Callable[..., Expr], *given: Any) -> Value:
    operands = [as_value(each) for each in given]
    dtype = function(*[each.stand_in() for each in operands]).dtype
    dims = broadcast(*[each.dims for each in operands])

    def make(*rows: Expr) -> Expr:
        pairs = zip(operands, rows, strict=True)
        return function(*[each.shaped(row, _aligned(each, dims)) for each, row in pairs])

    value = Value(dims, dtype, operands, make)
    if all(each.strength == _NUMBER for each in operands):
        value.strength = _NUMBER
    elif dtype is torch.float32 and not any(_decides_float(each) for each in operands):
        return value if default_dtype() is dtype else cast(value, default_dtype())
    return value


def _decides_float(value: Value) -> bool:
    return value.dtype.is_floating_point and value.strength != _NUMBER


def apply(primitive: str, *operands: Any) -> Value:
    return elementwise(lambda *rows: exprs["apply"](primitive, *rows), *operands)


@cache
def _e4m3_saturates() -> bool:
    with torch.utils._python_dispatch._disable_current_modes():
        return bool(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isfinite())


def cast(given: Any, dtype: torch.dtype, rounds: bool = True) -> Value:
    value = as_value(given)
    if dtype is torch.float8_e4m3fn and value.bound > 464 and not _e4m3_saturates():
        value = cast(value, torch.float32)
        value = apply("where", apply("abs", value) > 464, torch.nan, value)
    function = exprs["cast" if rounds else "retyped"]
    function(value.stand_in(), dtype)  # It refuses fp64.
    return Value(value.dims, dtype, (value,), lambda row: function(row, dtype))


def _as_view(result: Value, value: Value, step: Callable[[Tensor], Tensor]) -> Value:
    if (earlier := value.view) is not None:
        result.view, result.viewed = lambda tensors: step(earlier(tensors)), value.viewed
    return result


def regrouped(value: Value, dims: Sequence[Dim]) -> Value:
    """The same axes in the same order, in other dimensions."""
    result = Value(dims, value.dtype, (value,), lambda row: row)
    result.bound, shape = value.bound, result.shape
    return _as_view(result, value, lambda tensor: tensor.reshape(shape))


def reshape(value: Value, sizes: Sequence[int], begin: int = 0, end: int | None = None) -> Value:
    """Of the dimensions from `begin` to `end`."""
    old, known = value.dims[begin:end], prod([each for each in sizes if each != -1])
    count = prod(map(size, old))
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
        row = value.shaped(row, _aligned(value, value.dims))
        for at, wanted in enumerate([i for i in order if i in now]):
            other = now.index(wanted)
            row = exprs["transpose"](row, at, other)
            now[at], now[other] = wanted, now[at]
        return row

    result = Value([value.dims[i] for i in order], value.dtype, (value,), make)
    return _as_view(result, value, lambda tensor: tensor.permute(*order))


def expand(value: Value, dims: Sequence[Dim]) -> Value:
    result = broadcast(dims, value.dims)
    if [*map(size, result)] != [*map(size, dims)]:
        raise Refusal(f"{value.shape} cannot be expanded to {[*map(size, dims)]}")

    def make(row: Expr) -> Expr:
        shape = [each for each in map(static_size, result) if each > 1]
        return exprs["expand"](value.shaped(row, _aligned(value, result)), shape)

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
    for each in operands:
        if [*each.shape[:dim], *each.shape[dim + 1 :]] != [
            *first.shape[:dim],
            *first.shape[dim + 1 :],
        ]:
            raise Refusal(f"{each.shape} and {first.shape} may differ only in dimension {dim}")
        bake(each, dim)
    # Operands meet row by row, so what leads in one must lead in the others.
    for others in [[each.dims[i] for each in operands] for i in range(len(first.dims)) if i != dim]:
        for other in others[1:]:
            unify(others[0], other)
    dims = [*first.dims]
    if length is not None:
        dims[dim] = static_dim(length)
    inputs = [*operands, extra] if extra else operands
    dtype = function(*[each.stand_in(3) for each in inputs]).dtype
    return Value(
        dims,
        dtype,
        inputs,
        lambda *rows: function(
            *[around(each, row, dim) for each, row in zip(inputs, rows, strict=True)]
        ),
    )


def narrow(value: Value, dim: int, chosen: slice) -> Value:
    if chosen == slice(None):
        return regrouped(value, value.dims)
    mark(PINNED, value.dims[dim])
    begin, end, step = chosen.indices(value.shape[dim])
    length = len(range(begin, end, step))
    if length == 0 or step < 1:
        raise Refusal(f"the slice of dimension {dim} is empty; leave it out")
    if length == value.shape[dim]:
        return regrouped(value, value.dims)
    key = (slice(None),) * dim + (slice(begin, end, step),)
    earlier, viewed = value.view, value.viewed
    # Integers are mostly labels or positions, whose last dimension leads in the other tensors.
    if earlier and viewed and (has(LEADING, value.dims[dim]) or not value.dtype.is_floating_point):
        mark(PINNED, *viewed.dims)
        shape = [*value.shape[:dim], length, *value.shape[dim + 1 :]]
        source = Source(lambda tensors: earlier(tensors)[key], value.dtype, shape, None)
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
    return along(lambda *rows: exprs["cat"](rows, 1), dim, *parts, length=length)


def table_of(value: Value, dim: int, index: Value) -> Source:
    """Checks that `index` can pick rows of `value`, each of which is all that follows `dim`."""
    if value.source is None or value.operands:
        raise Refusal(
            "rows can be picked only from an argument itself; make that view before the call"
        )
    if index.dtype.is_floating_point or index.dtype in (torch.bool, torch.uint8):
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
