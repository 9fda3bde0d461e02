"""The backend for torch.compile. It works on Dynamo's own graph, so eager autograd runs as ever."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import checkpoint

from fusejit._backend import _nodes, _replay, _rewrites
from fusejit._backend._attention import rewrite_attention
from fusejit._backend._cutter import Cutter
from fusejit._backend._inputs import AliasGuard, written_inputs
from fusejit._backend._report import CompileReport, compile_report, report
from fusejit._errors import InvalidArgumentError
from fusejit._runtime.settings import settings

__all__ = ["CompileReport", "backend", "compile_report"]

Job = Callable[[], object]
_TRANSFORMS = "torch._C._functorch", "torch._functorch", "torch.autograd.forward_ad"


class Backend:
    __name__ = "fusejit"

    def __call__(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        if mode not in (None, "default", "reduce-overhead") or options:
            raise InvalidArgumentError(
                'the fusejit backend takes no options, and no mode but "reduce-overhead"'
            )
        jobs: list[Job] = []
        graph, run = _lower(module, jobs)
        _compile_side_by_side(jobs)
        if mode == "reduce-overhead" and (reason := _replay.obstacle(graph)):
            report.left[f"the CUDA graph: {reason}"] += 1
        elif mode == "reduce-overhead":
            run = _replay.Replayer(graph, examples, run)
        return AliasGuard(graph, run, module) if written_inputs(graph) else run

    def reset(self) -> None:
        """torch.compiler.reset() calls this."""
        report.fused.clear()
        report.left.clear()


backend = Backend()


def _lower(module: GraphModule, jobs: list[Job]) -> tuple[Graph, Callable[..., Any]]:
    """Gives a copy of its graph, as it was rewritten, and what runs that."""
    graph, owner = Graph(), nn.Module()
    graph.output(graph.graph_copy(module.graph, {}))
    is_within = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    if is_within or any(_is_transform(each.target) for each in graph.nodes):
        report.left["a graph: it has torch.func's transforms, or forward-mode derivatives"] += 1
        return graph, module
    vars(owner).update(
        {k: it.copy() if isinstance(it, dict) else it for k, it in vars(module).items()}
    )
    _rewrites.spell_transposes_as_attributes(graph)
    _rewrites.drop_idle_dropouts(graph)
    _lower_checkpoints(graph, module, jobs)
    jobs += rewrite_attention(graph)
    _rewrites.drop_unused(graph)
    _rewrites.multiply_outer_products(graph)
    _rewrites.multiply_patches(graph)
    _rewrites.keep_positions(graph, owner)
    _rewrites.count_last(graph)
    _rewrites.gather_products(graph)
    cutter = Cutter(graph)
    on_gpu = [it.device for it in _nodes.tensors_of([*graph.nodes]) if it.device.type == "cuda"]
    for device in set(on_gpu):
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        jobs += [partial(it.compile, arch) for plan in cutter.plans for it in plan._parts()]
    return graph, GraphModule(owner, cutter.out).forward


def _is_transform(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).startswith(_TRANSFORMS)


def _lower_checkpoints(graph: Graph, module: GraphModule, jobs: list[Job]) -> None:
    """Dynamo's own node only marks the part for AOTAutograd, and would keep its activations."""
    for node in graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        inner: Any = module.get_submodule(node.args[0].target)
        if "_checkpoint_context_fn" not in inner.meta:
            node.target = _checkpointed(_lower(inner, jobs)[1])
            node.args, node.kwargs = node.args[1:], {}


def _checkpointed(run: Callable[..., Any]) -> Callable[..., Any]:
    def checkpointed(*args: Any) -> Any:
        return checkpoint(run, *args, use_reentrant=False)

    return checkpointed


def _compile_side_by_side(jobs: Sequence[Job]) -> None:
    """Into the cache. An error comes again when the kernel is needed."""
    chosen = settings()
    if jobs and chosen["compile"] != "off" and chosen["cache_size"]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for job in jobs:
                pool.submit(job)
