"""Mamba-2's scan, a chunk at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusejit._definitions.common import ACTIVATIONS, offsets_of, widened

CHUNK = 64


def _chunk(state: Tensor, resets: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    """Indices: batch, group, its head, later step i, earlier step j, channel p, state n."""
    x, log, B, C = steps
    # Row i has the decays from the first state, and from each step, to step i.
    before = torch.ones(x.shape[1], x.shape[1] + 1, dtype=torch.bool, device=x.device).tril()
    logs = torch.where(before, log.movedim(1, 3)[..., None], 0).cumsum(3)
    crossed = (before & resets[:, :, None]).cumsum(1)[:, None, None] > 0
    decays = logs.exp().masked_fill(crossed, 0)
    first, between = decays[..., 0], decays[..., 1:].tril()
    mixing = torch.einsum("bign,bjgn->bgij", C, B)[:, :, None] * between
    y = torch.einsum("bghij,bjghp->bighp", mixing, x)
    y = y + torch.einsum("bghpn,bign->bighp", state, C) * first.movedim(3, 1)[..., None]
    added = torch.einsum("bjghp,bjgn->bghpn", x * between[..., -1, :].movedim(3, 1)[..., None], B)
    return y, first[..., -1, None, None] * state + added


def _sequence(state: Tensor, resets: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    ys = [steps[0][:, :0]]
    resets = resets & (torch.arange(resets.shape[1], device=resets.device) > 0)
    for chunk in zip(*(it.split(CHUNK, 1) for it in (resets, *steps)), strict=True):
        if chunk[0].shape[1] > 0:
            y, state = _chunk(state, *chunk)
            ys.append(y)
    return torch.cat(ys, 1).flatten(2, 3), state.flatten(1, 2)


def ssd(*inputs: Any) -> tuple[Tensor, Tensor]:
    x, dt, A, B, C, D, z, dt_bias, seq_idx, cu_seqlens, initial, softplus, *limits = inputs[:14]
    (batch, length, heads, width), (groups, states) = x.shape, B.shape[2:]
    dtype, offsets = widened(x[:0]).dtype, offsets_of("ssd", cu_seqlens, length)
    inside = slice(offsets[0], offsets[-1])
    x, dt, B, C = (it[:, inside].to(dtype) for it in (x, dt, B, C))
    dt = dt if dt_bias is None else dt + dt_bias.to(dtype)
    limits = torch.tensor(limits, dtype=torch.float64).to(dtype).tolist()
    dt = (torch.nn.functional.softplus(dt) if softplus else dt).clamp(*limits)
    resets = x.new_zeros(x.shape[:2], dtype=torch.bool)
    if seq_idx is not None:
        resets[:, 1:] = seq_idx[:, inside].diff() != 0
    sizes, grouped = [end - begin for begin, end in pairwise(offsets)], (groups, heads // groups)
    initial = x.new_zeros(len(sizes) * batch, heads, width, states) if initial is None else initial
    firsts = initial.to(dtype).reshape(len(sizes), batch, *grouped, width, states)

    pushes, logs = x * dt[..., None], dt * A.to(dtype)
    steps = resets, pushes.unflatten(2, grouped), logs.unflatten(2, grouped), B, C
    found = [*map(_sequence, firsts, *(it.split(sizes or 1, 1) for it in steps))]
    y = torch.cat([x[:, :0], *(y for y, _ in found)], 1)
    y = y if D is None else y + x * (D if D.dim() == 2 else D[:, None]).to(dtype)
    y = y if z is None else y * ACTIVATIONS["silu"](z[:, inside].to(dtype))
    last = torch.cat([initial[:0].to(dtype), *(state for _, state in found)])
    return torch.nn.functional.pad(y, (0, 0, 0, 0, offsets[0], length - offsets[-1])), last
