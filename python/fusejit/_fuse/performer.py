"""What tracing is for any library: it runs a function on proxies, and performs the table's
operations on what those hold."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from types import FrameType
from typing import Any

from fusejit._errors import FusionError
from fusejit._fuse import products, reductions  # noqa: F401
from fusejit._fuse.axes import BATCH, mark
from fusejit._fuse.constants import CASTS
from fusejit._fuse.indexing import assigned, put
from fusejit._fuse.memory import Holder, Memory, reshape_of, slice_of
from fusejit._fuse.operations import OPERATIONS
from fusejit._fuse.results import Later, Put, leaves_of, mapped
from fusejit._fuse.shape import Shape
from fusejit._fuse.shaping import RESHAPED_VIEWS, UNCHANGED, VIEWS
from fusejit._fuse.values import (
    Dtype,
    Number,
    Recording,
    Refusal,
    Source,
    Value,
    active,
    cast,
    library,
    place_of,
)
from fusejit._fuse.watch import Watch

Shapes = Sequence[tuple[Dtype, Sequence[int]]]

ON_THE_HOST: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "pow": operator.pow, "neg": operator.neg, "abs": abs, "remainder": operator.mod,
    "__floordiv__": operator.floordiv, "__rsub__": lambda a, b: b - a,
    "__rdiv__": lambda a, b: b / a, "__rpow__": lambda a, b: b**a,
}  # fmt: skip
_OBSERVED: dict[str, Callable[..., Any]] = {
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge, "eq": operator.eq,
    "__eq__": operator.eq, "ne": operator.ne, "__bool__": bool, "__float__": float, "__int__": int,
    "__format__": format, "__repr__": repr,
}  # fmt: skip

_LIBRARIES = "torch.", "jax.", "cupy.", "fusejit."
UNKNOWN = "it is not among the operations that fuse knows; do it outside"
_ADVICE = {
    "__bool__ item tolist __float__ __int__ __index__ numpy __array__ __format__ equal allclose":
        "it needs a tensor's value, which is not known while tracing; choose with torch.where",
    "matmul mm bmm einsum addmm __rmatmul__ scaled_dot_product_attention conv1d conv2d":
        "of the products only linear can be fused; pass this one's result as an argument",
    "rand rand_like randn randn_like randint bernoulli normal multinomial":
        "a fused function has no random numbers; pass them as an argument",
    "requires_grad register_hook retain_grad":
        "autograd does not see inside a fused function; keep this, and backward hooks, outside",
    "is_contiguous stride data_ptr storage_offset":
        "one trace serves every layout; do this outside",
}  # fmt: skip


def users_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def refused(place: str, why: object) -> FusionError:
    return FusionError(f"cannot fuse {place}: {why}")


class Performer:
    views = VIEWS

    def __init__(self, watch: Watch, shapes: Shapes, recording: Recording) -> None:
        self.watch, self.shapes, self.recording = watch, shapes, recording
        self.sources: dict[int, Source] = {}
        """Those of the watched tensors that the function has got hold of."""
        self.captured: dict[int, Holder] = {}
        self.puts: list[Put] = []

    def is_tensor(self, item: Any) -> bool:
        """Or a proxy."""
        raise NotImplementedError

    def as_proxy(self, held: Any, memory: Memory | None = None) -> Any:
        raise NotImplementedError

    def attributes_of(self, tensor: Any) -> dict[str, Any]:
        """Those that its proxy has too."""
        return {}

    def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The function's result, with Values in place of tensors."""
        tensors, numbers = iter(range(len(self.shapes))), iter(range(len(self.watch.numbers)))

        proxies: dict[int, Holder] = {}

        def stand_in(given: Any) -> Any:
            if self.is_tensor(given):
                place = next(tensors)
                twin = self.watch.twins[place]
                proxies[place] = proxies[twin] if 0 <= twin < place else self.argument(place)
                vars(proxies[place]).update(self.attributes_of(given))
                return proxies[place]
            if isinstance(given, float) and self.watch.numbers:
                place = next(numbers)
                return self.as_proxy(Number(operator.itemgetter(place), place))
            return given

        active.recording = self.recording
        try:
            args, kwargs = mapped(stand_in, (args, kwargs))
            rank = max([len(each.dims) for each in self.sources.values()], default=0)
            mark(
                BATCH,
                *[each.dims[0] for each in self.sources.values() if len(each.dims) == rank > 1],
            )
            result = self.call(function, args, kwargs)
            self.recording.place = f"what {getattr(function, '__name__', 'it')} returns"
            return mapped(self.returned, result)
        except Refusal as error:
            raise refused(self.recording.place, error) from None
        finally:
            active.recording = None

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = mapped(id, (args, kwargs))
        result = function(*args, **kwargs)
        if mapped(id, (args, kwargs)) != given:
            raise FusionError(
                "the function changes a list or dict that it is given; return the values"
            )
        return result

    def argument(self, place: int) -> Any:
        dtype, shape = self.shapes[place]
        source = self.sources[place] = Source(operator.itemgetter(place), dtype, shape, place)
        return self.as_proxy(source.value(), Memory(source))

    def returned(self, item: Any) -> Any:
        if isinstance(item, Shape):
            return (*item,)
        if not self.is_tensor(item):
            if item is None or isinstance(item, (int, float, str, library.dtype)):
                return item
            raise Refusal(
                f"it is a {type(item).__name__}; return tensors, in tuples, lists or dicts"
            )
        held = self.proxy_of(item)._held
        return (
            held.source
            if isinstance(held, Value) and held.source and not held.operands
            else self.unwrapped(item)
        )

    def proxy_of(self, tensor: Any) -> Holder:
        if isinstance(tensor, Holder):
            return tensor
        if id(tensor) not in self.captured:
            if id(tensor) not in self.watch.captured:
                raise Refusal(
                    "it reads a tensor that cannot be watched; pass it as an argument, or write a "
                    "constant as a plain number"
                )
            self.captured[id(tensor)] = self.argument(self.watch.captured[id(tensor)])
        return self.captured[id(tensor)]

    def unwrapped(self, item: Any) -> Any:
        if not self.is_tensor(item):
            return item
        proxy = self.proxy_of(item)
        if proxy._seen != proxy._memory.version and proxy._origin:
            base, read, _ = proxy._origin
            proxy._held, proxy._seen = read(self.unwrapped(base)), proxy._memory.version
        if proxy._seen != proxy._memory.version:
            raise Refusal(
                "it reads a tensor whose memory has been changed through another; "
                "avoid the change in place"
            )
        return proxy._held

    def perform(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        in_place = kwargs.pop("inplace", False)
        if name.startswith("__i") and (plain := f"__{name[3:]}") in OPERATIONS:
            name, in_place = plain, True
        elif name.endswith("_") and not name.endswith("__"):
            name, in_place = name[:-1], True

        operands, options = mapped(self.unwrapped, (args, kwargs))
        found = leaves_of((operands, options))
        kinds = {type(each) for each in found}
        if Later in kinds:
            return self.defer(func, name, args[0], operands, options, in_place)
        if (
            Number in kinds
            and Value not in kinds
            and not options
            and (name in ON_THE_HOST or name in _OBSERVED)
        ):
            return self.on_the_host(name, operands)
        if name in ("__setitem__", "index_copy", "index_put") and (
            in_place or name == "__setitem__"
        ):
            return self.assign(name, self.proxy_of(args[0]), *operands[1:], **options)
        if name not in OPERATIONS:
            advice = [text for names, text in _ADVICE.items() if name in names.split()]
            raise Refusal(advice[0] if advice else UNKNOWN)

        if not in_place:
            operands, options = self.autocast(name, operands, options)
        result = OPERATIONS[name](*operands, **options)
        keeps_type = name in CASTS and result.dtype is getattr(operands[0], "dtype", None)
        is_same = name in UNCHANGED or (keeps_type and not options.get("copy"))
        is_view = is_same or name in self.views
        result = result if is_same else mapped(self.detached_if_asked, result)
        if in_place:
            return self.overwrite(self.proxy_of(args[0]), result)
        if not is_view:
            return mapped(self.as_proxy, result)
        base = self.proxy_of(args[0])
        if name == "__getitem__" and Value in {type(each) for each in found[1:]}:
            return self.as_proxy(result)
        views = mapped(partial(self.as_proxy, memory=base._memory), result)
        if name == "__getitem__":
            views._origin = slice_of(base, operands[1])
        elif name in RESHAPED_VIEWS:
            views._origin = reshape_of(base, result)
        return views

    def is_under_no_grad(self) -> bool:
        return False

    def detached_if_asked(self, item: Any) -> Any:
        return item

    def autocast(self, name: str, operands: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        return operands, options

    def later(self, func: Any, name: str, operands: Any, options: Any, in_place: bool) -> Later:
        """The library's own call of an operation. It must leave its operands as they are."""
        raise NotImplementedError

    def prepare_to_change(self, memory: Memory) -> None:
        if memory.argument is not None:
            raise Refusal("it changes an argument in place; make a new tensor, and return that")
        if memory.has_gradient and self.is_under_no_grad():
            raise Refusal("a change in place under no_grad keeps the old gradient; use detach()")
        memory.has_gradient = library.is_grad_enabled()

    def defer(
        self, func: Any, name: str, first: Any, operands: Any, options: Any, in_place: bool
    ) -> Any:
        """An operation on sums over all rows."""
        has_rows = any(
            isinstance(each, Value) and each.dims for each in leaves_of((operands, options))
        )
        if has_rows or name in _OBSERVED or name not in OPERATIONS:
            raise Refusal(
                "a sum over all rows can only be returned, or combined with other such sums"
            )
        if not in_place:
            return self.as_proxy(
                self.detached_if_asked(self.later(func, name, operands, options, False)),
                self.proxy_of(first)._memory if name in self.views else None,
            )
        target = self.proxy_of(first)
        self.prepare_to_change(target._memory)
        target._held = self.detached_if_asked(self.later(func, name, operands, options, True))
        target._seen = target._memory.version = target._memory.version + 1
        return target

    def on_the_host(self, name: str, operands: Sequence[Any]) -> Any:
        function = ON_THE_HOST.get(name) or _OBSERVED[name]

        def compute(numbers: Sequence[float]) -> Any:
            return function(
                *[it.compute(numbers) if isinstance(it, Number) else it for it in operands]
            )

        return (
            self.as_proxy(Number(compute))
            if name in ON_THE_HOST
            else self.recording.observe(compute)
        )

    def overwrite(self, target: Holder, result: Value) -> Holder:
        old = self.unwrapped(target)
        if result is old:
            return target
        self.prepare_to_change(target._memory)
        if result.shape != old.shape or (
            result.dtype.is_floating_point and not old.dtype.is_floating_point
        ):
            raise Refusal(
                f"a {result.dtype} result of {result.shape} does not fit the tensor that it changes"
            )
        result = result if result.dtype is old.dtype else cast(result, old.dtype)
        if target._origin is None:
            target._memory.version += 1
        else:
            base, _, written = target._origin
            self.overwrite(base, written(self.unwrapped(base), result))
        target._held, target._seen = result, target._memory.version
        return target

    def assign(self, name: str, target: Holder, *given: Any, accumulate: bool = False) -> Any:
        if accumulate or len(given) != (3 if name == "index_copy" else 2):
            raise Refusal("rows can be written at an index, but not added there")
        old, key, rows = self.unwrapped(target), given[:-1], self.detached_if_asked(given[-1])
        if name == "index_copy":
            at = place_of(old, key[0])
            if rows.shape != [*old.shape[:at], prod(key[1].shape), *old.shape[at + 1 :]]:
                raise Refusal(f"rows of {rows.shape} do not fit {old.shape} and its index")
        key = (*[slice(None)] * at, key[1]) if name == "index_copy" else key[0]
        if target._memory.argument is None:
            self.overwrite(target, assigned(old, key, rows))
        else:
            self.puts.append(put(old, key, rows, name != "index_copy"))
        return None if name == "__setitem__" else target
