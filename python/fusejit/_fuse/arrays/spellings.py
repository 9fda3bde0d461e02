"""NumPy's, CuPy's and JAX's functions, each written in the table's operations.

Only those that are listed are traced, since a namesake of torch's may mean something else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from operator import index
from typing import Any

from fusejit._fuse.arrays.library import Dtype, as_dtype
from fusejit._fuse.shaping import sizes_in
from fusejit._fuse.values import Refusal, recording

Spellings = dict[str, Callable[..., Any]]


def tracer() -> Any:
    return recording().tracer


class _Table:
    """The operations on proxies by torch's names, and its dtypes. So it stands for torch itself."""

    def __getattr__(self, name: str) -> Any:
        if name in ("nn", "functional"):
            return self
        if name.startswith("_"):
            raise AttributeError(name)
        return Dtype[name] if name in Dtype.__members__ else partial(_do, name)


def _do(name: str, /, *operands: Any, **options: Any) -> Any:
    return tracer().do(name, *operands, **options)


table = _Table()


def _spelled(rows: Spellings) -> Spellings:
    return {name: row for names, row in rows.items() for name in names.split()}


def _elementwise(count: int, names: str) -> Spellings:
    """Each name may be followed by a colon and the table's. One more argument would be `out`."""

    def row(name: str) -> Callable[..., Any]:
        return (lambda x, /: _do(name, x)) if count == 1 else (lambda x, y, /: _do(name, x, y))

    return {each.partition(":")[0]: row(each.rpartition(":")[2]) for each in names.split()}


def _axes(axis: Any) -> Any:
    if axis in ((), []):
        raise Refusal("axis is empty; leave the reduction out")
    return axis


def _type(dtype: Any) -> Dtype | None:
    return None if dtype is None else as_dtype(dtype)


def _reduction(name: str) -> Callable[..., Any]:
    return lambda x, axis=None, *, keepdims=False: _do(name, x, _axes(axis), keepdims)


def _adding(name: str) -> Callable[..., Any]:
    return lambda x, axis=None, dtype=None, *, keepdims=False: _do(
        name, x, _axes(axis), keepdims, _type(dtype)
    )


def _spread(name: str) -> Callable[..., Any]:
    return lambda x, axis=None, *, ddof=0, correction=None, keepdims=False: _do(
        name, x, _axes(axis), keepdim=keepdims, correction=correction or ddof
    )


def _filled(fill: float) -> Callable[..., Any]:
    return lambda x, dtype=None: table.full_like(x, fill, dtype=_type(dtype))


