"""Cuts a graph into regions, by putting off each row-wise node until something needs its result.

A region gives only tensors that eager torch would have allocated, with the same order in memory.
Views are repeated within it, and made by torch for whatever else uses them. So every tensor shares
memory with the same others as in eager torch. Only a residual may differ in its type.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from fusejit._backend import _nodes, _rules
from fusejit._backend._nodes import example, hints, is_view, storages, written_by
from fusejit._backend._region import Failure, Region
from fusejit._backend._report import report
from fusejit._backend._residuals import is_residual
from fusejit._backend._rules import is_product, is_put
from fusejit._runtime.graphs import Plan

MAX_PENDING = 256
_SETTINGS = torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast  # type: ignore[attr-defined]


def _rows(node: Node) -> int:
    return prod(hints(example(node).shape[:-1]))


class Cutter:
    def __init__(self, graph: Graph) -> None:
        self.out = Graph()
        self.plans: list[Plan] = []
        self.places = {node: at for at, node in enumerate(graph.nodes)}
        self.last_writes = {
            it: self.places[node] for node in graph.nodes for it in written_by(node)
        }
        self.made: dict[Node, Node] = {}
        """The node of `out` that has each one's value."""
        self.in_fp32: dict[Node, Node] = {}
        """The same for residuals, which regions read unrounded."""
        self.done: set[Node] = set()
        self.pending: dict[Node, set[int]] = {}
        """With the storages that each reads."""
        self.views: set[Node] = set()
        """Those that a region may repeat."""
        self.factors: dict[Node, Node] = {}
        """For a pending product, or a function of such: the x that is multiplied."""
        self.traced: dict[Hashable, Any] = {}
        self.settings: dict[Node, Any] = {}
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            for node in graph.nodes:
                self.visit(node)

    def visit(self, node: Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            return self.leave(node)
        if node.op == "output" or _nodes.is_opaque(node):
            return self.pass_barrier(node)
        reason = _rules.obstacle(node) if _nodes.tensors_of([node, *node.all_input_nodes]) else ""
        if reason is None and is_view(node):
            return self.views.add(node)
        reads, writes = storages(node.all_input_nodes), written_by(node)
        self.flush(
            [it for it, its in self.pending.items() if its & writes or written_by(it) & reads]
        )
        if writes:  # What is a view in the example may be a copy, which then differs from its base.
            self.seal([each for each in self.views if storages(each) & writes])
        if reason is not None:
            return self.leave(node, reason)
        if len(self.pending) >= MAX_PENDING:
            self.flush(self.pending)
        self.put_off(node)
        self.pending[node] = reads

    def pass_barrier(self, node: Node) -> None:
        self.flush(self.pending)
        self.seal([*self.views])
        self.leave(node, "it may do anything" if _nodes.tensors_of(node) else "")
        if node.target in _SETTINGS:  # Regions are traced under them.
            self.settings[node] = _nodes.run(node, self.settings)

    def seal(self, views: list[Node]) -> None:
        """Has torch make those that are still needed, and no region repeat them."""
        for view in sorted(views, key=self.places.__getitem__):
            if self.is_used_beyond(view, set()):
                self.get(view)
        self.views.difference_update(views)
        self.done.update(views)

    def put_off(self, node: Node) -> None:
        """A kernel with products has a prologue that makes x, and an epilogue by column."""
        if is_put(node):
            self.keep_outside(node.args[0])
        operands = {it: self.base_of(it) for it in node.all_input_nodes}
        ends = {it: base for it, base in operands.items() if base in self.factors}
        if is_product(node):
            self.flush(ends.values())
            x = _nodes.argument(node, 0, "input")
            for each, base in operands.items():
                if each is not x or base not in self.pending:
                    self.keep_outside(each)
            self.factors[node] = x
        elif ends and self.can_finish(node, ends):
            self.flush([base for base in operands.values() if base not in self.factors])
            if all(base in self.factors for base in ends.values()):
                self.factors[node] = self.factors[next(iter(ends.values()))]
        else:
            self.flush(ends.values())

    def can_finish(self, node: Node, ends: dict[Node, Node]) -> bool:
        if is_put(node) or not _rules.is_by_column(node) or _rules.leads_to_reduction(node):
            return False
        tensors = _nodes.tensors_of([node, *ends, *ends.values()])
        layouts = {(*hints(each.shape), *_nodes.memory_order(each)) for each in tensors}
        return len(layouts) == 1 and len({self.factors[each] for each in ends.values()}) == 1

    def base_of(self, node: Any) -> Node:
        while node in self.views:
            node = node.args[0]
        base: Node = node
        return base

    def keep_outside(self, node: Any) -> None:
        self.get(node)
        self.views.discard(node)
        self.done.add(node)

    def get(self, node: Node) -> Node:
        if node in self.pending:
            self.flush([node])
        if node in self.in_fp32 and node not in self.made:
            self.made[node] = self.out.call_method("to", (self.in_fp32[node], example(node).dtype))
        if node not in self.made:
            self.made[node] = self.out.node_copy(node, self.get)
        return self.made[node]

    def leave(self, node: Node, reason: str = "") -> None:
        self.pending.pop(node, None)
        self.factors.pop(node, None)
        self.keep_outside(node)
        if "fusejit_op" in node.meta:
            report.fused[_nodes.label(node)] += 1
        elif reason and not is_view(node) and (_nodes.tensors_of(node) or written_by(node)):
            report.left[f"{_nodes.label(node)}: {reason}"] += 1

    def is_used_beyond(self, node: Node, inside: set[Node]) -> bool:
        return any(
            self.is_used_beyond(user, inside)
            if user in self.views
            else user not in inside and user not in self.done
            for user in node.users
        )

    def flush(self, nodes: Iterable[Node]) -> None:
        """The latest comes first, since its region may take in the others."""
        for node in sorted(nodes, key=self.places.__getitem__, reverse=True):
            while node in self.pending:
                self.advance(node)

    def advance(self, node: Node) -> None:
        """Computes a pending node, or else something that must come before it."""
        if is_put(node):
            roots = [each for each in self.pending if is_put(each)]
        else:
            factor = self.factors.get(node)
            roots = [it for it, its in self.factors.items() if its is factor] or [node]
        nodes = self.needed_by(roots)
        inside = set(nodes)
        kept = [it for it in nodes if it in self.pending and self.is_used_beyond(it, inside)]
        outputs = [each for each in kept if not is_put(each)]
        # Those would be computed again for each row, or in each block of a product.
        first = [
            each
            for each in outputs
            if each not in roots
            and (is_put(node) or node in self.factors or _rows(each) != _rows(node))
        ]
        if first:
            return self.flush(first)
        if not _rules.gains(nodes):
            return self.leave(node, "torch needs only one kernel for it")
        region = Region(nodes, outputs, self.in_fp32.keys() | filter(is_residual, outputs))
        if (key := region.key) not in self.traced:
            self.traced[key] = found = region.trace()
            self.plans += [] if isinstance(found, Failure) else [found[1]]
        if not isinstance(found := self.traced[key], Failure):
            return self.emit(region, found[0])
        if node in self.factors and self.base_of(self.factors[node]) in self.pending:
            return self.keep_outside(self.factors[node])
        self.leave(nodes[found.step], found.reason)

    def needed_by(self, roots: Iterable[Node]) -> list[Node]:
        found, rest = set(roots), [*roots]
        while rest:
            for each in rest.pop().all_input_nodes:
                if each not in found and (each in self.pending or each in self.views):
                    found.add(each)
                    rest.append(each)
        return sorted(found, key=self.places.__getitem__)

    def emit(self, region: Region, function: Any) -> None:
        inputs = [self.in_fp32.get(each) or self.get(each) for each in region.inputs]
        start = self.places[region.nodes[0]]
        for at, each in enumerate(region.inputs if _rules.is_trained(region.inputs) else ()):
            # The backward pass reads the inputs again, where torch's may not have.
            if isinstance(example(each), torch.Tensor) and any(
                self.last_writes.get(it, -1) > start for it in storages(each)
            ):
                inputs[at] = self.out.call_method("clone", (inputs[at],))
        result = self.out.call_function(function, tuple(inputs))
        for at, node in enumerate(region.outputs):
            made, (place, order) = result, region.results[at]
            if len(region.outputs) > 1:
                made = self.out.call_function(operator.getitem, (result, at))
            if order != sorted(order):
                made = self.out.call_method("permute", (made, [*map(order.index, sorted(order))]))
            (self.in_fp32 if place in region.widened else self.made)[node] = made
        for node in region.nodes:
            if self.pending.pop(node, None) is not None:
                self.factors.pop(node, None)
                self.done.add(node)
            if is_put(node):
                self.made[node] = self.get(node.all_input_nodes[0])
        report.fused[str(region)] += 1
