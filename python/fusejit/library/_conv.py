"""causal_conv1d, its gradients and its update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusejit._ops import run
from fusejit.library._gate import value_and_slope
from fusejit.library._op import Op, empty_like, sequence_like, widened
from fusejit.library._slots import check_slots, rows_and_slots

INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states"


def check_filter(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> None:
    op.require_rank("weight", weight, (2,), "[channels, width]")
    width = weight.shape[1]
    op.require_shape("weight", weight, [x.shape[1], width])
    op.require(2 <= width <= 8, lambda: f"the width is {width}; it must be 2 to 8")
    op.require_like("bias", bias, weight, [x.shape[1]])
    op.require(activation in ("none", "silu"), lambda: "the activation must be none or silu")


def states_shape(
    op: Op,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    activation: str,
    has_final_states: bool,
) -> list[int]:
    """Checks the inputs, too."""
    op.require_rank("x", x, (3,), "[batch, channels, length]")
    check_filter(op, x, weight, bias, activation)
    shape = [x.shape[0], x.shape[1], weight.shape[1] - 1]
    op.require_shape("seq_idx", seq_idx, [x.shape[0], x.shape[2]])
    op.require_like("initial_states", initial_states, x, shape)
    op.require(
        seq_idx is None or (initial_states is None and not has_final_states),
        lambda: "seq_idx and initial or final states cannot be used together",
    )
    return shape


class Taps:
    """The samples under each tap of a filter."""

    def __init__(
        self, x: Tensor, weight: Tensor, seq_idx: Tensor | None, initial_states: Tensor | None
    ) -> None:
        self.weight = widened(weight)[..., None]
        self.length, self.history = x.shape[2], weight.shape[1] - 1
        if initial_states is None:
            initial_states = x.new_zeros(*x.shape[:2], self.history)
        self.samples = widened(torch.cat([initial_states, x], 2))
        self.ids = None if seq_idx is None else functional.pad(seq_idx[:, None], (self.history, 0))

    def steps(self, k: int) -> Any:
        return ..., slice(k, k + self.length)

    def masked(self, values: Tensor, k: int) -> Tensor:
        """Zero at the outputs that tap k does not reach."""
        if self.ids is None:
            return values
        own = self.ids[self.steps(self.history)]
        return values.where((self.ids[self.steps(k)] == own) & (own >= 0), 0)

    def under(self, k: int) -> Tensor:
        return self.masked(self.samples[self.steps(k)], k)

    def filtered(self, bias: Tensor | None, activation: str) -> list[Tensor]:
        """The output, and the activation's slope."""
        total = torch.zeros(()) if bias is None else bias[:, None]
        for k in range(self.history + 1):
            total = total + self.weight[:, k] * self.under(k)
        return [self.masked(each, self.history) for each in value_and_slope(total, activation)]


class CausalConv1d(Op):
    name = "causal_conv1d"
    inputs = f"{INPUTS}, str activation, bool return_final_states"
    outputs = ("out", "final_states")
    index_inputs = ("seq_idx",)

    def allocate(self, *inputs: Any) -> list[Tensor | None]:
        shape, x = states_shape(self, *inputs), inputs[0]
        return [sequence_like(x), x.new_empty(shape) if inputs[-1] else None]

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
        seq_idx, initial_states, activation, _ = rest
        taps = Taps(x, weight, seq_idx, initial_states)
        return [taps.filtered(bias, activation)[0], taps.samples[..., taps.length :]]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        *inputs, has_final_states = saved
        x, (dy, dfinal_states) = inputs[0], grads
        if dy is None:
            dy = torch.zeros_like(x)
        dx, dweight, dbias, dinitial_states = run(
            "causal_conv1d_backward",
            in_layout_of(x, dy), dfinal_states if has_final_states else None, *inputs,
        )  # fmt: skip
        return dx, dweight, dbias, None, dinitial_states


