"""Once warmed, Mamba's ops never compile again, whatever the batch and the length."""

import itertools

import pytest
import torch

import fusejit
from mamba_formulas import scan_inputs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("time_major", [False, True])
def test_every_short_length_and_batch_runs_with_compiling_off(empty_cache, time_major):
    manifest = fusejit.Manifest()
    for suffix in "", "_backward":
        manifest.add_op(f"causal_conv1d{suffix}", width=4, dtype="fp32", activation="silu")
        manifest.add_op(f"selective_scan{suffix}", state_size=16, dtype="fp32", delta_softplus=True)
    fusejit.warm(manifest)
    whole = scan_inputs("cuda", 17, 2048, 130, 16)
    weight = torch.randn(2048, 4, device="cuda")

    def cut(tensor, batch, length):
        part = tensor[:batch, ..., :length]
        return part.mT.contiguous().mT if time_major else part.contiguous()

    def run(batch, length):
        inputs = {k: cut(v, batch, length) if v.dim() > 2 else v for k, v in whole.items()}
        x = inputs.pop("u").detach().requires_grad_()
        u = fusejit.causal_conv1d(x, weight, activation="silu")
        out = fusejit.selective_scan(u, **inputs, delta_softplus=True)
        return out.detach(), torch.autograd.grad(out[..., 0].sum(), x)[0]

    with fusejit.configure(compile="off"):
        longest = run(17, 130)
        for batch, length in itertools.product(range(1, 18), range(1, 131)):
            # Both ops are causal, so a shorter run is the start of the longest.
            for result, expected in zip(run(batch, length), longest, strict=True):
                error = result - expected[:batch, :, :length]
                assert error.abs().max() < 1e-3, (batch, length)
