"""The values of a trace, and the elementwise operations that torch's are written in.

A Value knows its dimensions and type at once. It makes its Expr later, when the rows are known.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from fusejit._errors import InvalidArgumentError
from fusejit._fuse.axes import (
    LEADING,
    UNIT,
    Axis,
    Dim,
    leaves,
    mark,
    size,
    static_size,
    unify,
)
from fusejit._native import Expr, exprs

MAX_OPERATIONS = 20_000

_NUMBER, _NO_DIMENSIONS, _TENSOR = range(3)
"""Expr::Strength."""

Dtype = Any
"""One of the `library`'s."""
Fetch = Callable[[Sequence[Any]], Any]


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

    def __init__(self, fetch: Fetch, dtype: Dtype, shape: Sequence[int], place: int | None) -> None:
        self.fetch, self.dtype, self.place = fetch, dtype, place
        self.sliced: tuple[Source, int, slice] | None = None
        """For a view: what it is a part of, and along which dimension."""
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

    def __init__(
        self,
        numbers: Sequence[float],
        library: Any,
        device: Any = None,
        e4m3_saturates: Callable[[], bool] = bool,
        clamp_is_flat_at_bounds: Callable[[], bool] = bool,
    ) -> None:
        self.given_numbers, self.library, self.device = numbers, library, device
        self.e4m3_saturates, self.clamp_is_flat_at_bounds = e4m3_saturates, clamp_is_flat_at_bounds
        """These differ among torch's versions."""
        self.tracer: Any = None
        """For proxies that find no mode of torch's to call."""
        self.values: list[Value] = []
        self.sources: list[Source] = []
        self.products: list[Any] = []
        self.derived: list[Number] = []
        """The numbers that graphs take after the call's own."""
        self.conditions: list[tuple[Callable[[Sequence[float]], Any], Any]] = []
        """What the function has learnt of its float arguments."""
        self.settings: set[Callable[[], Any]] = set()
        """Those of torch's that it depends on."""
        self.place = ""
        """The operation in hand, and the user's line."""

    def place_of(self, number: Number) -> int:
        if number.place is not None:
            return number.place
        if number not in self.derived:
            self.derived.append(number)
        return len(self.given_numbers) + self.derived.index(number)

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


class _Library:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(recording().library, name)


library = _Library()
"""Torch; or while other arrays are traced, the little of it that `arrays/library.py` has."""


def dtype_of(expr: Expr) -> Dtype:
    return getattr(recording().library, expr.dtype_name)


def default_dtype() -> Dtype:
    recording().settings.add(library.get_default_dtype)
    return library.get_default_dtype()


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
        dtype: Dtype,
        operands: Sequence[Value],
        make: Callable[..., Expr] | None,
    ) -> None:
        self.dims, self.dtype, self.operands, self.make = tuple(dims), dtype, operands, make
        self.is_detached: bool = bool(operands) and all(
            each.is_detached or each.strength == _NUMBER for each in operands
        )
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
        return self.shaped(self.constant or input_of(self.dtype), [1] * rank)

    def __truediv__(self, other: Any) -> Value:
        return elementwise(exprs["divide"], self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return elementwise(exprs["divide"], other, self)

    def __neg__(self) -> Value:
        return apply("negate", self)


@cache
def input_of(dtype: Dtype) -> Expr:
    return exprs["input"](0, dtype, 1, False, None, False)


def as_value(given: Any) -> Value:
    if isinstance(given, Value):
        return given
    if isinstance(given, Number):
        expr = exprs["number"](recording().place_of(given))
    elif isinstance(given, (int, float)):
        expr = Expr(given)
    elif (numpy := sys.modules.get("numpy")) and isinstance(given, (numpy.number, numpy.bool_)):
        expr = Expr(given.item())
    else:
        raise Refusal(f"it cannot take a {type(given).__name__}; give it a tensor or a number")
    value = Value((), dtype_of(expr), (), lambda: expr)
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
        longest = max(all_dims, key=lambda dim: (size(dim) != 1, size(dim), len(leaves(dim))))
        for dim in all_dims:
            if size(dim) == size(longest) and leaves(dim):
                unify(longest, dim)
            elif size(dim) == 1:
                mark(UNIT, dim)
            else:
                raise Refusal(f"sizes {size(dim)} and {size(longest)} do not broadcast")
        dims.append(longest)
    return dims


def aligned(value: Value, dims: Sequence[Dim]) -> list[int]:
    """Its row's shape, with a size for each of `dims` that is part of the row."""
    own = ((),) * (len(dims) - len(value.dims)) + value.dims
    return [static_size(its) for its, dim in zip(own, dims, strict=True) if static_size(dim) > 1]


def elementwise(function: Callable[..., Expr], *given: Any) -> Value:
    operands = [as_value(each) for each in given]
    dtype = dtype_of(function(*[each.stand_in() for each in operands]))
    dims = broadcast(*[each.dims for each in operands])

    def make(*rows: Expr) -> Expr:
        pairs = zip(operands, rows, strict=True)
        return function(*[each.shaped(row, aligned(each, dims)) for each, row in pairs])

    value = Value(dims, dtype, operands, make)
    if all(each.strength == _NUMBER for each in operands):
        value.strength = _NUMBER
    elif dtype is library.float32 and not any(_decides_float(each) for each in operands):
        return value if default_dtype() is dtype else cast(value, default_dtype())
    return value


def _decides_float(value: Value) -> bool:
    return value.dtype.is_floating_point and value.strength != _NUMBER


def apply(primitive: str, *operands: Any) -> Value:
    return elementwise(lambda *rows: exprs["apply"](primitive, *rows), *operands)


def cast(given: Any, dtype: Dtype, rounds: bool = True) -> Value:
    value = as_value(given)
    if dtype is library.float8_e4m3fn and value.bound > 464 and not recording().e4m3_saturates():
        value = cast(value, library.float32)
        value = apply("where", apply("abs", value) > 464, math.nan, value)
    function = exprs["cast" if rounds else "retyped"]
    function(value.stand_in(), dtype)  # It refuses fp64.
    return Value(value.dims, dtype, (value,), lambda row: function(row, dtype))