def in_layout_of(x: Tensor, dy: Tensor) -> Tensor:
    """The kernel reads dy in x's order. Against the grain, that takes longer than a copy."""
    along, across = (1, 2) if x.stride(1) == 1 and x.stride(2) != 1 else (2, 1)
    if dy.stride(across) == 1 and dy.stride(along) > 1:
        return sequence_like(x).copy_(dy)
    return dy


class CausalConv1dBackward(Op):
    name = "causal_conv1d_backward"
    inputs = f"Tensor dy, Tensor? dfinal_states, {INPUTS}, str activation"
    outputs = ("dx", "dweight", "dbias", "dinitial_states")
    index_inputs = ("seq_idx",)

    def allocate(self, dy: Tensor, dfinal: Tensor | None, *inputs: Any) -> list[Tensor | None]:
        x, weight, bias, seq_idx, initial, activation = inputs
        shape = states_shape(
            self, x, weight, bias, seq_idx, initial, activation, dfinal is not None
        )
        self.require_like("dy", dy, x)
        self.require_like("dfinal_states", dfinal, x, shape)
        others = [None if each is None else empty_like(each) for each in (weight, bias, initial)]
        return [sequence_like(x), *others]

    def reference(self, dy: Tensor, dfinal: Tensor | None, *inputs: Any) -> list[Tensor]:
        x, weight, bias, seq_idx, initial_states, activation = inputs
        taps = Taps(x, weight, seq_idx, initial_states)
        g = taps.masked(dy * taps.filtered(bias, activation)[1], taps.history)
        dsamples = torch.zeros_like(taps.samples)
        if dfinal is not None:
            dsamples[..., taps.length :] = dfinal
        dweight = []
        for k in range(taps.history + 1):
            dsamples[taps.steps(k)] += taps.weight[:, k] * taps.masked(g, k)
            dweight.append((g * taps.under(k)).sum((0, 2)))
        dinitial_states, dx = dsamples.tensor_split([taps.history], 2)
        return [dx, torch.stack(dweight, 1), g.sum((0, 2)), dinitial_states]


class CausalConv1dUpdate(Op):
    name = "causal_conv1d_update"
    inputs = (
        "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, Tensor? cache_seqlens, "
        "Tensor? conv_state_indices, str activation"
    )
    outputs = ("out",)
    index_inputs = ("cache_seqlens", "conv_state_indices")

    def allocate(self, x: Tensor, state: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
        bias, cache_seqlens, indices, activation = rest
        self.require_rank("x", x, (2, 3), "[batch, channels] or [batch, channels, length]")
        self.require_rank("conv_state", state, (3,), "[slots, channels, state length]")
        check_filter(self, x, weight, bias, activation)
        slots, _, size = state.shape
        self.require_like("conv_state", state, x, [slots, x.shape[1], size])
        self.require(
            size >= weight.shape[1] - 1,
            lambda: f"the state's length is {size}; it must be at least {weight.shape[1] - 1}",
        )
        self.require_shape("cache_seqlens", cache_seqlens, x.shape[:1])
        check_slots(self, state, "conv_state_indices", indices, x.shape[0])
        return [sequence_like(x)]

    def reference(self, x: Tensor, state: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
        bias, cache_seqlens, indices, activation = rest
        x = x if x.dim() == 3 else x[..., None]
        rows, slots = rows_and_slots(state, indices)
        size, length = state.shape[2], x.shape[2]

        def places(advance: int) -> Tensor:
            """Where the state holds its samples, oldest first."""
            head = 0 if cache_seqlens is None else cache_seqlens[rows, None, None].long() + advance
            return ((head + torch.arange(size)) % size).expand(len(rows), x.shape[1], size)

        old = state[slots].gather(2, places(0))
        taps = Taps(x[rows], weight, None, old[..., size - weight.shape[1] + 1 :])
        new = torch.cat([old, x[rows]], 2)[..., length:]
        out = torch.zeros_like(x)
        out[rows] = taps.filtered(bias, activation)[0].to(x.dtype)
        state[slots] = new.scatter(2, places(length), new)
        return [out]
