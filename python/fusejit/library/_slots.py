"""The slots of a state that an update op changes."""

import torch
from torch import Tensor

from fusejit.library._op import Op


def check_slots(op: Op, state: Tensor, name: str, indices: Tensor | None, batch: int) -> None:
    op.require_shape(name, indices, [batch])
    op.require(
        indices is not None or state.shape[0] == batch,
        lambda: (
            f"the state has {state.shape[0]} slots for a batch of {batch}; "
            f"without {name} they must be as many"
        ),
    )


def rows_and_slots(state: Tensor, indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows of the batch that have a slot, and those slots."""
    slots = torch.arange(len(state)) if indices is None else indices.long()
    rows = ((slots >= 0) & (slots < len(state))).nonzero()[:, 0]
    return rows, slots[rows]
