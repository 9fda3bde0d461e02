"""The ops that are fused from these very functions. Those in ops/fused/definitions.cpp must give
the same graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fusejit._errors import InvalidArgumentError

if TYPE_CHECKING:
    from torch import Tensor


def _torch_for(op: str, x: Any) -> Any:
    """While another library's arrays are traced, they bring what stands for torch."""
    if hasattr(x, "_as_torch"):
        return x._as_torch
    if not hasattr(x, "new_empty"):
        raise InvalidArgumentError(
            f"{op} cannot take this {type(x).__name__}; it takes torch's tensors, and other arrays "
            "that are on an NVIDIA GPU, outside jax.jit and its kin, and whose rows are not empty"
        )
    import torch

    return torch


def _widened(torch: Any, x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, residual: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    torch = _torch_for("layer_norm", x)
    if not x.is_floating_point():
        raise InvalidArgumentError(f"layer_norm: x is {x.dtype}; it must be a floating-point type")
    s = x if residual is None else x + residual
    y: Tensor = torch.nn.functional.layer_norm(_widened(torch, s), s.shape[-1:], eps=eps)
    y = y if weight is None else y * weight
    y = (y if bias is None else y + bias).to(x.dtype)
    return y if residual is None else (y, s)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    torch, pairs = _torch_for("rope", x), cos.shape[-1]
    if 2 * pairs > x.shape[-1] or sin.shape[-1] != pairs:
        raise InvalidArgumentError(
            f"rope: cos and sin must both have a column for each of up to {x.shape[-1] // 2} pairs"
        )
    part = _widened(torch, x[..., : 2 * pairs])
    p, q = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    y: Tensor = torch.stack(
        [p * cos - q * sin, q * cos + p * sin], -1 if interleaved else -2
    ).flatten(-2)
    if 2 * pairs < x.shape[-1]:
        y = torch.cat([y, x[..., 2 * pairs :]], -1)
    return y.to(x.dtype)


def softmax(x: Tensor) -> Tensor:
    y: Tensor = _torch_for("softmax", x).softmax(x, -1)
    return y


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    soft_cap: float,
    z_loss: float,
) -> Tensor:
    torch = _torch_for("cross_entropy", logits)
    if reduction not in ("none", "sum", "mean") or not 0 <= label_smoothing <= 1:
        raise InvalidArgumentError(
            "cross_entropy: reduction must be 'none', 'sum' or 'mean', and label_smoothing 0 to 1"
        )
    if labels.is_floating_point():
        raise InvalidArgumentError(
            f"cross_entropy: labels are {labels.dtype}; they must be integers"
        )
    x, labels = _widened(torch, logits), labels.long()
    is_counted = labels != ignore_index
    if soft_cap:
        x = soft_cap * torch.tanh(x * (1 / soft_cap))
    losses: Tensor = torch.nn.functional.cross_entropy(
        x.reshape(-1, x.shape[-1]),
        labels.flatten(),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view_as(labels)
    if z_loss:
        losses = losses + torch.where(is_counted, z_loss * x.logsumexp(-1).square(), 0.0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / is_counted.sum()


def quantize_fp8(x: Tensor, group_size: int | None) -> tuple[Tensor, Tensor]:
    torch, size = _torch_for("quantize_fp8", x), group_size or x.shape[-1]
    if size < 1 or x.shape[-1] % size:
        raise InvalidArgumentError(
            f"quantize_fp8: groups of {size} do not make a row of {x.shape[-1]}"
        )
    groups = x.detach().float().unflatten(-1, (-1, size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    values = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values.flatten(-2), scales.squeeze(-1)
