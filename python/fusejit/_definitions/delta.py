"""The gated delta rule, a chunk at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusejit._definitions.common import offsets_of, rows_and_slots, widened

CHUNK = 64


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
    """Each is [batch, heads, steps, its width]."""
    steps = q.shape[2]
    # Row i has the decays from the first state, and from each step, to step i.
    before = torch.ones(steps, steps + 1, dtype=torch.bool, device=q.device).tril()
    decays = torch.where(before, g, 0).cumsum(2).exp()
    first, between = decays[..., :1], decays[..., 1:].tril() * beta.mT
    errors = torch.linalg.solve_triangular(
        k @ k.mT * between, v - first * (k @ state), upper=False, unitriangular=True
    )
    out = first * (q @ state) + (q @ k.mT * between) @ errors
    return out, first[:, :, -1:] * state + k.mT @ (between[:, :, -1:].mT * errors)


def _sequence(state: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    outs = [steps[2][:, :, :0]]
    for chunk in zip(*(each.split(CHUNK, 2) for each in steps), strict=True):
        if chunk[0].shape[2] > 0:
            out, state = _chunk(state, *chunk)
            outs.append(out)
    return torch.cat(outs, 2), state


def gated_delta(*inputs: Any) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta, cu_seqlens, initial, scale, l2_norm = inputs[:9]
    (batch, length, heads, width), dtype = v.shape, widened(v[:0]).dtype
    offsets = offsets_of("gated_delta", cu_seqlens, length)
    g = torch.zeros_like(beta) if g is None else g
    q, k, v, g, beta = (
        each[:, offsets[0] : offsets[-1]].to(dtype).transpose(1, 2)
        for each in (q, k, v, g[..., None], beta[..., None])
    )
    if l2_norm:
        q, k = (each * (each.square().sum(3, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(heads // each.shape[1], 1) for each in (q * scale, k))
    sizes, shape = [end - begin for begin, end in pairwise(offsets)], (heads, k.shape[3], width)
    initial = v.new_zeros(len(sizes) * batch, *shape) if initial is None else initial.to(dtype)
    firsts = initial.reshape(len(sizes), batch, *shape)
    found = [*map(_sequence, firsts, *(each.split(sizes or 1, 2) for each in (q, k, v, g, beta)))]
    out = torch.cat([v[:, :, :0], *(out for out, _ in found)], 2)
    out = torch.nn.functional.pad(out, (0, 0, offsets[0], length - offsets[-1]))
    return out.transpose(1, 2), torch.cat([initial[:0], *(state for _, state in found)])


def gated_delta_update(state: Tensor, *inputs: Any) -> Tensor:
    *tensors, indices, scale, l2_norm = inputs
    (rows, slots), out = rows_and_slots(state, indices), torch.zeros_like(tensors[2])
    picked = (each if each is None else each[rows] for each in tensors)
    found, last = gated_delta(*picked, None, state[slots], scale, l2_norm)
    out[rows], state[slots] = found.to(out.dtype), last.to(state.dtype)
    return out
