import pytest
import torch
from torch.nn import functional

import fusejit
from fusejit import compat
from numerics import DTYPES

ACTIVATIONS = {
    "none": lambda a: a,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda a: functional.gelu(a, approximate="tanh"),
    "relu": functional.relu,
    "softplus": functional.softplus,
}


def tensors(device, rows, outputs=24, inputs=40, dtype=torch.float32):
    shapes = (*rows, inputs), (outputs, inputs), (outputs,), (*rows, outputs)
    return [(torch.randn(shape, device=device) / 2).to(dtype) for shape in shapes]


def ours(x, weight, bias, residual, **options):
    return fusejit.linear(x, weight, bias, residual=residual, **options)


def exact(x, weight, bias, residual, activation="none"):
    y = functional.linear(x.double(), weight.double(), bias.double())
    return ACTIVATIONS[activation](y) + residual


def assert_rounded_once(y, expected):
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(y.dtype).eps / 2, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [(), (16,), (3, 11)])
def test_it_rounds_once(device, rows, dtype):
    given = tensors(device, rows, dtype=dtype)
    for activation in "none", "silu":
        assert_rounded_once(ours(*given, activation=activation), exact(*given, activation))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [((16,), 64, 64), ((17,), 64, 64), ((2, 150), 256, 128)])
def test_it_rounds_once_in_place_on_the_residual(device, shape, dtype):
    x, weight, bias, residual = tensors(device, *shape, dtype)
    for activation, has_bias in ("none", True), ("none", False), ("silu", True):
        out = residual.clone()
        ours(x, weight, bias if has_bias else None, out, activation=activation, out=out)
        assert_rounded_once(out, exact(x, weight, bias * has_bias, residual, activation))


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "none"])
@pytest.mark.parametrize("rows", [2, 20])
def test_gradients_survive_a_sum_that_overflows_fp16(device, activation, rows):
    """The sums are -76,800, 76,800 and 0. The residual brings the second back into range."""
    x = torch.full((rows, 8), 96.0)
    weight = torch.tensor([[-100.0] * 8, [100.0] * 8, [1.0, -1.0] * 4])
    residual = torch.tensor([0.0, -60000.0, 0.0]).repeat(rows, 1)
    given = [
        each.to(device).half().requires_grad_() for each in (x, weight, torch.zeros(3), residual)
    ]
    y = ours(*given, activation=activation)
    assert y.isfinite().all()
    expected = torch.autograd.grad(exact(*given, activation).sum(), given)
    torch.testing.assert_close(torch.autograd.grad(y, given, torch.ones_like(y)), expected)


def test_gradients_survive_a_gradient_of_the_sum_that_overflows_fp16(device):
    """At 2.5, silu's slope is 1.1."""
    x, weight, bias = (
        torch.full(shape, value, device=device, dtype=torch.float16)
        for shape, value in [((1, 8), 0.5), ((1, 8), 0.5), ((1,), 0.5)]
    )
    leaves, dy = (x.requires_grad_(), weight.requires_grad_()), x.new_full((1, 1), 64000)
    found = torch.autograd.grad(ours(x, weight, bias, None, activation="silu"), leaves, dy)
    expected = torch.autograd.grad(exact(x, weight, bias, 0, "silu"), leaves, dy.double())
    assert expected[0].isfinite().all()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rows", [(), (2, 20)])
def test_gradients_match_fp64(device, activation, rows):
    given = [each.requires_grad_() for each in tensors(device, rows)]
    dy = torch.randn_like(given[3])
    results = [
        [y, *torch.autograd.grad(y, given, dy)]
        for y in (ours(*given, activation=activation), exact(*given, activation).float())
    ]
    torch.testing.assert_close(*results)


def test_any_layout_of_many_rows_is_fast(device, capfd):
    x, weight, bias, residual = tensors(device, (4, 10))
    for given in (
        (x[:, :5], weight, bias, residual[:, :5]),
        (x[..., ::2], weight[:, ::2], bias, residual),
        (x[0, 0].expand_as(x), weight.T.contiguous().T, bias[0].expand(24), bias.expand(4, 10, 24)),
    ):
        assert_rounded_once(ours(*given), exact(*given))
    assert "slow" not in capfd.readouterr().err


@pytest.mark.parametrize("shape", [((0,), 8, 8), ((3,), 0, 8), ((3,), 8, 0), ((30,), 8, 0)])
def test_empty(device, shape):
    given = [each.requires_grad_() for each in tensors(device, *shape)]
    results = [
        [y, *torch.autograd.grad(y.sum(), given)] for y in (ours(*given), exact(*given).float())
    ]
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_fp32_means_fp32_unless_asked():
    given = tensors("cuda", (512,), 512, 512)
    plain, rounded = (
        (ours(*given, allow_tf32=allowed) - exact(*given)).abs().max() for allowed in (False, True)
    )
    assert plain < 1e-4 < rounded < 0.1


@pytest.mark.gpu
def test_a_product_by_cublaslt_alone_is_recorded(empty_cache, tmp_path):
    with fusejit.record(tmp_path / "used.json"):
        ours(*tensors("cuda", (100,)))
    assert '"linear"' in (tmp_path / "used.json").read_text()


def test_compat(device):
    x, weight, bias, _ = tensors(device, (2, 3))
    torch.testing.assert_close(compat.linear(x, weight, bias), functional.linear(x, weight, bias))
    torch.testing.assert_close(compat.linear(x, weight, None), x @ weight.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"weight": t["weight"].T}, "weight has shape"),
        (lambda t: {"weight": t["weight"].half()}, "weight is"),
        (lambda t: {"x": t["x"][0, 0]}, "x has no dimensions"),
        (lambda t: {"bias": t["bias"][1:]}, "bias has shape"),
        (lambda t: {"residual": t["bias"]}, "residual has shape"),
        (lambda t: {"activation": "tanh"}, "unknown activation"),
    ],
)
def test_bad_arguments(device, change, message):
    given = dict(zip(("x", "weight", "bias", "residual"), tensors(device, (20,)), strict=True))
    with pytest.raises(fusejit.InvalidArgumentError, match=message):
        fusejit.linear(**given | change(given))
