"""The ops whose kernels are generated from their definitions."""

from __future__ import annotations

from fusejit._ops import lazy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torch import Tensor


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias over the last dimension, in x's dtype.

    With a residual it returns (layer_norm(s), s), where s = x + residual.
    """
    return lazy.fused_layer_norm(x, weight, bias, eps + 0.0, residual)  # An int would be baked in.


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates as many pairs at the start of each row as cos has columns, and keeps the rest.

    A pair is one column from each half of that part, or with `interleaved` two neighbours. The
    leading dimensions of cos and sin broadcast with x's.
    """
    y: Tensor = lazy.fused_rope(x, cos, sin, interleaved)
    return y


def softmax(x: Tensor) -> Tensor:
    """exp(x) / sum(exp(x)), over the last dimension."""
    y: Tensor = lazy.fused_softmax(x)
    return y


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The fp32 loss of logits [..., classes], with no fp32 copy of them.

    With `soft_cap`, a logit first becomes soft_cap * tanh(logit / soft_cap). Each row's loss gains
    z_loss * logsumexp(logits)^2. "mean" divides by the number of rows that are not ignored.
    """
    y: Tensor = lazy.fused_cross_entropy(
        logits, labels, ignore_index, reduction,
        label_smoothing + 0.0, (soft_cap or 0) + 0.0, z_loss + 0.0,
    )  # fmt: skip
    return y


def quantize_fp8(x: Tensor, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns float8_e4m3fn values and fp32 scales [..., groups]: x is about their product.

    Each group of columns, by default the whole row, has the scale that takes its largest to 448.
    """
    y: tuple[Tensor, Tensor] = lazy.fused_quantize_fp8(x, group_size)
    return y
