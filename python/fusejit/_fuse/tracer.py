"""Runs a function on proxies, and turns each of torch's operations that it meets into Values."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusejit._errors import FusionError, InvalidArgumentError
from fusejit._fuse import products, reductions  # noqa: F401
from fusejit._fuse.axes import BATCH, mark
from fusejit._fuse.constants import CASTS
from fusejit._fuse.indexing import assigned, put
from fusejit._fuse.operations import IN_FP32_UNDER_AUTOCAST, OPERATIONS
from fusejit._fuse.proxy import (
    FOLDED,
    Memory,
    Proxy,
    as_constant,
    as_proxy,
    folded,
    reshape_of,
    slice_of,
)
from fusejit._fuse.results import Later, Put, leaves_of, mapped
from fusejit._fuse.shape import Shape
from fusejit._fuse.shaping import RESHAPED_VIEWS, UNCHANGED, VIEWS
from fusejit._fuse.values import (
    Number,
    Recording,
    Refusal,
    Source,
    Value,
    active,
    apply,
    cast,
    place_of,
    recording,
)
from fusejit._fuse.watch import Watch

_ON_THE_HOST: dict[str, Callable[..., Any]] = {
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


def _size(x: Value, dim: int | None = None) -> Any:
    return Shape(x.dims) if dim is None else Shape(x.dims)[place_of(x, dim)]


_A_GPU = torch.device("cuda", 0)
"""A trace that was made on the meta device serves calls too."""

_PROPERTIES: dict[str, Callable[..., Any]] = {
    "shape": lambda x: Shape(x.dims),
    "size": _size,
    "__len__": lambda x: Shape(x.dims)[0],
    "numel": lambda x: prod(Shape(x.dims)),
    "dim": lambda x: len(x.dims),
    "ndim": lambda x: len(x.dims),
    "dtype": lambda x: x.dtype,
    "device": lambda x: recording().device if recording().device.type == "cuda" else _A_GPU,
    "is_cuda": lambda x: True,
    "is_floating_point": lambda x: x.dtype.is_floating_point,
    "is_complex": lambda x: False,
    "element_size": lambda x: x.dtype.itemsize,
    "__repr__": lambda x: f"<a traced {x.dtype} tensor>",
}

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

SETTINGS = frozenset(["_set_grad_enabled", "device", "finfo", "iinfo", "promote_types"])
APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


def name_of(func: Any) -> str:
    """A custom operator, or another package's function, may have the name of one of torch's."""
    name: str = func.__name__
    module = getattr(func, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or module.startswith("torch._ops."):
        return name if module == "torch._ops.aten" else f"{module}.{name}"
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _users_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "fusejit.")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def _check_no_autograd_function() -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Tracer.run.__code__:
        if frame.f_code is APPLY:
            raise Refusal(
                f"it is within {frame.f_locals['cls'].__name__}, whose own backward would be lost; "
                "write that with detach(), as in x + (x.round() - x).detach()"
            )
        frame = frame.f_back


def refused(place: str, why: object) -> FusionError:
    return FusionError(f"cannot fuse {place}: {why}")


class Tracer(TorchFunctionMode):
    def __init__(
        self,
        watch: Watch,
        shapes: Sequence[tuple[torch.dtype, Sequence[int]]],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.watch, self.shapes = watch, shapes
        self.recording = Recording(watch.numbers, device)
        self.sources: dict[int, Source] = {}
        """Those of the watched tensors that the function has got hold of."""
        self.captured: dict[int, Proxy] = {}
        self.puts: list[Put] = []
        self.has_gradients = torch.is_grad_enabled() or "is_grad_enabled" not in watch.names

    def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The function's result, with Values in place of tensors."""
        tensors, numbers = iter(range(len(self.shapes))), iter(range(len(self.watch.numbers)))

        proxies: dict[int, Proxy] = {}

        def stand_in(given: Any) -> Any:
            if isinstance(given, Tensor):
                place = next(tensors)
                twin = self.watch.twins[place]
                proxies[place] = proxies[twin] if 0 <= twin < place else self.argument(place)
                vars(proxies[place]).update(self.attributes_of(given))
                return proxies[place]
            if isinstance(given, float) and self.watch.numbers:
                place = next(numbers)
                return as_proxy(Number(operator.itemgetter(place), place))
            return given

        active.recording = self.recording
        try:
            args, kwargs = mapped(stand_in, (args, kwargs))
            rank = max([len(each.dims) for each in self.sources.values()], default=0)
            mark(
                BATCH,
                *[each.dims[0] for each in self.sources.values() if len(each.dims) == rank > 1],
            )
            given = mapped(id, (args, kwargs))
            with torch.set_grad_enabled(self.has_gradients), self:
                result = function(*args, **kwargs)
            if mapped(id, (args, kwargs)) != given:
                raise FusionError(
                    "the function changes a list or dict that it is given; return the values"
                )
            self.recording.place = f"what {getattr(function, '__name__', 'it')} returns"
            return mapped(self.returned, result)
        except Refusal as error:
            raise refused(self.recording.place, error) from None
        finally:
            active.recording = None

    def attributes_of(self, tensor: Tensor) -> dict[str, Any]:
        """With `_is_param`, a proxy counts as a Parameter."""
        own = {name: each for name, each in vars(tensor).items() if name in self.watch.wanted()}
        return own | {"_is_param": isinstance(tensor, torch.nn.Parameter)}

    def argument(self, place: int) -> Any:
        dtype, shape = self.shapes[place]
        source = self.sources[place] = Source(operator.itemgetter(place), dtype, shape, place)
        return as_proxy(source.value(), Memory(source))

    def returned(self, item: Any) -> Any:
        if isinstance(item, Shape):
            return torch.Size([*item])
        if not isinstance(item, Tensor):
            if item is None or isinstance(item, (int, float, str, torch.dtype, torch.Size)):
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

    def proxy_of(self, tensor: Tensor) -> Proxy:
        if isinstance(tensor, Proxy):
            return tensor
        if id(tensor) not in self.captured:
            if id(tensor) not in self.watch.captured:
                raise Refusal("it reads a tensor that cannot be watched; pass it as an argument")
            self.captured[id(tensor)] = self.argument(self.watch.captured[id(tensor)])
        return self.captured[id(tensor)]

    def unwrapped(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in SETTINGS and not any(isinstance(each, Tensor) for each in args):
            return func(*args, **kwargs or {})
        if name in _PROPERTIES and isinstance(held := self.proxy_of(args[0])._held, Value):
            return _PROPERTIES[name](held, *args[1:], **kwargs or {})
        self.recording.place = f"{name} at {_users_line()}"
        try:
            if not torch.is_grad_enabled():
                _check_no_autograd_function()
            constant = as_constant(func, args, kwargs or {})
            if constant and name in FOLDED:
                return folded(constant)
            result = self.perform(func, name, [*args], {**(kwargs or {})})
            if constant and isinstance(result, Proxy):
                result._constant = constant
            elif constant and name == "broadcast_tensors":
                for i, each in enumerate(result):
                    each._constant = Later(operator.getitem, (constant, i))
            return result
        except (InvalidArgumentError, TypeError, IndexError) as error:
            why = (
                error
                if isinstance(error, InvalidArgumentError)
                else f"it does not take these arguments ({error})"
            )
            raise refused(self.recording.place, why) from None

    def perform(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs.pop("out", None) is not None:
            raise Refusal("out= is not supported; use the result")
        if "input" in kwargs and name != "where":
            args.insert(0, kwargs.pop("input"))
        for spelled, usual in ("axis", "dim"), ("keepdims", "keepdim"):
            if spelled in kwargs:
                kwargs[usual] = kwargs.pop(spelled)
        if name == "where" and func is Tensor.where:
            args[:2] = args[1], args[0]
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
            and (name in _ON_THE_HOST or name in _OBSERVED)
        ):
            return self.on_the_host(name, operands)
        if name in ("__setitem__", "index_copy", "index_put") and (
            in_place or name == "__setitem__"
        ):
            return self.assign(name, self.proxy_of(args[0]), *operands[1:], **options)
        if name not in OPERATIONS:
            advice = [text for names, text in _ADVICE.items() if name in names.split()]
            raise Refusal(
                advice[0]
                if advice
                else "it is not among the operations that fuse knows; do it outside"
            )

        if name in IN_FP32_UNDER_AUTOCAST and not in_place:
            self.recording.settings.add(torch.is_autocast_enabled)
            if torch.is_autocast_enabled() and options.get("dtype") is None:
                operands, options = mapped(_in_fp32, (operands, options))
        result = OPERATIONS[name](*operands, **options)
        keeps_type = name in CASTS and result.dtype is getattr(operands[0], "dtype", None)
        is_same = name in UNCHANGED or (keeps_type and not options.get("copy"))
        is_view = is_same or name in VIEWS
        result = result if is_same else mapped(self.detached_if_asked, result)
        if in_place:
            return self.overwrite(self.proxy_of(args[0]), result)
        if not is_view:
            return mapped(as_proxy, result)
        base = self.proxy_of(args[0])
        if name == "__getitem__" and Value in {type(each) for each in found[1:]}:
            return as_proxy(result)
        views = mapped(partial(as_proxy, memory=base._memory), result)
        if name == "__getitem__":
            views._origin = slice_of(base, operands[1])
        elif name in RESHAPED_VIEWS:
            views._origin = reshape_of(base, result)
        return views

    def is_under_no_grad(self) -> bool:
        return self.has_gradients and not torch.is_grad_enabled()

    def detached_if_asked(self, item: Any) -> Any:
        if not self.is_under_no_grad():
            return item
        if isinstance(item, Later):
            return Later(mapped, (_detached, item))
        return apply("detach", item) if isinstance(item, Value) else item

    def prepare_to_change(self, memory: Memory) -> None:
        if memory.argument is not None:
            raise Refusal("it changes an argument in place; make a new tensor, and return that")
        if memory.has_gradient and self.is_under_no_grad():
            raise Refusal("a change in place under no_grad keeps the old gradient; use detach()")
        memory.has_gradient = torch.is_grad_enabled()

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
            return as_proxy(
                self.detached_if_asked(Later(func, operands, options)),
                self.proxy_of(first)._memory if name in VIEWS else None,
            )
        target = self.proxy_of(first)
        self.prepare_to_change(target._memory)
        target._held = self.detached_if_asked(Later(_on_a_copy, (func, *operands), options))
        target._seen = target._memory.version = target._memory.version + 1
        return target

    def on_the_host(self, name: str, operands: Sequence[Any]) -> Any:
        function = _ON_THE_HOST.get(name) or _OBSERVED[name]

        def compute(numbers: Sequence[float]) -> Any:
            return function(
                *[it.compute(numbers) if isinstance(it, Number) else it for it in operands]
            )

        return (
            as_proxy(Number(compute)) if name in _ON_THE_HOST else self.recording.observe(compute)
        )

    def overwrite(self, target: Proxy, result: Value) -> Proxy:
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

    def assign(self, name: str, target: Proxy, *given: Any, accumulate: bool = False) -> Any:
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


def _detached(item: Any) -> Any:
    return item.detach() if isinstance(item, Tensor) else item


def _on_a_copy(func: Any, first: Tensor, *others: Any, **options: Any) -> Any:
    return func(first.clone(), *others, **options)


def _in_fp32(item: Any) -> Any:
    is_narrow = isinstance(item, Value) and item.dtype in (torch.float16, torch.bfloat16)
    return cast(item, torch.float32) if is_narrow else item
