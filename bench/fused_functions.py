"""Row-wise functions of today's models, in plain PyTorch, and their inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Example(NamedTuple):
    function: Callable[..., Any]
    shapes: Callable[[int, int], list[tuple[int, ...]]]
    """Of its bf16 inputs, from the tokens and the width."""
    tokens: int
    width: int
    trained: int
    """How many of the first inputs get a gradient."""


def wide(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def unit_rms(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    values = (x / scale).clamp(-448, 448)
    return values if x.dtype is torch.float64 else values.to(torch.float8_e4m3fn), scale


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return (unit_rms(wide(x)) * weight).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normal = functional.layer_norm(x, x.shape[-1:], eps=1e-6)
    return normal * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def gated_head_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    y = weight * unit_rms(wide(x)).to(x.dtype)
    return (y * functional.silu(wide(gate))).to(x.dtype)


def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    gated = wide(x) * functional.silu(wide(gate))
    return weight * unit_rms(gated.unflatten(-1, (8, -1))).flatten(-2).to(x.dtype)


def sandwich_norm(x: Tensor, residual: Tensor, post: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    stream = residual + rms_norm(x, 1 + wide(post))
    return stream, rms_norm(stream, 1 + wide(pre))


def head_norm_rope(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y = weight * unit_rms(wide(q)).to(q.dtype)
    first, second = y.chunk(2, -1)
    return y * cos.unsqueeze(1) + torch.cat([-second, first], -1) * sin.unsqueeze(1)


def swiglu(x: Tensor) -> Tensor:
    gate, up = wide(x).chunk(2, -1)
    return (functional.silu(gate) * up).to(x.dtype)


def clamped_swiglu(x: Tensor) -> Tensor:
    gate, up = x[..., 0::2].clamp(max=7.0), x[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * (1.702 * gate).sigmoid()


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias, approximate="tanh")


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(wide(logits), labels, reduction="none")


def add_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    stream = x + residual
    return stream, *quantized(unit_rms(wide(stream)) * wide(weight))


def swiglu_group_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = quantized(swiglu(wide(x)).unflatten(-1, (-1, 128)))
    return values.flatten(-2), scales.squeeze(-1)


def _in_batches(tokens: int, width: int) -> list[tuple[int, ...]]:
    batch = 1 if tokens % 4 else 4
    return [(batch, tokens // batch, width), (batch, width), (batch, width)]


EXAMPLES = {
    "layer_norm": Example(layer_norm, lambda t, w: [(t, w), (w,), (w,)], 16384, 4096, 3),
    "modulated_norm": Example(modulated_norm, _in_batches, 16384, 3072, 3),
    "gated_head_norm": Example(
        gated_head_norm, lambda t, w: [(t, 32, w), (t, 32, w), (w,)], 16384, 128, 3
    ),
    "gated_group_norm": Example(
        gated_group_norm, lambda t, w: [(t, w), (t, w), (w,)], 8192, 8192, 3
    ),
    "sandwich_norm": Example(
        sandwich_norm, lambda t, w: [(t, w), (t, w), (w,), (w,)], 16384, 3584, 4
    ),
    "head_norm_rope": Example(
        head_norm_rope, lambda t, w: [(t, 32, w), (w,), (t, w), (t, w)], 16384, 128, 2
    ),
    "clamped_swiglu": Example(clamped_swiglu, lambda t, w: [(t, w)], 16384, 5760, 1),
    "bias_gelu": Example(bias_gelu, lambda t, w: [(t, w), (w,)], 16384, 4096, 2),
    "softmax": Example(softmax, lambda t, w: [(t, w)], 16384, 4096, 1),
    "wide_softmax": Example(softmax, lambda t, w: [(t, w)], 1024, 131072, 1),
    "cross_entropy": Example(cross_entropy, lambda t, w: [(t, w)], 2048, 128256, 1),
    "add_norm_fp8": Example(add_norm_fp8, lambda t, w: [(t, w), (t, w), (w,)], 16384, 4096, 0),
    "swiglu_group_fp8": Example(swiglu_group_fp8, lambda t, w: [(t, w)], 8192, 28672, 0),
    "rms_norm": Example(rms_norm, lambda t, w: [(t, w), (w,)], 16384, 4096, 2),
    "swiglu": Example(swiglu, lambda t, w: [(t, w)], 8192, 28672, 1),
}


def inputs_of(name: str, tokens: int, width: int = 0, device: str = "cuda") -> list[Tensor]:
    example = EXAMPLES[name]
    shapes = example.shapes(tokens, width or example.width)
    inputs = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    if example.function is cross_entropy:
        inputs.append(torch.randint(shapes[0][-1], (tokens,), device=device))
    return inputs
