"""What lies under the causal_conv1d package, and other code calls directly.

Its `causal_conv1d_cuda` module has had two forms: functions that return their results, and later
ones that fill tensors given to them. The number of arguments tells which is meant.
"""

from typing import Any

import torch
from torch import Tensor

from fusejit._ops import run
from fusejit._runtime.watchers import as_flag, check_option
from fusejit.compat._arguments import check_given
from fusejit.compat._mamba import causal_conv1d_fn, write_into
from fusejit.compat._mamba import causal_conv1d_update as public_update


@torch.no_grad()
def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Any:
    has_final_states = final_states_out is not None
    result = causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, has_final_states, final_states_out,
        _activation(silu_activation),
    )  # fmt: skip
    return result[0] if has_final_states else result


@torch.no_grad()
def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    check_option("causal_conv1d_bwd", "return_dinitial_states", return_dinitial_states)
    if return_dinitial_states and initial_states is None:
        check_given("causal_conv1d_bwd", x=x, weight=weight)
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[-1] - 1)
    new_dx, dweight, dbias, dinitial_states = run(
        "causal_conv1d_backward",
        dout, dfinal_states, x, weight, bias, seq_idx, initial_states,
        _activation(silu_activation) or "none",
    )  # fmt: skip
    if dx is not None:
        write_into("dx", dx, new_dx)
    return (
        new_dx if dx is None else dx,
        dweight,
        None if bias is None else dbias,
        dinitial_states if return_dinitial_states else None,
    )


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    activation = _activation(silu_activation)
    return public_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)


@torch.no_grad()
def causal_conv1d_fwd(*arguments: Any) -> Any:
    if len(arguments) != 8:
        return forward(*arguments)
    check_given("causal_conv1d_fwd", out=arguments[5])
    write_into("out", arguments[5], forward(*arguments[:5], *arguments[6:]))
    return None


@torch.no_grad()
def causal_conv1d_bwd(*arguments: Any) -> Any:
    if len(arguments) != 12:
        return backward(*arguments)
    *inputs, dweight, dbias, dinitial_states, silu_activation = arguments
    inputs += [dinitial_states is not None, silu_activation]
    _, *found = backward(*inputs)
    # The weight's and the bias's gradients are added to what is there.
    for total, part in (dweight, found[0]), (dbias, found[1]):
        if total is not None:
            total += part
    if found[2] is not None:
        write_into("dinitial_states", dinitial_states, found[2])
    return None


@torch.no_grad()
def causal_conv1d_update(*arguments: Any) -> Any:
    if len(arguments) != 8:
        return update(*arguments)
    check_given("causal_conv1d_update", out=arguments[4])
    write_into("out", arguments[4], update(*arguments[:4], *arguments[5:]))
    return None


def _activation(is_silu: bool) -> str | None:
    return "silu" if as_flag("causal_conv1d", "silu_activation", is_silu) else None
