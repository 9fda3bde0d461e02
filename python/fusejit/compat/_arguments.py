"""What the functions do with their arguments before an op has checked them."""

from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError


def check_given(function: str, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            raise InvalidArgumentError(f"{function}: {name} is None; it must be a tensor")


def as_int32(indices: Tensor | None) -> Tensor | None:
    return indices.int() if indices is not None and indices.dtype == torch.int64 else indices


def as_state(state: Any, x: Tensor) -> Any:
    """In the type of the states that go with x. None stays None."""
    return None if state is None else state.to(torch.promote_types(x.dtype, torch.float32))
