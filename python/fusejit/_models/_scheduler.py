"""Puts off row-wise operations until something else needs their result, and then fuses them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from fusejit._fuse.results import leaves_of, mapped
from fusejit._fuse.shaping import VIEWS
from fusejit._models import _kinds
from fusejit._models._steps import Place, Step, same

_ORDER = count()


class Node:
    """A value that is in the list, or else the operation that will give it."""

    def __init__(self, name: str = "", function: Any = None, *arguments: Any) -> None:
        self.name, self.function, self.arguments = name, function, arguments
        self.operands = [each for each in leaves_of(arguments) if isinstance(each, Node)]
        self.place: int | None = None
        self.order, self.was_fused = next(_ORDER), False
        self.has_free_width: bool = any(each.has_free_width for each in self.operands)
        self.base: Node = self.operands[0].base if self.operands and _kinds.is_free(name) else self
        """What it may share its memory with."""


class Scheduler:
    def __init__(
        self, inputs: int, fuse: Callable[[list[Step], list[str]], Callable[..., Any]]
    ) -> None:
        """`fuse` makes one function of steps, given also the names of their operations."""
        super().__init__()
        self.fuse, self.inputs = fuse, [Node() for _ in range(inputs)]
        for place, each in enumerate(self.inputs):
            each.place = place
        self.steps: list[Step] = []
        self.alive: list[weakref.ref[Any]] = []
        """The function's variables, each of which has a `node`."""

    def live(self) -> list[Node]:
        """Those that wait, and that the function still has."""
        symbols = [each() for each in self.alive]
        return [each.node for each in symbols if each is not None and each.node.place is None]

    def next_place(self) -> int:
        return len(self.inputs) + len(self.steps)

    def add(self, function: Any, args: Any, kwargs: Any, node: Node | None = None) -> Node:
        """A step that is taken now. Its result becomes `node`."""
        self.materialize([each for each in leaves_of((args, kwargs)) if isinstance(each, Node)])
        node = node or Node()
        node.place = self.next_place()
        self.steps.append(Step(function, *mapped(_placed, (args, kwargs))))
        return node

    def has_used(self, wanted: Sequence[Node]) -> bool:
        """Whether one of these was computed within a kernel that did not store it."""
        return any(each.place is None and each.was_fused for each in map(_viewed, wanted))

    def materialize_in_turn(self, wanted: Sequence[Node]) -> bool:
        """No kernel gives one that is made from another. Says whether there was such a one."""
        targets = [*dict.fromkeys(_viewed(each) for each in wanted if each.place is None)]
        below = _waiting([it for each in targets if each.place is None for it in each.operands])
        inner = [each for each in below if each in targets]
        for each in inner:
            self.materialize([each])
        self.materialize(wanted)
        return bool(inner)

    def materialize_readers(self, given: Sequence[Node]) -> None:
        """Before these are written to."""
        bases = {each.base for each in given}

        def reads(node: Node) -> bool:
            return any(it.base in bases for each in _waiting([node]) for it in each.operands)

        self.materialize([each for each in self.live() if each.base not in bases and reads(each)])

    def materialize(self, wanted: Sequence[Node]) -> None:
        """Views come last and by torch, so that they share what they would have."""
        targets = [*dict.fromkeys(_viewed(each) for each in wanted if each.place is None)]
        nodes = _waiting(targets)
        if _kinds.gains([it.name for it in nodes]) and not any(it.has_free_width for it in nodes):
            if any(each.was_fused for each in nodes):  # Or a chain would be computed ever again.
                targets += {_viewed(each): 0 for each in self.live() if _viewed(each) in nodes}
            self.fuse_nodes(nodes, [each for each in dict.fromkeys(targets) if each.place is None])
        for each in _waiting(wanted):
            each.place = self.next_place()
            self.steps.append(Step(each.function, *mapped(_placed, each.arguments)))

    def fuse_nodes(self, nodes: list[Node], targets: list[Node]) -> None:
        inputs = [*{it: 0 for each in nodes for it in each.operands if it.place is not None}]
        places = {each: Place(at) for at, each in enumerate([*inputs, *nodes])}

        def within(item: Any) -> Any:
            return mapped(lambda it: places[it] if isinstance(it, Node) else it, item)

        steps = [Step(each.function, *within(each.arguments)) for each in nodes]
        steps.append(Step(same, within([tuple(targets) if targets[1:] else targets[0]]), {}))
        for each in nodes:
            each.was_fused = True
        function = self.fuse(steps, [each.name for each in nodes])
        result = self.add(function, inputs, {}, None if targets[1:] else targets[0])
        for i, each in enumerate(targets if targets[1:] else ()):
            self.add(operator.getitem, (result, i), {}, each)


def _placed(item: Any) -> Any:
    return Place(item.place) if isinstance(item, Node) else item  # type: ignore[arg-type]


def _viewed(node: Node) -> Node:
    while node.place is None and node.name in VIEWS:
        node = node.operands[0]
    return node


def _waiting(wanted: Sequence[Node]) -> list[Node]:
    """Those that have to be computed for these, in order."""
    found: set[Node] = set()
    rest = [*wanted]
    while rest:
        if (node := rest.pop()).place is None and node not in found:
            found.add(node)
            rest += node.operands
    return sorted(found, key=lambda it: it.order)
