"""The selective scan and its gradients in plain PyTorch, a step at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusejit.library._gate import value_and_slope

CHUNK = 32
"""The steps between checkpoints, as in ops/scan/scan.hpp."""


class Recurrence:
    def __init__(self, *inputs: Any) -> None:
        *tensors, softplus, self.a_is_log = inputs
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)
        wide: list[Any] = [None if each is None else each.to(dtype) for each in tensors]
        self.u, delta, A, self.B, self.C, D, z, delta_bias, initial = wide
        batch, _, self.length = self.u.shape
        if delta_bias is not None:
            delta = delta + delta_bias[:, None]
        self.dt = functional.softplus(delta) if softplus else delta
        self.dt_slope = delta.sigmoid() if softplus else 1
        self.A = -A.exp() if self.a_is_log else A
        self.D = 0 if D is None else D[:, None]
        gate: tuple[Any, Any] = (1, 0) if z is None else value_and_slope(z, "silu")
        self.gate, self.gate_slope = gate
        self.initial = A.new_zeros(batch, *A.shape) if initial is None else initial

    def at(self, b_or_c: Tensor, t: int) -> Tensor:
        """B or C at a step, for each channel."""
        if b_or_c.dim() == 2:
            return b_or_c
        if b_or_c.dim() == 3:
            return b_or_c[:, None, :, t]
        return b_or_c[..., t].repeat_interleave(len(self.A) // b_or_c.shape[1], 1)

    def add_at(self, gradient: Tensor, t: int, by_channel: Tensor) -> None:
        if gradient.dim() == 2:
            gradient += by_channel.sum(0)
        elif gradient.dim() == 3:
            gradient[..., t] = by_channel.sum(1)
        else:
            groups = gradient.shape[1]
            gradient[..., t] = by_channel.unflatten(1, (groups, len(self.A) // groups)).sum(2)

    def decay(self, t: int) -> Tensor:
        return torch.exp(self.dt[..., t, None] * self.A)

    def advance(self, h: Tensor, t: int) -> Tensor:
        dt_u: Tensor = self.dt[..., t, None] * self.u[..., t, None]
        return self.decay(t) * h + dt_u * self.at(self.B, t)

    def forward(self) -> list[Tensor]:
        """The output, the last state and the checkpoints."""
        h, y = self.initial, self.D * self.u
        checkpoints = h.new_empty(len(h), -(-self.length // CHUNK), *h.mT.shape[1:])
        for t in range(self.length):
            if t % CHUNK == 0:
                checkpoints[:, t // CHUNK] = h.mT
            h = self.advance(h, t)
            y[..., t] += (self.at(self.C, t) * h).sum(2)
        return [y * self.gate, h, checkpoints]

    def backward(self, dy: Tensor, dlast: Tensor | None, checkpoints: Tensor) -> list[Tensor]:
        """The gradients of all the inputs, in their order."""
        e = dy.to(self.u.dtype) * self.gate
        y, du, ddt = self.D * self.u, self.D * e, torch.zeros_like(e)
        dA, dB, dC = map(torch.zeros_like, (self.A, self.B, self.C))
        m = torch.zeros_like(self.initial) if dlast is None else dlast
        for first in reversed(range(0, self.length, CHUNK)):
            steps = range(first, min(first + CHUNK, self.length))
            states = [checkpoints[:, first // CHUNK].mT]
            for t in steps:
                states.append(self.advance(states[-1], t))
            for t in reversed(steps):
                h, dt, u = states.pop(), self.dt[..., t], self.u[..., t]
                y[..., t] += (self.at(self.C, t) * h).sum(2)
                m = m + self.at(self.C, t) * e[..., t, None]
                self.add_at(dB, t, m * (dt * u)[..., None])
                self.add_at(dC, t, h * e[..., t, None])
                m_b = (m * self.at(self.B, t)).sum(2)
                m = self.decay(t) * m
                dexponent = m * states[-1]
                dA += (dexponent * dt[..., None]).sum(0)
                du[..., t] += dt * m_b
                ddt[..., t] = u * m_b + (dexponent * self.A).sum(2)
        ddelta = ddt * self.dt_slope
        dA = dA * self.A if self.a_is_log else dA
        dD, dz = (e * self.u).sum((0, 2)), dy * y * self.gate_slope
        return [du, ddelta, dA, dB, dC, dD, dz, ddelta.sum((0, 2)), m]
