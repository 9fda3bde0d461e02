import random
from functools import partial

import pytest
import torch

import fusejit
from mamba_formulas import LAYOUTS, arranged, assert_matches, check_with_gradients, exact_conv
from numerics import DTYPES


def conv_inputs(device, batch, channels, length, width, dtype=torch.float32):
    shapes = {"x": (batch, channels, length), "weight": (channels, width), "bias": (channels,)}
    return {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}


def sequence_ids(batch, length, device):
    ids = (torch.rand(batch, length) < 0.2).cumsum(1).int()
    return ids.where(torch.rand(batch, length) < 0.9, -1).to(device)


def check(tensors, activation="silu", final=False, dy_layout="time"):
    check_with_gradients(
        partial(fusejit.causal_conv1d, activation=activation, return_final_states=final),
        partial(exact_conv, activation=activation),
        tensors,
        terms=1,
        dy_layout=dy_layout,
    )


@pytest.mark.parametrize("width", range(2, 9))
def test_random_calls_match_fp64(device, width):
    pick = random.Random(width).choice
    dtype, activation = DTYPES[width % 3], "silu" if width % 4 != 1 else "none"
    for layout in LAYOUTS * 6:
        batch, channels = pick([1, 2, 5]), pick([1, 3, 8, 64, 70, 200])
        length = pick([1, 2, 3, 7, 8, 9, 16, 33, 130, 1026])
        tensors = conv_inputs(device, batch, channels, length, width, dtype)
        tensors["x"] = arranged(tensors["x"], layout)
        if width == 4:
            tensors |= {name: tensors[name].float() for name in ("weight", "bias")}
        if pick([False, True]):
            del tensors["bias"]
        extra = pick(["seq_idx", "states", "states", None])
        if extra == "seq_idx":
            tensors["seq_idx"] = sequence_ids(batch, length, device)
        if extra == "states":
            states = torch.randn(batch, channels, width - 1, device=device).to(dtype)
            tensors["initial_states"] = arranged(states, pick(LAYOUTS))
        final = extra != "seq_idx" and pick([False, True])
        check(tensors, activation, final, pick([layout, *LAYOUTS]))


def test_channel_last_slice_with_seq_idx(device):
    tensors = conv_inputs(device, 2, 70, 45, 4, torch.bfloat16)
    tensors = {name: each[:64] for name, each in tensors.items()} | {
        "x": arranged(tensors["x"], "channel")[:, :64],
        "seq_idx": sequence_ids(2, 45, device),
    }
    check(tensors)
    assert fusejit.causal_conv1d(**tensors).stride() == (64 * 45, 1, 64)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_padding_gives_zeros_and_leaks_no_nan(device, layout):
    x, weight, bias = conv_inputs(device, 1, 8, 20, 4).values()
    ids = torch.tensor([[0] * 9 + [-1] * 3 + [1] * 8], dtype=torch.int32, device=device)
    x[..., 9:12] = torch.nan
    leaves = [each.requires_grad_() for each in (arranged(x, layout), weight, bias)]
    out = fusejit.causal_conv1d(*leaves, activation="silu", seq_idx=ids)
    grads = torch.autograd.grad(out, leaves, x.detach())
    assert all(each.isfinite().all() for each in (out, *grads))
    assert not out[..., 9:12].any()
    assert not grads[0][..., 9:12].any()


@pytest.mark.parametrize("shape", [(0, 8, 5), (2, 0, 5), (2, 8, 0)])
def test_empty(device, shape):
    tensors = conv_inputs(device, *shape, 4)
    check(tensors | {"initial_states": torch.randn(*shape[:2], 3, device=device)}, final=True)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("shape", [(70_000, 4, 5), (2, 70_000, 5)])
def test_large_batch_or_many_channels(device, shape, layout):
    tensors = conv_inputs(device, *shape, 4, torch.bfloat16)
    check(tensors | {"x": arranged(tensors["x"], layout)})
    x, weight, bias = tensors.values()
    state = torch.zeros(*shape[:2], 4, device=device, dtype=x.dtype)
    assert_matches(fusejit.causal_conv1d_update(x, state, weight, bias), exact_conv(**tensors)[0])


