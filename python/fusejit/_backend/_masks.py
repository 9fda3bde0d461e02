"""Attention masks that no input decides. transformers builds them while Dynamo traces it, where it
would otherwise pass none, and torch's attention is several times slower with one."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fusejit._backend import _nodes
from fusejit._backend._nodes import example, name_of
from fusejit._fuse.operations import OPERATIONS

ALL, CAUSAL = "all", "causal"

_REPEATABLE = {*OPERATIONS, "diff", "cumsum", "tril", "triu"} - {"dropout"}


def pattern_of(mask: Node, written: set[int]) -> str | None:
    """Which keys a mask of bools shows at every call, if that is all or those up to the query."""
    if example(mask).dtype is not torch.bool or example(mask).dim() < 2:
        return None
    needed, rest = {mask}, [mask]
    while rest:
        if not _is_repeatable(node := rest.pop(), written):
            return None
        rest += [each for each in node.all_input_nodes if each not in needed]
        needed.update(node.all_input_nodes)
    values: dict[Node, Any] = {}
    for node in sorted(needed):
        values[node] = _nodes.run(node, values)
    shown = values[mask]
    if shown.all():
        return ALL
    return CAUSAL if (shown == shown.new_ones(shown.shape[-2:]).tril()).all() else None


def _is_repeatable(node: Node, written: set[int]) -> bool:
    """Floats are not, since autocast may change them."""
    return (
        name_of(node) in _REPEATABLE
        and "empty" not in name_of(node)
        and not _nodes.storages(node) & written
        and not any(each.is_floating_point() for each in _nodes.tensors_of(node))
    )
