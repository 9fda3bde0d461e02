"""Refusing the calls that torch, or one of its tracers or transforms, would silently get wrong."""

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from fusejit import _native
from fusejit._errors import InvalidArgumentError

_PLAIN = torch.Tensor, torch.nn.Parameter


def check_no_tangents(name: str, arguments: Sequence[object]) -> None:
    """Torch gives an operator without a forward-mode formula a tangent of zero."""
    if forward_ad._current_level < 0:
        return
    for value in arguments:
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise InvalidArgumentError(f"{name} has no forward-mode derivative")


def check_launch(name: str, arguments: Sequence[object]) -> None:
    """Other modes, such as a counter of FLOPs, lose nothing but the sight of the launch."""
    check_no_tangents(name, arguments)
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    pre_dispatch = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    if proxy_mode is not None or pre_dispatch or getattr(torch._C, "_is_tracing", bool)():
        raise InvalidArgumentError(
            f"{name}: a trace would leave this launch out; wrap it in a fusejit.KernelOp or in "
            "torch.library.custom_op"
        )


def check_option(name: str, option: str, value: object) -> None:
    """Torch would take a tensor's value, which waits for the GPU and loses its gradient."""
    if isinstance(value, torch.Tensor):
        raise TypeError(
            f"{name}: {option} is a tensor; it must be a Python value, since an option gets no "
            "gradient"
        )


def as_flag(name: str, option: str, value: object) -> bool:
    """bool(), of anything but a tensor."""
    if value is True or value is False:
        return value
    check_option(name, option, value)
    return bool(value)


def needs_gradient(*values: object) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return True
    return False


def is_unseen(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether no tracer, transform or subclass has to see an op on these."""
    for each in tensors:
        if type(each) not in _PLAIN or each.is_meta:
            return False
    return not (_native.is_watched() or torch._C._are_functorch_transforms_active())
