import pytest
import torch

import fusejit
from numerics import (
    DTYPES,
    as_fp64_leaves,
    assert_gradients_match,
    assert_rounded_once,
    exact_rms_norm,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7,), (3, 5, 768), (2, 1, 2, 1, 2, 1, 2, 1, 3, 24)])
def test_values_and_gradients(device, dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    weight = torch.randn(shape[-1], device=device, requires_grad=True)
    exact_inputs = as_fp64_leaves(x, weight)
    y = fusejit.rms_norm(x, weight, 1e-5, weight_offset=1)
    exact = exact_rms_norm(*exact_inputs, 1e-5, 1)
    assert y.dtype == dtype
    assert_rounded_once(y, exact)
    with torch.no_grad():
        assert torch.equal(fusejit.rms_norm(x, weight, 1e-5, weight_offset=1), y)

    dy = torch.randn_like(y)
    y.backward(dy)
    exact.backward(dy.double())
    assert_gradients_match([x, weight], exact_inputs)


def test_gradients_of_only_some_inputs(device):
    x, weight = torch.randn(4, 32, device=device), torch.randn(32, device=device)
    for inputs, wanted in ((x,), 0), ((x, weight), 0), ((x, weight), 1):
        ours = [each.clone().requires_grad_(i == wanted) for i, each in enumerate(inputs)]
        exact = as_fp64_leaves(*inputs)
        dy = torch.randn_like(x)
        fusejit.rms_norm(*ours).backward(dy)
        exact_rms_norm(*exact).backward(dy.double())
        assert_gradients_match([ours[wanted]], [exact[wanted]])


def test_rounding_before_the_weight(device):
    x = torch.randn(64, 256, device=device, dtype=torch.bfloat16)
    weight = torch.randn(256, device=device, dtype=torch.bfloat16)
    rounded = fusejit.rms_norm(x, weight, round_before_weight=True)
    assert torch.equal(rounded, fusejit.rms_norm(x) * weight)
    assert not torch.equal(rounded, fusejit.rms_norm(x, weight))


LAYOUTS = {
    "transposed": lambda make: make(128, 40).t(),
    "packed qkv": lambda make: make(10, 3, 4, 128)[:, 1],
    "shifted": lambda make: make(5 * 128 + 1)[1:].view(5, 128),
    "broadcast": lambda make: make(128).expand(6, 128),
    "channel last": lambda make: make(2, 3, 5, 128).to(memory_format=torch.channels_last),
    "lazily negated": lambda make: torch.view_as_complex(make(4, 128, 2)).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_contiguous_result(device, layout):
    strided = LAYOUTS[layout](lambda *shape: torch.randn(shape, device=device))
    weight = torch.randn(256, device=device)[::2]
    results = []
    for x in strided, torch.empty(strided.shape, device=device).copy_(strided):
        y = fusejit.rms_norm(x, weight)
        assert y.is_contiguous()
        leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
        fusejit.rms_norm(*leaves).sum().backward()  # Its gradient has zero strides.
        results.append([y, *(leaf.grad for leaf in leaves)])
    exactly = {"rtol": 0, "atol": 0} if device == "cuda" else {}
    torch.testing.assert_close(*results, **exactly)
    exact = as_fp64_leaves(strided, weight)
    exact_rms_norm(*exact).sum().backward()
    assert_gradients_match(leaves, exact)


@pytest.mark.parametrize("shape", [(0, 16), (3, 0, 16), (4, 0)])
def test_empty_tensors(device, shape):
    x = torch.empty(shape, device=device, requires_grad=True)
    weight = torch.ones(shape[-1], device=device, requires_grad=True)
    y = fusejit.rms_norm(x, weight)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("leading", [(6,), (1, 2, 1, 1, 1, 1, 1, 3)])
def test_out_may_be_strided_or_the_input(device, leading):
    x = torch.randn(*leading, 64, device=device)
    expected = fusejit.rms_norm(x)
    buffer = torch.zeros(*leading, 2, 64, device=device)
    out = buffer[..., 1, :]
    assert fusejit.rms_norm(x, out=out) is out
    assert torch.equal(out, expected)
    assert not buffer[..., 0, :].any()
    assert torch.equal(fusejit.rms_norm(x, out=x), expected)


def test_autograd_hears_of_a_write_to_a_saved_tensor(device):
    x, factor = torch.randn(4, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    loss = (x * factor).sum()
    fusejit.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_gives_no_gradient_and_says_so(device):
    x, weight = torch.randn(4, 8, device=device), torch.nn.Parameter(torch.ones(8, device=device))
    out = torch.zeros_like(x)
    with pytest.raises(fusejit.InvalidArgumentError, match="needs a gradient"):
        fusejit.rms_norm(x, weight, out=out)
    assert not out.any()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_rounded_once(fusejit.rms_norm(x, weight, out=x.clone()), exact_rms_norm(x))


def test_a_second_derivative_is_an_error(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    (dx,) = torch.autograd.grad(fusejit.rms_norm(x).square().sum(), x, create_graph=True)
    with pytest.raises(fusejit.InvalidArgumentError, match="cannot be differentiated"):
        dx.sum().backward()


def test_bad_arguments(device):
    x = torch.randn(4, 8, device=device)
    for arguments, options, message in [
        ((x, x[0, :7]), {}, r"weight has shape \[7\]"),
        ((x.int(),), {}, "x is .*int32; it must be fp32, fp16 or bf16"),
        ((x.cfloat(),), {}, "x is torch.complex64"),
        ((x[0, 0],), {}, "x has no dimensions"),
        ((x, None, -1.0), {}, "eps is -1"),
        ((x,), {"weight_offset": 1}, "0 without a weight"),
        ((x,), {"out": x.half()}, "out is .*16"),
        ((x,), {"out": x.new_empty(8, 4)}, r"out has shape \[8, 4\]"),
    ]:
        with pytest.raises(fusejit.InvalidArgumentError, match=f"rms_norm: .*{message}"):
            fusejit.rms_norm(*arguments, **options)
    for arguments, name in ((x.tolist(),), "x"), ((x, 1e-5), "weight"), ((x, None, "1"), "eps"):
        with pytest.raises(RuntimeError, match=f"argument '{name}'"):
            fusejit.rms_norm(*arguments)
