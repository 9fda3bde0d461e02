"""Which of a patched layer's calls fusejit can serve. The rest run the original, and say so."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from fusejit._errors import Error

_PLAIN = frozenset({Tensor, nn.Parameter})
_MAX_RANK = 6
"""A kernel takes 8 dimensions, and a function may add some."""

_STAND_INS = frozenset({"FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor"})
"""torch's subclasses that pass any operator on, as if they were plain tensors."""

listeners: WeakKeyDictionary[nn.Module, Callable[[str], None]] = WeakKeyDictionary()
"""Each is told why a call of its module ran the original."""


class _Quiet(threading.local):
    is_on = False

    @contextmanager
    def on(self) -> Iterator[None]:
        before, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = before


quiet = _Quiet()
"""While it is on, the calls are fusejit's own."""


class UnfitError(Exception):
    """A module, or one call of it, has to run as it did. The message says why."""


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, (UnfitError, Error)) else f"tracing it gave {error!r}"


def obstacle(tensors: Iterable[Any]) -> str | None:
    """What keeps any kernel from these, if anything."""
    if _are_functorch_transforms_active():
        return "it is within a transform of torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode derivatives are on"
    for tensor in tensors:
        kind = type(tensor)
        # torch.compile may misjudge `kind is Parameter`.
        if kind not in _PLAIN and not _acts_as_plain(kind):
            return f"it was given a {kind.__name__}"
        if tensor.dtype is torch.float64:
            return "it was given torch.float64"
        if tensor.is_nested or tensor.layout is not torch.strided or tensor.dim() > _MAX_RANK:
            return f"it was given a nested or sparse tensor, or one of over {_MAX_RANK} dimensions"
    return None


def _acts_as_plain(kind: Any) -> bool:
    """A subclass that handles operators itself may not know ours, or may mean something else."""
    if kind.__name__ in _STAND_INS and kind.__module__.startswith("torch."):
        return True
    return issubclass(kind, Tensor) and not any(
        "__torch_function__" in base.__dict__ or "__torch_dispatch__" in base.__dict__
        for base in kind.__mro__
        if base not in nn.Parameter.__mro__
    )


def running_modules() -> Iterator[nn.Module]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(found := frame.f_locals.get("self"), nn.Module):
            yield found
        frame = frame.f_back


def warn_of_original(label: str, reason: str) -> None:
    if quiet.is_on:
        return
    warnings.warn(f"{label} runs without fusejit: {reason}", stacklevel=1)
    if not torch.compiler.is_compiling():
        module = next((each for each in running_modules() if each in listeners), None)
        if module is not None:
            listeners[module](f"a call ran the original: {reason}")


# torch.compile cannot trace a warning, so it calls this while it compiles. Its decorator for that
# would import Dynamo.
warn_of_original._dynamo_marked_constant = True  # type: ignore[attr-defined]