def test_the_gradient_of_a_sum(device):
    tensors = conv_inputs(device, 2, 16, 40, 4)
    x, exact = tensors.pop("x").requires_grad_(), tensors
    (grad,) = torch.autograd.grad(fusejit.causal_conv1d(x, **tensors).sum(), x)
    assert_matches(grad, torch.autograd.grad(exact_conv(x, **exact)[0].sum(), x)[0].double())


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_chunks_chained_through_states_equal_the_whole(device, layout):
    x, weight, bias = conv_inputs(device, 2, 24, 100, 4, torch.bfloat16).values()
    conv = partial(fusejit.causal_conv1d, weight=weight, bias=bias, return_final_states=True)
    whole, last = conv(x := arranged(x, layout))
    outputs, states = [], None
    for chunk in x.split([1, 1, 37, 0, 2, 59], 2):
        out, states = conv(chunk, initial_states=states)
        outputs.append(out)
    assert torch.equal(torch.cat(outputs, 2), whole)
    assert torch.equal(states, last)


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("width", "size"), [(4, 8), (4, 3), (4, 4), (2, 1), (8, 7), (3, 21)])
def test_updates_equal_one_forward_and_keep_to_their_slots(device, width, size, ring):
    steps = [1] * 20 + [3, 0, 25, 2]
    x, weight, bias = conv_inputs(device, 4, 40, 30 + sum(steps), width, torch.bfloat16).values()
    whole = fusejit.causal_conv1d(x, weight, bias, activation="silu")
    indices = torch.tensor([2, -1, 0, 5], dtype=torch.int32, device=device)
    state = arranged(torch.randn(5, 40, size, device=device).to(x.dtype), LAYOUTS[size % 5])
    spare = state[[1, 3, 4]]

    def history(seen):
        return x[[0, 2], :, seen - size : seen].roll(seen % size if ring else 0, 2)

    seen = 30
    state[[2, 0]] = history(seen)
    for count in steps:
        new = x[..., seen] if count == 1 else x[..., seen : seen + count]
        out = fusejit.causal_conv1d_update(
            new, state, weight, bias, activation="silu", conv_state_indices=indices,
            cache_seqlens=torch.full_like(indices, seen) if ring else None,
        )  # fmt: skip
        assert out.shape == new.shape
        out = out.reshape(4, 40, count)
        assert torch.equal(out[[0, 2]], whole[[0, 2], :, seen : seen + count])
        assert not out[[1, 3]].any()
        seen += count
        assert torch.equal(state[[2, 0]], history(seen))
    assert torch.equal(state[[1, 3, 4]], spare)


def test_an_update_is_a_mutation_without_a_gradient(device):
    x, weight, _ = conv_inputs(device, 2, 8, 1, 4).values()
    state = torch.zeros(2, 8, 4, device=device)
    with pytest.raises(fusejit.InvalidArgumentError, match="no_grad"):
        fusejit.causal_conv1d_update(x, state, weight.requires_grad_())
    assert not state.any()
    saved_the_state = (state * weight).sum()
    with torch.no_grad():
        fusejit.causal_conv1d_update(x, state, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_the_state.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"x": t(2, 8)}, r"x has shape \[2, 8\]; it must be \[batch, channels, length\]"),
        (lambda t: {"weight": t(8, 1, 4)}, r"it must be \[channels, width\]"),
        (lambda t: {"weight": t(8, 9)}, "width is 9; it must be 2 to 8"),
        (lambda t: {"weight": t(7, 4)}, r"weight has shape \[7, 4\]"),
        (lambda t: {"bias": t(8).half()}, "bias is .*16; it must be .*32"),
        (lambda t: {"seq_idx": t(2, 5).long()}, "seq_idx is .*int64; it must be int32"),
        (lambda t: {"seq_idx": t(2, 5).int(), "initial_states": t(2, 8, 3)}, "used together"),
        (lambda t: {"seq_idx": t(2, 5).int(), "return_final_states": True}, "used together"),
        (lambda t: {"initial_states": t(2, 8, 4)}, r"initial_states has shape \[2, 8, 4\]"),
        (lambda t: {"activation": "gelu"}, "must be none or silu"),
    ],
)
def test_bad_arguments(device, change, message):
    changes = change(lambda *shape: torch.zeros(shape, device=device))
    with pytest.raises(fusejit.InvalidArgumentError, match=message):
        fusejit.causal_conv1d(**conv_inputs(device, 2, 8, 5, 4) | changes)
