"""Lets Inductor leave out a copy. Importing this imports Inductor, which takes seconds."""

from typing import Any

from torch import Tensor
from torch._inductor.fx_passes.reinplace import InplaceableOp, inplaceable_ops
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V

from fusejit.library._operators import Kernel


def leave_out_where_possible(copy: Kernel) -> None:
    """The operator then gives its argument itself, if nothing else needs those values."""
    inplaceable_ops[copy] = InplaceableOp(reuse, 0)
    lowerings[reuse] = _lower_reuse


def reuse(x: Tensor) -> Tensor:
    """Only Inductor's analysis runs this. Given an alias of x, that would copy it to write it."""
    return x.new_empty_strided(x.shape, x.stride())


def _lower_reuse(x: Any) -> Any:
    # This runs the reads of x that Inductor has put off. An operator that writes to x would have
    # them run only after itself.
    x.realize()
    V.graph.mark_buffer_mutated(x.get_name())
    return x
