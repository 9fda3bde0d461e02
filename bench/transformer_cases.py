"""The norms' and the gates' cases for kernels.py."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

import fusejit
from case import Case, random, wide

EPS = 1e-6

DEFAULT_CASES = (
    "rms_norm/1x4096",
    "rms_norm/32x4096",
    "rms_norm/16384x4096",
    "rms_norm/8192x5120",
    "rms_norm/8192x8192",
    "rms_norm/524288x128",
    "rms_norm_backward/16384x4096",
    "fused_add_rms_norm/1x4096",
    "fused_add_rms_norm/16384x4096",
    "fused_add_rms_norm_backward/16384x4096",
    "silu_and_mul/1x14336",
    "silu_and_mul/32x14336",
    "silu_and_mul/8192x14336",
    "silu_and_mul_backward/8192x14336",
    "gelu_and_mul/8192x14336",
    "gelu_and_mul_backward/8192x14336",
    "rms_norm_split_rope/16384x4096/bf16",
    "rms_norm_split_rope/16384x4096/fp8",
)


def normalised(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def rms_norm(rows: int, width: int) -> Case:
    case = Case(
        lambda: [random(rows, width), random(width)],
        lambda x, weight: normalised(wide(x), weight).to(x.dtype),
        {
            "fusejit": lambda x, weight: fusejit.rms_norm(x, weight, EPS),
            "torch": lambda x, weight: functional.rms_norm(x, (width,), weight, EPS),
        },
    )
    if find_spec("liger_kernel"):
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        case.contenders["Liger"] = lambda x, weight: LigerRMSNormFunction.apply(
            x, weight, EPS, 0.0, "gemma", False
        )
    return case


def fused_add_rms_norm(rows: int, width: int) -> Case:
    def formula(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s = wide(x) + residual
        return normalised(s, weight).to(x.dtype), s.to(x.dtype)

    def with_torch(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s = x + residual
        return functional.rms_norm(s, (width,), weight, EPS), s

    case = Case(
        lambda: [random(rows, width), random(rows, width), random(width)],
        formula,
        {"fusejit": lambda *inputs: fusejit.fused_add_rms_norm(*inputs, EPS), "torch": with_torch},
        unneeded_in_backward=2,  # The sum stands for both inputs, and dx for both gradients.
    )
    if find_spec("liger_kernel"):
        from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

        case.contenders["Liger"] = lambda *inputs: LigerFusedAddRMSNormFunction.apply(
            *inputs, EPS, 0.0, "gemma", False
        )
    return case


def rms_norm_split_rope(tokens: int, width: int, output: str = "bf16") -> Case:
    heads = width // math.gcd(width, 128)
    out_dtype = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}[output]

    def make_inputs() -> list[Tensor]:
        angles = random(1, tokens, heads, width // heads // 2).transpose(1, 2)
        return [random(1, tokens, width), angles.cos(), angles.sin(), random(width)]

    def formula(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor) -> Tensor:
        p, q = normalised(wide(x), weight).view(1, tokens, heads, 2, -1).unbind(3)
        cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
        y = torch.stack([p * cos - q * sin, q * cos + p * sin], 3).view(x.shape)
        return y if x.dtype == torch.float64 else y.to(out_dtype)

    def with_fusejit(*inputs: Tensor) -> Tensor:
        return fusejit.rms_norm_split_rope(*inputs, EPS, out_dtype=out_dtype)

    return Case(make_inputs, formula, {"fusejit": with_fusejit, "torch": formula})


def act_and_mul(
    activation: str, function: Callable[[Tensor], Tensor], rows: int, width: int
) -> Case:
    def with_torch(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return function(a) * b

    case = Case(
        lambda: [random(rows, 2 * width)],
        lambda x: with_torch(wide(x)).to(x.dtype),
        {"fusejit": lambda x: fusejit.act_and_mul(x, activation=activation), "torch": with_torch},
    )
    if activation == "silu" and find_spec("liger_kernel"):
        from liger_kernel.ops import swiglu

        if packed := getattr(swiglu, "LigerFusedGateUpSiLUMulFunction", None):
            case.contenders["Liger"] = packed.apply
    return case


def with_generated(make: Callable[..., Case], *arguments: int | str) -> Case:
    case = make(*arguments)
    case.contenders["generated"] = fusejit.fuse(case.formula)
    return case


MAKERS: dict[str, Callable[..., Case]] = {
    "rms_norm": rms_norm,
    "fused_add_rms_norm": fused_add_rms_norm,
    "rms_norm_split_rope": rms_norm_split_rope,
    "silu_and_mul": partial(act_and_mul, "silu", functional.silu),
    "gelu_and_mul": partial(act_and_mul, "gelu", functional.gelu),
    "gelu_tanh_and_mul": partial(
        act_and_mul, "gelu_tanh", partial(functional.gelu, approximate="tanh")
    ),
    "relu_and_mul": partial(act_and_mul, "relu", functional.relu),
}
OPS = {name: partial(with_generated, make) for name, make in MAKERS.items()}
