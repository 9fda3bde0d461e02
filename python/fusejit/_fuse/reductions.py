"""torch's reductions over a row, and its norms and losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusejit._fuse.dimensions import along, expand, permute, regrouped
from fusejit._fuse.operations import (
    OPERATIONS,
    Operation,
    absolute,
    add_operations,
    as_flag,
    clamp,
    operation,
    where,
)
from fusejit._fuse.results import Later, total
from fusejit._fuse.values import (
    Dtype,
    Refusal,
    Value,
    apply,
    as_value,
    broadcast,
    cast,
    library,
    place_of,
)
from fusejit._native import Expr, exprs

Dims = int | Sequence[int] | None


def _places(x: Value, dim: Dims) -> list[int]:
    """None, and an empty list, stand for all."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.dims))
    return sorted({place_of(x, each) for each in dims})


def _over(function: Callable[..., Expr], x: Value, dim: Dims, keepdim: bool = False) -> Value:
    """Reduces with `function(row, dim)`."""
    places = _places(x, dim)
    if not x.dims:
        return _over(function, regrouped(x, [()]), 0)
    others = [i for i in range(len(x.dims)) if i not in places]
    before = [i for i in others if i < places[-1]]
    moved = permute(x, [*before, *places, *others[len(before) :]])
    at, end = len(before), len(before) + len(places)
    merged = regrouped(moved, [*moved.dims[:at], sum(moved.dims[at:end], ()), *moved.dims[end:]])
    result = along(lambda row: function(row, 1), at, merged, length=1)
    return regrouped(
        result,
        [() if i in places else its for i, its in enumerate(x.dims) if keepdim or i not in places],
    )


def _typed(x: Value, dtype: Dtype) -> Value:
    return x if dtype is None else cast(x, dtype)


