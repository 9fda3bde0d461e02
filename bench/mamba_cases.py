"""The convolution's and the scan's cases for kernels.py."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusejit
from case import Case, random, wide

WIDTH = 4

DEFAULT_CASES = (
    "causal_conv1d/8x4096x2048/channel_first",
    "causal_conv1d/8x4096x2048/channel_last",
    "causal_conv1d/8x4096x2047/channel_first",
    "causal_conv1d_backward/8x4096x2048/channel_first",
    "causal_conv1d_backward/8x4096x2048/channel_last",
    "causal_conv1d_update/1x4096",
    "causal_conv1d_update/64x4096",
    "selective_scan/8x4096x2048/time_major",
    "selective_scan/8x4096x2048/channel_major",
    "selective_scan/8x4096x2047/channel_major",
    "selective_scan/1x4096x8192/channel_major",
    "selective_scan/1x1536x2048/channel_major",
    "selective_scan/1x256x65536/channel_major",
    "selective_scan_backward/8x4096x2048/channel_major",
    "selective_scan_backward/1x4096x8192/channel_major",
    "selective_state_update/1x4096",
    "selective_state_update/64x4096",
)

# Whether the channels are innermost. The two communities name the same two layouts differently.
LAYOUTS = {"channel_first": False, "channel_last": True, "channel_major": False, "time_major": True}


def sequence(layout: str, batch: int, rows: int, length: int) -> Tensor:
    return random(batch, length, rows).mT if LAYOUTS[layout] else random(batch, rows, length)


def filtered(samples: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    length = samples.shape[2] - WIDTH + 1
    taps = [wide(samples[..., k : k + length]) * weight[:, k, None] for k in range(WIDTH)]
    return functional.silu(sum(taps, bias[:, None])).to(samples.dtype)


def causal_conv1d(batch: int, channels: int, length: int, layout: str = "channel_first") -> Case:
    def with_torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = functional.conv1d(x, weight[:, None], bias, padding=WIDTH - 1, groups=channels)
        return functional.silu(y[..., :length])

    case = Case(
        lambda: [
            sequence(layout, batch, channels, length),
            random(channels, WIDTH),
            random(channels),
        ],
        lambda x, weight, bias: filtered(functional.pad(x, (WIDTH - 1, 0)), weight, bias),
        {"fusejit": partial(fusejit.causal_conv1d, activation="silu"), "torch": with_torch},
        rows=batch * length,
    )
    if find_spec("causal_conv1d"):
        from causal_conv1d import causal_conv1d_fn

        case.contenders["causal-conv1d"] = partial(causal_conv1d_fn, activation="silu")
    return case


def causal_conv1d_update(batch: int, channels: int) -> Case:
    def formula(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        state.copy_(torch.cat([state[..., 1:], x[..., None]], 2))
        return filtered(state, weight, bias)[..., 0]

    shapes = (batch, channels), (batch, channels, WIDTH), (channels, WIDTH), (channels,)
    case = Case(
        lambda: [random(*shape) for shape in shapes],
        formula,
        {"fusejit": partial(fusejit.causal_conv1d_update, activation="silu"), "torch": formula},
        state=1,
    )
    if find_spec("causal_conv1d"):
        from causal_conv1d import causal_conv1d_update as upstream

        case.contenders["causal-conv1d"] = partial(upstream, activation="silu")
    return case


def scan_parameters(channels: int, state: int) -> list[Tensor]:
    """A, D and the bias, which makes most steps lie between 0.01 and 0.3."""
    return [
        -random(channels, state).float().exp(),
        random(channels).float(),
        random(channels).float() - 3,
    ]


def scanned(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """C . h, by composing steps in strides of 1, 2, 4 and so on."""
    decay, h = (dt[:, :, None] * A[..., None]).exp(), (dt * u)[:, :, None] * B[:, None]
    for stride in (1 << i for i in range(max(u.shape[2] - 1, 1).bit_length())):
        h = h + decay * functional.pad(h, (stride, -stride))
        decay = decay * functional.pad(decay, (stride, -stride))
    return (h * C[:, None]).sum(2)


def selective_scan(
    batch: int, channels: int, length: int, layout: str = "channel_major", states: str = "16"
) -> Case:
    state = int(states)

    def make_inputs() -> list[Tensor]:
        u, delta, z = (sequence(layout, batch, channels, length) for _ in range(3))
        B, C = (sequence(layout, batch, state, length) for _ in range(2))
        A, D, bias = scan_parameters(channels, state)
        return [u, delta, A, B, C, D, z, bias]

    def formula(*inputs: Tensor) -> Tensor:
        u, delta, A, B, C, D, z, bias = map(wide, inputs)
        dt = functional.softplus(delta + bias[:, None])
        # A few channels at a time, and again for the gradients, or it would not fit in memory.
        step = max((1 << 25) // (batch * length * state), 1)
        parts = zip(u.split(step, 1), dt.split(step, 1), A.split(step), strict=True)
        y = torch.cat([checkpoint(scanned, *each, B, C, use_reentrant=False) for each in parts], 1)
        return ((y + D[:, None] * u) * functional.silu(z)).to(inputs[0].dtype)

    ours = partial(fusejit.selective_scan, delta_softplus=True)
    case = Case(make_inputs, formula, {"fusejit": ours}, rows=batch * length, compiles=False)
    case.backward_contenders["unordered"] = partial(ours, unordered=True)
    # It would copy time-major inputs first, which says nothing of its kernel.
    if find_spec("mamba_ssm") and not LAYOUTS[layout]:
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        case.contenders["mamba_ssm"] = partial(selective_scan_fn, delta_softplus=True)
    return case


def selective_state_update(batch: int, channels: int, states: str = "16") -> Case:
    size = int(states)

    def make_inputs() -> list[Tensor]:
        x, dt, z = (random(batch, channels) for _ in range(3))
        A, D, bias = scan_parameters(channels, size)
        state = random(batch, channels, size).float()
        return [state, x, dt, A, random(batch, size), random(batch, size), D, z, bias]

    def formula(state: Tensor, *inputs: Tensor) -> Tensor:
        x, delta, A, B, C, D, z, bias = map(wide, inputs)
        dt = functional.softplus(delta + bias)[..., None]
        state.copy_((dt * A).exp() * state + dt * x[..., None] * B[:, None])
        return (((state * C[:, None]).sum(2) + D * x) * functional.silu(z)).to(inputs[0].dtype)

    ours = partial(fusejit.selective_state_update, dt_softplus=True)
    case = Case(make_inputs, formula, {"fusejit": ours, "torch": formula}, state=0)
    if find_spec("mamba_ssm"):
        from mamba_ssm.ops.triton.selective_state_update import selective_state_update as upstream

        case.contenders["mamba_ssm"] = partial(upstream, dt_softplus=True)
    return case


OPS: dict[str, Callable[..., Case]] = {
    op.__name__: op
    for op in (
        causal_conv1d,
        causal_conv1d_update,
        selective_scan,
        selective_state_update,
    )
}
