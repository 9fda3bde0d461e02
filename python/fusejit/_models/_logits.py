"""An output projection that is joined to the loss, so that its result is never held whole."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusejit._definitions import fused as definitions
from fusejit._fuse.results import leaves_of, mapped
from fusejit._models._attempts import Attempt
from fusejit._models._children import Path, changes, has_hooks, redirected
from fusejit._models._reach import UnfitError, obstacle, warn_of_original
from fusejit._models._steps import CONSTANTS, Place, Step, as_function

CHUNK_BYTES = 512 << 20
"""Of logits at a time, and as many of their gradients."""

_SCALINGS = frozenset("mul div true_divide tanh float".split())
"""What models do to their logits on the way to the loss."""


class Logits(Tensor):
    """A projection's result that has not been computed. Any use but the loss computes it."""

    hidden: Tensor
    head: nn.Linear
    steps: list[Step]
    """What has been done to it since. The list starts with it, and with the labels."""

    @classmethod
    def of(cls, hidden: Tensor, head: nn.Linear, dtype: torch.dtype, steps: list[Step]) -> Logits:
        shape = *hidden.shape[:-1], head.out_features
        made: Logits = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)
        made.hidden, made.head, made.steps = hidden, head, steps
        return made

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("these logits have not been computed")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("size", "dim") or getattr(func, "__self__", None) in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first, *others = leaves_of((args, kwargs))
        if name in _SCALINGS and all(isinstance(each, CONSTANTS) for each in others):
            step = Step(func, (first.last(), *args[1:]), kwargs)
            dtype = torch.float32 if name == "float" else first.dtype
            return cls.of(first.hidden, first.head, dtype, [*first.steps, step])
        warn_of_original("the output projection", f"its result meets {name} before the loss")
        args, kwargs = mapped(lambda it: it.computed() if type(it) is cls else it, (args, kwargs))
        return func(*args, **kwargs)

    def last(self) -> Place:
        return Place(len(self.steps) + 1 if self.steps else 0)

    def computed(self) -> Any:
        whole = self.head(self.hidden)
        return as_function(self.steps)(whole, None) if self.steps else whole

    def summed_loss(self, labels: Tensor, ignore_index: int) -> Any:
        options = ignore_index, "sum", 0, 0, 0
        steps = [
            *self.steps,
            Step(definitions.cross_entropy, (self.last(), Place(1), *options), {}),
        ]
        key = tuple([each.key for each in steps])
        if key not in _losses:
            _losses[key] = Attempt(as_function(steps), "the loss")
        rows = self.hidden.reshape(-1, self.hidden.shape[-1])
        if len(rows) != len(labels):
            raise ValueError(f"there are {len(labels)} labels for {len(rows)} positions")
        tensors = rows, self.head.weight, self.head.bias
        return _ProjectedLoss.apply(*tensors, labels, _losses[key], torch.is_grad_enabled())  # type: ignore[no-untyped-call]


_DESCRIPTIONS = [vars(torch._C.TensorBase)[name] for name in "shape dtype device ndim".split()]
_losses: dict[Hashable, Attempt] = {}


def _product_type(x: Tensor) -> torch.dtype:
    kind = x.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else x.dtype


def _chunk_length(rows: int, row_bytes: int) -> int:
    """The fewest chunks that fit, as even as the products' tiles of 128 rows allow."""
    tiles, most = max(ceil(rows / 128), 1), max(CHUNK_BYTES // (128 * row_bytes), 1)
    return 128 * ceil(tiles / ceil(tiles / most))


class _ProjectedLoss(torch.autograd.Function):
    """Finds the gradients with the loss, so that no chunk of logits is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        loss_of: Callable[..., Tensor],
        has_gradients: bool,
    ) -> Tensor:
        dtype, inputs = _product_type(hidden), (hidden, weight, bias)
        x, matrix = hidden.detach().to(dtype), weight.detach().to(dtype)
        offset = None if bias is None else bias.detach().to(dtype)
        # Until the backward pass scales them, these sums are beyond fp16's range.
        make = torch.empty_like if len(x) else torch.zeros_like
        dx, dweight, dbias = ctx.gradients = [
            make(it, dtype=it.dtype if it.dtype is torch.bfloat16 else torch.float32)
            if it is not None and is_needed and has_gradients
            else None
            for it, is_needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        is_trained = any(each is not None for each in ctx.gradients)
        length = _chunk_length(len(x), len(matrix) * dtype.itemsize)
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(x), length):
            chunk = slice(start, start + length)
            logits = functional.linear(x[chunk], matrix, offset).requires_grad_(is_trained)
            with torch.enable_grad():
                loss = loss_of(logits, labels[chunk])
            total += loss.detach()
            if not is_trained:
                continue
            # Handing so little work to autograd's thread takes longer than doing it.
            with torch.autograd.set_multithreading_enabled(False):
                (dlogits,) = torch.autograd.grad(loss, logits)
            del logits, loss
            if dx is not None:
                dx[chunk] = dlogits @ matrix
            if dweight is not None and dweight.dtype is dtype:
                dweight.addmm_(dlogits.T, x[chunk], beta=1 if start else 0)
            elif dweight is not None:
                (dweight.add_ if start else dweight.copy_)(dlogits.T @ x[chunk])
            if dbias is not None:
                (dbias.add_ if start else dbias.copy_)(dlogits.sum(0, dtype=torch.float32))
            del dlogits
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> Any:
        if ctx.gradients is None:
            raise RuntimeError(
                "a loss without logits has one backward pass; patch with logits=True"
            )
        gradients, ctx.gradients = ctx.gradients, None
        # With no dimensions, the factor would first be rounded to the gradient's type.
        scaled = [None if each is None else each.mul_(dloss[None]) for each in gradients]
        return *scaled, None, None, None


def head_of(model: Any) -> str:
    """The name of the child that gives the logits."""
    head = model.get_output_embeddings()
    for name, child in model.named_children():
        if child is head and type(head) is nn.Linear:
            return str(name)
    raise UnfitError("its logits do not come straight from an nn.Linear, so it keeps them")


def _deferred(path: Path, head: nn.Linear, hidden: Tensor, /) -> Any:
    reason = obstacle([hidden, *head.parameters()])
    if type(head) is not nn.Linear or has_hooks(head) or "forward" in vars(head):
        reason = "it has hooks, or is no longer a plain nn.Linear"
    if reason is None and _product_type(hidden) is _product_type(head.weight):
        return Logits.of(hidden, head, _product_type(hidden), [])
    if reason:
        warn_of_original("the output projection", reason)
    return head(hidden)


def without_logits(forward: Callable[..., Any], name: str) -> Callable[..., Any]:
    signature = inspect.signature(forward)

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            warn_of_original("the output projection", "it is within torch.compile")
            return forward(self, *args, **kwargs)
        if signature.bind_partial(self, *args, **kwargs).arguments.get("labels") is None:
            return forward(self, *args, **kwargs)
        copy: Any = object.__new__(type(self))
        head = redirected(self._modules[name], _deferred, (name,))
        vars(copy).update(vars(self), _modules={**self._modules, name: head})
        result = forward(copy, *args, **kwargs)
        vars(self).update(changes(self, copy))
        if isinstance(result, tuple):
            return tuple([None if isinstance(each, Logits) else each for each in result])
        return type(result)(**{key: it for key, it in result.items() if key != "logits"})

    return wrapper
