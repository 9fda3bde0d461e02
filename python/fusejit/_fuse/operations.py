"""The table of torch's operations, by the names of its functions; and the elementwise ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fusejit._fuse.dimensions import regrouped
from fusejit._fuse.values import (
    Refusal,
    Value,
    apply,
    as_value,
    cast,
    elementwise,
    library,
    recording,
)
from fusejit._native import exprs

Operation = Callable[..., Any]
Function = TypeVar("Function", bound=Operation)

OPERATIONS: dict[str, Operation] = {}
"""Each takes the arguments of its namesakes in torch, Tensor and torch.nn.functional."""


def operation(names: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        OPERATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return add


def add_operations(table: dict[str, Operation]) -> None:
    for names, function in table.items():
        operation(names)(function)


def _native(name: str) -> Operation:
    return partial(elementwise, exprs[name])


for _name in """abs sign square sqrt rsqrt exp expm1 log log1p sin cos tanh erf erfc sigmoid floor
    ceil trunc relu silu tan asin acos atan sinh cosh asinh acosh atanh""".split():
    OPERATIONS[_name] = _native(_name)

where, power = partial(apply, "where"), _native("pow")
exp, log, tanh, sigmoid, absolute = (
    OPERATIONS[each] for each in ("exp", "log", "tanh", "sigmoid", "abs")
)


def as_flag(x: Any) -> Value:
    return cast(x, library.bool)


def _scaled(x: Any, factor: Any) -> Any:
    return x if type(factor) is int and factor == 1 else as_value(x) * factor


def _for(x: Value, number: Any) -> Any:
    """Some operations take a number in a tensor's own type, rather than promote the two."""
    return number if x.dtype.is_floating_point else cast(number, x.dtype)


@operation("div divide true_divide __truediv__ __itruediv__")
def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return elementwise(exprs["divide"], x, other)
    if rounding_mode == "floor":
        return elementwise(exprs["floor_divide"], x, other)
    return apply("detach", elementwise(exprs["trunc"], apply("divide", x, other)))


@operation("detach data")
def _detach(x: Value) -> Value:
    result = apply("detach", x)
    result.is_detached = True
    return result


@operation("clamp clip")
def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    """Newer versions of torch give no slope at a number, and half of it at a tensor."""
    if x.is_detached or not recording().clamp_is_flat_at_bounds():
        return clamp(x, min, max)
    if isinstance(min, Value) or isinstance(max, Value):
        raised = x if min is None else apply("maximum", x, min)
        return raised if max is None else apply("minimum", raised, max)
    result = clamp(x, min, max)
    bound = result.bound
    for pair in (min, x), (x, max):
        if result.dtype.is_floating_point and all(each is not None for each in pair):
            result = where(apply("less", *pair), result, apply("detach", result))
    result.bound = bound
    return result


def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    """It has its whole slope at its bounds."""
    raised = x if min is None else apply("at_least", x, min)
    result = regrouped(raised, raised.dims) if max is None else apply("at_most", raised, max)
    if isinstance(min, (int, float)) and isinstance(max, (int, float)):
        result.bound = abs(min) if abs(min) > abs(max) else abs(max)
    return result


@operation("hardtanh")
def _hardtanh(x: Value, min_val: Any = -1.0, max_val: Any = 1.0) -> Value:
    """Unlike clamp, it has no slope at its bounds."""
    low, high = _for(x, min_val), _for(x, max_val)
    return where(x <= low, low, where(x >= high, high, x))


@operation("threshold _threshold")
def _threshold(x: Value, threshold: Any, value: Any) -> Value:
    return where(x <= _for(x, threshold), _for(x, value), x)


@operation("addcmul")
def _addcmul(x: Value, tensor1: Value, tensor2: Value, value: Any = 1) -> Value:
    scaled: Value = _scaled(tensor1, _for(x + tensor1 * tensor2, value))
    return x + scaled * tensor2


