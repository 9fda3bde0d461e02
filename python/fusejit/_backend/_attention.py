"""Attention without a copy of the keys for each head of queries, or a mask that says nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusejit._backend import _masks, _nodes
from fusejit._backend._nodes import argument, example, hints, is_symbolic, name_of, storages
from fusejit._backend._rules import is_trained
from fusejit._ops.attention import decode_attention

MAX_QUERIES = 16
"""For each head of keys. With more, the tensor cores pay."""

_DEFAULTS = {
    "query": None,
    "key": None,
    "value": None,
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}


def rewrite_attention(graph: Graph) -> list[Callable[[], object]]:
    """Gives calls that compile the kernels which the graph now needs."""
    jobs = {}
    written = {each for node in graph.nodes for each in _nodes.written_by(node)}
    pattern_of = cache(partial(_masks.pattern_of, written=written))
    for node in [it for it in graph.nodes if name_of(it) == "scaled_dot_product_attention"]:
        old = {key: argument(node, at, key, it) for at, (key, it) in enumerate(_DEFAULTS.items())}
        tensors = _nodes.tensors_of([old[key] for key in ("query", "key", "value")])
        if not all(_nodes.is_plain(it) and it.is_cuda and it.dim() == 4 for it in tensors):
            continue
        if old["dropout_p"] != 0:  # Another of torch's kernels would draw other numbers.
            continue
        given = old | _simpler_mask(old, pattern_of)
        with graph.inserting_before(node):
            k, v = (_unrepeated(given[key], node) for key in ("key", "value"))
        grouped = given
        if k is not None and v is not None and _sizes(k) == _sizes(v):
            grouped = given | {"key": k, "value": v, "enable_gqa": True}
        q, k = example(grouped["query"]), example(grouped["key"])
        # Only then are torch's fast kernels sure to take grouped heads.
        if given["attn_mask"] is None and example(node).dtype.itemsize == 2:
            given = grouped
        elif _is_decoding(node, grouped):
            node.target, node.args = decode_attention, tuple([*grouped.values()][:4])
            node.kwargs, node.meta["fusejit_op"] = {"scale": given["scale"]}, True
            node.meta["fusejit_name"] = ""
            sizes = hints(q.shape[1:]), hints(k.shape[1:2])[0], q.dtype, q.device
            jobs[repr(sizes)] = partial(_attend_to_scratch, *sizes)
            continue
        if given != old:
            order = None if _is_copied(node) else _nodes.memory_order(example(node))
            node.target, node.args, node.kwargs = _attend, (order,), given
    return [*jobs.values()]


def _simpler_mask(given: dict[str, Any], pattern_of: Callable[[Node], Any]) -> dict[str, Any]:
    whole = mask = given["attn_mask"]
    if mask is None or given["is_causal"] is not False:
        return {}
    while name_of(mask) == "expand":
        mask = mask.args[0]
    lengths = [example(given[key]).shape[2] for key in ("query", "key")]
    is_whole = not any(map(is_symbolic, lengths)) and hints(lengths) == _sizes(mask)[-2:]
    if pattern_of(mask) == _masks.ALL or (pattern_of(mask) == _masks.CAUSAL and is_whole):
        return {"attn_mask": None, "is_causal": pattern_of(mask) == _masks.CAUSAL}
    # torch's fast kernels take no mask that is broadcast along the keys.
    is_spread = hints(example(whole).stride())[-1:] == [0] and _sizes(whole)[-1] != 1
    return {"copies_mask": True} if is_spread else {}


def _is_copied(node: Node) -> bool:
    """Whether its order in memory cannot show."""
    return all(
        name_of(it) == "contiguous" or (name_of(it) in ("transpose", "permute") and _is_copied(it))
        for it in node.users
    )


def _attend(order: list[int] | None, copies_mask: bool = False, **given: Any) -> Tensor:
    """Each of torch's kernels gives its own order in memory."""
    if copies_mask:
        given["attn_mask"] = given["attn_mask"].contiguous()
    y = torch.nn.functional.scaled_dot_product_attention(**given)
    if order is None:
        return y
    return y.permute(order).contiguous().permute(*map(order.index, sorted(order)))


def _sizes(node: Any) -> list[Any]:
    return hints(example(node).shape)


def _unrepeated(node: Node, user: Node) -> Node | None:
    """The heads that `node` has several copies of, side by side."""
    source: Any = node.args[0] if node.args else None
    if name_of(node) == "repeat_interleave" and argument(node, 2, "dim") in (1, -3):
        is_repeat = isinstance(argument(node, 1, "repeats"), int)
    else:
        is_repeat = name_of(node) in ("reshape", "flatten") and _is_spread(source, node)
    between: list[int] = []
    at = node
    while is_repeat and (at := at.next) is not user:
        between += _nodes.written_by(at)
    if not is_repeat or storages([source, node]) & {*between}:
        return None
    if example(source).dim() == 4:
        return source  # type: ignore[no-any-return]
    first = node.graph.call_method("select", (source, 2, 0))
    first.meta["example_value"] = example(source).select(2, 0)
    return first


def _is_spread(source: Node, flat: Node) -> bool:
    if len(sizes := _sizes(source)) != 5 or hints(example(source).stride())[2] != 0:
        return False
    return _sizes(flat) == [sizes[0], sizes[1] * sizes[2], *sizes[3:]]


def _is_decoding(node: Node, given: dict[str, Any]) -> bool:
    q, k, v, mask = (example(each) for each in [*given.values()][:4])
    if given["is_causal"] is not False or is_trained(node.all_input_nodes):
        return False
    if any(map(is_symbolic, q.shape[1:])):
        return False
    (batch, heads, queries, width), keys = hints(q.shape), hints(k.shape)
    return (
        q.dtype == k.dtype == v.dtype == example(node).dtype != torch.float64
        and (mask is None or (_nodes.is_plain(mask) and mask.dtype in (torch.bool, q.dtype)))
        and keys == hints(v.shape)
        and keys[0] == batch
        and all(keys)
        and 0 < heads // keys[1] * queries <= MAX_QUERIES
        and width <= 256
        and _nodes.memory_order(example(node)) == _nodes.memory_order(q)
    )


def _attend_to_scratch(
    sizes: list[int], key_heads: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    q = torch.empty(1, *sizes, dtype=dtype, device=device)
    k = q.new_empty(1, key_heads, 1, sizes[-1])
    return decode_attention(q, k, k)
