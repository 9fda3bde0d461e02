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
@pytest.mark.parametrize(("alpha", "wide_residual"), [(1, False), (0.5, False), (1, True)])
def test_values_and_gradients(device, dtype, alpha, wide_residual):
    residual_dtype = torch.float32 if wide_residual else dtype
    # Quarters, whose sums every type holds: the gradients are taken at the sum as it is stored.
    x, residual = (torch.randn(2, 3, 5, 256, device=device) * 4).round() / 4
    inputs = [x.to(dtype), residual.to(residual_dtype), torch.randn(256, device=device)]
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    exact_inputs = as_fp64_leaves(*inputs)

    y, s = fusejit.fused_add_rms_norm(*inputs, 1e-5, alpha=alpha, weight_offset=1)
    exact_s = exact_inputs[0] + alpha * exact_inputs[1]
    exact_y = exact_rms_norm(exact_s, exact_inputs[2], 1e-5, 1)
    assert (y.dtype, s.dtype) == (dtype, residual_dtype)
    assert_rounded_once(y, exact_y)
    assert torch.equal(s.double(), exact_s)

    grads = [torch.randn_like(y), torch.randn_like(s)]
    torch.autograd.backward([y, s], grads)
    torch.autograd.backward([exact_y, exact_s], [grad.double() for grad in grads])
    assert_gradients_match(inputs, exact_inputs)


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_may_go_unused_and_gradients_accumulate_apart(device, used):
    inputs = [torch.randn(4, 32, device=device, requires_grad=True) for _ in range(2)]
    exact_inputs = as_fp64_leaves(*inputs)
    dy = torch.randn(4, 32, device=device)
    for _ in range(2):
        fusejit.fused_add_rms_norm(*inputs)[used].backward(dy)
        s = exact_inputs[0] + exact_inputs[1]
        (exact_rms_norm(s), s)[used].backward(dy.double())
    assert_gradients_match(inputs, exact_inputs)


def test_the_norm_is_of_the_unrounded_sum_unless_asked(device):
    x, residual = torch.randn(2, 64, 256, device=device, dtype=torch.bfloat16)
    y, s = fusejit.fused_add_rms_norm(x, residual)
    assert torch.equal(s, x + residual)
    assert_rounded_once(y, exact_rms_norm(x.double() + residual))
    separate = fusejit.rms_norm(x + residual)
    assert torch.equal(fusejit.fused_add_rms_norm(x, residual, round_sum=True)[0], separate)
    assert not torch.equal(y, separate)


def test_in_place(device):
    x, residual = torch.randn(8, 2, 64, device=device).unbind(1)
    expected = fusejit.fused_add_rms_norm(x, residual, alpha=2)
    y, s = fusejit.fused_add_rms_norm(x, residual, alpha=2, out=(x, residual))
    assert (y is x, s is residual) == (True, True)
    torch.testing.assert_close((x, residual), expected, rtol=0, atol=0)


def test_bad_arguments(device):
    x = torch.randn(4, 8, device=device)
    for arguments, options, message in [
        ((x, x[:1]), {}, r"residual has shape \[1, 8\]"),
        ((x, x.half()), {}, "it must be fp32 or x's type"),
        ((x, x), {"out": (x, x)}, "overlap"),
        ((x, x), {"alpha": float("inf")}, "alpha is inf"),
        ((x, x), {"out": (x.clone(), x.half())}, "residual_out is .*16"),
    ]:
        with pytest.raises(fusejit.InvalidArgumentError, match=message):
            fusejit.fused_add_rms_norm(*arguments, **options)
    for out in x[:2], (x, None):
        with pytest.raises(TypeError, match="a pair of tensors"):
            fusejit.fused_add_rms_norm(x, x, out=out)
