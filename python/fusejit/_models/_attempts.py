"""`fuse` for code that did not ask for it: a call that cannot be fused runs the function itself."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusejit import _native
from fusejit._fuse.function import MAX_TRACES, Fused
from fusejit._fuse.results import leaves_of
from fusejit._fuse.shards import is_sharded
from fusejit._fuse.trace import Trace
from fusejit._fuse.values import active
from fusejit._fuse.watch import Watch
from fusejit._models._layouts import Order, in_memory_order, inverted, order_of, orders_in, permuted
from fusejit._models._reach import (
    UnfitError,
    obstacle,
    reason_for,
    running_modules,
    warn_of_original,
)
from fusejit._models._rehearsal import rehearsal, rehearse
from fusejit._runtime.graphs import Plan

MAX_GRAPHS = 16
"""For one set of types and widths. A setting that changes at each step must not compile at each."""
MAX_WIDTHS = 4
"""For one layer. Beyond that its last dimension must be a length."""


def tensors_to_fuse(args: Any, kwargs: Any) -> list[Tensor]:
    """None are, if they are all on the CPU or belong to another function's trace."""
    found = [each for each in leaves_of((args, kwargs)) if isinstance(each, Tensor)]
    if active.recording or not any(each.is_cuda or each.is_meta for each in found):
        return []
    return found


def check_reach(tensors: Sequence[Tensor]) -> None:
    if reason := obstacle([each._local_tensor if is_sharded(each) else each for each in tensors]):  # type: ignore[attr-defined]
        raise UnfitError(reason)


def _signature(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple([(each.dtype, each.dim(), each.shape[-1:]) for each in tensors])


class Attempt(Fused[..., Any]):
    def __init__(self, function: Callable[..., Any], label: str) -> None:
        super().__init__(function)
        self.__class__, self.label = Attempt, label
        self._refusals: list[tuple[_native.Trace, tuple[Any, ...], str]] = []
        self._graphs: dict[tuple[Any, ...], set[tuple[str, ...]]] = {}
        self._widths: WeakKeyDictionary[nn.Module, set[Any]] = WeakKeyDictionary()

    def _call_compiled(self, args: Any, kwargs: Any) -> Any:
        from fusejit._fuse.compiled import call

        return call(self._site, self.__wrapped__, args, kwargs)

    def _site(self, roots: tuple[Any, ...]) -> Any:
        """It is traced at once, so that Dynamo can still take the function itself."""
        from fusejit._fuse.compiled import Site

        try:
            watch = Watch(roots)
            check_reach(watch.tensors)
            site = Site(roots, watch)
            site.trace(watch.tensors, watch.numbers)
        except Exception as error:
            return warn_of_original(self.label, reason_for(error))
        return site

    def _call_slowly(self, args: Any, kwargs: Any) -> Any:
        if tensors := tensors_to_fuse(args, kwargs):
            if rehearsal.is_on:
                rehearsal.add_plan(self.plan(*args, **kwargs))
                rehearsal.stop()
            try:
                check_reach(tensors)
                call = self._prepare((self.__wrapped__, args, kwargs))
            except Exception as error:  # If the fault is the caller's, the original raises too.
                warn_of_original(self.label, reason_for(error))
            else:
                return call()
        return self.__wrapped__(*args, **kwargs)

    def _traces_for(self, roots: tuple[Any, ...]) -> Any:
        for guard, signature, reason in self._refusals:
            if (found := guard.gather(roots)) and _signature(found[0]) == signature:
                raise UnfitError(reason)
        if traced := super()._traces_for(roots):
            check_reach([traced[1][place] for place in traced[0].sources])
        return traced

    def _new_trace(self, roots: tuple[Any, ...], watch: Watch) -> Trace:
        check_reach(watch.tensors)
        signature = _signature(watch.tensors)
        graphs = self._graphs.setdefault(signature, set())
        if len(graphs) >= MAX_GRAPHS:
            raise UnfitError(f"its settings have had over {MAX_GRAPHS} values")
        try:
            if "print" in watch.builtins:
                raise UnfitError("it prints")
            self._check_widths(watch.tensors)
            trace = super()._new_trace(roots, watch)
        except Exception as error:
            self._refusals = [
                (watch.guard(), signature, reason_for(error)),
                *self._refusals[:MAX_TRACES],
            ]
            raise
        graphs.add(tuple([each.program.text for each in trace.launches]))
        rehearse(watch.tensors[0], Plan(trace.programs(watch.tensors)))
        return trace

    def _check_widths(self, tensors: Sequence[Tensor]) -> None:
        for module in islice(running_modules(), 1):
            seen = self._widths.setdefault(module, set())
            widths = tuple([each.shape[-1:] for each in tensors])
            if widths not in seen and len(seen) >= MAX_WIDTHS:
                raise UnfitError("the width of its rows keeps changing")
            seen.add(widths)


class Layer:
    """An Attempt whose results lie in memory as the function's own do."""

    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self.function, self.label = function, label
        self.usual, self.turned = Attempt(function, label), Attempt(in_memory_order, label)
        self.orders: dict[Order, tuple[tuple[Order, ...], tuple[Order, ...]]] = {}
        """By the order of its first tensor: those of its results, and their inverses."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or active.recording or not args:
            return self.usual(*args, **kwargs)
        x = args[0] if len(args) == 1 or type(args[0]) is Tensor else args[1]
        order = order_of(x) if type(x) is Tensor and not x.is_contiguous() else ()
        if not order or not (x.is_cuda or tensors_to_fuse(args, kwargs)):
            return self.usual(*args, **kwargs)
        if order not in self.orders:
            with torch.no_grad():
                found = orders_in(self.function(*args, **kwargs))
            self.orders[order] = found, inverted(found)
        orders, back = self.orders[order]
        if not any(orders):
            return self.usual(*args, **kwargs)
        if any(each[-1] != len(each) - 1 for each in orders if each):
            warn_of_original(self.label, "its last dimension is not the innermost in memory")
            return self.function(*args, **kwargs)
        return permuted(self.turned(args[0], self.function, orders, *args[1:], **kwargs), back)
