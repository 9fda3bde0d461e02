"""Running a layer on each rank's own part of DTensors."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._models._reach import obstacle


def on_shards(
    function: Callable[..., Tensor], inputs: Sequence[Any], weight: Any, *, needs_whole_rows: bool
) -> Tensor | None:
    """function(*inputs, weight) as a DTensor; or None unless each rank can do its part alone.

    For that, the inputs must be divided alike, and every rank must have all of any weight.
    """
    if "torch.distributed.tensor" not in sys.modules:  # Then there are none, and it loads slowly.
        return None
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x = inputs[0]
    tensors = [*inputs] if weight is None else [*inputs, weight]
    if not all(type(each) is DTensor and each.device_mesh == x.device_mesh for each in tensors):
        return None
    if any(each.placements != x.placements or each.shape != x.shape for each in inputs):
        return None
    if weight is not None and not all(each.is_replicate() for each in weight.placements):
        return None
    for placement in x.placements:
        if type(placement) not in (Replicate, Shard):
            return None
        if needs_whole_rows and placement.is_shard(x.dim() - 1):
            return None

    parts = [each.to_local() for each in inputs]
    if weight is not None:
        # A rank that has some of the rows finds only their share of the weight's gradient.
        shares = [Partial() if each.is_shard() else Replicate() for each in x.placements]
        weight = weight.to_local(grad_placements=shares)
    if obstacle(*parts, weight):
        return None
    # The shape is given because the ranks' parts may differ in size.
    stride = torch.empty(x.shape, device="meta").stride()
    part = function(*parts, weight)
    return DTensor.from_local(part, x.device_mesh, x.placements, shape=x.shape, stride=stride)
