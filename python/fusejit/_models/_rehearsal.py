"""Compiles a model's kernels side by side at its first call, where they would come one by one.

It starts one layer of each kind on scratch tensors, with its children left out, as far as that
layer's kernels. Nothing depends on its guesses: a kernel that it misses is compiled when it is met.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from fusejit._fuse.values import active
from fusejit._models._children import Path, redirected
from fusejit._models._reach import obstacle, quiet, running_modules
from fusejit._runtime.graphs import Plan
from fusejit._runtime.settings import settings

_layers: WeakKeyDictionary[nn.Module, WeakSet[nn.Module]] = WeakKeyDictionary()
"""For each layer of a model that has not run yet, all of them."""


class _Enough(BaseException):
    """The layer's kernels are known."""


class Rehearsal(threading.local):
    is_on = False
    arch: str
    jobs: list[Callable[[], object]]

    def add(self, job: Callable[[], object]) -> None:
        self.jobs.append(partial(_with_gradients, torch.is_grad_enabled(), job))

    def add_plan(self, plan: Plan) -> None:
        self.jobs += [partial(each.compile, self.arch) for each in plan._parts()]

    def stop(self) -> NoReturn:
        raise _Enough


rehearsal = Rehearsal()


def _with_gradients(is_enabled: bool, job: Callable[[], object]) -> None:
    with torch.set_grad_enabled(is_enabled):
        job()


def expect(layers: Iterable[nn.Module]) -> None:
    group = WeakSet(layers)
    _layers.update(dict.fromkeys(group, group))


def rehearse(x: Tensor, plan: Plan) -> None:
    """If a model's first call has come to `plan`, with an `x` of its batch and length."""
    group = next((_layers[each] for each in running_modules() if each in _layers), None)
    if group is None or rehearsal.is_on or type(x) is not Tensor or not x.is_cuda:
        return
    layers = [each for each in [*group] if _layers.pop(each, None) is not None]
    cores, chosen = len(os.sched_getaffinity(0)), settings()
    if cores == 1 or chosen["compile"] == "off" or not chosen["cache_size"]:
        return
    with suppress(Exception):
        if torch.cuda.is_current_stream_capturing():
            return
        rehearsal.arch = "sm_{}{}".format(*torch.cuda.get_device_capability(x.device))
        rehearsal.jobs = []
        rehearsal.add_plan(plan)
        for layer in {_likeness(each): each for each in layers}.values():
            _start(layer, x)
        with ThreadPoolExecutor(cores) as pool:
            for job in rehearsal.jobs:
                pool.submit(job)  # An error comes again when the kernel is needed.
    rehearsal.jobs = []


def _likeness(layer: nn.Module) -> tuple[Any, ...]:
    return type(layer), *[(each.shape, each.dtype) for each in layer.parameters()]


def example_for(layer: nn.Module, x: Tensor) -> Tensor:
    """A guess at its input, with the leading sizes and the device of `x`."""
    first = next(layer.parameters())
    widths: Any = (each.in_features for each in layer.children() if hasattr(each, "in_features"))
    return x.new_empty(*x.shape[:-1], next(widths, first.shape[-1]), dtype=first.dtype)


def _start(layer: nn.Module, x: Tensor) -> None:
    parameters = [*layer.parameters()]
    if not parameters or obstacle(parameters) or any(it.device != x.device for it in parameters):
        return
    copy = redirected(layer, _left_out)
    vars(copy)["training"] = False  # So that it draws no random numbers.
    rehearsal.is_on = True
    # A checkpoint would count the tensors saved and the products, and miss them when it recomputes.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    try:
        with suppress(_Enough, Exception), quiet.on(), unhooked, _disable_current_modes():
            type(layer).forward(copy, example_for(layer, x).requires_grad_(x.requires_grad))
    finally:
        rehearsal.is_on = False


def _left_out(path: Path, child: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if active.recording:  # An activation is being fused.
        return child(x, *args, **kwargs)
    if not hasattr(child, "out_features"):
        return x
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else x.dtype
    y = x.new_empty(*x.shape[:-1], child.out_features, dtype=dtype)
    return y.requires_grad_(x.requires_grad)
