import pytest
import torch

import fusejit
from numerics import DTYPES, as_fp64_leaves, assert_rounded_once, exact_rms_norm

FP8 = torch.float8_e4m3fn


def make_inputs(device, dtype, table_batch):
    """The tables are stored [batch, length, heads, half], as models keep them."""
    angles = torch.randn(table_batch, 5, 4, 24, device=device).transpose(1, 2) * 3
    x, weight = torch.randn(3, 5, 192, device=device), torch.randn(192, device=device)
    return [tensor.to(dtype) for tensor in (x, angles.cos(), angles.sin(), weight)]


def exact_rope(x, cos, sin, weight):
    """As a product of complex numbers."""
    heads = exact_rms_norm(x, weight).unflatten(2, (cos.shape[1], -1))
    z = torch.complex(*heads.chunk(2, -1)) * torch.complex(cos.double(), sin.double()).transpose(
        1, 2
    )
    return torch.cat([z.real, z.imag], -1).flatten(2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("table_batch", [1, 3])
def test_values_and_gradients(device, dtype, table_batch):
    inputs = [tensor.requires_grad_() for tensor in make_inputs(device, dtype, table_batch)]
    exact_inputs = as_fp64_leaves(*inputs)
    y, exact = fusejit.rms_norm_split_rope(*inputs), exact_rope(*exact_inputs)
    assert_rounded_once(y, exact, scale=exact.abs().max())

    dy = torch.randn_like(y)
    y.backward(dy)
    exact.backward(dy.double())
    # The gradient is rounded between the rotation and the norm, as well as at the end.
    for tensor, exact in zip(inputs, exact_inputs, strict=True):
        assert tensor.grad.dtype == dtype
        error = (tensor.grad - exact.grad).norm() / exact.grad.norm()
        assert error < max(torch.finfo(dtype).eps / 2, 1e-6)


def test_fp8_saturates_and_refuses_gradients(device):
    x, cos, sin, weight = make_inputs(device, torch.bfloat16, 1)
    inputs = x.requires_grad_(), cos, sin, weight * 300
    y, exact = fusejit.rms_norm_split_rope(*inputs, out_dtype=FP8), exact_rope(*inputs)
    assert y.float().max() == 448 < exact.max()
    assert_rounded_once(y, exact.clamp(-448, 448), scale=exact.abs().max())
    with torch.no_grad():
        given = fusejit.rms_norm_split_rope(*inputs, out=torch.empty_like(y))
    assert torch.equal(given.float(), y.float())

    with pytest.raises(fusejit.InvalidArgumentError, match="fp8 output has no gradient"):
        y.float().sum().backward()


def test_bad_arguments(device):
    x, cos, sin, _ = make_inputs(device, torch.float32, 3)
    for arguments, options, message in [
        ((x[0], cos, sin), {}, r"must be \[batch, length, hidden\]"),
        ((x, cos[:2], sin[:2]), {}, r"cos has shape \[2, 4, 5, 24\].* must be \[3 or 1, heads, 5"),
        ((x, cos[:, :, :4], sin), {}, "cos has shape"),
        ((x, cos[..., :12], sin[..., :12]), {}, "cos has shape"),
        ((x, cos, sin[:1]), {}, "sin has shape"),
        ((x, cos, sin.half()), {}, "sin is .*16"),
        ((x, cos, sin), {"out_dtype": torch.float16}, "out is .*16"),
        ((x, cos, sin), {"out_dtype": torch.float8_e5m2}, "e5m2; it must be .*e4m3"),
        ((x, cos, sin), {"out_dtype": FP8, "out": x.clone()}, "out is .*32"),
    ]:
        with pytest.raises(fusejit.InvalidArgumentError, match=message):
            fusejit.rms_norm_split_rope(*arguments, **options)


def test_gradients_survive_a_rotation_that_overflows_fp16(device):
    x = torch.tensor([[[8.0, 8.0, 8.0, 8.0]]], device=device).half().requires_grad_()
    table = torch.full((1, 1, 1, 2), 0.75, device=device)
    weight, dy = torch.ones(4, device=device, requires_grad=True), torch.full_like(x, 49152)
    found = torch.autograd.grad(
        fusejit.rms_norm_split_rope(x, table, table, weight), (x, weight), dy
    )
    expected = torch.autograd.grad(exact_rope(x, table, table, weight), (x, weight), dy.double())
    assert expected[0].isfinite().all()
    torch.testing.assert_close(found, expected)
