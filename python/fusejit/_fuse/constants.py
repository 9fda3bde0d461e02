"""torch's casts, and the tensors that it makes from nothing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Any

from fusejit._fuse.axes import Dim, static_dim
from fusejit._fuse.dimensions import cat, expand, narrow
from fusejit._fuse.operations import OPERATIONS, add_operations, operation
from fusejit._fuse.shaping import (
    new_dims,
    sizes_in,
    stack,
    unsqueeze,
)
from fusejit._fuse.values import (
    Refusal,
    Value,
    apply,
    as_value,
    cast,
    default_dtype,
    library,
    recording,
)
from fusejit._native import exprs

_TYPES = {
    "float": "float32",
    "half": "float16",
    "bfloat16": "bfloat16",
    "double": "float64",
    "bool": "bool",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}
CASTS = {*_TYPES, "to", "type", "type_as", "as_tensor"}


def _check_device(device: Any) -> None:
    if device is not None and library.device(device).type not in ("cuda", recording().device.type):
        raise Refusal(f"a fused function stays on its GPU; move to {device} after the call")


@operation("to type type_as")
def _to(x: Value, *given: Any, **named: Any) -> Value:
    dtype = x.dtype
    for name, each in [*[("", its) for its in given], *named.items()]:
        if isinstance(each, (Value, library.dtype)):
            dtype = each.dtype if isinstance(each, Value) else each
        elif name == "device" or isinstance(each, (str, library.device)):
            _check_device(each)
    return cast(x, dtype)


for _name, _dtype in _TYPES.items():
    OPERATIONS[_name] = lambda x, memory_format=None, dtype=_dtype: cast(x, getattr(library, dtype))


def _full(dims: Sequence[Dim], fill: Any, dtype: Any = None, device: Any = None, **_: Any) -> Value:
    _check_device(device)
    value = as_value(fill)
    return expand(
        cast(value, dtype or (default_dtype() if value.dtype.is_floating_point else value.dtype)),
        dims,
    )


@operation("tensor scalar_tensor")
def _tensor(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Value:
    if isinstance(data, Value):
        return apply("detach", cast(data, dtype or data.dtype))
    if not isinstance(data, (list, tuple)):
        return _full((), data, dtype)
    return stack([_tensor(each, dtype) for each in data])


@operation("as_tensor")
def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Value:
    return _to(data, dtype, device=device) if isinstance(data, Value) else _tensor(data, dtype)


@operation("arange")
def _arange(*given: Any, dtype: Any = None, device: Any = None, **named: Any) -> Value:
    _check_device(device)
    order = ["end"] if len(given) == 1 and "end" not in named else ["start", "end", "step"]
    bounds: dict[str, Any] = {
        "start": 0,
        "step": 1,
        **dict(zip(order, given, strict=False)),
        **named,
    }
    start, end, step = bounds["start"], bounds["end"], bounds["step"]
    if not all(isinstance(each, (int, float)) for each in (start, end, step)):
        start, end, step = float(start), float(end), float(step)
    count = ceil((end - start) / step)
    columns = Value(new_dims([count]), library.int64, (), lambda: exprs["columns"](count))
    is_real = any(isinstance(each, float) for each in (start, end, step))
    return cast(columns * step + start, dtype or (default_dtype() if is_real else library.int64))


def _constant(fill: float, *given: Any, size: Any = None, **named: Any) -> Value:
    return _full(new_dims(sizes_in(given if size is None else [size])), fill, **named)


for _name, _fill in {"zeros": 0.0, "empty": 0.0, "ones": 1.0}.items():
    OPERATIONS[_name] = partial(_constant, _fill)
    OPERATIONS[f"new_{_name}"] = lambda x, *given, fill=_fill, dtype=None, **named: _constant(
        fill, *given, dtype=dtype or x.dtype, **named
    )
    OPERATIONS[f"{_name}_like"] = lambda x, fill=_fill, dtype=None, **named: _full(
        x.dims, fill, dtype or x.dtype, **named
    )


@operation("pad")
def _pad(x: Value, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
    if mode != "constant":
        raise Refusal("only padding with a constant is supported")
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        at = len(x.dims) - 1 - back
        x = narrow(x, at, slice(-before if before < 0 else None, after if after < 0 else None))
        fill = [
            _full([*x.dims[:at], static_dim(n), *x.dims[at + 1 :]], value or 0, x.dtype)
            if n > 0
            else None
            for n in (before, after)
        ]
        x = cat([each for each in (fill[0], x, fill[1]) if each], at) if any(fill) else x
    return x


add_operations(
    {
        "full": lambda size, fill_value, **named: _constant(fill_value, size, **named),
        "new_full": lambda x, size, fill_value, dtype=None, **named: _constant(
            fill_value, size, dtype=dtype or x.dtype, **named
        ),
        "full_like": lambda x, fill_value, dtype=None, **named: _full(
            x.dims, fill_value, dtype or x.dtype, **named
        ),
        "new_tensor": lambda x, data, dtype=None, **_: _tensor(data, dtype or x.dtype),
        "fill": lambda x, value: _full(x.dims, value, x.dtype),
        "zero": lambda x: _full(x.dims, 0, x.dtype),
        "copy": lambda x, src, non_blocking=False: expand(cast(src, x.dtype), x.dims),
        "one_hot": lambda x, num_classes: cast(
            unsqueeze(x, -1).eq(_arange(num_classes)), library.int64
        ),
    }
)
