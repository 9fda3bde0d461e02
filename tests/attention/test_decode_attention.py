"""decode_attention against PyTorch's attention in fp64."""

import pytest
import torch
from torch.nn import functional

import fusejit
from fused_examples import compiles, random
from on_host import on_host_and_gpu


def tensors(device, dtype, batch, heads, key_heads, queries, length, width):
    q = random(device, batch, queries, heads, width, dtype=dtype).transpose(1, 2)
    return q, *(random(device, batch, key_heads, length, width, dtype=dtype) for _ in range(2))


def check(q, k, v, mask=None, scale=None):
    wide = [it if it is None or it.dtype is torch.bool else it.double() for it in (q, k, v, mask)]
    exact = functional.scaled_dot_product_attention(*wide, scale=scale, enable_gqa=True)
    ours = fusejit.decode_attention(q, k, v, mask, scale=scale)
    assert ours.dtype == q.dtype
    torch.testing.assert_close(ours.double(), exact, rtol=torch.finfo(q.dtype).eps, atol=1e-5)
    return ours


@on_host_and_gpu
def test_it_is_rounded_once_for_every_grouping(device):
    for dtype, width in (torch.bfloat16, 128), (torch.float16, 80), (torch.float32, 20):
        for sizes in (1, 2, 2, 1, 1), (2, 4, 2, 1, 70), (1, 6, 2, 3, 333), (3, 4, 1, 1, 1100):
            check(*tensors(device, dtype, *sizes, width))
    check(*tensors(device, torch.bfloat16, 1, 2, 1, 1, 90, 256), scale=0.3)


@on_host_and_gpu
def test_masks_broadcast_and_hide_keys(device):
    for length in 9, 200:
        q, k, v = tensors(device, torch.bfloat16, 2, 4, 2, 2, length, 64)
        seen = random(device, 2, 1, 2, length) > 0
        seen[0, 0, 1] = False
        assert not check(q, k, v, seen)[0, :, 1].any()
        bias = random(device, 4, 1, length, dtype=q.dtype)
        check(q, k, v, bias.masked_fill(~seen, -torch.inf))
        check(q, k, v, torch.zeros_like(bias).masked_fill(~seen, torch.finfo(q.dtype).min))
        first = torch.arange(length, device=device) < 3
        expected = check(q, k, v, first[None])
        k[:, :, 3:], v[:, :, 3:] = torch.nan, torch.nan
        assert torch.equal(fusejit.decode_attention(q, k, v, first), expected)
        k[0, 0, 0] = torch.nan
        assert fusejit.decode_attention(q, k, v, first).isnan().all(-1).sum() == 4


@on_host_and_gpu
def test_no_batch_length_or_slice_of_a_cache_compiles_again(device):
    q, k, v = tensors(device, torch.bfloat16, 3, 4, 2, 1, 400, 32)
    check(q[:1], k[:1, :, :5], v[:1, :, :5])
    before = compiles()
    check(q, k, v)
    check(q, k[:, :, 7:300], v[:, :, 7:300])
    assert not fusejit.decode_attention(q, k[:, :, :0], v[:, :, :0]).any()
    assert compiles() == before
    check(q, k.mT.contiguous().mT, v)


def test_heads_that_do_not_divide_are_refused(device):
    with pytest.raises(
        fusejit.InvalidArgumentError, match="3 heads, which is no multiple of k's 2"
    ):
        fusejit.decode_attention(*tensors(device, torch.float32, 1, 3, 2, 1, 4, 8))