def _add_up(
    name: str, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value | Later:
    x = _typed(x, dtype)
    if not keepdim and len(_places(x, dim)) == len(x.dims) and (later := total(name, x)):
        return later if dtype is None else Later(library.Tensor.to, (later, dtype))
    result = _over(exprs[name], x, dim, keepdim)
    return result if dtype in (None, result.dtype) else cast(result, dtype)


add_up, mean = partial(_add_up, "sum"), partial(_add_up, "mean")


@operation("var")
def _variance(
    x: Value,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Value:
    if type(dim) is bool:
        return _variance(x, None, bool(dim))
    correction = float(unbiased if correction is None else correction)
    return _over(lambda row, at: exprs["var"](row, correction, at), x, dim, keepdim)


@operation("std")
def _deviation(*arguments: Any, **options: Any) -> Value:
    """Torch's gradient at zero is zero."""
    variance = _variance(*arguments, **options)
    return where(variance.eq(0), 0.0, OPERATIONS["sqrt"](where(variance.eq(0), 1.0, variance)))


def _with_mean(
    spread: Operation,
    x: Value,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    **options: Any,
) -> Any:
    return spread(x, dim, unbiased, keepdim, **options), _over(exprs["mean"], x, dim, keepdim)


@operation("linalg_vector_norm")
def _vector_norm(
    x: Value, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if isinstance(ord, str):
        raise Refusal(f"{ord!r} is a norm of matrices; give a number")
    order = float(ord)
    return _over(lambda row, at: exprs["norm"](row, order, at), _typed(x, dtype), dim, keepdim)


@operation("norm")
def _norm(
    x: Value, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    return _vector_norm(x, 2 if p is None or p == "fro" else p, dim, keepdim, dtype)


@operation("linalg_norm")
def _linalg_norm(
    x: Value, ord: Any = None, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if ord not in (None, "fro") and len(_places(x, dim)) > 1:
        raise Refusal("that is a norm of matrices; use torch.linalg.vector_norm")
    return _norm(x, ord, dim, keepdim, dtype)


@operation("argmax")
def _argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _over(exprs["argmax"], x, dim, keepdim)


def _extreme(
    name: str, x: Value, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    if isinstance(dim, Value) or other is not None:
        return apply(f"{name}imum", x, dim if other is None else other)
    if dim is None:
        return _over(exprs[f"a{name}"], x, None)
    if not x.dtype.is_floating_point:
        flipped = x if name == "max" else apply("xor", cast(x, library.int64), -1)
        values = _over(exprs[f"a{name}"], x, dim, keepdim)
    else:
        flipped = x if name == "max" else -x
        values = _over(exprs["first_maximum"], flipped, dim, keepdim)
        values = values if name == "max" else -values
    return getattr(library.return_types, name)((values, _argmax(flipped, dim, keepdim)))


def _quantified(name: str, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Here an empty list stands for no dimension. As in torch, bytes stay bytes."""
    flags = as_flag(x) if dim in ((), []) else _over(exprs[name], as_flag(x), dim, keepdim)
    return cast(flags, x.dtype) if x.dtype is library.uint8 else flags


def _softmax(
    name: str, x: Value, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0
) -> Value:
    if dim is None:
        raise Refusal("say which dimension, with dim=")
    return along(lambda row: exprs[name](row, 1), place_of(x, dim), _typed(x, dtype))


def _turned(row: Expr) -> Expr:
    """[outer, size, 1] with its size last."""
    return exprs["transpose"](row, 1, 2)


def _normalised(
    name: str, x: Value, shape: Sequence[int], eps: Any, weight: Any, bias: Any
) -> Value:
    at = len(x.dims) - len(shape)
    if x.shape[at:] != [*shape] or any(each and each.shape != [*shape] for each in (weight, bias)):
        raise Refusal(
            f"normalized_shape is {[*shape]}, which x of {x.shape}, or its weight, does not have"
        )
    rows = regrouped(x, [*x.dims[:at], sum(x.dims[at:], ())])
    y = along(lambda row, its: exprs[name](_turned(row), its), at, rows, extra=as_value(eps))
    y = regrouped(y, x.dims)
    y = y if weight is None else y * weight
    return cast(y if bias is None else y + bias, x.dtype, rounds=False)


@operation("layer_norm")
def _layer_norm(
    x: Value,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return _normalised("layer_norm", x, normalized_shape, eps, weight, bias)


@operation("rms_norm")
def _rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    eps = library.finfo(library.float32).eps if eps is None else eps
    return _normalised("rms_norm", x, normalized_shape, eps, weight, None)


@operation("cross_entropy")
def _cross_entropy(
    x: Value,
    target: Value,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Value | Later:
    if weight is not None or size_average is not None or reduce is not None:
        raise Refusal("weight, size_average and reduce are not supported; scale the rows' losses")
    if len(x.dims) > 2 or reduction not in ("none", "sum", "mean"):
        raise Refusal("it takes logits of [rows, classes], and a reduction of none, sum or mean")
    if target.dtype.is_floating_point:
        target = target * (1 - as_value(label_smoothing)) + as_value(label_smoothing) / x.shape[-1]
        losses = -_over(exprs["sum"], _softmax("log_softmax", x, -1) * target, -1)
        return losses if reduction == "none" else _add_up(reduction, losses)
    smoothing = as_value(label_smoothing if label_smoothing else 0.0)
    labels = regrouped(target, [*target.dims, ()])
    smooths = bool(label_smoothing)

    def loss(row: Expr, label: Expr, its: Expr) -> Expr:
        return exprs["cross_entropy"](
            _turned(row), _turned(label), ignore_index, its if smooths else None
        )

    losses = along(loss, len(x.dims) - 1, x, labels, length=1, extra=smoothing)
    losses = regrouped(losses, losses.dims[:-1])
    if reduction == "none" or not losses.dims:
        return losses
    summed = total("sum", cast(losses, library.float32))
    counted = total("sum", cast(target.ne(ignore_index), library.float32))
    result = summed if reduction == "sum" else Later(library.div, (summed, counted))
    return Later(library.Tensor.to, (result, losses.dtype))


@operation("cosine_similarity")
def _cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: Any = 1e-8) -> Value:
    def length(x: Value) -> Value:
        """As in torch, eps bounds it but leaves its gradient alone."""
        norm = _vector_norm(expand(x, broadcast(x1.dims, x2.dims)), 2, dim)
        return norm + apply("detach", clamp(eps - norm, 0))

    return _over(exprs["sum"], x1 * x2, dim) / (length(x1) * length(x2))


def _loss(
    function: Operation,
    x: Value,
    target: Value,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Any:
    if weight is not None or size_average is not None or reduce is not None:
        raise Refusal("weight, size_average and reduce are not supported; scale the losses")
    losses = function(x, target)
    return losses if reduction == "none" else _add_up(reduction, losses)


@operation("binary_cross_entropy_with_logits")
def _binary_cross_entropy(x: Value, target: Value, pos_weight: Any = None, **options: Any) -> Any:
    def losses(x: Value, target: Value) -> Value:
        surprise = OPERATIONS["softplus"](-x)
        if pos_weight is not None:
            surprise = surprise * ((pos_weight - 1) * target + 1)
        return cast((1 - target) * x + surprise, target.dtype, rounds=False)

    return _loss(losses, x, target, **options)


add_operations(
    {
        "sum": add_up,
        "mean": mean,
        "amax": lambda x, dim=None, keepdim=False: _over(exprs["amax"], x, dim, keepdim),
        "amin": lambda x, dim=None, keepdim=False: _over(exprs["amin"], x, dim, keepdim),
        "logsumexp special_logsumexp": lambda x, dim, keepdim=False: _over(
            exprs["logsumexp"], x, dim, keepdim
        ),
        "any": partial(_quantified, "amax"),
        "all": partial(_quantified, "amin"),
        "max": partial(_extreme, "max"),
        "min": partial(_extreme, "min"),
        "argmin": lambda x, dim, keepdim=False: _extreme("min", x, dim, keepdim).indices,
        "var_mean": partial(_with_mean, _variance),
        "std_mean": partial(_with_mean, _deviation),
        "softmax special_softmax": partial(_softmax, "softmax"),
        "softmin": lambda x, *given, **named: _softmax("softmax", -x, *given, **named),
        "log_softmax special_log_softmax": partial(_softmax, "log_softmax"),
        "normalize": lambda x, p=2.0, dim=1, eps=1e-12: (
            x / clamp(_vector_norm(x, p, dim, True), eps)
        ),
        "mse_loss": partial(_loss, lambda x, target: OPERATIONS["square"](x - target)),
        "l1_loss": partial(_loss, lambda x, target: absolute(x - target)),
    }
)
