"""The convolution and the scan in fp64, written apart from the package's own references."""

from functools import partial

import torch
from torch.nn import functional

from numerics import assert_rounded_once


def wide(tensor):
    return tensor.double() if tensor is not None and tensor.is_floating_point() else tensor


def exact_conv(x, weight, bias=None, activation="none", seq_idx=None, initial_states=None):
    """The output and the final states."""
    x, weight, history = wide(x), wide(weight), weight.shape[1] - 1
    if initial_states is None:
        samples = functional.pad(x, (history, 0))
    else:
        samples = torch.cat([wide(initial_states), x], 2)
    windows = functional.pad(samples, (1, 0)).unfold(2, history + 1, 1)[:, :, 1:]
    if seq_idx is not None:
        ids = functional.pad(seq_idx, (history + 1, 0)).unfold(1, history + 1, 1)[:, 1:]
        windows = windows * (ids == seq_idx[..., None])[:, None]
    out = torch.einsum("bdtk,dk->bdt", windows, weight)
    out = out if bias is None else out + wide(bias)[:, None]
    out = functional.silu(out) if activation == "silu" else out
    out = out if seq_idx is None else out * (seq_idx >= 0)[:, None]
    return out, samples[..., samples.shape[2] - history :]


def exact_scan(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, initial_state=None,
    delta_softplus=False, a_is_log=False,
):  # fmt: skip
    """The output and the last state, by composing steps in strides of 1, 2, 4 and so on."""

    def by_channel(b_or_c):
        if b_or_c.dim() == 2:
            return b_or_c[..., None]
        grouped = b_or_c if b_or_c.dim() == 4 else b_or_c[:, None]
        return grouped.repeat_interleave(u.shape[1] // grouped.shape[1], 1)

    u, dt, A, B, C = map(wide, (u, delta, A, B, C))
    dt = dt if delta_bias is None else dt + wide(delta_bias)[:, None]
    dt = functional.softplus(dt) if delta_softplus else dt
    decay = (dt[:, :, None] * (-A.exp() if a_is_log else A)[..., None]).exp()
    first = u.new_zeros(len(u), *A.shape) if initial_state is None else wide(initial_state)
    h = torch.cat([first[..., None], (dt * u)[:, :, None] * by_channel(B)], 3)
    decay = functional.pad(decay, (1, 0))
    stride = 1
    while stride < h.shape[3]:
        h = h + decay * functional.pad(h, (stride, -stride))
        decay = decay * functional.pad(decay, (stride, -stride))
        stride *= 2
    y = (h[..., 1:] * by_channel(C)).sum(2)
    y = y if D is None else y + wide(D)[:, None] * u
    return y if z is None else y * functional.silu(wide(z)), h[..., -1]


def arranged(tensor, layout):
    """A copy of a [..., rows, length] tensor that lies in memory as `layout` says."""
    if layout == "time":
        return tensor.contiguous()
    if layout == "channel":
        return tensor.mT.contiguous().mT
    if layout == "time slice":
        return functional.pad(tensor, (3, 2))[..., 3:-2]
    if layout == "channel slice":
        return functional.pad(tensor.mT, (1, 5))[..., 1:-5].mT
    assert layout == "strided"
    return torch.stack([tensor, tensor], -1)[..., 1]


LAYOUTS = ["time", "channel", "time slice", "channel slice", "strided"]


def scan_inputs(device, batch, channels, length, state, dtype=torch.float32, groups=None):
    """As a Mamba layer has them: steps of 0.001 to 1, and decays both quick and slow."""

    def random(*shape):
        return torch.randn(shape, device=device)

    grouped = [] if groups is None else [groups]
    return {
        "u": random(batch, channels, length).to(dtype),
        "delta": random(batch, channels, length).to(dtype),
        "A": -random(channels, state).exp(),
        "B": random(batch, *grouped, state, length).to(dtype),
        "C": random(batch, *grouped, state, length).to(dtype),
        "D": random(channels),
        "z": random(batch, channels, length).to(dtype),
        "delta_bias": random(channels) - 3,
    }


def assert_matches(actual, exact, name="", terms=1, alike=()):
    """Rounded once, allowing for fp32's error in sums of `terms` times the largest element."""
    largest = torch.stack([exact, *alike]).abs().max() if exact.numel() else 0
    try:
        assert_rounded_once(actual, exact, terms * largest)
    except AssertionError as error:
        raise AssertionError(f"{name}, {list(exact.shape)} up to {largest:.3g}: {error}") from None


def check_with_gradients(function, formula, tensors, terms, dy_layout="time"):
    """Compares the outputs, and the gradient of every floating-point tensor."""
    names = [name for name, each in tensors.items() if each.is_floating_point()]
    ours = tensors | {name: tensors[name].detach().requires_grad_() for name in names}
    exact = tensors | {name: tensors[name].double().detach().requires_grad_() for name in names}
    outputs = function(**ours)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    expected = formula(**exact)[: len(outputs)]
    grads = [arranged(torch.randn_like(each), dy_layout) for each in outputs]
    torch.autograd.backward(outputs, grads)
    leaves = [exact[name] for name in names]
    gradients = partial(
        torch.autograd.grad, expected, leaves, materialize_grads=True, retain_graph=True
    )
    exact_grads = gradients([*map(wide, grads)])
    # A gradient of few elements may be sums that all happen to cancel. Other draws show their size.
    draws = 8 if min(each.numel() for each in leaves) < 32 else 0
    others = [gradients([*map(torch.randn_like, expected)]) for _ in range(draws)]
    for i, (output, value) in enumerate(zip(outputs, expected, strict=True)):
        assert_matches(output, value, f"output {i}", terms)
    for name, grad, *alike in zip(names, exact_grads, *others, strict=True):
        assert ours[name].grad.dtype == ours[name].dtype
        assert_matches(ours[name].grad, grad, f"the gradient of {name}", terms, alike)
