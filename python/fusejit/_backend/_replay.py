"""Runs a graph's kernels from a CUDA graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph

from fusejit._backend import _nodes
from fusejit._backend._inputs import written_inputs
from fusejit._backend._nodes import example, storages, tensors_of
from fusejit._backend._report import report
from fusejit._backend._rules import is_trained

MAX_GRAPHS, MAX_SEEN = 64, 1024


def obstacle(graph: Graph) -> str | None:
    inputs = graph.find_nodes(op="placeholder")
    made = [each for each in graph.nodes if each.op.startswith("call_")]
    tensors = [each for each in tensors_of(inputs) if each.dim()] + tensors_of(made)
    if is_trained(inputs) or any(
        each.requires_grad for each in tensors_of(graph.output_node().args)
    ):
        return "it has gradients"
    if not all(map(_nodes.is_plain, tensors)):
        return "it has a tensor subclass, or one that is not dense"
    if len({each.device for each in tensors}) != 1 or tensors[0].device.type != "cuda":
        return "its tensors are not all on one GPU"
    for node in made:
        reads_gpu = any(each.is_cuda for each in tensors_of(node.all_input_nodes))
        sizes = [it for each in tensors_of(node) for it in _nodes.hints(each.shape)]
        if None in sizes or (reads_gpu and _nodes.name_of(node) in ("item", "tolist")):
            return "it waits for a value from the GPU"
    results = [storages(each) for each in tensors_of(graph.output_node().args)]
    if len(set().union(*results) - storages(inputs)) < len(results):
        return "a result shares memory with an input or another result"
    return None


class Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    """Each call's are copied here."""
    results: Sequence[Any]


class Replayer:
    """Parameters, buffers, static caches and whatever is written are used where they lie, so there
    is a capture for each set of their addresses. It is made at the second such call."""

    def __init__(self, graph: Graph, examples: Sequence[Any], run: Callable[..., Any]) -> None:
        self.run, self.lock = run, threading.Lock()
        self.device = next(it.device for it in tensors_of([*graph.nodes]) if it.is_cuda)
        fakes = [example(each) for each in graph.find_nodes(op="placeholder")]
        on_gpu = [at for at, it in enumerate(fakes) if isinstance(it, Tensor) and it.is_cuda]
        written = written_inputs(graph)
        self.in_place = [at for at in on_gpu if at in written or _stays(examples[at], fakes[at])]
        self.copied = [at for at in on_gpu if at not in self.in_place]
        self.numbers = [at for at in range(len(fakes)) if at not in on_gpu]
        self.captures: dict[Hashable, Capture | None] = {}
        self.seen: set[Hashable] = set()
        self.pools: dict[int, tuple[Any, torch.cuda.Stream]] = {}
        """Calls on one stream take turns, so their captures can share memory."""

    def __call__(self, *args: Any) -> Any:
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        numbers = [args[at] for at in self.numbers]
        key = (
            stream,
            *[args[at].data_ptr() for at in self.in_place],
            *[each.item() if isinstance(each, Tensor) else each for each in numbers],
        )
        if torch.cuda.is_current_stream_capturing():
            return self.run(*args)
        with self.lock:
            if key not in self.captures and key in self.seen and len(self.captures) < MAX_GRAPHS:
                self.captures[key] = self.capture(args, stream)
            if capture := self.captures.get(key):
                for target, at in zip(capture.inputs, self.copied, strict=True):
                    target.copy_(args[at])
                capture.graph.replay()
                return tuple(map(_copied, capture.results))
            self.seen = {*self.seen, key} if len(self.seen) < MAX_SEEN else {key}
        return self.run(*args)

    def capture(self, args: Sequence[Any], stream: int) -> Capture | None:
        given = [*args]
        with torch.inference_mode(False):
            for at in self.copied:
                given[at] = torch.empty_like(args[at])
        if stream not in self.pools:
            self.pools[stream] = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        (pool, side), graph = self.pools[stream], torch.cuda.CUDAGraph()
        # A weight that autocast had kept in another type would never be read again.
        keeps_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.cuda.stream(side):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    results = self.run(*given)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            report.left[f"the CUDA graph: {str(error).splitlines()[0]}"] += 1
            return None
        finally:
            torch.set_autocast_cache_enabled(keeps_casts)
        return Capture(graph, [given[at] for at in self.copied], results)


def _copied(result: Any) -> Any:
    """With the same strides. The next replay overwrites the original."""
    if not isinstance(result, Tensor):
        return result
    if result.is_contiguous():
        return result.clone()
    memory = result.untyped_storage().clone()
    return result.new_empty(0).set_(memory, result.storage_offset(), result.shape, result.stride())


def _stays(real: Tensor, fake: Tensor) -> bool:
    is_static = isinstance(real, nn.Parameter) or hasattr(real, "_dynamo_static_input_type")
    return is_static or not real.permute(_nodes.memory_order(fake)).is_contiguous()
