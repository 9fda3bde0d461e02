"""The mixers. Each keeps transformers' own forward(), with its handling of caches and masks, but
that finds our functions under the names of the convolution and the recurrence."""

import inspect
import sys
import warnings
from collections.abc import Collection, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from fusejit._models._functions import Function, closure_of, kernelized_test, parameters_of, plain
from fusejit._models._reach import obstacle, quiet, warn_of_original
from fusejit._models._rehearsal import rehearsal
from fusejit._ops.conv import causal_conv1d, causal_conv1d_update
from fusejit._ops.delta import gated_delta_update
from fusejit._ops.scan import selective_scan
from fusejit._runtime.watchers import needs_gradient
from fusejit.compat import (
    chunk_gated_delta_rule,
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
    selective_state_update,
)

_INDICES = {"seq_idx", "cu_seqlens"}
_PASSED_ON = _INDICES | {"z"}
"""Options that change the result, though transformers' functions may take them as **kwargs."""
_HINTS = {"chunk_size", "use_mambapy", "use_associative_scan"}
"""Options that do not."""
_KEEPS_STATES = "get_recurrent_states_to_keep"
_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_ACTIVATIONS: dict[str | None, Any] = {None: "none", "silu": "silu", "swish": "silu"}


def _alike(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return (
        (weight, bias)
        if bias is None or bias.dtype == weight.dtype
        else (weight.float(), bias.float())
    )


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Any:
    return _packed_conv(x, weight, bias, activation)


def _conv_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    weight, bias = _alike(weight, bias)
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


def _packed_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    *, seq_idx: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    """For a mixer whose scan takes packed sequences too."""
    if seq_idx is not None:  # A cache may have put earlier samples before x.
        earlier = seq_idx[:, :1].expand(-1, x.shape[2] - seq_idx.shape[1])
        seq_idx = torch.cat([earlier, seq_idx], 1).int()
    return causal_conv1d(
        x, *_alike(weight, bias), activation=_ACTIVATIONS[activation], seq_idx=seq_idx
    )


def _chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *,
    D: Tensor, z: Tensor | None, dt_bias: Tensor, dt_softplus: bool, dt_limit: Sequence[float],
    initial_states: Tensor | None, return_final_states: bool, seq_idx: Tensor | None = None,
    **_: Any,
) -> Any:  # fmt: skip
    if initial_states is not None and torch.is_grad_enabled():
        initial_states = initial_states.clone()  # The cache will overwrite it.
    return mamba_chunk_scan_combined(
        x, dt, A, B, C, 0, D, z, dt_bias, initial_states, seq_idx, None, dt_softplus, dt_limit,
        return_final_states,
    )  # fmt: skip


