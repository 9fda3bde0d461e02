"""Turns one path through a layer's forward into steps, without running any of them.

Whenever the code could look at a step's result, the recorder needs that step's `outcome`. It stops
at the first that it has not been given, so the caller can run the steps so far and record again.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusejit._fuse.autograd_functions import is_within_function, noticing_functions
from fusejit._fuse.bytecode import HAS_HANDLER, reads_of, unpacked_count
from fusejit._fuse.proxy import Proxy
from fusejit._fuse.results import leaves_of, mapped
from fusejit._fuse.snapshot import unchanged
from fusejit._fuse.tracer import SETTINGS, name_of
from fusejit._fuse.watch import Watch
from fusejit._models import _kinds
from fusejit._models._children import Path, changes, sealed
from fusejit._models._reach import UnfitError
from fusejit._models._scheduler import Node, Scheduler
from fusejit._models._steps import CONSTANTS, Step, call, child_at, same

MAX_CALLS = 12
"""Of children, whose results all stay in memory until the forward returns."""

_BLANK = torch.empty((), device="cpu")


class _Stop(BaseException):
    """No forward catches it."""


class Symbol(Proxy):
    node: Node

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _Stop(f"it looks for a tensor's {name}")

    def __hash__(self) -> int:
        return id(self)


class Recorder(Scheduler, TorchFunctionMode):
    """The list starts with the module, if the function is a method, and the watched tensors."""

    def __init__(
        self,
        watch: Watch,
        outcomes: Sequence[Hashable],
        fuse: Callable[[list[Step], list[str]], Callable[..., Any]],
        inlined: Callable[[nn.Module], str | None],
    ) -> None:
        """`inlined` names the operation that a child counts as, if it may be fused."""
        super().__init__(1 + len(watch.tensors), fuse)
        self.watch, self.outcomes, self.inlined = watch, iter(outcomes), inlined
        self.calls: list[int] = []
        """The places of the children's results."""
        self.has_ended = self.links_results = False
        self.module, *self.tensors = self.inputs

    def run(self, roots: tuple[Any, ...]) -> None:
        function, args, kwargs = roots
        given = iter(self.tensors)
        args, kwargs = mapped(
            lambda it: self.symbol(next(given)) if isinstance(it, Tensor) else it, (args, kwargs)
        )
        if (module := self.watch.owner) is not None:
            args = sealed(module, self.call_child, self.refuse), *args[1:]
        before = mapped(id, (args, kwargs))
        try:
            with unchanged(self.watch, roots), noticing_functions(), self:
                result = function(*args, **kwargs)
                if mapped(id, (args, kwargs)) != before or (
                    module is not None and changes(module, args[0])
                ):
                    self.refuse("it changes its module or its arguments")
            if not {*_containers((*args, *kwargs.values()))}.isdisjoint(_containers(result)):
                self.refuse("it returns a list or a dict that it is given")
            self.finish(result)
        except _Stop as stop:
            if stop.args:
                raise UnfitError(*stop.args) from None

    def finish(self, result: Any) -> None:
        self.hand_over(result)
        self.add(same, (result,), {})
        self.has_ended = True

    def hand_over(self, item: Any) -> None:
        """Others may put a hook on these, so autograd must see each use that is made of them."""
        wanted = self.nodes_in(item)
        if self.has_used(wanted):
            self.hinder("it passes on a value that an earlier kernel has used")
        self.links_results |= self.materialize_in_turn(wanted)

    def refuse(self, reason: str) -> NoReturn:
        raise _Stop(reason)

    def hinder(self, reason: str) -> None:
        """Steps cannot do this, though `fuse` may."""
        self.refuse(reason)

    def outcome(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        for each in self.outcomes:
            return each
        raise _Stop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name == "_set_grad_enabled":
            self.hinder("it switches gradients on or off")
        if name in SETTINGS and not any(isinstance(each, Tensor) for each in args):
            return func(*args, **kwargs)
        self.check_frames()
        if _kinds.is_in_place(name, kwargs):
            self.hinder(f"it works in place, with {name}")
            return self.operate(name.removesuffix("_"), func, args, kwargs)
        if not _kinds.can_be_repeated(name):
            self.refuse(f"it uses {name}")
        return self.operate(name, func, args, kwargs)

    def operate(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        parts = self.unpacked_count() if name in _kinds.SPLITS else 0
        if parts is None or not _kinds.is_row_wise(name, args, kwargs):
            node, operands = self.add(func, args, kwargs), self.nodes_in((args, kwargs))
            weights = [self.tensors[at] for at in self.watch.captured.values()]
            node.has_free_width = _kinds.has_free_width(
                name, sum(each.base not in weights for each in operands)
            ) or (name != "linear" and any(each.has_free_width for each in operands))
            return self.looked_at(node, self.outcome(name, args, kwargs))
        node = Node(name, func, *mapped(self.node_of, (args, kwargs)))
        if name in _kinds.RESHAPES and node.base.place is not None:
            self.materialize([node])
        if parts:
            pieces = [Node("__getitem__", operator.getitem, (node, i), {}) for i in range(parts)]
            return tuple(map(self.symbol, pieces))
        return self.symbol(node)

    def call_child(self, path: Path, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.check_frames()
        if type(child).__call__ is not nn.Module.__call__:
            self.refuse(f"its {'.'.join(path)} has a __call__ of its own")
        found = self.add(child_at(path), (self.module,), {})
        is_simple = len(args) == 1 and isinstance(args[0], Tensor) and not kwargs
        if is_simple and (name := self.inlined(child)):
            return self.symbol(Node(name, _call_last, (self.node_of(args[0]), found), {}))
        # The child may write to what it is given.
        if any(_containers((*args, *kwargs.values()))):
            self.refuse("it gives a child a list or a dict")
        self.hand_over((args, kwargs))
        self.materialize_readers(self.nodes_in((args, kwargs)))
        result = self.add(call, (found, *args), kwargs)
        self.calls.append(self.next_place() - 1)
        if len(self.calls) > MAX_CALLS:
            self.refuse(f"it calls its children over {MAX_CALLS} times")
        return self.looked_at(result, self.outcome("", args, kwargs))

    def frames(self) -> Iterator[FrameType]:
        """Those of the function, and of what it has called."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not Recorder.run.__code__:
            if not frame.f_globals.get("__name__", "").startswith(("fusejit.", "torch.overrides")):
                yield frame
            frame = frame.f_back

    def check_frames(self) -> None:
        if is_within_function():
            self.refuse("it calls an autograd.Function")
        for frame in self.frames():
            if HAS_HANDLER in reads_of(frame.f_code).habits:
                self.hinder("it works within `with` or `try`")

    def unpacked_count(self) -> int | None:
        own = (it for it in self.frames() if not it.f_globals["__name__"].startswith("torch."))
        return next(map(unpacked_count, own), None)

    def symbol(self, node: Node) -> Any:
        made = Tensor._make_subclass(Symbol, _BLANK)
        made.node = node
        self.alive.append(weakref.ref(made))
        return made

    def node_of(self, item: Any) -> Any:
        if isinstance(item, Symbol):
            return item.node
        if isinstance(item, Tensor):
            if id(item) not in self.watch.captured:
                self.refuse("it reads a tensor that cannot be watched")
            if not self.is_weight(item):
                self.hinder("it reads a tensor that is neither a parameter nor a buffer")
            return self.tensors[self.watch.captured[id(item)]]
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        kinds = (*CONSTANTS, Node, type(...), torch.memory_format)
        if not all(isinstance(each, kinds) for each in parts):
            self.refuse(f"it passes on a {type(item).__name__}")
        return item

    def is_weight(self, tensor: Tensor) -> bool:
        """A child's hook may replace any other while the forward runs."""
        buffers = getattr(self.watch.owner, "_buffers", {}).values()
        return isinstance(tensor, nn.Parameter) or any(each is tensor for each in buffers)

    def nodes_in(self, item: Any) -> list[Node]:
        return [each for each in map(self.node_of, leaves_of(item)) if isinstance(each, Node)]

    def add(self, function: Any, args: Any, kwargs: Any, node: Node | None = None) -> Node:
        args, kwargs = mapped(self.node_of, (args, kwargs))
        return super().add(function, args, kwargs, node)

    def looked_at(self, node: Node, outcome: Any) -> Any:
        if outcome is Tensor:
            return self.symbol(node)
        if not isinstance(outcome, tuple):
            self.refuse(f"a call gives it a {outcome.__name__}")
        kind, inside = outcome
        if kind in CONSTANTS:
            return inside
        parts = [
            self.looked_at(self.add(operator.getitem, (node, i), {}, Node("", None, node)), each)
            for i, each in enumerate(inside)
        ]
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


def _call_last(x: Tensor, child: nn.Module) -> Any:
    return child(x)


def _containers(item: Any) -> Iterator[int]:
    """The ids of the lists and dicts in it."""
    if isinstance(item, (list, dict)):
        yield id(item)
    if isinstance(item, (tuple, list, dict)):
        for each in item.values() if isinstance(item, dict) else item:
            yield from _containers(each)
