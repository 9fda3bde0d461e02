"""The selective scan, a step at a time."""

from typing import Any

import torch
from torch import Tensor

from fusejit._definitions.common import ACTIVATIONS, differentiate, rows_and_slots

CHUNK = 32
"""The steps between checkpoints, as in the op's signature."""


def selective_scan(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A, B and C may be complex."""
    dtype, softplus, a_is_log = torch.promote_types(inputs[0].dtype, torch.float32), *inputs[9:11]
    u, dt, A, B, C, D, z, delta_bias, h = (
        each if each is None or each.is_complex() else each.to(dtype) for each in inputs[:9]
    )
    dt = dt if delta_bias is None else dt + delta_bias[:, None]
    dt = torch.nn.functional.softplus(dt) if softplus else dt
    A = -A.exp() if a_is_log else A
    h = A.new_zeros(len(u), *A.shape) if h is None else h

    def steps_of(b_or_c: Tensor) -> Any:
        """Each step's, for each channel."""
        if b_or_c.dim() < 4:
            return [b_or_c] * u.shape[2] if b_or_c.dim() == 2 else b_or_c[:, None].unbind(3)
        return (each.repeat_interleave(len(A) // each.shape[1], 1) for each in b_or_c.unbind(3))

    outputs, checkpoints = [u[..., :0]], [h.mT[:, None][:, :0]]
    steps = zip(
        dt[..., None].unbind(2), u[..., None].unbind(2), steps_of(B), steps_of(C), strict=True
    )
    for t, (dt_t, u_t, b, c) in enumerate(steps):
        if t % CHUNK == 0:
            checkpoints.append(h.mT[:, None])
        h = torch.exp(dt_t * A) * h + dt_t * u_t * b
        outputs.append((c * h).real.sum(2, keepdim=True))
    y = torch.cat(outputs, 2) if D is None else torch.cat(outputs, 2) + D[:, None] * u
    return y if z is None else y * ACTIVATIONS["silu"](z), h, torch.cat(checkpoints, 1)


def selective_scan_backward(dy: Tensor, dh: Any, checkpoints: Tensor, *inputs: Any) -> Any:
    """A chunk at a time from its checkpoint, so that it never holds every step's state."""
    *tensors, initial = inputs[:9]
    totals = [None if each is None else checkpoints.new_zeros(each.shape) for each in tensors]
    for chunk in reversed(range(checkpoints.shape[1])):

        def part(tensor: Any, start: int = chunk * CHUNK) -> Any:
            return (
                tensor if tensor is None or tensor.dim() < 3 else tensor[..., start : start + CHUNK]
            )

        arguments = [*map(part, tensors), checkpoints[:, chunk].mT, *inputs[9:]]
        *found, dh = differentiate(selective_scan, arguments, [part(dy), dh])[:9]
        for total, each in zip(totals, found, strict=True):
            if total is not None:
                part(total).add_(each)
    return *totals, torch.zeros_like(initial) if dh is None and initial is not None else dh


def advance(state: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The output and the next state, for a state with a slot for each row."""
    dt, A, B, C, D, z, dt_bias, *options = rest
    u, delta, z = (None if each is None else each.flatten(1)[..., None] for each in (x, dt, z))
    D, dt_bias = (None if each is None else each.flatten() for each in (D, dt_bias))
    A, B, C, h = A.flatten(0, -2), B[..., None], C[..., None], state.flatten(1, -2)
    y, h, _ = selective_scan(u, delta, A, B, C, D, z, dt_bias, h, *options)
    return y.reshape(x.shape).to(x.dtype), h.reshape(state.shape).to(state.dtype)


def selective_state_update(state: Tensor, x: Tensor, *rest: Any) -> Tensor:
    dt, A, B, C, D, z, dt_bias, indices, *options = rest
    (rows, slots), out = rows_and_slots(state, indices), torch.zeros_like(x)
    out[rows], state[slots] = advance(
        state[slots], x[rows], dt[rows], A, B[rows], C[rows], D, None if z is None else z[rows],
        dt_bias, *options,
    )  # fmt: skip
    return out
