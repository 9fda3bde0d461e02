"""Indices, lists of dimensions and stock modules mean what they do in torch."""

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


def test_labels_that_are_floats_are_refused():
    with pytest.raises(fusejit.InvalidArgumentError, match="must be integers"):
        fusejit.cross_entropy(torch.ones(2, 3), torch.tensor([1.7, 2]))
