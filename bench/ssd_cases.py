"""The cases of Mamba-2's scan for kernels.py."""

import math
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import fusejit
from case import Case, random
from fusejit._definitions.ssd import ssd as definition

SIZES = "4x2048x80", "1x512x80", "1x16384x80", "2x4096x128"
DEFAULT_CASES = tuple(f"{op}/{sizes}" for op in ("ssd", "ssd_backward") for sizes in SIZES)
HEAD_SIZE, STATES = 64, 128
CHUNK_SIZES = 64, 128, 256


def ours(*inputs: Tensor) -> Tensor:
    out: Tensor = fusejit.ssd(*inputs[:6], dt_bias=inputs[6], dt_softplus=True)
    return out


def upstream(chunk_size: int, *inputs: Tensor) -> Tensor:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    out: Tensor = mamba_chunk_scan_combined(
        *inputs[:5], chunk_size, inputs[5], dt_bias=inputs[6], dt_softplus=True
    )
    return out


def formula(*inputs: Tensor) -> Tensor:
    return definition(*inputs[:6], None, inputs[6], None, None, None, True, 0.0, math.inf)[0]


def ssd(batch: int, length: int, heads: int) -> Case:
    """A and dt_bias are as Mamba-2 initialises them. 128 heads have 8 groups, as at 7B."""
    groups = 8 if heads == 128 else 1

    def make_inputs() -> list[Tensor]:
        x, dt = random(batch, length, heads, HEAD_SIZE), random(batch, length, heads)
        B, C = (random(batch, length, groups, STATES) for _ in range(2))
        A, D, steps = torch.rand(3, heads, device="cuda")
        return [x, dt, -1 - 15 * A, B, C, D, (1e-3 * 100**steps).expm1().log()]

    case = Case(make_inputs, formula, {"fusejit": ours}, rows=batch * length, compiles=False)
    if find_spec("mamba_ssm"):
        case.contenders |= {f"mamba_ssm/{size}": partial(upstream, size) for size in CHUNK_SIZES}
    return case


OPS = {"ssd": ssd}
