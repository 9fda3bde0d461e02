from functools import partial

import pytest
import torch
from torch.nn import functional

import fusejit
from numerics import DTYPES, as_fp64_leaves, assert_gradients_match, assert_rounded_once

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "none": torch.clone,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_and_gradients_packed_or_apart(device, dtype, activation):
    x = torch.randn(3, 5, 2 * 72, device=device, dtype=dtype, requires_grad=True)
    (exact_x,) = as_fp64_leaves(x)
    y = fusejit.act_and_mul(x, activation=activation)
    a, b = exact_x.chunk(2, -1)
    exact = ACTIVATIONS[activation](a) * b
    assert_rounded_once(y, exact, scale=(a * b).abs())

    dy = torch.randn_like(y)
    y.backward(dy)
    exact.backward(dy.double())
    assert_gradients_match([x], [exact_x])

    apart = fusejit.act_and_mul(*x.chunk(2, -1), activation=activation)
    torch.testing.assert_close(apart, y)
    torch.testing.assert_close(torch.autograd.grad(apart, x, dy)[0], x.grad)


@pytest.mark.parametrize("shape", [(0, 16), (3, 0), (1, 2, 1, 1, 1, 1, 1, 3, 4)])
def test_empty_tensors_and_many_dimensions(device, shape):
    x = torch.randn(shape, device=device, requires_grad=True)
    y = fusejit.act_and_mul(x)
    half = shape[-1] // 2
    expected = functional.silu(x[..., :half]) * x[..., half:]
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))


def test_bad_arguments(device):
    x = torch.randn(4, 8, device=device)
    for arguments, options, message in [
        ((x[:, :7],), {}, r"it must be \[\.\.\., 2 \* width\]"),
        ((x, x[:1]), {}, r"b has shape \[1, 8\]"),
        ((x, x.half()), {}, "b is .*16"),
        ((x[0, 0],), {}, "no dimensions"),
        ((x,), {"out": x.clone()}, r"out has shape \[4, 8\]"),
        ((x,), {"activation": "gelu_new"}, "unknown activation 'gelu_new'"),
    ]:
        with pytest.raises(fusejit.InvalidArgumentError, match=message):
            fusejit.act_and_mul(*arguments, **options)
