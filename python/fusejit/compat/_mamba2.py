"""The functions of mamba_ssm that its Mamba2 layer calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fusejit._errors import InvalidArgumentError
from fusejit._ops.rows import act_and_mul
from fusejit._ops.ssd import ssd
from fusejit._runtime.watchers import as_flag, needs_gradient
from fusejit.compat._arguments import as_int32, as_state, check_given
from fusejit.compat._gated_norm import rmsnorm_fn
from fusejit.compat._mamba import activation_of, causal_conv1d_fn
from fusejit.library._dispatch import call

NO_LIMIT = (0.0, float("inf"))


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """fusejit.ssd, on any mix of types. It chooses its own chunk size.

    `cu_seqlens` counts only with `return_varlen_states`, or an initial state for each sequence.
    """
    name = "mamba_chunk_scan_combined"
    if x is None or B is None or C is None:
        check_given(name, x=x, B=B, C=C)
    wants_final = as_flag(name, "return_final_states", return_final_states)
    wants_each = as_flag(name, "return_varlen_states", return_varlen_states)
    if wants_each and cu_seqlens is None:
        raise InvalidArgumentError(f"{name}: return_varlen_states needs cu_seqlens")
    dtype, varlen_dtype = x.dtype, state_dtype or C.dtype
    if not dtype == B.dtype == C.dtype == (x if z is None else z).dtype:
        x, B, C, z = x.float(), B.float(), C.float(), None if z is None else z.float()
    first = as_state(initial_states, x)
    is_by_row = first is None or len(first) == len(x)
    cu_seqlens = None if is_by_row and not wants_each else cu_seqlens
    if cu_seqlens is not None and first is not None and is_by_row:
        # The row's state is that of its first sequence that has steps, and of empty ones before it.
        first = first * (cu_seqlens[:-1] == cu_seqlens[0])[:, None, None, None]

    results = ssd(
        x, dt, A, B, C, D, z, dt_bias,
        dt_softplus=as_flag(name, "dt_softplus", dt_softplus),
        dt_min=dt_limit[0], dt_max=dt_limit[1],
        seq_idx=as_int32(seq_idx), cu_seqlens=as_int32(cu_seqlens), initial_state=first,
        return_last_state=wants_final or wants_each,
    )  # fmt: skip
    if not wants_final and not wants_each:
        return results.to(dtype)
    out, states = results
    if not wants_each or cu_seqlens is None:
        return out.to(dtype), states
    last = (cu_seqlens[1:] < cu_seqlens[-1]).sum()[None]  # Empty sequences may follow it.
    return out.to(dtype), *([states[last]] if wants_final else []), states.to(varlen_dtype)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: Sequence[float] = NO_LIMIT,
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba2 layer after its first projection: the convolution, the scan, the gated norm and the
    last projection. For its backward pass it keeps only `zxbcdt` and the scan's output."""
    name = "mamba_split_conv1d_scan_combined"
    check_given(name, zxbcdt=zxbcdt, conv1d_weight=conv1d_weight, dt_bias=dt_bias, A=A, D=D)
    if zxbcdt.dim() != 3 or ngroups < 1:
        raise InvalidArgumentError(
            f"{name}: zxbcdt must be [batch, length, columns], and ngroups 1 or more"
        )
    if D.dim() not in (1, 2):
        raise InvalidArgumentError(f"{name}: D must be [heads] or [heads, head size]")
    if D.dim() == 1 and headdim is None:
        raise InvalidArgumentError(f"{name}: D has no channels, so headdim must be given")
    heads, head_size = (len(D), headdim) if D.dim() == 1 else D.shape
    width, convolved = heads * (head_size or 0), len(conv1d_weight)
    gated_mlp = zxbcdt.shape[-1] - width - convolved - heads
    if gated_mlp < 0 or gated_mlp % 2 or convolved <= width or (convolved - width) % (2 * ngroups):
        raise InvalidArgumentError(
            f"{name}: {zxbcdt.shape[-1]} columns and a convolution of {convolved} channels do not "
            f"fit {heads} heads of {head_size} in {ngroups} groups"
        )
    if outproj_weight is None and outproj_bias is not None:
        raise InvalidArgumentError(f"{name}: outproj_bias is given, but outproj_weight is not")
    mlp, z, xBC, dt = zxbcdt.split([gated_mlp, width, convolved, heads], -1)
    if conv1d_bias is not None and conv1d_bias.dtype != conv1d_weight.dtype:
        conv1d_weight, conv1d_bias = conv1d_weight.float(), conv1d_bias.float()
    wants_final = as_flag(name, "return_final_states", return_final_states)
    y, last = _ConvolveAndScan.apply(  # type: ignore[no-untyped-call]
        xBC, conv1d_weight, conv1d_bias, dt, A, D,
        z.unflatten(2, (heads, head_size)) if rmsnorm_weight is None else None,
        dt_bias, as_state(initial_states, zxbcdt), as_int32(seq_idx),
        (activation, heads, head_size, ngroups), (*dt_limit,), wants_final,
    )  # fmt: skip

    def finish(y: Tensor, z: Tensor, mlp: Tensor) -> Tensor:
        if rmsnorm_weight is not None:
            group_size = width // ngroups
            y = rmsnorm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, group_size, norm_before_gate)
        y = torch.cat([act_and_mul(mlp), y], -1) if gated_mlp else y
        return y if outproj_weight is None else functional.linear(y, outproj_weight, outproj_bias)

    parts = y.flatten(2), z, mlp
    if needs_gradient(outproj_weight):  # Its gradient needs the norm's output.
        out = checkpoint(finish, *parts, use_reentrant=False, preserve_rng_state=False)
    else:
        out = finish(*parts)
    return (out, last) if wants_final else out


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last samples of each sequence in [tokens, channels], as [sequences, channels, those]."""
    check_given("causal_conv1d_varlen_states", x=x, cu_seqlens=cu_seqlens)
    steps = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    return torch.where((steps >= cu_seqlens[:-1, None])[..., None], x[steps.clamp(0)], 0).mT


def _convolved(*inputs: Any) -> list[Tensor]:
    """x, B and C."""
    xBC, weight, bias, seq_idx, (activation, heads, head_size, groups) = inputs
    y = causal_conv1d_fn(xBC.mT, weight, bias, seq_idx, activation=activation).mT
    width = (y.shape[2] - heads * head_size) // 2
    x, B, C = y.split([heads * head_size, width, width], 2)
    by_group = groups, width // groups
    return [x.unflatten(2, (heads, head_size)), B.unflatten(2, by_group), C.unflatten(2, by_group)]


class _ConvolveAndScan(torch.autograd.Function):
    """Its backward pass convolves again, so as not to keep the result."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        *tensors, ctx.layout, ctx.limits, wants_last = inputs
        xBC, weight, bias, dt, A, D, z, dt_bias, first, seq_idx = tensors
        ctx.save_for_backward(*tensors)
        x, B, C = _convolved(xBC, weight, bias, seq_idx, ctx.layout)
        found = ssd(
            x, dt, A, B, C, D, z, dt_bias, dt_softplus=True, dt_min=ctx.limits[0],
            dt_max=ctx.limits[1], seq_idx=seq_idx, initial_state=first,
            return_last_state=wants_last,
        )  # fmt: skip
        return found if wants_last else (found, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dlast: Tensor | None) -> Any:
        xBC, weight, bias, dt, A, D, z, dt_bias, first, seq_idx = ctx.saved_tensors
        x, B, C = _convolved(xBC, weight, bias, seq_idx, ctx.layout)
        dx, ddt, dA, dB, dC, *others = call(
            "ssd_backward",
            dy, x, dt, A, B, C, D, z, dt_bias, seq_idx, None, first, dlast, True, *ctx.limits,
        )  # fmt: skip
        del x, B, C
        dconvolved = torch.cat([each.flatten(2) for each in (dx, dB, dC)], 2)
        del dx
        dxBC, dweight, dbias, _ = call(
            "causal_conv1d_backward",
            dconvolved.mT, None, xBC.mT, weight, bias, seq_idx, None, activation_of(ctx.layout[0]),
        )  # fmt: skip
        found = dxBC.mT, dweight, dbias, ddt, dA, *others, None, None, None, None
        pairs = zip(found, ctx.needs_input_grad, strict=True)
        return tuple(each if is_needed else None for each, is_needed in pairs)
