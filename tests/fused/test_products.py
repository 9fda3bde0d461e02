"""Fused functions that multiply a few rows by weights."""

import pytest
import torch
from torch.nn import functional

import fusejit
from fused_examples import compare, compiles, listed, random
from on_host import on_host_and_gpu


def normed(x, weight):
    h = x.float()
    return weight * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gated(x, weight, gate, up):
    h = normed(x, weight)
    return functional.silu(functional.linear(h, gate)) * functional.linear(h, up)


def three(x, weight, q, k, v, bias):
    h = normed(x, weight)
    return functional.linear(h, q, bias), functional.linear(h, k), functional.linear(h, v).float()


def with_residual(x, weight, residual):
    return residual + functional.linear(x, weight)


def weights(device, dtype, width, *counts):
    return [random(device, count, width, dtype=dtype) / width**0.5 for count in counts]


def assert_as_near_as_torch(function, *arguments, fused=None):
    exact = listed(function(*[each.double() for each in arguments]))
    ours = listed((fused or fusejit.fuse(function))(*arguments))
    theirs = listed(function(*arguments))
    assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in theirs]
    ours, theirs, exact = (torch.cat(each, -1).double() for each in (ours, theirs, exact))
    assert (ours - exact).norm() <= 1.3 * (theirs - exact).norm() + 1e-6 * exact.norm()


class autocast_on_gpu:
    """torch.autocast does nothing to it on a machine without one."""

    def __init__(self, is_on):
        self.is_on = is_on

    def __enter__(self):
        self.before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", self.is_on)
        torch.set_autocast_dtype("cuda", torch.bfloat16)

    def __exit__(self, *_):
        torch.set_autocast_enabled("cuda", self.before[0])
        torch.set_autocast_dtype("cuda", self.before[1])


def kernels_of(function, *arguments):
    return len(fusejit.fuse(function).plan(*arguments).sources("sm_90"))


@on_host_and_gpu
def test_a_prologue_several_weights_and_an_epilogue_are_one_kernel(device):
    for dtype, width in (torch.bfloat16, 2120), (torch.float16, 72), (torch.float32, 600):
        scale, bias = random(device, width, dtype=dtype), random(device, 21, dtype=dtype)
        a, b, c, d = weights(device, dtype, width, 21, 21, 6, 1)
        for rows in 1, 2, 3, 16:
            x = random(device, rows, 1, width, dtype=dtype)
            for function, *rest in (
                (gated, scale, a, b),
                (three, scale, a, c, d, bias),
                (with_residual, a, random(device, rows, 1, 21, dtype=dtype)),
            ):
                assert kernels_of(function, x, *rest) == 1
                assert_as_near_as_torch(function, x, *rest)


@on_host_and_gpu
def test_a_row_has_the_same_bits_in_every_batch_and_layout(device):
    for dtype, width in (torch.bfloat16, 1096), (torch.float32, 536), (torch.float16, 67):
        fused = fusejit.fuse(gated)
        x, scale = random(device, 16, width, dtype=dtype), random(device, width, dtype=dtype)
        gate, up = weights(device, dtype, width, 9, 9)
        whole = fused(x, scale, gate, up)
        assert_as_near_as_torch(gated, x, scale, gate, up, fused=fused)
        shifted = torch.cat([up.flatten()[:1], up.flatten()])[1:].view_as(up)
        assert torch.equal(fused(x.T.contiguous().T, scale, gate, shifted), whole)
        fused(x[:1], scale, gate, up)
        before = compiles()
        for rows in 1, 2, 4, 7:
            assert torch.equal(fused(x[:rows], scale, gate, up), whole[:rows])
        assert compiles() == before


@on_host_and_gpu
def test_a_block_takes_several_tiles(device):
    x, residual = random(device, 2, 8), random(device, 2, 9001)
    assert_as_near_as_torch(with_residual, x, *weights(device, torch.float32, 8, 9001), residual)


@on_host_and_gpu
def test_other_uses_of_a_product_take_more_kernels(device):
    def block(x, weight, gate, up, down):
        return x + functional.linear(gated(x, weight, gate, up), down)

    def mixed(x, weight, gate, up, down):
        y, h = functional.linear(x, gate), normed(x, weight)
        thrice = y * functional.linear(x, up) + functional.linear(x, down)
        return y.softmax(-1), y.roll(3, -1), thrice, h + functional.linear(h, up), h

    def by_group(x, weight, gate, up, down):
        return functional.linear(x.unflatten(-1, (2, -1)).softmax(-1).flatten(-2), gate)

    arguments = random(device, 3, 24), random(device, 24)
    for function in block, mixed, by_group:
        given = *arguments, *weights(device, torch.float32, 24, 24, 24, 24)
        assert kernels_of(function, *given) > 1
        compare(function, *given)


@on_host_and_gpu
def test_torch_multiplies_many_rows_and_whatever_needs_a_gradient(device):
    def block(x, weight, gate, up, down, bias):
        y = functional.linear(gated(x, weight, gate, up), down, bias)
        return x + y, y

    fused = fusejit.fuse(block)
    rest = random(device, 24), *weights(device, torch.float32, 24, 24, 24, 24), random(device, 24)
    for rows, is_trained in (17, False), (2, True), (40, True), (2, False), (17, False):
        given = [it.clone().requires_grad_(is_trained) for it in (random(device, rows, 24), *rest)]
        compare(block, *given, fused=fused, rtol=1e-4, atol=1e-4)
        has_products = any("= product" in each for each in fused.plan(*given).graphs)
        assert has_products == (rows <= 16 and not is_trained)


@pytest.mark.newer_torch
@on_host_and_gpu
def test_products_follow_autocast_and_take_any_bias(device):
    def function(x, weight, bias):
        y = functional.linear(x, weight, bias).tanh()
        with torch.autocast(device, enabled=False), autocast_on_gpu(False):
            return y, functional.linear(x, weight, x.sum(-1, keepdim=True)) * 2

    fused = fusejit.fuse(function)
    for rows in 2, 20:
        given = random(device, rows, 16), random(device, 8, 16, trained=True), random(device, 8)
        with torch.autocast(device, torch.bfloat16), autocast_on_gpu(True):
            compare(function, *given, fused=fused, rtol=2e-2, atol=2e-2)


@on_host_and_gpu
def test_a_weight_is_read_where_it_lies(device):
    fused = fusejit.fuse(with_residual)
    x, weight, residual = random(device, 1, 16), random(device, 8, 16), random(device, 1, 8)
    for _ in range(2):
        compare(with_residual, x, weight, residual, fused=fused)
        weight.mul_(2)
    compare(with_residual, x, weight.T.contiguous().T, residual, fused=fused)


@pytest.mark.newer_torch
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_every_variant_compiles_at_a_large_models_width(arch, empty_cache):
    for dtype in torch.bfloat16, torch.float32:
        x, weight = (torch.empty(n, 8192, dtype=dtype, device="meta") for n in (1, 28672))
        plan = fusejit.fuse(gated).plan(x, x[0], weight, weight.clone())
        assert fusejit.warm(plan.manifest(), archs=arch).compiled == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: functional.linear(x, w * 2), "must be an argument itself"),
        (lambda x, w: functional.linear(x.half(), w), "of x's type, torch.float16"),
        (lambda x, w: functional.linear(x[..., :3], w), "cannot be multiplied"),
        (lambda x, w: x @ w, "only linear can be fused"),
    ],
)
def test_other_products_are_refused(function, message):
    with pytest.raises(fusejit.FusionError, match=message):
        fusejit.fuse(function).plan(torch.ones(2, 4), torch.ones(4, 4))
