"""Indices, options, no_grad and stock modules mean what they do in torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusejit
from fused_examples import compare, random
from on_host import on_host_and_gpu


@on_host_and_gpu
def test_none_in_an_index_adds_one_dimension(device):
    def function(x, w, mask):
        spread = x * w[None, None, :] + mask[:, None, None, :] + w[:, None, None]
        return spread + mask[:, None, 0, None, None] + x[..., None, 1:].sum(-1) * w[None, 2]

    compare(function, *[random(device, *[4] * rank, trained=True) for rank in (4, 1, 2)])


@on_host_and_gpu
def test_dimensions_come_singly_or_in_lists(device):
    def function(x, scalar, index):
        flags = (x > 0).to(torch.uint8)
        return (
            x[:, None].squeeze(()) + scalar.sum(0).amax(-1, True).squeeze(0),
            (x > 0).any(()),
            flags.all(-1),
            x.unflatten(-1, (2, 4)).movedim((1, 3), (3, 2)),
            x.take_along_dim(index, -1),
        )

    index = torch.tensor([[[7, 0]]], device=device)
    compare(function, random(device, 5, 3, 8), random(device), index)


@on_host_and_gpu
def test_stock_modules(device):
    x = random(device, 5, 8, trained=True)
    for module in nn.LayerNorm(8), nn.RMSNorm(8), nn.PReLU(8), nn.Softmin(-1):
        for parameter in module.to(device).parameters():
            nn.init.normal_(parameter)
        compare(module, x)


@on_host_and_gpu
def test_a_tables_gradient_is_summed_in_fp32(device):
    table = random(device, 2, 8, dtype=torch.bfloat16, trained=True)
    ids = torch.zeros(1024, dtype=torch.long, device=device)
    fusejit.fuse(lambda ids: functional.embedding(ids, table) * 2)(ids).sum().backward()
    assert table.grad.tolist() == [[2048] * 8, [0] * 8]


@on_host_and_gpu
def test_results_have_torchs_types(device):
    def function(i):
        return (
            i + torch.arange(4.0, device=i.device),
            i.sum(-1, dtype=torch.int8),
            i.sum(dtype=torch.int8),
            functional.relu6(i) + functional.hardtanh(i, -2.5, 3.5) + i.nan_to_num(),
            functional.threshold(i, -0.5, 2.5),
            torch.addcmul(i, i, i, value=2),
            (i > 0) ** 2,
        )

    compare(function, torch.tensor([[-9, 0, 100, 101]] * 2, device=device))


@on_host_and_gpu
def test_gradients_at_zero_and_of_broadcast_rows(device):
    x = torch.tensor([[0.0, 4, 1], [1, 2, 3]], device=device, requires_grad=True)
    compare(lambda x: x.norm(0.5, -1) + x.norm(-1, -1), x)
    compare(lambda x: x + torch.div(1, x, rounding_mode="trunc").clamp(max=9), x)
    column = random(device, 2, 1, trained=True)
    compare(lambda x, y: functional.cosine_similarity(x, y, eps=4.0), x, column)


@on_host_and_gpu
def test_no_grad_and_copies_cut_the_gradient_where_torch_does(device):
    def function(x):
        squares = x * x
        whole = squares.sum()
        with torch.no_grad():
            total, twice, same, own = squares.sum(), whole * 2, x.float(), x + 1
            own[:, :1] = x[:, 1:2]
            own *= x
        return whole / total + twice, same * x + own * x + x.new_tensor(x) * x

    compare(function, random(device, 2, 4, trained=True))


@on_host_and_gpu
def test_a_float_keeps_the_sign_of_its_zero(device):
    for factor in 0.0, -0.0:
        compare(lambda x, factor: 1 / (x * factor), random(device, 2, 4), factor)


def test_labels_that_are_floats_are_refused():
    with pytest.raises(fusejit.InvalidArgumentError, match="must be integers"):
        fusejit.cross_entropy(torch.ones(2, 3), torch.tensor([1.7, 2]))


@on_host_and_gpu
def test_a_number_equals_itself_in_16_bits(device):
    def function(x, bound):
        return (
            x.masked_fill(x > 0, -9999.0) == -9999.0,
            x.clamp(max=0.7) <= 0.7,
            x.clamp(min=bound) >= bound,
            x * 0 + 1e-5 == 1e-5,
        )

    for dtype in torch.bfloat16, torch.float16:
        compare(function, torch.ones(3, 2, dtype=dtype, device=device), 1.1)


@on_host_and_gpu
def test_trigonometric_functions_and_their_inverses(device):
    def function(x):
        inside = x.tan() + x.asin() * 2 + x.acos() * 3 + x.atanh() * 5
        return inside, x.atan() + x.sinh() * 2 + x.cosh() * 3 + x.asinh() * 5 + (x + 2).acosh() * 7

    compare(function, torch.linspace(-0.9, 0.9, 24, device=device).view(3, 8).requires_grad_())


@on_host_and_gpu
def test_binary_cross_entropy(device):
    def function(x, target, weight):
        loss = functional.binary_cross_entropy_with_logits
        return loss(x * 30, target, reduction="none"), loss(x, target, pos_weight=weight)

    target = torch.rand(5, 8, device=device)
    compare(function, random(device, 5, 8, trained=True), target, random(device, 8))
