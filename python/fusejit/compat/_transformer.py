"""The norms and gates of transformer extensions."""

import torch
from torch import Tensor

from fusejit._ops import rows
from fusejit._runtime.watchers import as_flag, needs_gradient
from fusejit.compat._arguments import check_given


def fused_rmsnorm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As Llama's module: rounds before weighting, and promotes types as torch does."""
    if input is None or weight is None:
        check_given("fused_rmsnorm", input=input, weight=weight)
    if torch.promote_types(input.dtype, weight.dtype) != input.dtype:
        return rows.rms_norm(input, None, eps) * weight
    return rows.rms_norm(input, weight, eps, round_before_weight=True)


def fused_swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y, broadcasting and promoting types as torch does."""
    if x is None or y is None:
        check_given("fused_swiglu", x=x, y=y)
    if x.dtype != y.dtype or x.shape != y.shape:
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = torch.broadcast_tensors(x.to(dtype), y.to(dtype))
    return rows.act_and_mul(x, y)


def silu_and_mul(input: Tensor) -> Tensor:
    """silu of the first half of the last dimension, times the second half."""
    return rows.act_and_mul(input)


def rms_norm(output: Tensor, input: Tensor, weight: Tensor, eps: float) -> None:
    """Writes rms_norm(input) to `output`."""
    if output is None or input is None:
        check_given("rms_norm", output=output, input=input)
    if needs_gradient(output, input, weight):
        # The backward pass needs the input, which `output` may be.
        output.copy_(rows.rms_norm(input.clone(), weight, eps))
    else:
        rows.rms_norm(input, weight, eps, out=output)


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """Adds `input` to `residual`, and replaces `input` by the norm of that sum."""
    if input is None or residual is None:
        check_given("fused_add_rms_norm", input=input, residual=residual)
    if needs_gradient(input, residual, weight):
        y, s = rows.fused_add_rms_norm(input, residual, weight, eps)
        input.copy_(y)
        residual.copy_(s)
    else:
        rows.fused_add_rms_norm(input, residual, weight, eps, out=(input, residual))


def rms_norm_split_rope(
    x: Tensor, sin_freqs: Tensor, cos_freqs: Tensor, weights: Tensor | None, out_fp8: bool
) -> Tensor:
    """fusejit.rms_norm_split_rope with eps 1e-6. Here sin comes before cos."""
    out_dtype = torch.float8_e4m3fn if as_flag("rms_norm_split_rope", "out_fp8", out_fp8) else None
    return rows.rms_norm_split_rope(x, cos_freqs, sin_freqs, weights, out_dtype=out_dtype)
