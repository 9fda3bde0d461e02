"""decode_attention's cases for kernels.py."""

import torch
from torch import Tensor
from torch.nn import functional

import fusejit
from case import Case, random

DEFAULT_CASES = (
    "decode_attention/1x1024",
    "decode_attention/8x1024",
    "decode_attention/1x32768",
    "decode_attention/64x4096",
)


def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    return functional.scaled_dot_product_attention(grouped, k, v).reshape(q.shape)


def decode_attention(batch: int, length: int) -> Case:
    """Llama-3 8B's: 32 heads of queries and 8 of keys."""
    sizes = (32, 1), (8, length), (8, length)
    return Case(
        lambda: [random(batch, *each, 128).to(torch.bfloat16) for each in sizes],
        formula,
        {
            "fusejit": fusejit.decode_attention,
            "torch": lambda *all: functional.scaled_dot_product_attention(*all, enable_gqa=True),
        },
        rows=batch * length,
        compiles=False,
    )


OPS = {"decode_attention": decode_attention}
