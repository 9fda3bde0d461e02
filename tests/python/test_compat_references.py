"""The `_ref` functions of causal_conv1d and mamba_ssm."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusejit
from fusejit import compat
from mamba_formulas import assert_matches, check_with_gradients, exact_conv, exact_scan, scan_inputs
from numerics import DTYPES
from processes import run_python


class OnlyTorch(TorchDispatchMode):
    """A reference that ran our ops would make any comparison with them pass."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.namespace != "fusejit"
        return operator(*arguments, **options or {})


@pytest.fixture(autouse=True)
def _only_torch():
    with OnlyTorch():
        yield


def test_they_import_from_where_the_packages_have_them():
    script = """
from fusejit import compat
compat.install(replace=True)
from causal_conv1d.causal_conv1d_interface import causal_conv1d_ref, causal_conv1d_update_ref
from mamba_ssm.ops.selective_scan_interface import selective_scan_ref
from mamba_ssm.ops.triton.selective_state_update import selective_state_update_ref
print(sum(vars(compat)[name] is each for name, each in dict(vars()).items() if "_ref" in name))
"""
    assert run_python("-c", script).split() == ["4"]


@pytest.mark.parametrize(
    ("reference", "function", "lacks"),
    [
        ("causal_conv1d_ref", "causal_conv1d_fn", "seq_idx"),
        ("causal_conv1d_update_ref", "causal_conv1d_update", "conv_state_indices"),
        ("selective_scan_ref", "selective_scan_fn", None),
        ("selective_state_update_ref", "selective_state_update", "state_batch_indices"),
    ],
)
def test_each_has_its_functions_parameters(reference, function, lacks):
    found, wanted = (
        inspect.signature(getattr(compat, x)).parameters for x in (reference, function)
    )
    assert list(found.values()) == [each for each in wanted.values() if each.name != lacks]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("state", "groups"), [(4, None), (300, 2)])
def test_the_scan_and_its_gradients(device, dtype, state, groups):
    options = {"delta_softplus": True}
    check_with_gradients(
        lambda **tensors: compat.selective_scan_ref(**tensors, **options, return_last_state=True),
        lambda **tensors: exact_scan(**tensors, **options),
        scan_inputs(device, 2, 6, 9, state, dtype, groups),
        terms=8,
    )


def test_the_scan_has_second_derivatives_and_takes_a_constant_b():
    u, delta, A, _, C, *_ = scan_inputs("cpu", 1, 2, 3, 2).values()
    inputs = [each.double().requires_grad_() for each in (u, delta.abs(), A, A.sin(), C)]
    torch.testing.assert_close(compat.selective_scan_ref(*inputs), exact_scan(*inputs)[0])
    assert torch.autograd.gradgradcheck(compat.selective_scan_ref, inputs, fast_mode=True)


def test_a_complex_scan(device):
    """Each step turns the state by a quarter and adds 1 + 2i: 1 + 2i, -1 + 3i, -2 + i."""
    u = torch.ones(1, 1, 3, device=device)
    A = torch.tensor([[0.5j * torch.pi]], device=device)
    B = torch.tensor([[[1.0, 2] * 3]], device=device)
    C = torch.tensor([[1 - 1j]], device=device)
    out, last = compat.selective_scan_ref(u, u, A, B, C, return_last_state=True)
    torch.testing.assert_close(out.cpu(), torch.tensor([[[6.0, 4, -2]]]))
    torch.testing.assert_close(last.cpu(), torch.tensor([[[-2 + 1j]]]))
    with pytest.raises(fusejit.InvalidArgumentError, match=r"B has shape \[1, 1, 6\]"):
        compat.selective_scan_ref(u, u, A.real, B, B)


@pytest.mark.parametrize("heads", [None, 4])
def test_steps_of_the_scan_add_up_to_it(device, heads):
    tensors = scan_inputs(device, 2, 8, 3, 5, groups=heads and 2)
    u, delta, A, B, C, D, z, bias = (each.requires_grad_() for each in tensors.values())
    exact, exact_state = exact_scan(**tensors, delta_softplus=True)

    def split(tensor, dim):
        return tensor.unflatten(dim, (heads, -1)) if heads else tensor

    state, outputs = split(torch.zeros(2, 8, 5, device=device), 1), []
    for t in range(3):
        x, dt, gate = (split(each[..., t], 1) for each in (u, delta, z))
        step = x, dt, split(A, 0), B[..., t], C[..., t], split(D, 0), gate, split(bias, 0), True
        outputs.append(compat.selective_state_update_ref(state, *step))
    out = torch.stack(outputs, -1)
    assert_matches(out, split(exact, 1), terms=8)
    assert_matches(state, split(exact_state, 1), terms=8)
    gradients = [torch.autograd.grad(each.sum(), [u, A]) for each in (out, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 4, 11])
def test_the_convolution_at_any_width(device, dtype, width):
    shapes = (2, 8, 9), (8, width), (8,), (2, 8, width - 1)
    x, weight, bias, initial = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    given = torch.empty_like(initial)
    out, final = compat.causal_conv1d_ref(x, weight, bias, initial, True, given, "swish")
    exact, exact_final = exact_conv(x, weight, bias, "silu", None, initial)
    assert final is given
    assert out.dtype == dtype
    assert_matches(out, exact, terms=width)
    assert torch.equal(final.double(), exact_final)
    assert_matches(compat.causal_conv1d_ref(x, weight), exact_conv(x, weight)[0], terms=width)


@pytest.mark.parametrize("is_ring", [False, True])
def test_steps_of_the_convolution_add_up_to_it(device, is_ring):
    shapes = (2, 8, 9), (8, 3), (8,)
    x, weight, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    state, outputs = torch.zeros(2, 8, 4, device=device), []
    starts = torch.tensor([0, 7], device=device, dtype=torch.int32)
    for t, samples in (0, x[..., 0]), (1, x[..., 1:7]), (7, x[..., 7:]):
        place = starts + t if is_ring else None
        outputs.append(compat.causal_conv1d_update_ref(samples, state, weight, bias, "silu", place))
    out = torch.cat([outputs[0][..., None], *outputs[1:]], 2)
    exact = exact_conv(x, weight, bias, "silu")[0]
    assert_matches(out, exact, terms=3)
    for row, start in enumerate(starts.tolist()):
        assert torch.equal(state[row], x[row, :, 5:].roll((start + 9) * is_ring, 1))
    gradients = [torch.autograd.grad(each.sum(), [x, weight]) for each in (out, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)


def test_they_run_on_any_device():
    u, delta, A, B, C, *_ = scan_inputs("meta", 2, 6, 3, 4).values()
    state = u.new_empty(2, 6, 4)
    assert compat.selective_scan_ref(u, delta, A, B, C).shape == u.shape
    assert compat.causal_conv1d_ref(u, A).shape == u.shape
    assert compat.causal_conv1d_update_ref(u, state, A, cache_seqlens=u[:, 0, 0].int()).is_meta
    x, dt, B, C = (each[..., 0] for each in (u, delta, B, C))
    assert compat.selective_state_update_ref(state, x, dt, A, B, C).shape == x.shape
