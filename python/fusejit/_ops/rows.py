"""The norms and gated activations."""

from __future__ import annotations

from fusejit._ops import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torch import Tensor, dtype


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), over the last dimension.

    The result has x's dtype, whatever the weight's. `out` may be x. `weight_offset` is 1 for
    Gemma. `round_before_weight` rounds to x's dtype before weighting, as Llama's module does.
    """
    y: Tensor = run("rms_norm", x, weight, eps, weight_offset, round_before_weight, out)
    return y


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    alpha: float = 1.0,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    round_sum: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(s), s), where s = x + alpha * residual.

    The residual and s have x's dtype or fp32. `out=(x, residual)` works in place. The norm is of s
    before it is rounded, unless `round_sum` is set. The other options are rms_norm's.
    """
    if out is None:
        y = s = None
    elif isinstance(out, (tuple, list)) and len(out) == 2 and all(t is not None for t in out):
        y, s = out
    else:
        raise TypeError("fused_add_rms_norm: out must be a pair of tensors, such as (x, residual)")
    pair: tuple[Tensor, Tensor] = run(
        "fused_add_rms_norm",
        x, residual, weight, eps, alpha, weight_offset, round_before_weight, round_sum, y, s,
    )  # fmt: skip
    return pair


def rms_norm_split_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    out_dtype: dtype | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """rms_norm over x's whole width; then each head (p, q) becomes (p cos - q sin, q cos + p sin).

    x is [batch, length, width], and the tables [batch or 1, heads, length, width / heads / 2]. The
    result has x's dtype, or `out_dtype=torch.float8_e4m3fn`, which saturates at 448.
    """
    if out_dtype is None and out is not None:
        out_dtype = getattr(out, "dtype", None)
    y: Tensor = run("rms_norm_split_rope", x, cos, sin, weight, eps, weight_offset, out_dtype, out)
    return y


def act_and_mul(
    a: Tensor,
    b: Tensor | None = None,
    *,
    activation: str = "silu",
    out: Tensor | None = None,
) -> Tensor:
    """activation(a) * b. Without b, the two are the halves of a's last dimension.

    The activation is "silu", "gelu", "gelu_tanh", "relu" or "none". `out` may be either factor.
    """
    y: Tensor = run("act_and_mul", a, b, activation, out)
    return y
