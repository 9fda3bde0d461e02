"""Which nodes are worth offering to the tracer, and why the others are left to torch."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.fx import Node

from fusejit import _native
from fusejit._backend._nodes import (
    argument,
    example,
    hints,
    is_plain,
    is_symbolic,
    is_view,
    name_of,
    tensors_of,
    written_by,
)
from fusejit._fuse.operations import OPERATIONS

_FLOATS = torch.float32, torch.float16, torch.bfloat16
_BY_TORCH = frozenset(
    """arange empty empty_like full full_like ones ones_like zeros zeros_like new_empty new_full
    new_ones new_zeros new_tensor tensor scalar_tensor as_tensor embedding index_select gather
    take_along_dim scatter one_hot cuda""".split()
)
"""The tracer knows these, but their rows are seldom a model's widths."""
_OVER_ROWS = frozenset(
    """layer_norm rms_norm softmax softmin log_softmax normalize cross_entropy logsumexp
    cosine_similarity""".split()
)
"""Each is worth a kernel of ours by itself."""
_REDUCTIONS = _OVER_ROWS | set("sum mean amax amin var std norm linalg_vector_norm".split())
_NOT_BY_COLUMN = _OVER_ROWS | {"cat", "concat", "flip", "roll", "pad", "linear", "glu"}


def is_put(node: Node) -> bool:
    """Whether it writes rows of a table, such as a cache, at a tensor of indices."""
    if name_of(node) == "__setitem__":
        return bool(tensors_of(node.args[1]))
    return name_of(node) == "index_copy_" and len(node.args) == 4


def is_product(node: Node) -> bool:
    return name_of(node) == "linear"


def is_trained(nodes: Sequence[Node]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_of(nodes))


def has_few_rows(x: Tensor) -> bool:
    is_static = not any(map(is_symbolic, x.shape))
    return is_static and prod(hints(x.shape[:-1])) <= _native.max_product_rows


def obstacle(node: Node) -> str | None:
    name, inputs = name_of(node), node.all_input_nodes
    if not is_put(node) and written_by(node):
        return "it works in place"
    if not is_put(node) and (name not in OPERATIONS or name in _BY_TORCH):
        return "it is not row-wise"
    if name == "dropout":
        return "it draws random numbers"
    given, made = tensors_of(inputs), tensors_of(node)
    if not given or not (is_put(node) or is_view(node) or isinstance(example(node), Tensor)):
        return "it does not make one tensor from others"
    if reason := _obstacle_in(given + made):
        return reason
    if is_put(node):
        return "it has a gradient" if is_trained(inputs) else None
    if not any(each.is_floating_point() for each in given + made):
        is_index = not is_view(node) and all(is_put(user) for user in node.users)
        return None if is_index else "it works on integers, whose rows are mostly lengths"
    if is_view(node):
        return _view_obstacle(node)
    if name == "__getitem__":
        return "it picks by index"
    return _product_obstacle(node) if is_product(node) else None


def _obstacle_in(tensors: Sequence[Tensor]) -> str | None:
    for each in tensors:
        if not is_plain(each):
            return "it meets a tensor subclass, or one that is not dense"
        if not each.is_cuda or each.device != tensors[0].device:
            return "its tensors are not all on one GPU"
        if each.dtype is torch.float64 or each.is_complex():
            return f"it meets {each.dtype}"
        if not all(hints(each.shape)):
            return "a size is 0, or depends on the data"
        if each.is_floating_point() and any(map(is_symbolic, each.shape[-1:])):
            return "the width of its rows is dynamic, so each would compile anew"
    return None


def _view_obstacle(node: Node) -> str | None:
    if not isinstance(base := example(node.args[0]), Tensor):
        return None
    if any(not tensors_of(each) for each in node.all_input_nodes):
        return "it names a dynamic size"
    for each in tensors_of(node):
        is_part = prod(hints(each.shape)) < prod(hints(base.shape))
        if is_part and prod(hints(each.shape[:-1])) < prod(hints(base.shape[:-1])):
            return "it takes some of the rows"
    return None


def _product_obstacle(node: Node) -> str | None:
    x, weight = (example(argument(node, *it)) for it in enumerate(("input", "weight")))
    if not has_few_rows(x):
        return f"cuBLAS takes products that may have over {_native.max_product_rows} rows"
    if is_trained(node.all_input_nodes):
        return "cuBLAS takes products that have a gradient"
    if not x.dtype == weight.dtype == example(node).dtype or x.dtype not in _FLOATS:
        return "cuBLAS takes products of mixed types"
    if weight.dim() != 2 or hints(weight.stride()) != [*hints(weight.shape[1:]), 1]:
        return "cuBLAS takes weights that are not contiguous"
    return None


def is_by_column(node: Node) -> bool:
    """Whether each of its elements depends only on those at the same place."""
    own = hints(example(node).shape) if isinstance(example(node), Tensor) else None
    is_wide = any(hints(each.shape) == own for each in tensors_of(node.all_input_nodes))
    return is_wide and name_of(node) not in _NOT_BY_COLUMN


def leads_to_reduction(node: Node) -> bool:
    """Whether it is a step on the way from one tensor to a sum over its rows, as in a norm."""
    return len(node.all_input_nodes) == 1 and any(
        leads_to_reduction(user) if is_by_column(user) else name_of(user) in _REDUCTIONS
        for user in node.users
    )


def gains(nodes: Sequence[Node]) -> bool:
    """Whether one kernel of ours is better than torch's for these."""
    kernels = [each for each in nodes if not is_view(each)]
    return len(kernels) > 1 or any(is_product(it) or name_of(it) in _OVER_ROWS for it in kernels)
