"""The `_ref` functions of the causal_conv1d and mamba_ssm packages.

They are plain PyTorch on any device. So they launch none of our kernels and have none of their
limits on sizes and types, and autograd differentiates them to any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._definitions import conv, scan
from fusejit._definitions.common import widened
from fusejit._errors import InvalidArgumentError
from fusejit.compat._arguments import check_given
from fusejit.compat._mamba import activation_of, write_into


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """causal_conv1d_fn in plain PyTorch, without `seq_idx`."""
    check_given("causal_conv1d_ref", x=x, weight=weight)
    batch, channels, _ = x.shape
    _check_shape("weight", weight, [channels, weight.shape[-1]])
    if initial_states is not None:
        _check_shape("initial_states", initial_states, [batch, channels, weight.shape[1] - 1])
    out, final_states = conv.causal_conv1d(
        x, weight, bias, None, initial_states, activation_of(activation), True
    )
    out, final_states = out.to(x.dtype), final_states.to(x.dtype, copy=True)
    if not return_final_states:
        return out
    if final_states_out is None:
        return out, final_states
    write_into("final_states_out", final_states_out, final_states)
    return out, final_states_out


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """causal_conv1d_update in plain PyTorch, without `conv_state_indices`."""
    check_given("causal_conv1d_update_ref", x=x, conv_state=conv_state, weight=weight)
    size = max(conv_state.shape[-1], weight.shape[-1] - 1)
    _check_shape("conv_state", conv_state, [*x.shape[:2], size])
    _check_shape("weight", weight, [x.shape[1], weight.shape[-1]])
    out, state = conv.advance(
        x, conv_state.clone(), weight, bias, cache_seqlens, activation_of(activation)
    )
    conv_state.copy_(state)
    return out.reshape(x.shape).to(x.dtype)


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """selective_scan_fn in plain PyTorch.

    A may be complex, and each state then stands for itself and its conjugate. A B or C that varies
    is still real, with each step's real and imaginary parts side by side.
    """
    check_given("selective_scan_ref", u=u, delta=delta, A=A, B=B, C=C)
    _check_shape("delta", delta, u.shape)
    for name, tensor in ("B", B), ("C", C):
        if tensor.dim() > 2:
            _check_shape(name, tensor, [*tensor.shape[:-1], u.shape[2] * (1 + A.is_complex())])
    B, C = (_complex(B), 2 * _complex(C)) if A.is_complex() else (B.real, C.real)
    out, last_state, _ = scan.selective_scan(
        u, delta, A, B, C, D, z, delta_bias, None, delta_softplus, False
    )
    return (out.to(u.dtype), last_state) if return_last_state else out.to(u.dtype)


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """selective_state_update in plain PyTorch, without `state_batch_indices`."""
    check_given("selective_state_update_ref", state=state, x=x, dt=dt, A=A, B=B, C=C)
    _check_shape("x", x, state.shape[:-1])
    _check_shape("dt", dt, x.shape)
    _check_shape("A", A, state.shape[1:])
    out, new_state = scan.advance(state.clone(), x, dt, A, B, C, D, z, dt_bias, dt_softplus, False)
    state.copy_(new_state)
    return out


def _complex(b_or_c: Tensor) -> Tensor:
    if b_or_c.dim() == 2:
        return b_or_c
    return torch.complex(widened(b_or_c[..., 0::2]), widened(b_or_c[..., 1::2]))


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise InvalidArgumentError(
            f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}"
        )