@operation("gelu")
def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise Refusal(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return elementwise(exprs["gelu" if approximate == "none" else "gelu_tanh"], x)


@operation("softplus")
def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    scaled = x * beta
    smooth = elementwise(exprs["softplus"], scaled) / beta
    # From 20 on, the two are equal in fp32.
    return smooth if float(threshold) >= 20 and beta == 1 else where(scaled > threshold, x, smooth)


def _elu(x: Value, alpha: Any = 1.0, scale: Any = 1) -> Value:
    return where(x > 0, x, OPERATIONS["expm1"](clamp(x, max=0) / scale) * alpha)


@operation("nan_to_num")
def _nan_to_num(x: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return regrouped(x, x.dims)
    most = library.finfo(x.dtype).max
    finite = where(x.eq(-math.inf), -most if neginf is None else neginf, x)
    finite = where(x.eq(math.inf), most if posinf is None else posinf, finite)
    return where(x.ne(x), 0.0 if nan is None else nan, finite)


@operation("round")
def _round(x: Value, *, decimals: int = 0) -> Value:
    if decimals == 0:
        return elementwise(exprs["round"], x)
    return apply("divide", elementwise(exprs["round"], x * 10.0**decimals), 10.0**decimals)


@operation("prelu")
def _prelu(x: Value, weight: Value) -> Value:
    """Its slopes are along dimension 1."""
    slopes = regrouped(weight, [sum(weight.dims, ()), *[()] * (len(x.dims) - 2)])
    return where(x > 0, x, x * slopes)


@operation("dropout")
def _dropout(x: Value, p: Any = 0.5, training: bool = True, train: bool = True) -> Value:
    if training and train and p:
        raise Refusal("a fused function has no random numbers; pass a mask as an argument")
    return x


add_operations(
    {
        "add": lambda x, other, alpha=1: as_value(x) + _scaled(other, alpha),
        "sub subtract": lambda x, other, alpha=1: as_value(x) - _scaled(other, alpha),
        "rsub __rsub__": lambda x, other, alpha=1: as_value(other) - _scaled(x, alpha),
        "mul multiply": lambda x, other: as_value(x) * other,
        "__rdiv__ __rtruediv__": lambda x, other: as_value(other) / x,
        "floor_divide __floordiv__": lambda x, other: _divide(x, other, rounding_mode="floor"),
        "__rfloordiv__": lambda x, other: _divide(other, x, rounding_mode="floor"),
        "remainder __mod__": lambda x, other: elementwise(exprs["remainder"], x, other),
        "__rmod__": lambda x, other: elementwise(exprs["remainder"], other, x),
        "fmod": lambda x, other: apply("fmod", x, other),
        "pow __pow__": lambda x, exponent: power(x, exponent),
        "__rpow__": lambda x, other: power(other, x),
        "neg negative": lambda x: -as_value(x),
        "positive": lambda x: x,
        "absolute": absolute,
        "sgn": OPERATIONS["sign"],
        "fix": OPERATIONS["trunc"],
        "frac": lambda x: x - OPERATIONS["trunc"](x),
        "reciprocal": lambda x: 1.0 / as_value(x),
        "exp2 special_exp2": lambda x: power(2.0, x),
        "log2": lambda x: apply("divide", log(x), math.log(2)),
        "log10": lambda x: apply("divide", log(x), math.log(10)),
        "special_expit": sigmoid,
        "special_erf": OPERATIONS["erf"],
        "addcdiv": lambda x, tensor1, tensor2, value=1: x + _scaled(tensor1 / tensor2, value),
        "lerp": lambda x, end, weight: where(
            absolute(weight) < 0.5, x + (end - x) * weight, end - (end - x) * (1 - as_value(weight))
        ),
        "maximum": lambda x, other: apply("maximum", x, other),
        "minimum": lambda x, other: apply("minimum", x, other),
        "clamp_min": lambda x, min: _clamp(x, min),
        "clamp_max": lambda x, max: _clamp(x, max=max),
        "where": lambda condition, input, other: where(condition, input, other),
        "masked_fill": lambda x, mask, value: cast(where(mask, value, x), x.dtype, rounds=False),
        "lt less": lambda x, other: as_value(x) < other,
        "le less_equal": lambda x, other: as_value(x) <= other,
        "gt greater": lambda x, other: as_value(x) > other,
        "ge greater_equal": lambda x, other: as_value(x) >= other,
        "eq __eq__": lambda x, other: as_value(x).eq(other),
        "ne not_equal": lambda x, other: as_value(x).ne(other),
        "isnan": lambda x: x.ne(x),
        "isinf": lambda x: absolute(x).eq(math.inf),
        "isposinf": lambda x: x.eq(math.inf),
        "isneginf": lambda x: x.eq(-math.inf),
        "isfinite": lambda x: absolute(x) < math.inf,
        "bitwise_and __and__ __rand__": lambda x, other: apply("and", x, other),
        "bitwise_or __or__ __ror__": lambda x, other: apply("or", x, other),
        "bitwise_xor __xor__ __rxor__": lambda x, other: apply("xor", x, other),
        "bitwise_not __invert__": lambda x: apply(
            "xor", x, True if x.dtype is library.bool else -1
        ),
        "bitwise_left_shift __lshift__": lambda x, other: apply("shift_left", x, other),
        "bitwise_right_shift __rshift__": lambda x, other: apply("shift_right", x, other),
        "logical_and": lambda x, other: as_flag(x) & as_flag(other),
        "logical_or": lambda x, other: as_flag(x) | as_flag(other),
        "logical_xor": lambda x, other: apply("xor", as_flag(x), as_flag(other)),
        "logical_not": lambda x: as_flag(x).eq(False),
        "relu6": lambda x: _hardtanh(x, 0.0, 6.0),
        "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
        "elu": lambda x, alpha=1.0: _elu(x, alpha),
        "celu": lambda x, alpha=1.0: _elu(x, alpha, alpha),
        "selu": lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805,
        "mish": lambda x: x * tanh(_softplus(x)),
        "hardsigmoid": lambda x: _hardtanh(x + 3, 0.0, 6.0) / 6,
        "hardswish": lambda x: x * _hardtanh(x + 3, 0.0, 6.0) / 6,
        "softsign": lambda x: x / (1 + absolute(x)),
        "tanhshrink": lambda x: x - tanh(x),
        "log_sigmoid": lambda x: -_softplus(-x),
        "hardshrink": lambda x, lambd=0.5: where(absolute(x) <= lambd, 0.0, x),
        "softshrink": lambda x, lambd=0.5: x - clamp(x, -as_value(lambd), lambd),
    }
)
