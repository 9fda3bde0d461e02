"""A case of kernels.py: an op's inputs, its formula, and who implements it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Function = Callable[..., Tensor | Sequence[Tensor]]


@dataclass
class Case:
    make_inputs: Callable[[], list[Tensor]]
    formula: Function
    """In plain PyTorch. It is what torch.compile gets, and in fp64 the reference."""
    contenders: dict[str, Function] = field(default_factory=dict)
    unneeded_in_backward: int = 0
    """How many tensors of the first input's size the backward pass need not read or write."""
    backward_contenders: dict[str, Function] = field(default_factory=dict)
    """Those that differ from another only in the backward pass."""
    rows: int | None = None
    """The tokens, if they are not the first dimension."""
    state: int | None = None
    """The input that the op updates in place."""
    least_sets: int = 1
    """How many sets of inputs to rotate through, however few the rows."""
    trained: int | None = None
    """How many of the first inputs get a gradient, if not all."""
    compiles: bool = True
    """Whether the formula is fit for torch.compile."""


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
