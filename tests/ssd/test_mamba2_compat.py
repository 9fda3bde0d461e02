"""mamba_ssm's functions for Mamba-2, against their definitions in fp64."""

import pytest
import torch
from ssd_examples import by_steps, example
from torch.nn import functional

import fusejit
from fusejit import compat
from processes import run_python


def assert_near(ours, exact, allowed=1e-5):
    for mine, its in zip(ours, exact, strict=True):
        assert mine.shape == its.shape
        assert (mine - its).norm() <= allowed * its.norm()


def wide(inputs):
    return {
        name: each.double() if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in inputs.items()
    }


def test_the_chunk_scan_gives_each_kind_of_state(device):
    inputs = example(device, torch.float32, 1, 90, 4, 2, 32, 16, "D z dt_bias")
    first = torch.randn(1, 4, 32, 16, device=device).bfloat16()
    offsets = torch.tensor([0, 20, 90], device=device)
    seq_idx = (torch.arange(90, device=device) >= 20).int()[None]
    exact, states = by_steps(
        **wide(inputs),
        dt_max=0.3,
        cu_seqlens=offsets,
        initial_state=torch.cat([first, 0 * first]).double(),
    )
    inputs |= {"chunk_size": 256, "dt_limit": (0.0, 0.3), "initial_states": first}
    inputs |= {"seq_idx": seq_idx, "cu_seqlens": offsets}
    scan = compat.mamba_chunk_scan_combined
    assert_near([scan(**inputs)], [exact])
    assert_near(scan(**inputs, return_final_states=True), [exact, states[1:]])
    assert_near(scan(**inputs, return_varlen_states=True), [exact, states])
    both = scan(**inputs, return_final_states=True, return_varlen_states=True)
    assert_near(both, [exact, states[1:], states])
    padded = inputs | {"cu_seqlens": torch.tensor([0, 0, 20, 90, 90], device=device)}
    both = scan(**padded, return_final_states=True, return_varlen_states=True)
    assert_near([*both[:2], both[2][1:3]], [exact, states[1:], states])
    mixed = scan(**inputs | {"x": inputs["x"].bfloat16()})
    assert mixed.dtype == torch.bfloat16
    assert_near([mixed], [exact], 4e-3)
    with pytest.raises(fusejit.InvalidArgumentError, match="needs cu_seqlens"):
        scan(**inputs | {"cu_seqlens": None}, return_varlen_states=True)


def exact_norm(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True):
    gate = functional.silu(z)
    groups = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size))
    norm = functional.rms_norm if is_rms_norm else functional.layer_norm
    y = norm(groups, [group_size], eps=eps).flatten(-2) * weight + (0 if bias is None else bias)
    return y * gate if norm_before_gate else y


def with_gradients(function, tensors, dtype):
    leaves = {name: each.to(dtype).requires_grad_() for name, each in tensors.items()}
    outputs = function(**leaves)
    loss = sum((each * each.detach().cos()).sum() for each in outputs)
    return [*outputs, *torch.autograd.grad(loss, [*leaves.values()])]


@pytest.mark.parametrize(("before", "is_rms_norm"), [(False, True), (True, False)])
def test_the_gated_norms(device, before, is_rms_norm):
    shapes = {"x": (3, 5, 96), "weight": (96,), "bias": (96,), "z": (3, 5, 96)}
    tensors = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    options = {"eps": 1e-3, "group_size": 32, "norm_before_gate": before}
    found, exact = (
        with_gradients(
            lambda f=f, **its: [f(**its, **options, is_rms_norm=is_rms_norm)], tensors, t
        )
        for f, t in ((compat.layernorm_fn, torch.float32), (exact_norm, torch.float64))
    )
    assert_near(found, exact)
    layer = (compat.RMSNormGated if is_rms_norm else compat.LayerNormGated)(
        96, **options, device=device
    )
    exact = exact_norm(tensors["x"], 1, None, tensors["z"], **options, is_rms_norm=is_rms_norm)
    assert_near([layer(tensors["x"], tensors["z"])], [exact])
    assert [*layer.state_dict()] == ["weight", "bias"][: 2 - is_rms_norm]


@pytest.mark.parametrize("has_norm", [True, False])
def test_the_whole_layer_and_its_gradients(device, has_norm):
    shapes = {
        "zxbcdt": (2, 70, 16 + 64 + 128 + 4),
        "conv1d_weight": (128, 4),
        "conv1d_bias": (128,),
    }
    shapes |= {"dt_bias": (4,), "A": (4,), "D": (4, 16), "initial_states": (2, 4, 16, 16)}
    shapes |= (
        {"rmsnorm_weight": (64,), "outproj_weight": (9, 72), "outproj_bias": (9,)}
        if has_norm
        else {}
    )
    tensors = {name: torch.randn(shape, device=device) / 2 for name, shape in shapes.items()}
    tensors["A"] = -tensors["A"].exp()
    seq_idx = (torch.arange(70, device=device) >= 30).int().expand(2, -1)

    def ours(**given):
        return compat.mamba_split_conv1d_scan_combined(
            **given, chunk_size=8, seq_idx=seq_idx, return_final_states=True, ngroups=2,
            norm_before_gate=False,
        )  # fmt: skip

    def exact(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, initial_states, **rest):
        z0, x0, z, xBC, dt = zxbcdt.split([8, 8, 64, 128, 4], 2)
        parts = [
            compat.causal_conv1d_ref(each.mT, conv1d_weight, conv1d_bias, activation="silu").mT
            for each in xBC.split([30, 40], 1)
        ]
        x, B, C = (
            each.unflatten(2, (-1, 16)) for each in torch.cat(parts, 1).split([64, 32, 32], 2)
        )
        y, last = by_steps(
            x, dt, A, B, C, D, None, dt_bias, dt_softplus=True, seq_idx=seq_idx,
            initial_state=initial_states,
        )  # fmt: skip
        if not has_norm:
            return torch.cat([functional.silu(z0) * x0, y.flatten(2) * functional.silu(z)], 2), last
        y = exact_norm(y.flatten(2), rest["rmsnorm_weight"], None, z, 1e-6, 32, False)
        y = torch.cat([functional.silu(z0) * x0, y], 2)
        return y @ rest["outproj_weight"].T + rest["outproj_bias"], last

    found = with_gradients(ours, tensors, torch.float32)
    assert_near(found, with_gradients(exact, tensors, torch.float64), 1e-4)


def test_the_last_samples_of_packed_sequences():
    states = compat.causal_conv1d_varlen_states(
        torch.arange(1.0, 7.0)[:, None], torch.tensor([0, 4, 4, 6]), 3
    )
    assert states[:, 0].tolist() == [[2, 3, 4], [0, 0, 0], [0, 5, 6]]


def test_an_installed_packages_layers_get_our_functions(tmp_path):
    files = {
        "__init__.py": "import an_extension_that_is_not_built",
        "ops/triton/ssd_combined.py": "import triton_that_is_absent",
        "modules/mamba2.py": "from mamba_ssm.ops.triton.layernorm_gated import RMSNorm as Mamba2",
    }
    for name, text in files.items():
        (tmp_path / "mamba_ssm" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mamba_ssm" / name).write_text(text)
    script = f"""
import sys, fusejit
sys.path.insert(0, {str(tmp_path)!r})
fusejit.compat.install(replace=True)
from mamba_ssm import Mamba2
print(Mamba2.__module__)
"""
    assert run_python("-c", script).split() == ["fusejit.compat"]
