"""Runs a function on proxies, and turns each of torch's operations that it meets into Values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusejit._errors import InvalidArgumentError
from fusejit._fuse.autograd_functions import is_within_function, noticing_functions
from fusejit._fuse.memory import Memory
from fusejit._fuse.performer import Performer, Shapes, refused, users_line
from fusejit._fuse.proxy import (
    FOLDED,
    Proxy,
    as_constant,
    as_proxy,
    folded,
)
from fusejit._fuse.results import Later, mapped
from fusejit._fuse.shape import Shape
from fusejit._fuse.values import (
    Recording,
    Refusal,
    Value,
    apply,
    cast,
    place_of,
    recording,
)
from fusejit._fuse.watch import Watch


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

IN_FP32_UNDER_AUTOCAST = frozenset(
    """exp expm1 log log1p log2 log10 reciprocal __rdiv__ __rtruediv__ rsqrt pow __pow__ __rpow__
    square softplus layer_norm sum norm linalg_norm linalg_vector_norm normalize logsumexp softmin
    special_logsumexp softmax special_softmax log_softmax special_log_softmax cross_entropy
    cosine_similarity mse_loss l1_loss binary_cross_entropy_with_logits
    tan asin acos sinh cosh""".split()
)
if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"):
    IN_FP32_UNDER_AUTOCAST |= {"rms_norm"}

SETTINGS = frozenset(["_set_grad_enabled", "device", "finfo", "iinfo", "promote_types"])


def name_of(func: Any) -> str:
    """A custom operator, or another package's function, may have the name of one of torch's."""
    name: str = func.__name__
    module = getattr(func, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or module.startswith("torch._ops."):
        return name if module == "torch._ops.aten" else f"{module}.{name}"
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


class Tracer(Performer, TorchFunctionMode):
    def __init__(self, watch: Watch, shapes: Shapes, device: torch.device) -> None:
        TorchFunctionMode.__init__(self)
        habits = _e4m3_saturates, _clamp_is_flat_at_bounds
        super().__init__(watch, shapes, Recording(watch.numbers, torch, device, *habits))
        self.has_gradients = torch.is_grad_enabled() or "is_grad_enabled" not in watch.names

    def is_tensor(self, item: Any) -> bool:
        return isinstance(item, Tensor)

    def as_proxy(self, held: Any, memory: Memory | None = None) -> Any:
        return as_proxy(held, memory)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with torch.set_grad_enabled(self.has_gradients), noticing_functions(), self:
            return super().call(function, args, kwargs)

    def attributes_of(self, tensor: Any) -> dict[str, Any]:
        """With `_is_param`, a proxy counts as a Parameter."""
        own = {name: each for name, each in vars(tensor).items() if name in self.watch.wanted()}
        return own | {"_is_param": isinstance(tensor, torch.nn.Parameter)}

    def returned(self, item: Any) -> Any:
        if isinstance(item, Shape):
            return torch.Size([*item])
        return item if isinstance(item, torch.Size) else super().returned(item)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in SETTINGS and not any(isinstance(each, Tensor) for each in args):
            return func(*args, **kwargs or {})
        if name in _PROPERTIES and isinstance(held := self.proxy_of(args[0])._held, Value):
            return _PROPERTIES[name](held, *args[1:], **kwargs or {})
        self.recording.place = f"{name} at {users_line()}"
        try:
            if is_within_function():
                raise Refusal(
                    "it is within an autograd.Function, whose own backward would be lost; write "
                    "that with detach(), as in x + (x.round() - x).detach()"
                )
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
        return super().perform(func, name, args, kwargs)

    def autocast(self, name: str, operands: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        if name in IN_FP32_UNDER_AUTOCAST:
            self.recording.settings.add(torch.is_autocast_enabled)
            if torch.is_autocast_enabled() and options.get("dtype") is None:
                operands, options = mapped(_in_fp32, (operands, options))
        return operands, options

    def is_under_no_grad(self) -> bool:
        return self.has_gradients and not torch.is_grad_enabled()

    def detached_if_asked(self, item: Any) -> Any:
        if not self.is_under_no_grad():
            return item
        if isinstance(item, Later):
            return Later(mapped, (_detached, item))
        return apply("detach", item) if isinstance(item, Value) else item

    def later(self, func: Any, name: str, operands: Any, options: Any, in_place: bool) -> Later:
        return (
            Later(_on_a_copy, (func, *operands), options)
            if in_place
            else Later(func, operands, options)
        )


@cache
def _e4m3_saturates() -> bool:
    with torch.utils._python_dispatch._disable_current_modes():
        return bool(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isfinite())


@cache
def _clamp_is_flat_at_bounds() -> bool:
    """On a thread of its own, no mode or transform of torch's is on."""

    def slope() -> float:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return float(x.clamp(min=0).grad_fn(torch.ones_like(x)))  # type: ignore[misc, operator]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(slope).result() == 0


def _detached(item: Any) -> Any:
    return item.detach() if isinstance(item, Tensor) else item


def _on_a_copy(func: Any, first: Tensor, *others: Any, **options: Any) -> Any:
    return func(first.clone(), *others, **options)


def _in_fp32(item: Any) -> Any:
    is_narrow = isinstance(item, Value) and item.dtype in (torch.float16, torch.bfloat16)
    return cast(item, torch.float32) if is_narrow else item
