"""The functions of the causal_conv1d and mamba_ssm packages."""

from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._ops import conv, scan
from fusejit._runtime.watchers import as_flag, needs_gradient
from fusejit.compat._arguments import check_given
from fusejit.library._writes import assign_operator


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """fusejit.causal_conv1d. Final states that are returned also go into `final_states_out`."""
    result = conv.causal_conv1d(
        x,
        weight,
        bias,
        activation=activation_of(activation),
        seq_idx=seq_idx,
        initial_states=initial_states,
        return_final_states=as_flag("causal_conv1d_fn", "return_final_states", return_final_states),
    )
    if not return_final_states or final_states_out is None:
        return result
    out, final_states = result
    write_into("final_states_out", final_states_out, final_states.detach())
    # The buffer takes no history, or it would tie each training step to the one before.
    return out, final_states if final_states.requires_grad else final_states_out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """fusejit.causal_conv1d_update, whose result is detached."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return causal_conv1d_update(
                x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
            )
    return conv.causal_conv1d_update(
        x,
        conv_state,
        weight,
        bias,
        activation=activation_of(activation),
        cache_seqlens=cache_seqlens,
        conv_state_indices=conv_state_indices,
    )


def selective_scan_fn(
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
    """fusejit.selective_scan."""
    return scan.selective_scan(
        u, delta, A, B, C, D, z, delta_bias,
        delta_softplus=as_flag("selective_scan_fn", "delta_softplus", delta_softplus),
        return_last_state=as_flag("selective_scan_fn", "return_last_state", return_last_state),
    )  # fmt: skip


def selective_state_update(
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
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """fusejit.selective_state_update, on any mix of types. The result is detached."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return selective_state_update(
                state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices
            )
    if x is None or dt is None or B is None or C is None:
        check_given("selective_state_update", x=x, dt=dt, B=B, C=C)
    dtype = x.dtype
    if dt.dtype != dtype or (z is not None and z.dtype != dtype):
        x, dt, z = x.float(), dt.float(), None if z is None else z.float()
    if B.dtype != C.dtype:
        B, C = B.float(), C.float()
    if state_batch_indices is not None and state_batch_indices.dtype == torch.int64:
        state_batch_indices = state_batch_indices.clamp(-1, 2**31 - 1).int()
    out = scan.selective_state_update(
        state, x, dt, A, B, C, D, z, dt_bias,
        dt_softplus=as_flag("selective_state_update", "dt_softplus", dt_softplus),
        state_batch_indices=state_batch_indices,
    )  # fmt: skip
    return out if out.dtype == dtype else out.to(dtype)


def write_into(name: str, target: Tensor, value: Tensor) -> None:
    """copy_(), without its broadcasting."""
    if target.shape != value.shape:
        raise InvalidArgumentError(
            f"{name} has shape {list(target.shape)}; it must be {list(value.shape)}"
        )
    if torch.compiler.is_dynamo_compiling() and not needs_gradient(target, value):
        from fusejit.library._dynamo import checked

        # For copy_(), Inductor would rewrite all of a cache.
        assign_operator(checked("fusejit.compat", name, target, True), value)
    else:
        target.copy_(value)


def activation_of(name: str | None) -> Any:
    if name not in (None, "silu", "swish"):
        raise NotImplementedError(f"the activation is {name!r}; it must be None, silu or swish")
    return "none" if name is None else "silu"
