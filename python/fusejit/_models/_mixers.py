"""The mixers. Each keeps transformers' own forward(), with its handling of caches and masks, but
that finds our functions under the names of the convolution and the scan."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusejit import compat
from fusejit._models._functions import Function, helpers_of, parameters_of, with_globals
from fusejit._models._layers import Replacement, UnfitError, is_stock
from fusejit._models._reach import obstacle, warn_of_original
from fusejit._ops.scan import selective_scan
from fusejit._runtime.watchers import needs_gradient

_PASSED_ON = {"seq_idx", "cu_seqlens", "z"}
"""Options that change the result, though transformers' functions may take them as **kwargs."""
_HINTS = {"chunk_size", "use_mambapy", "use_associative_scan"}
"""Options that do not."""
_TENSOR_OPTIONS = {"bias", "D", "z", "delta_bias", "dt_bias", "initial_states"}
"""The tensors that transformers may pass by name."""


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Any:
    if bias is not None and bias.dtype != weight.dtype:
        weight, bias = weight.float(), bias.float()
    return compat.causal_conv1d_fn(x, weight, bias, activation=activation)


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
        return compat.causal_conv1d_update(x, state, weight, bias, activation)
    # The cache has the prompt's type, which autocast may since have changed. fp32 holds both.
    wide_state = state.float()
    y = compat.causal_conv1d_update(x.float(), wide_state, weight, bias, activation)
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
    return compat.selective_scan_fn(
        u, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state
    )


def _scan_update(
    *tensors: Tensor, z: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool, **_: Any
) -> Tensor:
    state, x, dt, A, B, C, D = tensors
    return compat.selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus)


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
    y = y.mT.unflatten(2, (heads, width))
    return (y, last.unflatten(1, (heads, width))) if return_final_states else y


def _unless_unfit(ours: Function, original: Function, label: str, is_update: bool) -> Function:
    """Calls that ours cannot serve go to the original, with a warning."""
    unknown = sorted((parameters_of(original) | _PASSED_ON) - parameters_of(ours) - _HINTS)
    named_tensors = sorted(parameters_of(ours) & _TENSOR_OPTIONS)

    def call(*arguments: Any, **options: Any) -> Any:
        tensors = (*arguments, *map(options.get, named_tensors))
        reason: str | None
        if given := [name for name in unknown if options.get(name) is not None]:
            reason = " and ".join(given)
        elif is_update and needs_gradient(*tensors):
            reason = "gradients on"
        else:
            reason = obstacle(*tensors)
        if reason is None:
            return ours(*arguments, **options)
        warn_of_original(reason, label)
        return original(*arguments, **options)

    return call


class Mixer(Replacement):
    """`functions` has the op and the function that take the place of each of transformers'."""

    def __init__(self, functions: dict[str, tuple[str, Function]]) -> None:
        self._functions: dict[str, tuple[str, Function]] = {
            "causal_conv1d_fn": ("causal_conv1d", _conv),
            "causal_conv1d_update": ("causal_conv1d_update", _conv_update),
            **functions,
        }

    def functions(self) -> dict[str, tuple[str, Function]]:
        return self._functions

    def forward(self, original: Any) -> Function:
        inner = inspect.unwrap(original.forward)
        if not is_stock(inner):
            raise UnfitError("something else has replaced its class's forward()")
        # mamba_ssm's fused layer would take the work away from us, and None declines it.
        changes: dict[str, Function] = {"mamba_inner_fn": lambda *_, **__: None}
        helpers = helpers_of(inner)
        called = {name for each in (inner, *helpers.values()) for name in each.__code__.co_names}
        for name, (op, ours) in self.functions().items():
            theirs = inner.__globals__.get(name)
            if name not in called or not callable(theirs):
                raise UnfitError(f"fusejit cannot find where this transformers calls {name}")
            changes[name] = _unless_unfit(ours, theirs, name, op.endswith("_update"))
        copies = {name: with_globals(helper, changes) for name, helper in helpers.items()}
        return with_globals(original.forward, copies | changes)

    def ops(self) -> Sequence[str]:
        return [op for op, _ in self.functions().values()]

    def check(self, module: Any) -> None:
        is_patched = hasattr(module, "_fusejit_original")  # Then it calls ours, whatever they are.
        for name, function in getattr(module, "_kernel_funcs", {}).items():
            is_own = getattr(function.forward, "__func__", None) is type(function).forward
            if not is_own and not is_patched:
                raise UnfitError(f"kernelize() has replaced its {name}")
        if not 2 <= getattr(module, "conv_kernel_size", 2) <= 8:
            raise UnfitError("the convolution's width is not 2 to 8")
        if getattr(module, "activation", "silu") not in ("silu", "swish"):
            raise UnfitError("the convolution's activation is not silu")
        if getattr(module, "ssm_state_size", 0) > 256:
            raise UnfitError("the state size is over 256")


class Mamba2Mixer(Mixer):
    def kept(self) -> str:
        if "mamba_ssm.ops.triton.ssd_combined" not in sys.modules:
            return ""
        return "prefill and training keep mamba_ssm's chunked scan, which uses the tensor cores"

    def functions(self) -> dict[str, tuple[str, Function]]:
        if self.kept():
            return self._functions
        return self._functions | {"mamba2_chunk_scan": ("selective_scan", scan_with_heads)}


short_conv = Mixer({})
mamba = Mixer(
    {
        "mamba_selective_scan": ("selective_scan", _scan),
        "mamba_selective_state_update": ("selective_state_update", _scan_update),
    }
)
mamba2 = Mamba2Mixer({"mamba2_selective_state_update": ("selective_state_update", _scan_update)})
