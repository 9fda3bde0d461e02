"""Fused functions' values and gradients. On the host, the generated CUDA itself computes them."""

import copy
import math
import os

import pytest
import torch
from torch.nn import functional

import fusejit
from fused_examples import compare, compiles, norm, random
from on_host import on_host_and_gpu
from random_functions import check

SEEDS = 2000 if os.environ.get("STRESS") == "long" else 80


@on_host_and_gpu
def test_random_functions_agree_with_fp64(device):
    for seed in range(SEEDS // 2):
        check(seed, device)


@pytest.mark.long
@on_host_and_gpu
def test_more_random_functions_agree_with_fp64(device):
    for seed in range(SEEDS // 2, SEEDS):
        check(seed, device)


@on_host_and_gpu
def test_one_trace_and_one_kernel_serve_every_batch_and_float(device):
    weight, x = random(device, 2048), random(device, 3, 7, 2048)
    whole = norm(x, weight, 0.5)
    before, traces = compiles(), len(norm._traces)
    for part in x[:1, :1], x[1:, ::2], x[:0]:
        compare(norm.__wrapped__, part, weight, 0.25, fused=norm)
    assert len(norm._traces) == traces
    assert torch.equal(norm(x[1, 2:3], weight, 0.5), whole[1, 2:3])
    assert compiles() == before
    unaligned = random(device, 3, 7, 2049)[..., 1:].copy_(x)
    assert torch.equal(norm(unaligned, weight, 0.5), whole)

    def by_heads(x, scale):
        batch, length, _ = x.shape
        return (x.view(batch * length, 4, -1).softmax(-1) * (1 - scale)).view(batch, length, -1)

    fused = fusejit.fuse(by_heads)
    compare(by_heads, x, 0.999, fused=fused, rtol=1e-5, atol=0)
    before = compiles()
    compare(by_heads, x[:1, :1], 0.9, fused=fused)
    assert compiles() == before


@on_host_and_gpu
def test_types_promote_and_round_as_in_torch(device):
    x, i = (
        random(device, 3, 40) * 300,
        torch.randint(-99, 99, (3, 40), device=device, dtype=torch.int8),
    )
    x[0, :4] = torch.tensor([math.nan, math.inf, 465.0, 1e-3])

    def casts(x):
        small = [x.to(torch.float8_e4m3fn), (x * 99).to(torch.float8_e5m2), x.half(), x.bfloat16()]
        return *[each.float() for each in small], *[each.view_as(x) for each in small[2:]]

    def integers(x, i):
        return (
            i * i,
            i // 7,
            i % -5,
            (i > 0) & (x < 0),
            ~i << 1,
            i.sum(-1),
            i.amin(-1),
            i / 4,
            x.half() + i,
        )

    compare(casts, x, rtol=0, atol=0)
    compare(integers, x, i)
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        codes = torch.arange(256, device=device, dtype=torch.uint8).view(dtype)
        compare(lambda x: x.float(), codes, rtol=0, atol=0)
    compare(lambda x, i: (x.round() + x.sign(), i.byte() > -1), x[1:].requires_grad_(), i)
    assert not fusejit.fuse(lambda x: (x * 2, x.detach() + 1))(x.requires_grad_())[1].requires_grad
    # An output is used as it is rounded.
    a, b = random(device, 2, 3, 64, dtype=torch.bfloat16)
    compare(lambda a, b: (h := a + b, h.float() * 2), a, b, rtol=0, atol=0)


@on_host_and_gpu
def test_leading_dimensions_move_by_strides(device):
    def attention_inputs(qkv, cos, weight):
        q, k, _ = qkv.unflatten(-1, (-1, 16)).split([4, 2, 2], -2)
        q, k = (functional.rms_norm(each, [16], weight, 1e-5).transpose(1, 2) for each in (q, k))
        return q * cos[:, None], k * cos[:, None]

    def in_place(x, scale):
        y = torch.empty_like(x)
        y[..., 0::2], y[..., 1::2] = x[..., 1::2], -x[..., 0::2]
        y[..., :4] *= scale
        low, high = y[..., :8], y[..., 8:]
        low *= 3
        high += low
        loss = y.mean() + scale.square().sum()
        loss.div_(4)
        return y.add_(1), loss

    trained = {"trained": True}
    compare(
        attention_inputs,
        random(device, 2, 5, 128, **trained),
        random(device, 2, 5, 16, **trained),
        random(device, 16, **trained),
        atol=1e-4,
        rtol=1e-4,
    )
    compare(
        lambda q, k, c: (q * c, k * c, c * 2),
        *[random(device, 3, h, 8, **trained) for h in (4, 2, 1)],
    )
    compare(
        lambda x, y: x[:, :-1] * y.transpose(0, 1),
        random(device, 2, 6, 8, **trained),
        random(device, 5, 2, 8, **trained),
    )
    compare(
        lambda y, w: (y * w[..., None]).sum(1),
        random(device, 7, 3, 32, **trained),
        random(device, 7, 3, **trained),
    )
    compare(lambda x: x[:, None] * x[None, :], random(device, 20, **trained))
    compare(in_place, random(device, 3, 16, **trained), random(device, **trained))


@on_host_and_gpu
def test_rows_are_read_and_written_at_an_index(device):
    def write(cache, heads, slots, x, table):
        cache[slots] = x * table[slots - 3]
        heads.index_copy_(2, slots, x.view(1, 2, 2, -1).transpose(1, 2))

    slots, x, table = (
        torch.tensor([4, 1], device=device),
        random(device, 2, 32),
        random(device, 6, 32),
    )
    caches = [[random(device, 6, 32), random(device, 1, 2, 6, 16)]]
    caches += [copy.deepcopy(caches[0]) for _ in range(2)]
    write(*caches[0], slots, x, table)
    fusejit.fuse(write)(*caches[1], slots, x, table)
    fusejit.fuse(write)(*caches[2], slots, x.requires_grad_(), table)
    torch.testing.assert_close(caches[1:], caches[:1] * 2)
    assert caches[1][0]._version > 1
    assert caches[2][0].requires_grad
    ids = torch.tensor([[0, 5, 5], [2, 0, 5]], device=device)
    compare(
        lambda table, ids: functional.embedding(ids, table, 2).softmax(-1),
        table.requires_grad_(),
        ids,
    )


@on_host_and_gpu
def test_one_backward_kernel_serves_every_batch_and_length(device):
    fused, weight = fusejit.fuse(norm.__wrapped__), random(device, 80, trained=True)
    counts = []
    for batch, length in (1, 1), (1, 2), (3, 1), (2, 300), (0, 4), (5, 41), (1, 1):
        x = random(device, batch, length, 80, trained=True)
        compare(norm.__wrapped__, x, weight, fused=fused, atol=1e-3, rtol=1e-4)
        counts.append(compiles())
    assert counts[-1] - counts[0] <= 1  # The kernel that adds partial sums.
    assert len(fused._traces) == 1


@on_host_and_gpu
def test_many_short_sums_beside_a_long_one(device):
    @fusejit.fuse
    def reject(x, direction, share):
        unit = functional.normalize(direction, dim=-1)
        return x - share * (x * unit).sum(-1, keepdim=True) * unit

    for tokens, heads, width in (600, 3, 16), (601, 3, 16), (300, 2, 200), (300, 20, 16):
        shapes = (tokens, 2, heads, width), (tokens, 2, 1, width), (2, heads, 1)
        x, direction, share = (random(device, *each, trained=True) for each in shapes)
        for shares in share, share.detach():
            compare(reject.__wrapped__, x, direction, shares, fused=reject, rtol=1e-4, atol=1e-4)


@on_host_and_gpu
def test_empty_slices_scatter_and_writes_through_views(device):
    def partial_rope(x, cos):
        width = cos.shape[-1]
        turned, rest = x.split([width, x.shape[-1] - width], -1)
        y = torch.cat([x[..., :0], turned * cos, rest.float() * 2, x.narrow(-1, 0, 0)], -1)
        y[..., width:] = x[..., width:]
        return y

    def scattered(x, index):
        one_hot = torch.zeros_like(x).scatter_(-1, index[:, :1], 1.0)
        return one_hot * x + x.scatter(1, index, x[:, :2].sin())

    def through_views(x):
        y = x + 1
        heads, whole = y.view(-1, 4, 8), y.unsqueeze(0)
        heads[..., :2] *= 3
        whole.mul_(x)
        y += 1
        return y, heads * 2

    x = random(device, 3, 32, trained=True)
    for width in 32, 16:
        compare(partial_rope, x, random(device, 3, width))
    compare(lambda x: torch.cat([x.half(), x[:, 32:]], 1), x.detach())
    compare(scattered, x, torch.tensor([[0, 31], [5, 4], [31, 7]], device=device))
    compare(through_views, x)


@on_host_and_gpu
def test_torch_works_out_what_only_constants_decide(device):
    def above_a_quantile(x):
        share = torch.tensor(0.95, device=x.device)
        cutoff = x.std(-1, keepdim=True) * torch.distributions.Normal(0, 1).icdf(share)
        return (x - cutoff).relu() if share > 0.5 else x

    compare(above_a_quantile, random(device, 3, 64, trained=True))
