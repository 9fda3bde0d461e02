import inspect
import sys

import pytest
import torch

import fusejit
from fusejit import compat
from mamba_formulas import assert_matches, exact_conv, exact_scan, scan_inputs
from processes import run_python

PACKAGES = ["causal_conv1d", "causal_conv1d_cuda", "mamba_ssm", "fla"]


@pytest.fixture
def installed():
    assert compat.install(replace=True) == PACKAGES
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


def conv_tensors(device):
    shapes = (2, 8, 9), (8, 4), (8,), (2, 8, 3)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def test_defaults_are_none_or_false():
    flags = {"return_final_states", "delta_softplus", "return_last_state", "dt_softplus"}
    for function, required in [
        (compat.causal_conv1d_fn, 2),
        (compat.causal_conv1d_update, 3),
        (compat.selective_scan_fn, 5),
        (compat.selective_state_update, 6),
    ]:
        for each in list(inspect.signature(function).parameters.values())[required:]:
            assert each.default is (False if each.name in flags else None)
            assert each.kind is each.POSITIONAL_OR_KEYWORD


def test_causal_conv1d_fn(device):
    x, weight, bias, initial = conv_tensors(device)
    given = torch.empty(2, 3, 8, device=device).mT
    out, final = compat.causal_conv1d_fn(x, weight, bias, None, initial, True, given, "swish")
    exact, exact_final = exact_conv(x, weight, bias, "silu", None, initial)
    assert torch.equal(final, given)
    assert not given.requires_grad
    assert_matches(out, exact)
    assert_matches(final, exact_final)
    assert torch.autograd.grad(final.sum(), x)[0].sum() == final.numel()
    with pytest.raises(NotImplementedError, match="silu"):
        compat.causal_conv1d_fn(x, weight, activation="gelu")


def test_updates_take_parameters_and_mixed_types(device):
    x, weight, bias, state = conv_tensors(device)
    exact, exact_state = exact_conv(x, weight, bias, "silu", None, state)
    state = state.detach().clone()
    assert_matches(compat.causal_conv1d_update(x, state, weight, bias, "silu"), exact)
    assert_matches(state, exact_state)

    tensors = scan_inputs(device, 2, 8, 1, 4)
    tensors |= {"u": tensors["u"].half(), "B": tensors["B"].bfloat16()}
    tensors["A"].requires_grad_()
    exact, exact_state = exact_scan(**tensors, delta_softplus=True)
    state, slots = torch.zeros(3, 8, 4, device=device), torch.tensor([2, 2**32], device=device)
    step = [each[..., 0] if each.dim() == 3 else each for each in tensors.values()]
    out = compat.selective_state_update(state, *step, True, slots)
    assert (out.dtype, out.requires_grad) == (torch.float16, False)
    assert_matches(out[0], exact[0, :, 0])
    assert_matches(state[2], exact_state[0])
    assert not state[:2].any()


def test_selective_scan_fn(device):
    tensors = scan_inputs(device, 2, 8, 9, 4)
    ours = compat.selective_scan_fn(*tensors.values(), True, True)
    for actual, exact in zip(ours, exact_scan(**tensors, delta_softplus=True), strict=True):
        assert_matches(actual, exact)


def test_the_modules_hold_our_functions(installed):
    import mamba_ssm.ops.triton.selective_state_update
    from causal_conv1d import causal_conv1d_fn
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_update
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    module = mamba_ssm.ops.triton.selective_state_update
    for each in (
        causal_conv1d_fn,
        causal_conv1d_update,
        selective_scan_fn,
        module.selective_state_update,
    ):
        assert each is getattr(compat, each.__name__)
    with pytest.raises(ImportError):
        import mamba_ssm.modules
    assert compat.install() == PACKAGES


@pytest.mark.parametrize("fills", [False, True])
def test_both_forms_of_the_extension(device, installed, fills):
    import causal_conv1d_cuda as extension

    inputs = x, weight, bias, initial = conv_tensors(device)
    exact, exact_final = exact_conv(x, weight, bias, "silu", None, initial)
    dy, dfinal, state = torch.randn_like(x), torch.randn_like(initial), initial.detach().clone()
    exact_grads = torch.autograd.grad([exact, exact_final], inputs, [dy.double(), dfinal.double()])
    out, step, final = (torch.empty_like(each) for each in (x, x, initial))
    if fills:
        grads = [torch.zeros_like(each) for each in inputs]
        extension.causal_conv1d_fwd(x, weight, bias, None, initial, out, final, True)
        extension.causal_conv1d_bwd(x, weight, bias, dy, None, initial, dfinal, *grads, True)
        extension.causal_conv1d_update(x, state, weight, bias, step, True, None, None)
    else:
        out = extension.causal_conv1d_fwd(x, weight, bias, None, initial, final, True)
        grads = extension.causal_conv1d_bwd(
            x, weight, bias, dy, None, initial, dfinal, None, True, True
        )
        step = extension.causal_conv1d_update(x, state, weight, bias, True, None)
    ours = out, step, final, state, *grads
    for actual, value in zip(
        ours, (exact, exact, exact_final, exact_final, *exact_grads), strict=True
    ):
        assert_matches(actual, value.double())


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
def test_the_extension_lays_out_results_as_empty_like_does(device, installed, order):
    """Code that wraps it in custom ops promises that to torch.compile."""
    import causal_conv1d_cuda as extension

    x, weight, bias, state = (each.detach() for each in conv_tensors(device))
    x = x.repeat(1, 2, 1).permute(order).contiguous().permute(order)[:, :8]
    out = extension.causal_conv1d_fwd(x, weight, bias, None, None, None, True)
    dx, *_ = extension.causal_conv1d_bwd(x, weight, bias, x, None, None, None, None, False, True)
    step = extension.causal_conv1d_update(x, state, weight, bias, True)
    assert out.stride() == dx.stride() == step.stride() == torch.empty_like(x).stride()
    assert_matches(out, exact_conv(x, weight, bias, "silu", None, None)[0])


def test_a_given_output_of_the_wrong_shape_is_refused(device):
    x, weight, *_ = conv_tensors(device)
    wrong = torch.empty(5, 2, 8, 3, device=device)
    with pytest.raises(fusejit.InvalidArgumentError, match="final_states_out has shape"):
        compat.causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=wrong)


def test_installing_is_opt_in_and_spares_a_real_package(tmp_path):
    (tmp_path / "mamba_ssm").mkdir()
    (tmp_path / "mamba_ssm" / "__init__.py").write_text("real = True")
    script = f"""
import importlib.util, sys, fusejit
sys.path.insert(0, {str(tmp_path)!r})
install = fusejit.compat.install
assert not {set(PACKAGES)} & set(sys.modules)
assert "mamba_ssm" not in install()
import mamba_ssm
assert mamba_ssm.real
print(*install(replace=True))
import mamba_ssm
print(hasattr(mamba_ssm, "real"), importlib.util.find_spec("causal_conv1d").origin)
"""
    assert run_python("-c", script).split() == [*PACKAGES, "False", "fusejit.compat"]