def _split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    length = x.shape[axis]
    if not isinstance(indices_or_sections, int):
        ends = pairwise([None, *indices_or_sections, None])
        return [x[(slice(None),) * (axis % x.ndim) + (slice(*each),)] for each in ends]
    if indices_or_sections < 1 or length % indices_or_sections:
        raise Refusal(f"{length} cannot be split into {indices_or_sections} equal parts")
    return [*table.split(x, length // indices_or_sections, axis)]


def _transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    return table.permute(x, axes) if axes else x.T


def _softmax(name: str, usual_axis: int | None) -> Callable[..., Any]:
    return lambda x, axis=usual_axis: _do(name, x, axis)


def _clip(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    return table.clamp(x, a_min if min is None else min, a_max if max is None else max)


_OF_BOTH = _spelled(
    {
        "sum": _adding("sum"),
        "mean": _adding("mean"),
        "max": _reduction("amax"),
        "min": _reduction("amin"),
        "argmax": _reduction("argmax"),
        "argmin": lambda x, axis, *, keepdims=False: table.argmin(x, index(axis), keepdims),
        "any": lambda x, *given, **named: _reduction("any")(_do("bool", x), *given, **named),
        "all": lambda x, *given, **named: _reduction("all")(_do("bool", x), *given, **named),
        "var": _spread("var"),
        "std": _spread("std"),
        "clip": _clip,
        "round": lambda x, decimals=0: table.round(x, decimals=decimals),
        "astype": lambda x, dtype, *, copy=True: table.to(x, as_dtype(dtype), copy=copy),
        "copy": lambda x: table.clone(x),
        "ravel": lambda x: table.flatten(x),
        "squeeze": lambda x, axis=None: table.squeeze(x, dim=axis),
        "swapaxes": lambda x, axis1, axis2: table.transpose(x, axis1, axis2),
        "repeat": lambda x, repeats, axis=None: table.repeat_interleave(x, repeats, axis),
    }
)

METHODS = _OF_BOTH | {
    "reshape": lambda x, *shape: table.reshape(x, sizes_in(shape)),
    "transpose": lambda x, *axes: _transpose(x, sizes_in(axes)),
    "flatten": lambda x, start=0, /: table.flatten(x, start),
}

FUNCTIONS = (
    _OF_BOTH
    | _elementwise(
        1,
        """abs absolute fabs:abs negative:neg positive:clone reciprocal square sqrt exp exp2 expm1
        log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh arcsin:asin
        arccos:acos arctan:atan arcsinh:asinh arccosh:acosh arctanh:atanh floor ceil trunc
        rint:round isnan isinf isfinite logical_not invert:bitwise_not bitwise_not
        bitwise_invert:bitwise_not""",
    )
    | _elementwise(
        2,
        """add subtract:sub multiply:mul divide:div true_divide:div floor_divide remainder
        mod:remainder fmod power:pow pow maximum minimum equal:eq not_equal:ne less:lt less_equal:le
        greater:gt greater_equal:ge logical_and logical_or logical_xor bitwise_and bitwise_or
        bitwise_xor left_shift:__lshift__ right_shift:__rshift__ bitwise_left_shift
        bitwise_right_shift matmul dot:matmul""",
    )
    | _spelled(
        {
            "amax": _reduction("amax"),
            "amin": _reduction("amin"),
            "sign": lambda x, /: table.where(table.isnan(x), x, table.sign(x)),
            "where": lambda condition, x, y, /: table.where(_do("bool", condition), x, y),
            "nan_to_num": lambda x, *, nan=0.0, posinf=None, neginf=None: table.nan_to_num(
                x, nan, posinf, neginf
            ),
            "asarray": lambda x, dtype=None: table.as_tensor(x, _type(dtype)),
            "reshape": lambda x, shape: table.reshape(x, sizes_in([shape])),
            "transpose permute_dims": _transpose,
            "moveaxis": lambda x, source, destination: table.movedim(x, source, destination),
            "expand_dims": lambda x, axis: table.unsqueeze(x, axis),
            "broadcast_to": lambda x, shape: table.expand(x, sizes_in([shape])),
            "concatenate concat": lambda arrays, axis=0: table.cat(arrays, axis),
            "stack": lambda arrays, axis=0: table.stack(arrays, axis),
            "split": _split,
            "tile": lambda x, reps: table.tile(x, reps),
            "roll": lambda x, shift, axis=None: table.roll(x, shift, axis),
            "flip": lambda x, axis: table.flip(x, axis),
            "take_along_axis": lambda x, indices, axis: table.take_along_dim(x, indices, axis),
            "zeros_like empty_like": _filled(0),
            "ones_like": _filled(1),
            "full_like": lambda x, fill_value, dtype=None: table.full_like(
                x, fill_value, dtype=_type(dtype)
            ),
            "arange": lambda *bounds, dtype=None: table.arange(*bounds, dtype=_type(dtype)),
            "get_array_module": lambda *arrays: tracer().namespace(),
        }
    )
)

_NORMS: Spellings = {
    "norm": lambda x, ord=None, axis=None, keepdims=False: table.linalg_norm(x, ord, axis, keepdims)
}
_SPECIAL = _elementwise(1, "erf erfc expit:sigmoid") | {
    "logsumexp": _reduction("logsumexp"),
    "softmax": _softmax("softmax", None),
    "log_softmax": _softmax("log_softmax", None),
}
_ACTIVATIONS = _elementwise(1, "relu relu6 sigmoid silu swish:silu softplus log_sigmoid mish") | {
    "gelu": lambda x, approximate=True: table.gelu(x, "tanh" if approximate else "none"),
    "leaky_relu": lambda x, negative_slope=0.01: table.leaky_relu(x, negative_slope),
    "elu": lambda x, alpha=1.0: table.elu(x, alpha),
    "logsumexp": _reduction("logsumexp"),
    "softmax": _softmax("softmax", -1),
    "log_softmax": _softmax("log_softmax", -1),
}

MODULES: dict[str, Spellings] = {
    **dict.fromkeys(["numpy", "cupy", "jax.numpy"], FUNCTIONS),
    **dict.fromkeys(["numpy.linalg", "cupy.linalg", "jax.numpy.linalg"], _NORMS),
    **dict.fromkeys(["cupyx.scipy.special", "jax.scipy.special"], _SPECIAL),
    "cupyx": _elementwise(1, "rsqrt"),
    "jax.lax": _elementwise(1, "rsqrt erf erfc logistic:sigmoid stop_gradient:detach"),
    "jax.nn": _ACTIVATIONS,
}
