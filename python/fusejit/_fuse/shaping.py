"""torch's views and column maps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, prod
from typing import Any

from fusejit._fuse.axes import PINNED, STATIC, UNIT, Axis, Dim, mark, size, unify
from fusejit._fuse.dimensions import FEW, cat, expand, narrow, permute, regrouped, reshape
from fusejit._fuse.operations import add_operations, operation, sigmoid
from fusejit._fuse.shape import Shape
from fusejit._fuse.values import Refusal, Value, broadcast, library, place_of


def sizes_in(given: Sequence[Any]) -> Sequence[int]:
    """They come one by one, or as a sequence."""
    return given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given


def reshape_as(x: Value, dims: Sequence[Dim]) -> Value:
    if prod(x.shape) != prod(map(size, dims)):
        raise Refusal(f"{x.shape} cannot be reshaped to {[*map(size, dims)]}")
    unify(sum(x.dims, ()), sum(dims, ()))
    return regrouped(x, dims)


@operation("view reshape")
def _view(x: Value, *given: Any, **named: Any) -> Value:
    sizes = sizes_in([*given, *named.values()])
    if isinstance(sizes, Shape):
        return reshape_as(x, sizes.dims)
    if any(isinstance(each, library.dtype) for each in sizes):
        raise Refusal("it cannot reinterpret bits; do that before or after the call")
    return reshape(x, [*sizes])


@operation("flatten")
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    begin, end = place_of(x, start_dim), place_of(x, end_dim) + 1
    return regrouped(x, [*x.dims[:begin], sum(x.dims[begin:end], ()), *x.dims[end:]])


@operation("unflatten")
def unflatten(x: Value, dim: int, sizes: Sequence[int]) -> Value:
    return reshape(x, [*sizes], place_of(x, dim), place_of(x, dim) + 1)


@operation("unsqueeze")
def unsqueeze(x: Value, dim: int) -> Value:
    at = place_of(x, dim, 1)
    return regrouped(x, [*x.dims[:at], (), *x.dims[at:]])


@operation("squeeze")
def squeeze(x: Value, *given: Any, dim: Any = None) -> Value:
    every = range(len(x.dims))
    named = sizes_in(given or [every if dim is None else dim])
    places = [at for each in named if (at := place_of(x, each)) in every]
    for at in places:
        mark(UNIT if x.shape[at] == 1 else PINNED, x.dims[at])
    return regrouped(
        x, [its for at, its in enumerate(x.dims) if at not in places or size(its) != 1]
    )


@operation("permute")
def _permute(x: Value, *given: Any, dims: Any = None) -> Value:
    order = [place_of(x, each) for each in sizes_in(given if dims is None else [dims])]
    if sorted(order) != [*range(len(x.dims))]:
        raise Refusal(f"{order} is not an order of {len(x.dims)} dimensions")
    return permute(x, order)


@operation("transpose swapaxes swapdims")
def _transpose(x: Value, dim0: int, dim1: int) -> Value:
    a, b = place_of(x, dim0), place_of(x, dim1)
    return permute(x, [b if i == a else a if i == b else i for i in range(len(x.dims))])


@operation("movedim moveaxis")
def _move(x: Value, source: Any, destination: Any) -> Value:
    olds, news = ([place_of(x, it) for it in sizes_in([each])] for each in (source, destination))
    order = [i for i in range(len(x.dims)) if i not in olds]
    for new, old in sorted(zip(news, olds, strict=True)):
        order.insert(new, old)
    return _permute(x, order)


def new_dims(sizes: Sequence[int]) -> list[Dim]:
    if isinstance(sizes, Shape):
        return sizes.dims
    if min(sizes, default=1) < 1:
        raise Refusal(f"it would make an empty tensor, of {[*sizes]}; leave that out")
    return [
        (Axis(each, PINNED | (STATIC if i == len(sizes) - 1 else 0)),)
        for i, each in enumerate(sizes)
    ]


@operation("expand broadcast_to")
def _expand(x: Value, *given: Any, **named: Any) -> Value:
    sizes = sizes_in([*given, *named.values()])
    if isinstance(sizes, Shape):
        return expand(x, sizes.dims)
    own = ((),) * (len(sizes) - len(x.dims)) + x.dims
    new = new_dims([1 if each == -1 else each for each in sizes])
    return expand(
        x, [old if each == -1 else its for each, old, its in zip(sizes, own, new, strict=True)]
    )


def _repeated(x: Value, dim: int, times: int, interleaved: bool) -> Value:
    if times == 1:
        return x
    dims = [*x.dims]
    at = dim + interleaved
    dims.insert(at, (Axis(times, STATIC if dim == len(x.dims) - 1 else PINNED),))
    return flatten(expand(unsqueeze(x, at), dims), dim, dim + 1)


@operation("repeat_interleave")
def _repeat_interleave(
    x: Value, repeats: Any, dim: int | None = None, *, output_size: Any = None
) -> Value:
    if not isinstance(repeats, int) or repeats < 1:
        raise Refusal("repeats must be one positive integer")
    x = flatten(x) if dim is None else x
    return _repeated(x, place_of(x, dim or 0), repeats, True)


@operation("repeat tile")
def _repeat(x: Value, *given: Any, **named: Any) -> Value:
    counts = [*sizes_in([*given, *named.values()])]
    x = regrouped(x, ((),) * (len(counts) - len(x.dims)) + x.dims)
    for back, times in enumerate(reversed(counts)):
        x = _repeated(x, len(x.dims) - 1 - back, times, False)
    return x


@operation("split split_with_sizes")
def _split(
    x: Value, split_size_or_sections: Any = None, dim: int = 0, **named: Any
) -> tuple[Value, ...]:
    (lengths,) = named.values() or [split_size_or_sections]
    at = place_of(x, dim)
    whole = Shape(x.dims)[at]
    if isinstance(lengths, int):
        lengths = [lengths] * ceil(whole / lengths)
    elif sum(lengths) != whole:
        raise Refusal(f"the sizes {[*lengths]} do not add up to {whole}")
    pairs = zip(lengths, accumulate(lengths), strict=True)
    return tuple(narrow(x, at, slice(end - length, end)) for length, end in pairs)


@operation("chunk")
def _chunk(x: Value, chunks: int, dim: int = 0) -> Any:
    return _split(x, ceil(x.shape[place_of(x, dim)] / chunks), dim)


@operation("select")
def select(x: Value, dim: int, index: int) -> Value:
    at = place_of(x, dim)
    if not -x.shape[at] <= index < x.shape[at]:
        raise Refusal(f"dimension {at} of {x.shape} has no index {index}")
    return squeeze(narrow(x, at, slice(index, index + 1 or None)), at)


@operation("cat concat concatenate")
def _cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat(tensors, place_of(tensors[0], dim))


@operation("stack")
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return _cat([unsqueeze(each, dim) for each in tensors], dim)


@operation("flip")
def _flip(x: Value, *given: Any, dims: Any = None) -> Value:
    for dim in sizes_in(given if dims is None else [dims]):
        if x.shape[place_of(x, dim)] > FEW:
            raise Refusal(f"only a dimension of up to {FEW} can be flipped; flip before the call")
        x = _cat(_split(x, 1, dim)[::-1], dim)
    return x


@operation("roll")
def _roll(x: Value, shifts: Any, dims: Any = None) -> Value:
    if dims is None:
        return reshape_as(_roll(flatten(x), shifts, 0), x.dims)
    for shift, dim in zip(sizes_in([shifts]), sizes_in([dims]), strict=True):
        length = Shape(x.dims)[dim]
        if shift % length:
            x = _cat(_split(x, [-shift % length, shift % length], dim)[::-1], dim)
    return x


add_operations(
    {
        "clone contiguous cuda": lambda x, *_, **__: regrouped(x, x.dims),
        "view_as reshape_as": lambda x, other: reshape_as(x, other.dims),
        "broadcast_tensors": lambda *all: tuple(
            expand(each, broadcast(*[it.dims for it in all])) for each in all
        ),
        "expand_as": lambda x, other: expand(x, other.dims),
        "t T": lambda x: permute(x, range(len(x.dims))[::-1]),
        "mT": lambda x: _transpose(x, -1, -2),
        "narrow": lambda x, dim, start, length: narrow(
            x, place_of(x, dim), slice(start, start + length or (None if length else 0))
        ),
        "unbind": lambda x, dim=0: tuple(squeeze(each, dim) for each in _split(x, 1, dim)),
        "outer": lambda x, vec2: unsqueeze(x, -1) * vec2,
        "glu": lambda x, dim=-1: _chunk(x, 2, dim)[0] * sigmoid(_chunk(x, 2, dim)[1]),
    }
)

VIEWS = frozenset(
    """view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose
    swapaxes swapdims movedim moveaxis t T mT expand expand_as broadcast_to split
    split_with_sizes chunk select narrow unbind __getitem__ detach data contiguous cuda dropout
    positive""".split()
)
"""Those whose result may share its operand's memory, as may a cast to the same type."""

UNCHANGED = frozenset("contiguous cuda dropout positive".split())
"""Those that give their operand itself, even under no_grad, as does such a cast."""

RESHAPED_VIEWS = frozenset("view view_as unflatten squeeze unsqueeze".split())
"""Those that only regroup dimensions, and share the memory whatever its strides."""
