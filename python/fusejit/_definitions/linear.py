"""The matrix products."""

from typing import Any

import torch
from torch import Tensor

from fusejit._definitions.common import ACTIVATIONS, widened
from fusejit._errors import CommunicationError, InvalidArgumentError
from fusejit._runtime.communicator import CPU_GROUPS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    residual, activation, _ = rest
    with torch.autocast("cpu", enabled=False):
        y = torch.nn.functional.linear(
            widened(x), widened(weight), bias if bias is None else widened(bias)
        )
    y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def linear_allreduce(
    x: Tensor, weight: Tensor, bias: Tensor | None, number: int, _: bool
) -> Tensor:
    if number not in CPU_GROUPS:
        raise InvalidArgumentError("linear_allreduce: x is on the CPU, but the communicator is not")
    y = linear(x, weight, bias, None, "none", False)
    if (reference := CPU_GROUPS[number]) is not None:
        if (group := reference()) is None:
            raise CommunicationError("linear_allreduce: the process group has been destroyed")
        torch.distributed.all_reduce(y, group=group)
    return y
