"""mamba_ssm's gated norms."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusejit._errors import InvalidArgumentError
from fusejit._fuse import fuse
from fusejit.compat._arguments import check_given


@fuse
def _gated_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None,
    eps: float, groups: int, norm_before_gate: bool, is_rms_norm: bool,
) -> Tensor:  # fmt: skip
    wide = torch.promote_types(x.dtype, torch.float32)
    y: Tensor = x.to(wide)
    if z is not None and not norm_before_gate:
        y = y * functional.silu(z.to(wide))
    y = y.unflatten(-1, (groups, -1))
    y = y if is_rms_norm else y - y.mean(-1, keepdim=True)
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).flatten(-2) * weight
    y = y if bias is None else y + bias
    if z is not None and norm_before_gate:
        y = y * functional.silu(z.to(wide))
    return y.to(x.dtype)


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """norm(x) * silu(z), or norm(x * silu(z)), over each group of columns."""
    check_given("layernorm_fn", x=x, weight=weight)
    shapes = {"weight": (weight, x.shape[-1:]), "bias": (bias, x.shape[-1:]), "z": (z, x.shape)}
    for name, (tensor, shape) in shapes.items():
        if tensor is not None and tensor.shape != shape:
            raise InvalidArgumentError(f"{name} has shape {[*tensor.shape]}; it must be {[*shape]}")
    groups, rest = (1, 0) if group_size is None else divmod(x.shape[-1], max(group_size, 1))
    if rest or (group_size is not None and group_size < 1):
        raise InvalidArgumentError(f"{x.shape[-1]} columns make no groups of {group_size}")
    y: Tensor = _gated_norm(
        x, weight, bias, z, eps + 0.0, groups, bool(norm_before_gate), bool(is_rms_norm)
    )
    return y


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """layernorm_fn, without taking away the mean."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, True)


class _GatedNorm(nn.Module):
    is_rms_norm: bool

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias = None if self.is_rms_norm else nn.Parameter(torch.empty_like(self.weight))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = self.eps, self.group_size, self.norm_before_gate, self.is_rms_norm
        return layernorm_fn(x, self.weight, self.bias, z, *options)


class RMSNormGated(_GatedNorm):
    """rmsnorm_fn as a module."""

    is_rms_norm = True


class LayerNormGated(_GatedNorm):
    """layernorm_fn as a module."""

    is_rms_norm = False
