"""Fused kernels at the edges: far offsets, no rows, NaNs, odd layouts and bad indices."""

import math

import pytest
import torch
from torch.nn import functional

import fusejit
from fused_examples import compare, norm, random
from on_host import Host, on_host_and_gpu
from processes import on_stand_in_driver, run_python
from random_functions import assert_as_close_as_eager


@on_host_and_gpu
def test_infinities_and_nans_are_eagers(device):
    for width in 8, 2048, 40000:
        x = random(device, 6, width)
        x[0], x[1, 3], x[2, 5], x[3, : width - 1], x[4] = (
            -math.inf,
            math.nan,
            math.inf,
            -math.inf,
            1e30,
        )
        compare(lambda x: (x.softmax(-1), x.logsumexp(-1), x.amax(-1), x.argmax(-1)), x)
    x = torch.tensor(
        [[0.0, 0.0, 0.0, 0.0], [1.0, 1.0, -1.0, 0.0]], device=device, requires_grad=True
    )
    compare(
        lambda x: (x.norm(dim=-1), x.std(-1), x.amax(-1), x.max(-1).values, x.min(-1).values), x
    )
    compare(lambda x: x.clamp(0, 1) + x.relu() + x.abs() + x.maximum(-x) + functional.relu6(x), x)


@on_host_and_gpu
def test_sums_over_rows_that_are_not_evenly_spaced(device):
    def scaled(x, scale):
        return functional.rms_norm(x, x.shape[-1:]) * scale

    def biased(x, bias):
        return (x + bias).tanh()

    # With so many sums of their own, each has one block, which must make several laps.
    many = (300, 3, 4, 520), (150, 9, 10, 132), (2, 35, 3, 24), (1, 2, 300, 8)
    for function in scaled, biased:
        for batch, inner, outer, width in many:
            x = random(device, batch, outer, inner, width).transpose(1, 2).requires_grad_()
            factor = random(device, batch, 1, 1, width, trained=True)
            compare(function, x, factor, atol=1e-4, rtol=1e-4)


@on_host_and_gpu
def test_sums_over_few_rows_whose_tiles_are_split(device):
    def biased(x, bias, gain):
        return ((x + bias) * gain).tanh()

    for width in 1, 7, 64, 100, 1001:
        for batch, rows in (1, 1), (1, 5), (1, 32), (3, 63), (1, 65), (256, 1):
            x, gain = random(device, batch, rows, width, trained=True), random(device, trained=True)
            bias = random(device, batch, 1, width, trained=True)
            compare(biased, x, bias, gain, atol=1e-3, rtol=1e-4)


@on_host_and_gpu
def test_sums_over_many_rows_and_over_none(device):
    def modulated(x, scale, weight, gain):
        return functional.layer_norm(x, [64], weight) * scale[:, None] * gain[..., None]

    for batch, length in (2, 700), (3, 0), (0, 2):
        shapes = (batch, length, 64), (batch, 64), (64,), (length,)
        arguments = [random(device, *each, trained=True) for each in shapes]
        fused = fusejit.fuse(modulated)
        fused(*[random(device, *each) for each in ((2, 2, 64), (2, 64), (64,), (2,))])
        compare(modulated, *arguments, fused=fused, atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x = torch.empty(2**19 + 4, 4096, device="cuda", dtype=torch.bfloat16)[-(2**19 + 3) :].normal_()
    weight = random("cuda", 4096, dtype=torch.bfloat16)
    tail = x[-3:].clone()
    ours = norm(x, weight)[-3:]
    assert torch.equal(ours, norm(tail, weight))
    assert_as_close_as_eager(
        ours, norm.__wrapped__(tail, weight), norm.__wrapped__(tail.double(), weight.double())
    )
    picked = fusejit.fuse(lambda table, at: table[at] + 0)(x, torch.tensor([-1], device="cuda"))
    assert torch.equal(picked, tail[-1:])


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_side_assertion():
    program = """if True:
        import torch, fusejit
        try:
            fusejit.cross_entropy(torch.randn(2, 8).cuda(), torch.tensor([1, 8]).cuda()).item()
        except RuntimeError as error:
            print(error)"""
    assert "device-side assert" in run_python("-c", program)


@on_host_and_gpu
def test_a_bad_row_spoils_only_its_own_gradient(device):
    x = random(device, 4, 256)
    x[0], x[1, 3], x[2, :255] = -math.inf, math.nan, -math.inf
    compare(lambda x: x.softmax(-1), x.requires_grad_())


@on_host_and_gpu
def test_rows_that_are_far_apart_unaligned_or_overlapping(device):
    weight, far = random(device, 64, dtype=torch.bfloat16, trained=True), 2**31 + 8
    memory = torch.empty(far + 65, device=device, dtype=torch.bfloat16)  # Little of it is touched.
    memory[:80].normal_()
    memory[far:].normal_()

    def results(x, dy):
        y = norm(x.requires_grad_(), weight)
        return y, torch.autograd.grad(y, (x, weight), dy)

    for stride, offset in (far, 0), (far, 1), (8, 0), (1, 0), (0, 0):
        x, dy = (memory.as_strided((2, 64), (stride, 1), offset) for _ in range(2))
        expected = results(x.contiguous(), dy.contiguous())
        torch.testing.assert_close(results(x, dy), expected, rtol=0, atol=0)


@on_stand_in_driver
def test_scatter_reports_an_index_out_of_range():
    host = Host(1)  # On a GPU the failure would end the context.
    one_hot = fusejit.fuse(lambda x, index: x.scatter(-1, index, 1.0))
    assert one_hot(torch.zeros(1, 4), torch.tensor([[3]])).tolist() == [[0, 0, 0, 1]]
    for index in 4, -1:
        with pytest.raises(fusejit.DriverError):
            one_hot(torch.zeros(1, 4), torch.tensor([[index]]))
    del host


def test_an_operator_is_not_taken_for_torchs_of_the_same_name():
    @torch.library.custom_op("fuse_tests::softmax", mutates_args=())
    def softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
        return x + dim

    @torch.overrides.wrap_torch_function(lambda x: (x,))
    def sigmoid(x):
        return x + 1

    for function in lambda x: torch.ops.fuse_tests.softmax(x, -1), lambda x: sigmoid(x):
        with pytest.raises(fusejit.FusionError, match="not among the operations"):
            fusejit.fuse(function).plan(torch.ones(2, 4))
