"""FLA's functions for the gated delta rule."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusejit._errors import InvalidArgumentError
from fusejit._ops.delta import gated_delta, gated_delta_update
from fusejit._runtime.watchers import as_flag, needs_gradient
from fusejit.compat._arguments import as_int32, as_state, check_given

_FEW_STEPS = 16
"""Past these, chunks are faster than steps."""


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """fusejit.gated_delta, on any mix of types. It ignores hints for FLA's kernels."""
    return _rule(
        "chunk_gated_delta_rule", q, k, v, g, beta, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first,
        cu_seqlens, by_steps=False, cp_context=cp_context,
        return_intermediate_states=return_intermediate_states, **kwargs,
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As chunk_gated_delta_rule, for decoding.

    A few steps without gradients take gated_delta_update, on a copy of the state.
    """
    if unknown := sorted(kwargs.keys() - {"transpose_state_layout"}):
        raise TypeError(f"fused_recurrent_gated_delta_rule has no argument {', '.join(unknown)}")
    if beta is None and v is not None:
        beta = v.new_ones(()).expand(v.shape[:3])
    return _rule(
        "fused_recurrent_gated_delta_rule", q, k, v, g, beta, scale, initial_state,
        output_final_state, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        state_v_first, cu_seqlens, by_steps=True, gk=gk, gv=gv,
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, **kwargs,
    )  # fmt: skip


def _rule(name: str, *given: Any, by_steps: bool, **options: Any) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta, scale, first = given[:7]
    wants_last, l2_norm, has_sigmoid, doubles, v_first, offsets = given[7:]
    check_given(name, q=q, k=k, v=v, beta=beta)
    for key in "gk", "gv", "cp_context", "return_intermediate_states", "head_first":
        if options.get(key) is not None and options[key] is not False:
            raise InvalidArgumentError(f"{name}: fusejit does not support {key}")
    if doubles and not has_sigmoid:
        raise InvalidArgumentError(f"{name}: allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if has_sigmoid:
        beta = as_state(beta, v).sigmoid() * (2 if doubles else 1)
    if options.get("use_gate_in_kernel"):
        check_given(name, g=g, A_log=options.get("A_log"))
        bias = 0 if options.get("dt_bias") is None else options["dt_bias"]
        g = -as_state(options["A_log"], v).exp() * functional.softplus(as_state(g, v) + bias)
    v_first = v_first or options.get("transpose_state_layout")
    if first is not None:
        first = as_state(first.mT if v_first else first, v)
    dtype = q.dtype
    if not dtype == k.dtype == v.dtype:
        q, k, v = q.float(), k.float(), v.float()
    wants_last = as_flag(name, "output_final_state", wants_last)
    settings = {"scale": scale, "l2_norm": as_flag(name, "use_qk_l2norm_in_kernel", l2_norm)}

    steps = q, k, v, g, beta
    by_steps = by_steps and first is not None and offsets is None and v.dim() == 4
    if (
        by_steps
        and v.shape[1] <= _FEW_STEPS
        and len(first) == len(v)
        and not needs_gradient(*steps, first)
    ):
        last = first.clone(memory_format=torch.contiguous_format)
        out = gated_delta_update(last, *steps, **settings)
    else:
        found = gated_delta(
            *steps,
            **settings,
            cu_seqlens=as_int32(offsets),
            initial_state=first,
            return_last_state=wants_last,
        )
        out, last = found if wants_last else (found, None)
    return out.to(dtype), (last.mT.contiguous() if v_first else last) if wants_last else None
