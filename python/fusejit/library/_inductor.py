"""Lets Inductor leave out a copy. Importing this imports Inductor, which takes seconds."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes.reinplace import InplaceableOp, _generalized_scatter, inplaceable_ops
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V
from torch.fx import Node

from fusejit.library._operators import Kernel


@cache
def leave_out_where_possible(copy: Kernel) -> None:
    """The operator then gives its argument itself, if nothing else needs those values."""
    inplaceable_ops[copy] = InplaceableOp(reuse, 0)
    lowerings[reuse] = _lower_reuse
    for write in _generalized_scatter, torch.ops.aten.index_put.default:
        rule = inplaceable_ops[write]
        check = partial(_may_be_in_place, copy, rule.extra_check)
        inplaceable_ops[write] = replace(rule, extra_check=check)


def _may_be_in_place(copy: Kernel, otherwise: Kernel, write: Node) -> bool:
    """For a write to a part of a tensor just before the copy, such as zeros to a slot.

    Inductor would copy all of the tensor for it, or else not see that a later write spoils it.
    """
    if any(user.target is copy for user in write.users):
        return not _is_given_out(write)
    return bool(otherwise(write))


def _is_given_out(node: Node) -> bool:
    return any(
        user.op == "output"
        or user.target is torch.ops.aten.copy_.default
        or (get_node_storage(user) == get_node_storage(node) and _is_given_out(user))
        for user in node.users
    )


def reuse(x: Tensor) -> Tensor:
    """Only Inductor's analysis runs this. Given an alias of x, that would copy it to write it."""
    return x.new_empty_strided(x.shape, x.stride())


def _lower_reuse(x: Any) -> Any:
    # This runs the reads of x that Inductor has put off. An operator that writes to x would have
    # them run only after itself.
    x.realize()
    V.graph.mark_buffer_mutated(x.get_name())
    return x
