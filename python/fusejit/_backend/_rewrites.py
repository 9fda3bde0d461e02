"""Changes to a graph that keep its meaning, and let more of it be fused."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fusejit._backend import _nodes
from fusejit._backend._nodes import argument, example, hints, name_of, storages, written_by
from fusejit._backend._rules import is_product, is_put
from fusejit._fuse.operations import OPERATIONS

_TRANSPOSES = {torch.ops.aten.numpy_T: "T", torch.ops.aten.mT: "mT"}


def spell_transposes_as_attributes(graph: Graph) -> None:
    """Some versions of Dynamo give them as operators."""
    for node in graph.nodes:
        if node.target in _TRANSPOSES:
            node.target, node.args = getattr, (*node.args, _TRANSPOSES[node.target])


def drop_idle_dropouts(graph: Graph) -> None:
    """One that is off gives its very input."""
    for node in graph.nodes:
        if "dropout" not in name_of(node) or "native" in name_of(node):
            continue
        by_default = node.kwargs.get("train", "alpha" not in name_of(node))
        if argument(node, 2, "training", by_default) is False or argument(node, 1, "p") == 0:
            source = argument(node, 0, "input")
            _nodes.note_same_memory(node, source)
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def drop_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_known = name_of(node) in OPERATIONS or name_of(node) in ("diff", "cumsum", "tril")
        is_pure = is_known and name_of(node) != "dropout" and not written_by(node)
        if not node.users and (is_pure or node.target is torch._C._log_api_usage_once):
            graph.erase_node(node)


def multiply_outer_products(graph: Graph) -> None:
    """A column times a row has no sums. RoPE's angles are made so."""
    for node in graph.nodes:
        if name_of(node) == "matmul" and len(node.args) == 2 and not node.kwargs:
            a, b = map(example, node.args)
            is_outer = min(a.dim(), b.dim()) > 1 and hints(a.shape[-1:]) == [1]
            if is_outer and a.dtype == b.dtype == example(node).dtype:
                node.op, node.target = "call_function", _outer
                node.meta["fusejit_name"] = "mul"


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).contiguous()


def multiply_patches(graph: Graph) -> None:
    """A convolution whose windows tile an image is a product, which cuDNN is slow at."""
    for node in graph.nodes:
        if name_of(node) != "conv2d" or node.kwargs or len(node.args) != 7:
            continue
        x, weight, _, stride, padding, dilation, groups = map(example, node.args)
        if not all(_nodes.is_plain(it) and it.is_cuda and it.dim() == 4 for it in (x, weight)):
            continue
        is_tiled = (stride, padding, dilation, groups) == (weight.shape[2:], (0, 0), (1, 1), 1)
        is_narrow = x.dtype == weight.dtype == example(node).dtype and x.dtype.itemsize == 2
        if (
            is_tiled
            and is_narrow
            and min(stride) >= 8  # On an H100, cuDNN wins with windows of 2, and draws with 4.
            and _nodes.memory_order(example(node)) == [0, 1, 2, 3]
        ):
            node.target, node.args = _embed_patches, node.args[:3]


def _embed_patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    height, width = weight.shape[2:]
    patches = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    y = torch.nn.functional.linear(patches.flatten(3), weight.flatten(1), bias)
    return y.permute(0, 3, 1, 2).contiguous()


def keep_positions(graph: Graph, owner: nn.Module) -> None:
    """Makes an `arange` once, where it is only added to give the places of a cache's rows."""
    known: dict[str, str] = {}
    for node in graph.nodes:
        if name_of(node) != "arange" or node.all_input_nodes:
            continue
        if all(name_of(it) == "add" and all(map(is_put, it.users)) for it in node.users):
            if (key := repr((node.args, node.kwargs))) not in known:
                known[key] = f"positions_{len(known)}"
                with torch.inference_mode(False):
                    owner.register_buffer(known[key], _nodes.run(node, {}))
            node.op, node.target, node.args, node.kwargs = "get_attr", known[key], (), {}
            node.meta["fusejit_name"] = ""


def count_last(graph: Graph) -> None:
    """Each layer of a cache counts its tokens. One kernel at the end does that for all."""
    counters: dict[Any, list[Any]] = defaultdict(list)
    used_later: set[int] = set()
    for node in reversed(graph.nodes):
        reads = storages(node.all_input_nodes)
        if _is_counter(node) and not reads & used_later:
            counters[node.args[1], example(node).dtype, example(node).device].append(node.args[0])
            graph.erase_node(node)
        used_later |= reads
    with graph.inserting_before(graph.output_node()):
        for (step, *_), tensors in counters.items():
            graph.call_function(torch._foreach_add_, (tensors, step))


def _is_counter(node: Node) -> bool:
    if name_of(node) != "add_" or node.users or node.kwargs or type(node.args[1]) is not int:
        return False
    its: Any = node.args[0]
    if not isinstance(value := example(its), Tensor) or not _nodes.is_plain(value):
        return False
    return bool(its.op == "placeholder" and value.dtype is torch.int64 and not value.is_inference())


def gather_products(graph: Graph) -> None:
    """Brings those of one x together, such as q's, k's and v's, for one kernel to take."""
    latest: dict[Any, Node] = {}
    for node in [*graph.nodes]:
        if _nodes.is_opaque(node) or written_by(node):
            latest.clear()
        elif is_product(node) and node.args:
            has_weights = all(each.op == "placeholder" for each in node.all_input_nodes[1:])
            if has_weights and node.args[0] in latest:
                latest[node.args[0]].append(node)
            latest[node.args[0]] = node if has_weights else latest.get(node.args[0], node)
