"""The matrix product's cases for kernels.py."""

import torch
from torch.nn import functional

import fusejit
from case import Case, random, wide

DEFAULT_CASES = (
    "linear/1x4096x4096",
    "linear/1x14336x4096",
    "linear/1x4096x14336",
    "linear/8x4096x4096",
    "linear/16x4096x14336",
    "linear/4096x4096x4096",
)


def linear(rows: int, outputs: int, inputs: int, dtype: str = "bfloat16") -> Case:
    return Case(
        lambda: [random(n, inputs).to(getattr(torch, dtype)) for n in (rows, outputs)],
        lambda x, weight: functional.linear(wide(x), wide(weight)).to(x.dtype),
        {"fusejit": fusejit.linear, "cuBLAS": functional.linear},
        least_sets=10,
        compiles=False,
    )


OPS = {"linear": linear}
