"""The mixers. Each keeps transformers' own forward(), with its handling of caches and masks, but
that finds our functions under the names of the convolution and the scan."""

import inspect
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusejit._models._functions import Function, parameters_of
from fusejit._models._reach import obstacle, warn_of_original
from fusejit._models._rehearsal import rehearsal
from fusejit._ops.conv import causal_conv1d, causal_conv1d_update
from fusejit._ops.scan import selective_scan
from fusejit._runtime.watchers import needs_gradient
from fusejit.compat import selective_state_update

_PASSED_ON = {"seq_idx", "cu_seqlens", "z"}
"""Options that change the result, though transformers' functions may take them as **kwargs."""
_HINTS = {"chunk_size", "use_mambapy", "use_associative_scan"}
"""Options that do not."""
_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_ACTIVATIONS: dict[str | None, Any] = {None: "none", "silu": "silu", "swish": "silu"}


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Any:
    if bias is not None and bias.dtype != weight.dtype:
        weight, bias = weight.float(), bias.float()
    return causal_conv1d(x, weight, bias, activation=_ACTIVATIONS[activation])


def _conv_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    if bias is not None and bias.dtype != weight.dtype:
        weight, bias = weight.float(), bias.float()
    if state.dtype == x.dtype:
        return causal_conv1d_update(x, state, weight, bias, activation=_ACTIVATIONS[activation])
    # The cache has the prompt's type, which autocast may since have changed. fp32 holds both.
    wide_state = state.float()
    y = causal_conv1d_update(
        x.float(), wide_state, weight, bias, activation=_ACTIVATIONS[activation]
    )
    if state.dtype != torch.float32:
        state.copy_(wide_state)
    return y.to(x.dtype)


def _scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *,
    D: Tensor, z: Tensor, delta_bias: Tensor | None, delta_softplus: bool, return_last_state: bool,
    **_: Any,
) -> Any:  # fmt: skip
    if not u.dtype == dt.dtype == z.dtype:
        u, dt, z = u.float(), dt.float(), z.float()
    if B.dtype != C.dtype:
        B, C = B.float(), C.float()
    return selective_scan(
        u, dt, A, B, C, D, z, delta_bias,
        delta_softplus=delta_softplus, return_last_state=return_last_state,
    )  # fmt: skip


def _scan_update(
    *tensors: Tensor, z: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool, **_: Any
) -> Tensor:
    state, x, dt, A, B, C, D = tensors
    return selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus)


def scan_with_heads(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *,
    D: Tensor, dt_bias: Tensor, dt_softplus: bool, dt_limit: Sequence[float],
    initial_states: Tensor | None, return_final_states: bool, **_: Any,
) -> Any:  # fmt: skip
    """Mamba-2's, in fp32 as the original is. Each channel gets a copy of its head's values."""
    heads, width = x.shape[2:]
    dt = dt.float() + dt_bias.float()
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    dt, A, D = (each[..., None].expand(*each.shape, width).flatten(-2) for each in (dt, A, D))
    # The initial state is copied because the cache will overwrite it before any backward pass.
    y, last = selective_scan(
        x.float().flatten(2).mT,
        dt.mT,
        A[:, None].expand(-1, B.shape[3]),
        B.float().permute(0, 2, 3, 1),
        C.float().permute(0, 2, 3, 1),
        D,
        initial_state=None if initial_states is None else initial_states.flatten(1, 2).clone(),
        return_last_state=True,
    )
    y = y.mT.contiguous().unflatten(2, (heads, width))
    return (y, last.unflatten(1, (heads, width))) if return_final_states else y


def _conv_limit(*args: Any, **options: Any) -> str | None:
    weight = options["weight"] if "weight" in options else args[2 if args[1].dim() == 3 else 1]
    activation = options.get("activation", args[-1])
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        return "its activation is not silu"
    return None if 2 <= weight.shape[-1] <= 8 else "its width is not 2 to 8"


def _states_in(place: int) -> Function:
    """That argument ends with the state size."""
    return lambda *args, **_: "its state size is over 256" if args[place].shape[-1] > 256 else None


_OURS: dict[str, tuple[str, Function, Function]] = {
    "causal_conv1d_fn": ("causal_conv1d", _conv, _conv_limit),
    "causal_conv1d_update": ("causal_conv1d_update", _conv_update, _conv_limit),
    "mamba_selective_scan": ("selective_scan", _scan, _states_in(2)),
    "mamba_selective_state_update": ("selective_state_update", _scan_update, _states_in(0)),
    "mamba2_chunk_scan": ("selective_scan", scan_with_heads, _states_in(3)),
    "mamba2_selective_state_update": ("selective_state_update", _scan_update, _states_in(0)),
}
"""By the names of transformers' functions: the op, our function, and what the op cannot take."""


def ops_for(helpers: dict[str, Any]) -> tuple[dict[str, str], str]:
    """The op for each of these functions that we replace, and why any is kept."""
    stock = {
        name
        for name, each in helpers.items()
        if inspect.unwrap(each).__globals__.get("__name__", "").startswith("transformers.")
    }
    found = {name: op for name, (op, _, _) in _OURS.items() if name in stock}
    if "mamba_selective_scan" in found and "mamba_inner_fn" in stock:
        found["mamba_inner_fn"] = ""
    if "mamba2_chunk_scan" in found and "mamba_ssm.ops.triton.ssd_combined" in sys.modules:
        del found["mamba2_chunk_scan"]
        return found, "prefill and training keep mamba_ssm's chunked scan, on the tensor cores"
    return found, ""


def _obstacle(given: Sequence[Any]) -> str | None:
    tensors = [each for each in given if isinstance(each, Tensor)]
    if reason := obstacle(tensors if isinstance(given[0], Tensor) else given[:1]):
        return reason
    for each in tensors:
        if each.dtype not in _DTYPES:
            return f"it was given {each.dtype}"
    x = tensors[0]
    return None if x.is_cuda or x.is_cpu or x.is_meta else f"it is on {x.device.type}"


def substitute(name: str, original: Function, has_scan: bool = False) -> Function | None:
    """Calls that ours cannot serve go to the original, with a warning."""
    if name == "mamba_inner_fn":  # mamba_ssm's fused layer would take the work; None declines it.
        return lambda *_, **__: None
    if name not in _OURS:
        return None
    op, ours, limit = _OURS[name]
    own = parameters_of(ours)
    unknown = sorted((parameters_of(original) | _PASSED_ON) - own - _HINTS)

    def call(*args: Any, **options: Any) -> Any:
        given = (*args, *[each for key, each in options.items() if key in own])
        reason: str | None
        if extra := [key for key in unknown if options.get(key) is not None]:
            reason = f"it was given {' and '.join(extra)}"
        elif op.endswith("_update") and needs_gradient(*given):
            reason = "gradients are on"
        else:
            reason = _obstacle(given) or limit(*args, **options)
        if reason is not None:
            warn_of_original(name, reason)
            return original(*args, **options)
        if torch.compiler.is_dynamo_compiling() or not rehearsal.is_on:
            return ours(*args, **options)
        rehearsal.add(partial(ours, *args, **options))
        if op != "causal_conv1d" or not has_scan:
            rehearsal.stop()
        return torch.empty_like(args[0]).requires_grad_(needs_gradient(*given))

    return call
