"""selective_scan, its gradients and its update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._ops import run
from fusejit.library._op import Op, empty_like, sequence_like
from fusejit.library._recurrence import CHUNK, Recurrence
from fusejit.library._slots import check_slots, rows_and_slots

PARAMETERS = "Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z"
INPUTS = (
    f"Tensor u, Tensor delta, {PARAMETERS}, Tensor? delta_bias, Tensor? initial_state, "
    "bool delta_softplus, bool a_is_log, bool unordered"
)


def check_state_size(op: Op, size: int) -> None:
    op.require(1 <= size <= 256, lambda: f"the state size is {size}; it must be 1 to 256")


def check_groups(op: Op, groups: int, count: int, what: str) -> None:
    op.require(
        groups > 0 and count % groups == 0,
        lambda: f"{count} {what} cannot be divided into {groups} groups",
    )


def state_shapes(op: Op, inputs: Sequence[Any]) -> tuple[list[int], list[int]]:
    """Those of the state and of the checkpoints. It checks the inputs, too."""
    u, delta, A, B, C, D, z, delta_bias, initial_state = inputs[:9]
    op.require_rank("u", u, (3,), "[batch, channels, length]")
    op.require_rank("A", A, (2,), "[channels, state]")
    (batch, channels, length), size = u.shape, A.shape[1]
    op.require_shape("A", A, [channels, size])
    check_state_size(op, size)
    op.require_like("delta", delta, u)
    op.require_like("z", z, u)
    op.require_shape("D", D, [channels])
    op.require_shape("delta_bias", delta_bias, [channels])
    op.require_shape("initial_state", initial_state, [batch, channels, size])
    groups = []
    for name, tensor in ("B", B), ("C", C):
        op.require_rank(
            name, tensor, (2, 3, 4), "[batch, state, length], with groups, or [channels, state]"
        )
        if tensor.dim() == 2:
            op.require_shape(name, tensor, A.shape)
        else:
            op.require_shape(name, tensor, [batch, *tensor.shape[1:-2], size, length])
            groups.append(tensor.shape[1] if tensor.dim() == 4 else 1)
            check_groups(op, groups[-1], channels, "channels")
    if len(groups) == 2:
        op.require(groups[0] == groups[1], lambda: "B has {} groups, but C has {}".format(*groups))
        op.require_like("C", C, B, C.shape)
    return [batch, channels, size], [batch, (length + CHUNK - 1) // CHUNK, size, channels]


def new_state(u: Tensor, shape: Sequence[int]) -> Tensor:
    return u.new_empty(shape, dtype=torch.promote_types(u.dtype, torch.float32))


class SelectiveScan(Op):
    name = "selective_scan"
    inputs = f"{INPUTS}, bool return_last_state, bool keep_checkpoints"
    outputs = ("out", "last_state", "checkpoints")

    def allocate(self, *inputs: Any) -> list[Tensor | None]:
        u, shapes = inputs[0], state_shapes(self, inputs)
        wanted = zip(inputs[-2:], shapes, strict=True)
        return [sequence_like(u), *(new_state(u, shape) if it else None for it, shape in wanted)]

    def reference(self, *inputs: Any) -> list[Tensor]:
        return Recurrence(*inputs[:11]).forward()

    def save(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Sequence[Any]:
        return *inputs, outputs[2]

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        *inputs, has_last_state, has_checkpoints, checkpoints = saved
        if not has_checkpoints:  # As in a program that was exported without gradients.
            checkpoints = run(self.name, *inputs, False, True)[2]
        dy = torch.zeros_like(inputs[0]) if grads[0] is None else grads[0]
        dlast_state = grads[1] if has_last_state else None
        found: Sequence[Tensor] = run(
            "selective_scan_backward", dy, dlast_state, checkpoints, *inputs
        )
        return found


class SelectiveScanBackward(Op):
    name = "selective_scan_backward"
    inputs = f"Tensor dy, Tensor? dlast_state, Tensor checkpoints, {INPUTS}"
    outputs = ("du", "ddelta", "dA", "dB", "dC", "dD", "dz", "ddelta_bias", "dinitial_state")

    def allocate(
        self, dy: Tensor, dlast: Tensor | None, checkpoints: Tensor, *inputs: Any
    ) -> list[Tensor | None]:
        state_shape, checkpoints_shape = state_shapes(self, inputs)
        self.require_like("dy", dy, inputs[0])
        self.require_shape("dlast_state", dlast, state_shape)
        self.require_shape("checkpoints", checkpoints, checkpoints_shape)
        return [
            None
            if x is None
            else sequence_like(x)
            if name in ("du", "ddelta", "dz")
            else empty_like(x)
            for name, x in zip(self.outputs, inputs, strict=False)
        ]

    def reference(
        self, dy: Tensor, dlast: Tensor | None, checkpoints: Tensor, *inputs: Any
    ) -> list[Tensor]:
        return Recurrence(*inputs[:11]).backward(dy, dlast, checkpoints)


class SelectiveStateUpdate(Op):
    name = "selective_state_update"
    inputs = (
        f"Tensor(a!) state, Tensor x, Tensor dt, {PARAMETERS}, Tensor? dt_bias, "
        "Tensor? state_batch_indices, bool dt_softplus, bool a_is_log"
    )
    outputs = ("out",)
    index_inputs = ("state_batch_indices",)

    def allocate(self, state: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
        dt, A, B, C, D, z, dt_bias, indices = rest[:8]
        self.require_rank(
            "state", state, (3, 4), "[slots, channels, state] or [slots, heads, channels, state]"
        )
        self.require_rank("x", x, (2, 3), "[batch, channels] or [batch, heads, channels]")
        self.require_rank("B", B, (2, 3), "[batch, state] or [batch, groups, state]")
        batch, (_, *channels, size) = x.shape[0], state.shape
        check_state_size(self, size)
        for name, tensor in ("x", x), ("dt", dt), ("z", z):
            self.require_like(name, tensor, x, [batch, *channels])
        for name, tensor in ("B", B), ("C", C):
            self.require_like(name, tensor, B, [batch, *B.shape[1:-1], size])
        if B.dim() == 3:
            check_groups(self, B.shape[1], channels[0], "heads" if x.dim() == 3 else "channels")
        self.require_shape("A", A, [*channels, size])
        self.require_shape("D", D, channels)
        self.require_shape("dt_bias", dt_bias, channels)
        check_slots(self, state, "state_batch_indices", indices, batch)
        return [empty_like(x)]

    def reference(self, state: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
        dt, A, B, C, D, z, dt_bias, indices, *options = rest
        rows, slots = rows_and_slots(state, indices)
        u, delta, z = (None if t is None else t[rows].flatten(1)[..., None] for t in (x, dt, z))
        D, dt_bias = (None if t is None else t.flatten() for t in (D, dt_bias))
        y, h, _ = Recurrence(
            u, delta, A.flatten(0, -2), B[rows][..., None], C[rows][..., None], D, z, dt_bias,
            state[slots].flatten(1, -2), *options,
        ).forward()  # fmt: skip
        state[slots] = h.reshape(len(rows), *state.shape[1:]).to(state.dtype)
        out = torch.zeros_like(x)
        out[rows] = y.reshape(len(rows), *x.shape[1:]).to(x.dtype)
        return [out]
