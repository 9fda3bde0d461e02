"""The causal convolution."""

from typing import Any

import torch
from torch import Tensor

from fusejit._definitions.common import ACTIVATIONS, rows_and_slots, widened


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    seq_idx, initial_states, activation, _ = rest
    length, history = x.shape[2], weight.shape[1] - 1
    if initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], history)
    samples = torch.cat([widened(initial_states), widened(x)], 2)

    def reached(values: Tensor, tap: int) -> Tensor:
        """Zero at the outputs that the tap does not reach."""
        if seq_idx is None:
            return values
        ids = torch.nn.functional.pad(seq_idx, (history, 0))[:, tap : tap + length]
        return values.where(((ids == seq_idx) & (seq_idx >= 0))[:, None], 0)

    total = torch.zeros(()) if bias is None else bias[:, None]
    for tap, factors in enumerate(widened(weight).T):
        total = total + factors[:, None] * reached(samples[..., tap : tap + length], tap)
    return reached(ACTIVATIONS[activation](total), history), samples[..., length:]


def advance(x: Tensor, state: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The output and the next state, for a state with a slot for each row."""
    weight, bias, cache_seqlens, activation = rest
    x, size = x if x.dim() == 3 else x[..., None], state.shape[2]
    # Where the state holds its samples, oldest first, before this step and after it.
    before = after = torch.arange(size, device=x.device).expand(state.shape)
    if cache_seqlens is not None:
        before = (before + cache_seqlens[:, None, None]) % size
        after = (before + x.shape[2]) % size
    old = widened(state).gather(2, before)
    history = old[..., size - weight.shape[1] + 1 :]
    new = torch.cat([old, widened(x)], 2)[..., x.shape[2] :]
    return causal_conv1d(x, weight, bias, None, history, activation, False)[0], new.scatter(
        2, after, new
    )


def causal_conv1d_update(x: Tensor, state: Tensor, *rest: Any) -> Tensor:
    weight, bias, seen, indices, activation = rest
    (rows, slots), out = rows_and_slots(state, indices), torch.zeros_like(x)
    y, new = advance(
        x[rows], state[slots], weight, bias, None if seen is None else seen[rows], activation
    )
    out[rows], state[slots] = y.reshape(len(rows), *x.shape[1:]).to(x.dtype), new.to(x.dtype)
    return out
