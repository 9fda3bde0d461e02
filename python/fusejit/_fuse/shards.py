"""Runs a trace on each rank's own part of DTensors, where that takes no communication."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import FusionError
from fusejit._fuse.axes import PINNED, STATIC, Axis, Dim, leaves
from fusejit._fuse.trace import Trace, device_of, shapes_of
from fusejit._fuse.watch import Watch

Runner = Callable[[Sequence[Tensor], Sequence[float]], Any]


def is_sharded(tensor: Any) -> bool:
    """Without that module there are none, and it loads slowly."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and type(tensor) is module.DTensor


def runner_for(trace: Trace, roots: tuple[Any, ...], tensors: Sequence[Any]) -> Runner:
    """`trace` is of the whole tensors."""
    used = {place: tensors[place] for place in trace.sources}
    if not any(map(is_sharded, used.values())):
        return trace.run
    meshes: set[Any] = {each.device_mesh if is_sharded(each) else None for each in used.values()}
    if len(meshes) > 1 or trace.puts:
        raise FusionError("a DTensor is written to, or meets a tensor that is not on its mesh")
    axes = [_divided_axis(trace, used, along) for along in range(meshes.pop().ndim)]
    if not any(axis and axis.flags & STATIC for axis in axes):
        return partial(_run, trace, trace, axes)
    shapes = shapes_of([each._local_tensor if is_sharded(each) else each for each in tensors])
    if not any(each.native.fits(shapes) for each in trace.narrowed):
        trace.narrowed.append(Trace(roots, Watch(roots), shapes, device_of(tensors)))
    local = next(each for each in trace.narrowed if each.native.fits(shapes))
    return partial(_run, trace, local, axes)


def _dimension(dims: Sequence[Dim], axis: Axis | None) -> Any:
    """None unless one consists of that axis alone."""
    return next((at for at, its in enumerate(dims) if leaves(its) == [axis]), None)


def _divided_axis(trace: Trace, used: dict[int, Any], along: int) -> Axis | None:
    """The one that a dimension of the mesh divides, in every tensor that has it."""
    from torch.distributed.tensor import Replicate, Shard

    placed = [(trace.sources[at].dims, each.placements[along]) for at, each in used.items()]
    if all(type(how) is Replicate for _, how in placed):
        return None
    found = {(*leaves(dims[how.dim]),) for dims, how in placed if type(how) is Shard}
    if len(found) == 1 and len(axes := found.pop()) == 1:
        axis = axes[0]
        is_alike = all(
            how == Shard(_dimension(dims, axis)) if axis in leaves(*dims) else how == Replicate()
            for dims, how in placed
        )
        is_kept = all(_dimension(each.dims, axis) is not None for each in trace.outputs)
        is_free = not axis.flags & STATIC or (
            not trace.products and all(each.program.is_elementwise for each in trace.launches)
        )
        reads_views = any(each.source and each.source.place is None for each in trace.values)
        if is_alike and is_kept and is_free and not axis.flags & PINNED and not reads_views:
            return axis
    raise FusionError("a DTensor is divided in a way that needs the ranks to communicate")


def _run(
    whole: Trace,
    local: Trace,
    axes: Sequence[Axis | None],
    tensors: Sequence[Any],
    numbers: Sequence[float],
) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    parts = [*tensors]
    for place in whole.sources:
        # A rank that has some of the rows finds only their share of a weight's gradient.
        mesh, pairs = tensors[place].device_mesh, zip(tensors[place].placements, axes, strict=True)
        shares = [Partial() if axis and how.is_replicate() else how for how, axis in pairs]
        parts[place] = tensors[place].to_local(grad_placements=shares)
    outputs = []
    for value, part in zip(whole.outputs, local.bind(parts)(parts, numbers), strict=True):
        placements = [Shard(_dimension(value.dims, it)) if it else Replicate() for it in axes]
        # The shape is given because the ranks' parts may differ in size.
        shape = torch.Size([whole.length_of(tensors, dim) for dim in value.dims])
        stride = torch.empty(shape, device="meta").stride()
        outputs.append(
            DTensor.from_local(part.contiguous(), mesh, placements, shape=shape, stride=stride)
        )
    return whole.finish(outputs, tensors, numbers)
