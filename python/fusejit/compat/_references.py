"""The `_ref` functions of the causal_conv1d and mamba_ssm packages.

They are plain PyTorch on any device. So they launch none of our kernels and have none of their
limits on sizes and types, and autograd differentiates them to any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit.compat._mamba import _activation, write_into
from fusejit.library._conv import Taps
from fusejit.library._op import widened
from fusejit.library._recurrence import Recurrence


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
    batch, channels, length = x.shape
    _check_shape("weight", weight, [channels, weight.shape[-1]])
    if initial_states is not None:
        _check_shape("initial_states", initial_states, [batch, channels, weight.shape[1] - 1])
        initial_states = widened(initial_states)
    taps = Taps(widened(x), weight, None, initial_states)
    out = taps.filtered(bias, _activation(activation))[0].to(x.dtype)
    if not return_final_states:
        return out
    final_states = taps.samples[..., length:].to(x.dtype, copy=True)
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
    samples = x if x.dim() == 3 else x[..., None]
    size, length = conv_state.shape[-1], samples.shape[2]
    _check_shape("conv_state", conv_state, [*x.shape[:2], max(size, weight.shape[-1] - 1)])
    # Where the state holds its samples, oldest first, before this step and after it.
    before = after = torch.arange(size, device=x.device).expand(conv_state.shape)
    if cache_seqlens is not None:
        before = (before + cache_seqlens[:, None, None]) % size
        after = (before + length) % size
    old = widened(conv_state.clone()).gather(2, before)
    history = old[..., size - weight.shape[1] + 1 :]
    out: Tensor = causal_conv1d_ref(samples, weight, bias, history, activation=activation)
    new = torch.cat([old, widened(samples)], 2)[..., length:]
    conv_state.copy_(new.scatter(2, after, new))
    return out.reshape(x.shape)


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
    _check_shape("delta", delta, u.shape)
    for name, tensor in ("B", B), ("C", C):
        if tensor.dim() > 2:
            _check_shape(name, tensor, [*tensor.shape[:-1], u.shape[2] * (1 + A.is_complex())])
    scan = Recurrence(
        u, delta, A.real, B.real, C.real, D, z, delta_bias, None, delta_softplus, False
    )
    if A.is_complex():
        scan.A, scan.B, scan.C = A, _complex(B), 2 * _complex(C)
    out, last_state = _run(scan)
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
    _check_shape("x", x, state.shape[:-1])
    _check_shape("dt", dt, x.shape)
    _check_shape("A", A, state.shape[1:])
    u, delta, z = (None if each is None else each.flatten(1)[..., None] for each in (x, dt, z))
    D, dt_bias = (None if each is None else each.flatten() for each in (D, dt_bias))
    step = Recurrence(
        u, delta, A.flatten(0, -2), B[..., None], C[..., None], D, z, dt_bias,
        state.flatten(1, -2).clone(), dt_softplus, False,
    )  # fmt: skip
    out, last_state = _run(step)
    state.copy_(last_state.reshape(state.shape))
    return out.reshape(x.shape).to(x.dtype)


def _run(scan: Recurrence) -> tuple[Tensor, Tensor]:
    """The output and the last state. It writes nothing in place, which would slow autograd."""
    h, outputs = scan.initial, [scan.u[..., :0]]
    for t in range(scan.length):
        h = scan.advance(h, t)
        outputs.append((scan.at(scan.C, t) * h).real.sum(2, keepdim=True))
    return (torch.cat(outputs, 2) + scan.D * scan.u) * scan.gate, h


def _complex(b_or_c: Tensor) -> Tensor:
    if b_or_c.dim() == 2:
        return b_or_c
    return torch.complex(widened(b_or_c[..., 0::2]), widened(b_or_c[..., 1::2]))


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise InvalidArgumentError(
            f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}"
        )
