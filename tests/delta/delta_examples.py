"""Inputs for the gated delta rule, and its recurrence a step at a time in fp64."""

from functools import partial
from itertools import pairwise

import torch

import fusejit
from fusejit._definitions.delta import gated_delta as definition
from recurrences import errors
from recurrences import results as results_with

# A query gives the state about this much gradient. With more from the last state, all of g's would
# be one number, <state, its gradient>, whose relative error depends on how far it cancels.
results = partial(results_with, last_size=1 / 64)


def example(device, dtype, batch, length, heads, key_heads=1, keys=64, values=64, **more):
    """q, k and v are slices of one projection."""
    sizes = [key_heads * keys, key_heads * keys, heads * values]
    q, k, v = torch.randn(batch, length, sum(sizes), device=device).to(dtype).split(sizes, 2)
    if "cu_seqlens" in more:
        more["cu_seqlens"] = torch.as_tensor(more["cu_seqlens"], dtype=torch.int32, device=device)
    sequences = len(more["cu_seqlens"][1:]) if "cu_seqlens" in more else batch
    rates = torch.logspace(-2, 0, heads, device=device)
    return {
        "q": q.unflatten(2, (key_heads, keys)),
        "k": k.unflatten(2, (key_heads, keys)),
        "v": v.unflatten(2, (heads, values)),
        "g": -torch.rand(batch, length, heads, device=device) * rates,
        "beta": torch.rand(batch, length, heads, device=device).to(dtype),
        "initial_state": torch.randn(sequences, heads, keys, values, device=device) / 4,
        "l2_norm": True,
        **more,
    }


def by_steps(q, k, v, g, beta, *, l2_norm, scale=None, cu_seqlens=None, initial_state=None, **_):
    batch, length, heads, width = v.shape
    if l2_norm:
        q, k = (each / (each.square().sum(3, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (each.repeat_interleave(heads // each.shape[2], 2) for each in (q, k))
    decay = torch.ones_like(beta) if g is None else g.exp()
    steps = [*zip(*(each.unbind(1) for each in (q, k, v, decay, beta)), strict=True)]
    outs, lasts = [v.new_zeros(batch, heads, width)] * length, []
    offsets = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    for index, (begin, end) in enumerate(pairwise(offsets)):
        state = v.new_zeros(batch, heads, k.shape[3], width)
        if initial_state is not None:
            state = initial_state[index * batch : (index + 1) * batch]
        for t, (query, key, value, factor, rate) in enumerate(steps[begin:end], begin):
            state = state * factor[..., None, None]
            error = value[:, :, None] - key[:, :, None] @ state
            state = state + key[..., None] * rate[..., None, None] * error
            outs[t] = (query[:, :, None] @ state)[:, :, 0]
        lasts.append(state)
    return torch.stack(outs, 1) if outs else v * 0, torch.cat(lasts)


def by_chunks(q, k, v, g, beta, *, l2_norm, cu_seqlens=None, initial_state=None, **_):
    """For lengths that by_steps would take too long over. A test holds the two to each other."""
    return definition(q, k, v, g, beta, cu_seqlens, initial_state, q.shape[3] ** -0.5, l2_norm)


def _terms(dg):
    return torch.nn.functional.pad(dg.double(), (0, 0, 0, 1)).diff(dim=1)


def check(inputs, reference=by_steps, roundings=2):
    """A 16-bit result passes through up to ten roundings, whose errors add as squares."""
    found = results(fusejit.gated_delta, inputs)
    exact = results(reference, inputs, wide=True)
    dtype = inputs["q"].dtype
    allowed = 1.5e-6 if dtype == torch.float32 else 0.4 * torch.finfo(dtype).eps
    sizes = errors(found, exact)
    if "g" in sizes:
        # It sums terms from each step on. Either the sums or the terms may be small by chance.
        sizes["g"] = min(
            sizes["g"], errors(*({"g": _terms(it["g"])} for it in (found, exact)))["g"]
        )
    for name, error in sizes.items():
        assert found[name].shape == exact[name].shape
        assert error < roundings * allowed, (name, error)
    return found
