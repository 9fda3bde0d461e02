"""Which of a patched layer's calls our ops can serve. The rest run transformers' own code."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.nn import Parameter

_PLAIN = frozenset({Tensor, Parameter})
_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})

_STAND_INS = frozenset({"FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor"})
"""torch's subclasses that pass any operator on, as if they were plain tensors."""


def obstacle(*tensors: Any) -> str | None:
    """What keeps our ops from these, if anything. None and options may follow the first."""
    if _are_functorch_transforms_active():
        return "a transform of torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode derivatives"
    for tensor in tensors:
        kind = type(tensor)
        if kind not in _PLAIN:  # torch.compile may misjudge `kind is Parameter`.
            if tensor is None or kind in (str, bool):
                continue
            if not _acts_as_plain(kind):
                return f"a {kind.__name__}"
        if tensor.dtype not in _DTYPES:
            return str(tensor.dtype)
    first = tensors[0]
    if first.is_nested:
        return "a nested tensor"
    if not (first.is_cuda or first.is_cpu or first.is_meta):
        return f"a tensor on {first.device.type}"
    return None


def _acts_as_plain(kind: Any) -> bool:
    """A subclass that handles operators itself may not know ours, or may mean something else."""
    if kind.__name__ in _STAND_INS and kind.__module__.startswith("torch."):
        return True
    return issubclass(kind, Tensor) and not any(
        "__torch_function__" in base.__dict__ or "__torch_dispatch__" in base.__dict__
        for base in kind.__mro__
        if base not in Parameter.__mro__
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_of_original(reason: str, label: str) -> None:
    """torch.compile cannot trace a warning, so it calls this while it compiles."""
    warnings.warn(f"with {reason}, {label} runs without fusejit", stacklevel=1)