def _delta(
    query: Tensor, key: Tensor, value: Tensor, *,
    g: Tensor, beta: Tensor, initial_state: Tensor | None, output_final_state: bool,
    use_qk_l2norm_in_kernel: bool, cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    """As in FLA, `seq_idx` is only for the convolution."""
    is_packed = cu_seqlens is not None and len(cu_seqlens) > 2
    if (is_packed and seq_idx is None) or (cu_seqlens is None and seq_idx is not None):
        _warn_of_mixing()
    if initial_state is not None and torch.is_grad_enabled():
        initial_state = initial_state.clone()  # The cache will overwrite it.
    return chunk_gated_delta_rule(
        query, key, value, g, beta, None, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens,
    )  # fmt: skip


def _warn_of_mixing() -> None:
    if not quiet.is_on:
        text = "a gated delta mixer keeps sequences apart only with both seq_idx and cu_seq_lens_q"
        warnings.warn(text, stacklevel=1)


_warn_of_mixing._dynamo_marked_constant = True  # type: ignore[attr-defined]  # See _reach.py.


def _delta_update(
    query: Tensor, key: Tensor, value: Tensor, *,
    g: Tensor, beta: Tensor, initial_state: Tensor, output_final_state: bool,
    use_qk_l2norm_in_kernel: bool, **_: Any,
) -> Any:  # fmt: skip
    """The state is the cache's, which has nothing to copy when it gets it back."""
    steps = query, key, value, g, beta
    return gated_delta_update(initial_state, *steps, l2_norm=use_qk_l2norm_in_kernel), initial_state


def _delta_limit(query: Tensor, _key: Tensor, value: Tensor, **options: Any) -> str | None:
    if options.get("cu_seqlens") is not None and len(query) > 1:
        return "it was given offsets for a batch of several rows"
    return _size_limit(max(query.shape[3], value.shape[3]), 1)


@wraps(_delta_update)
def _delta_update_of_copy(*steps: Tensor, initial_state: Tensor, **options: Any) -> Any:
    """For a cache that can keep earlier states, to go back to."""
    return _delta_update(*steps, initial_state=initial_state.clone(), **options)


@wraps(mamba_split_conv1d_scan_combined)
def _conv_and_scan(*args: Any, **options: Any) -> Any:
    known = {key: each for key, each in options.items() if key in _CONV_AND_SCAN_OPTIONS}
    return mamba_split_conv1d_scan_combined(*args, **known)


_CONV_AND_SCAN_OPTIONS = parameters_of(mamba_split_conv1d_scan_combined)


def _conv_and_scan_limit(*args: Any, **options: Any) -> str | None:
    weight, heads, head_size = args[1], len(args[4]), options["headdim"]
    states = (len(weight) - heads * head_size) // (2 * options["ngroups"])
    return _size_limit(head_size, states) or _conv_limit(*args[:2], weight=weight, **options)


def _size_limit(head_size: int, states: int) -> str | None:
    if states > 256:
        return "its state size is over 256"
    return "its head size is over 256" if head_size > 256 else None


def _conv_limit(*args: Any, **options: Any) -> str | None:
    weight = options["weight"] if "weight" in options else args[2 if args[1].dim() == 3 else 1]
    activation = options.get("activation", args[-1])
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        return "its activation is not silu"
    return None if 2 <= weight.shape[-1] <= 8 else "its width is not 2 to 8"


def _states_in(place: int) -> Function:
    """That argument ends with the state size."""
    return lambda *args, **_: _size_limit(1, args[place].shape[-1])


_OURS: dict[str, tuple[str, Function, Function]] = {
    "causal_conv1d_fn": ("causal_conv1d", _conv, _conv_limit),
    "causal_conv1d_update": ("causal_conv1d_update", _conv_update, _conv_limit),
    "mamba_selective_scan": ("selective_scan", _scan, _states_in(2)),
    "mamba_selective_state_update": ("selective_state_update", _scan_update, _states_in(0)),
    "mamba2_chunk_scan": (
        "ssd",
        _chunk_scan,
        lambda *args, **_: _size_limit(args[0].shape[3], args[3].shape[3]),
    ),
    "mamba2_split_conv1d_scan_combined": ("ssd", _conv_and_scan, _conv_and_scan_limit),
    "mamba2_selective_state_update": ("selective_state_update", _scan_update, _states_in(0)),
    "torch_chunk_gated_delta_rule": ("gated_delta", _delta, _delta_limit),
    "torch_recurrent_gated_delta_rule": ("gated_delta_update", _delta_update, _delta_limit),
}
"""By the names of transformers' functions: the op, our function, and what the op cannot take."""
_PACKING = frozenset({"mamba2_chunk_scan", "torch_chunk_gated_delta_rule"})
"""Those that keep packed sequences apart."""


def ops_for(helpers: dict[str, Any]) -> dict[str, str]:
    """The op for each of these functions that we replace."""
    stock = {
        name
        for name, each in helpers.items()
        if inspect.unwrap(each).__globals__.get("__name__", "").startswith("transformers.")
    }
    found = {name: op for name, (op, _, _) in _OURS.items() if name in stock}
    if "mamba_selective_scan" in found and "mamba_inner_fn" in stock:
        found["mamba_inner_fn"] = ""
    return found


def drops_seq_idx(kind: type) -> bool:
    return kind.__name__ == "Mamba2ForCausalLM" and kind.__module__.startswith("transformers.")


def passing_on_seq_idx(forward: Function) -> Function:
    """For a model that takes it, but does not give it to its backbone."""

    @wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("seq_idx") is None:
            return forward(self, *args, **kwargs)
        copy: Any = object.__new__(type(self))
        vars(copy).update(vars(self), backbone=partial(self.backbone, seq_idx=kwargs["seq_idx"]))
        return forward(copy, *args, **kwargs)

    return wrapper


def _obstacle(given: Sequence[Any]) -> str | None:
    tensors = [each for each in given if isinstance(each, Tensor)]
    if reason := obstacle(tensors if isinstance(given[0], Tensor) else given[:1]):
        return reason
    for each in tensors:
        if each.dtype not in _DTYPES:
            return f"it was given {each.dtype}"
    x = tensors[0]
    return None if x.is_cuda or x.is_cpu or x.is_meta else f"it is on {x.device.type}"


def substitute(name: str, original: Function, others: Collection[str] = ()) -> Function | None:
    """Calls that ours cannot serve go to the original, with a warning. `others` are the
    names of all that is replaced in the same mixer."""
    if name == "mamba_inner_fn":  # mamba_ssm's fused layer would take the work; None declines it.
        return lambda *_, **__: None
    if name not in _OURS:
        return None
    op, ours, limit = _OURS[name]
    # transformers' own declines, and its mixer takes other steps, whose norm may have no groups.
    declines = ours is _conv_and_scan and not closure_of(plain(original)).get(
        "is_new_implementation"
    )
    is_kernelized = kernelized_test(original)
    has_scan = any(each.endswith(("_scan", "_rule")) for each in others)
    if ours is _conv and not _PACKING.isdisjoint(others):
        ours = _packed_conv
    if ours is _delta_update and hasattr(sys.modules["transformers"].Cache, _KEEPS_STATES):
        ours = _delta_update_of_copy
    own = parameters_of(ours)
    unknown = sorted((parameters_of(original) | _PASSED_ON) - own - _HINTS)

    def call(*args: Any, **options: Any) -> Any:
        if declines and not is_kernelized():
            return None
        given = (
            *args,
            *[each for key, each in options.items() if key in own and key not in _INDICES],
        )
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
