"""Inputs for ssd, and its recurrence a step at a time in fp64."""

from itertools import pairwise

import torch
from torch.nn import functional

import fusejit
from fusejit._definitions.ssd import ssd as definition
from recurrences import errors, results

TENSORS = "x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state"


def example(device, dtype, batch, length, heads, groups=1, width=64, states=64, having="", **more):
    """x, B and C are slices of one projection. `having` names the optional tensors."""
    sizes = [heads * width, groups * states, groups * states]
    x, B, C = torch.randn(batch, length, sum(sizes), device=device).to(dtype).split(sizes, 2)
    sequences = len(more["cu_seqlens"][1:]) if "cu_seqlens" in more else batch
    optional = {
        "D": torch.randn(heads),
        "channel_D": torch.randn(heads, width).to(dtype),
        "z": torch.randn(batch, length, heads, width).to(dtype),
        "dt_bias": torch.rand(heads) * 3 - 4,
        "initial_state": torch.randn(sequences, heads, width, states),
    }
    for name in more.keys() & {"cu_seqlens", "seq_idx"}:
        more[name] = torch.as_tensor(more[name], dtype=torch.int32, device=device)
    return {
        "x": x.unflatten(2, (heads, width)),
        "dt": torch.randn(batch, length, heads, device=device).to(dtype),
        "A": -torch.logspace(-1.5, 0.5, heads, device=device),
        "B": B.unflatten(2, (groups, states)),
        "C": C.unflatten(2, (groups, states)),
        "dt_softplus": True,
        **{name.removeprefix("channel_"): optional[name].to(device) for name in having.split()},
        **more,
    }


def by_steps(
    x, dt, A, B, C, D=None, z=None, dt_bias=None, *, dt_softplus=False, dt_min=0.0,
    dt_max=torch.inf, seq_idx=None, cu_seqlens=None, initial_state=None, return_last_state=True,
):  # fmt: skip
    batch, length, heads, width = x.shape
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt, threshold=100) if dt_softplus else dt).clamp(dt_min, dt_max)
    B, C = (each.repeat_interleave(heads // each.shape[2], 2) for each in (B, C))
    skipped = x * (0 if D is None else D.reshape(heads, -1))
    steps = [*zip(*(each.unbind(1) for each in (x, dt, B, C, skipped)), strict=True)]
    ys, lasts = [x.new_zeros(batch, heads, width)] * length, []
    for index, (begin, end) in enumerate(
        pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist())
    ):
        state = x.new_zeros(batch, heads, width, B.shape[3])
        if initial_state is not None:
            state = initial_state[index * batch : (index + 1) * batch]
        for t, (x_t, d, b, c, skip) in enumerate(steps[begin:end], begin):
            if seq_idx is not None and t > begin:
                state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
            added = (d[..., None] * x_t)[..., None] * b[:, :, None]
            state = (d * A).exp()[..., None, None] * state + added
            ys[t] = (state @ c[..., None])[..., 0] + skip
        lasts.append(state)
    y = torch.stack(ys, 1) if ys else skipped
    return y if z is None else y * functional.silu(z), torch.cat(lasts)


def by_chunks(*, dt_softplus, return_last_state, **given):
    """For lengths that by_steps would take too long over. A test holds the two to each other."""
    tensors = map(given.get, [*TENSORS[:-1], "seq_idx", "cu_seqlens", "initial_state"])
    return definition(*tensors, dt_softplus, 0.0, torch.inf)


def check(inputs, reference=by_steps):
    """A 16-bit result is rounded up to three times. Sums over all steps cancel, so get more."""
    found, exact = results(fusejit.ssd, inputs), results(reference, inputs, wide=True)
    dtype = inputs["x"].dtype
    allowed = 3e-6 if dtype == torch.float32 else 0.6 * torch.finfo(dtype).eps
    for name, error in errors(found, exact).items():
        assert found[name].shape == exact[name].shape
        assert error < allowed * (5 if name in ("A", "dt_bias", "D") else 1), (name, error)
    return found
