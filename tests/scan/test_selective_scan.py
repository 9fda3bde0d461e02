import random
from functools import partial

import pytest
import torch

import fusejit
from mamba_formulas import (
    LAYOUTS,
    arranged,
    assert_matches,
    check_with_gradients,
    exact_scan,
    scan_inputs,
)
from numerics import DTYPES

# Each step's decay is off by up to 2^-22, and a slow state remembers hundreds of steps.
TERMS = 10

scan = partial(fusejit.selective_scan, delta_softplus=True, return_last_state=True)


def check(tensors, dy_layout="time", unordered=False, **options):
    options = {"delta_softplus": True} | options
    function = partial(scan, unordered=unordered, **options)
    check_with_gradients(function, partial(exact_scan, **options), tensors, TERMS, dy_layout)


@pytest.mark.parametrize("state", [1, 5, 8, 16, 24, 64, 128, 256])
def test_random_calls_match_fp64(device, state):
    pick = random.Random(state).choice
    dtype = DTYPES[state % 3] if state != 16 else torch.bfloat16
    for layout in LAYOUTS * (3 if device == "cuda" else 1):
        groups = pick([None, 1, 3])
        batch, channels = pick([1, 2, 3]), (groups or 1) * pick([1, 7, 32, 40])
        length = pick([1, 2, 7, 31, 32, 33, 64, 130] + [600] * 3 * (device == "cuda"))
        tensors = scan_inputs(device, batch, channels, length, state, dtype, groups)
        for name in "u", "delta", "z", "B", "C":
            tensors[name] = arranged(tensors[name], pick([layout, pick(LAYOUTS)]))
        tensors["initial_state"] = torch.randn(batch, channels, state, device=device)
        for name in "D", "delta_bias", "initial_state":
            tensors[name] = tensors[name].to(pick(DTYPES))
        tensors.pop(pick(["D", "delta_bias", "initial_state", "nothing"]), None)
        if a_is_log := pick([False, True]):
            tensors["A"] = (-tensors["A"]).log().to(pick(DTYPES))
        check(tensors, pick([layout, *LAYOUTS]), pick([False, True]), a_is_log=a_is_log)


@pytest.mark.gpu
@pytest.mark.parametrize(("state", "dtype"), [(16, torch.bfloat16), (24, torch.float32)])
def test_a_long_sequence_of_few_channels_is_cut_among_blocks(state, dtype):
    for layout, batch, length in zip(LAYOUTS, (1, 2, 3), (1024, 777, 4500), strict=False):
        tensors = scan_inputs("cuda", batch, 42, length, state, dtype, 3)
        tensors |= {name: arranged(tensors[name], layout) for name in ("u", "delta", "B")}
        check(tensors | {"initial_state": torch.randn(batch, 42, state, device="cuda")})
    check(tensors | {"B": torch.randn(42, state, device="cuda")})


@pytest.mark.gpu
@pytest.mark.parametrize("state", [8, 16, 64, 256])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_every_tiling_matches_fp64(state, layout):
    channels = torch.cuda.get_device_properties().multi_processor_count
    for batch in 8, 32, 64, 128:
        tensors = scan_inputs("cuda", batch, channels, 150, state, torch.bfloat16)
        tensors |= {name: arranged(tensors[name], layout) for name in ("u", "z", "B")}
        last_row = {name: each[-1:] if each.dim() > 2 else each for name, each in tensors.items()}
        last_row["z"] = last_row["z"].double().requires_grad_()
        # The gradient of z is made of the states, which the backward pass has from the checkpoints.
        tensors["z"].requires_grad_()
        ours, exact = scan(**tensors), exact_scan(**last_row, delta_softplus=True)
        ours[0].sum().backward()
        exact[0].sum().backward()
        for actual, value in zip(
            (*ours, tensors["z"].grad), (*exact, last_row["z"].grad), strict=True
        ):
            assert_matches(actual[-1:], value, terms=TERMS)


@pytest.mark.parametrize("constant", ["B", "C", "BC"])
@pytest.mark.parametrize("state", [4, 40])
def test_constant_b_and_c(device, constant, state):
    tensors = scan_inputs(device, 2, 36, 530 if device == "cuda" else 40, state, torch.float16, 2)
    check(tensors | {name: torch.randn(36, state, device=device) for name in constant})


def test_without_any_option(device):
    tensors = scan_inputs(device, 2, 40, 70, 16)
    tensors["delta"] = tensors["delta"].abs() / 10
    check({name: tensors[name] for name in ("u", "delta", "A", "B", "C")}, delta_softplus=False)


def test_either_output_may_go_unused(device):
    tensors = scan_inputs(device, 2, 8, 40, 4)
    u = tensors["u"].requires_grad_()
    for output in 0, 1:
        (grad,) = torch.autograd.grad(scan(**tensors)[output].sum(), u)
        (exact,) = torch.autograd.grad(exact_scan(**tensors, delta_softplus=True)[output].sum(), u)
        assert_matches(grad, exact.double(), terms=TERMS)


def test_the_operator_has_gradients_without_checkpoints(device):
    tensors = scan_inputs(device, 2, 8, 40, 4)
    u = tensors["u"].requires_grad_()
    out = torch.ops.fusejit.selective_scan(*tensors.values(), None, True, *[False] * 4)[0]
    grads = [torch.autograd.grad(y.sum(), u)[0] for y in (out, scan(**tensors)[0])]
    assert torch.equal(*grads)


@pytest.mark.parametrize("shape", [(0, 8, 5), (2, 0, 5), (2, 8, 0)])
@pytest.mark.parametrize("state", [4, 20])
def test_empty(device, shape, state):
    tensors = scan_inputs(device, *shape, state)
    check(tensors | {"initial_state": torch.randn(*shape[:2], state, device=device)})


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70_000, 2, 3), (1, 70_000, 3)])
def test_large_batch_or_many_channels(shape):
    tensors = scan_inputs("cuda", *shape, 16, torch.bfloat16)
    check(tensors)
    state = torch.zeros(*shape[:2], 16, device="cuda")
    for step in range(3):
        update(state, tensors, step)
    assert torch.equal(state, scan(**tensors)[1])


def test_softplus_of_100_and_nan(device):
    tensors = scan_inputs(device, 1, 40, 50, 16)
    tensors["delta"][0, :, 7] = 100
    tensors["delta"][0, :, 9] = -100
    check(tensors)
    tensors["u"][0, 3, 20] = torch.nan
    expected = torch.zeros(1, 40, 50, dtype=torch.bool, device=device)
    expected[0, 3, 20:] = True
    assert torch.equal(scan(**tensors)[0].isnan(), expected)


@pytest.mark.gpu
def test_65536_steps_do_not_drift():
    period = scan_inputs("cuda", 1, 8, 4096, 16)
    tensors = {
        name: each.repeat(1, 1, 16) if each.dim() > 2 else each for name, each in period.items()
    }
    check(tensors)
    error = scan(**tensors)[0] - exact_scan(**tensors, delta_softplus=True)[0]
    by_period = error.unflatten(2, (16, 4096)).norm(dim=(1, 3))[0]
    assert by_period[-1] < 1.5 * by_period[3]


@pytest.mark.gpu
def test_the_same_input_gives_the_same_bits():
    tensors = scan_inputs("cuda", 3, 512, 1000, 16)
    leaves = [each.requires_grad_() for each in tensors.values()]
    first, *others = (torch.autograd.grad(scan(**tensors)[0], leaves, leaves[0]) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def steps_of(tensors, steps):
    return {name: each[..., steps] if each.dim() > 2 else each for name, each in tensors.items()}


def test_chunks_chained_through_states_equal_the_whole(device):
    tensors = scan_inputs(device, 2, 24, 100, 16, torch.bfloat16)
    outputs, state = [], None
    for first, end in (0, 1), (1, 38), (38, 38), (38, 100):
        out, state = scan(**steps_of(tensors, slice(first, end)), initial_state=state)
        outputs.append(out)
    exactly = {"rtol": 0, "atol": 0} if device == "cuda" else {}
    torch.testing.assert_close((torch.cat(outputs, 2), state), scan(**tensors), **exactly)


def update(state, tensors, step, **options):
    values = steps_of(tensors, step).values()
    return fusejit.selective_state_update(state, *values, dt_softplus=True, **options)


@pytest.mark.parametrize(("size", "groups"), [(16, None), (1, 2), (5, 4), (64, None), (256, 2)])
def test_prefill_then_updates_equal_one_forward(device, size, groups):
    tensors = scan_inputs(device, 4, 44, 60, size, torch.float16, groups)
    exact, _ = exact_scan(**tensors, delta_softplus=True)
    indices = torch.tensor([2, -1, 0, 5], dtype=torch.int32, device=device)
    state = arranged(torch.randn(5, 44, size, device=device), LAYOUTS[size % 5 - 1])
    spare = state[[1, 3, 4]]
    state[[2, 0]] = scan(**steps_of(tensors, slice(40)))[1][[0, 2]]
    out = torch.stack(
        [update(state, tensors, t, state_batch_indices=indices) for t in range(40, 60)], 2
    )
    assert_matches(out[[0, 2]], exact[[0, 2], :, 40:], terms=TERMS)
    assert not out[[1, 3]].any()
    assert torch.equal(state[[1, 3, 4]], spare)
    exactly = {"rtol": 0, "atol": 0} if device == "cuda" else {}
    torch.testing.assert_close(state[[2, 0]], scan(**tensors)[1][[0, 2]], **exactly)


@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("batch", [1, 23])
def test_update_with_heads_and_expanded_parameters(device, batch, state_dtype):
    heads, size, groups, n = 6, 62, 2, 128
    make = partial(torch.randn, device=device, dtype=torch.bfloat16)
    state = make(batch, heads, size, n).to(state_dtype)
    x, B, C = make(batch, heads, size), make(batch, groups, n), make(batch, groups, n)
    dt = make(batch, heads, 1).expand_as(x)
    a_log, D, bias = (make(heads, 1).expand(heads, size) for _ in range(3))
    a_log = a_log[..., None].expand(heads, size, n)
    exact_out, exact_state = exact_scan(
        x.flatten(1)[..., None], dt.flatten(1)[..., None], a_log.flatten(0, 1), B[..., None],
        C[..., None], D.flatten(), None, bias.flatten(), state.flatten(1, 2), True, True,
    )  # fmt: skip
    out = fusejit.selective_state_update(
        state, x, dt, a_log, B, C, D, dt_bias=bias, dt_softplus=True, a_is_log=True
    )
    assert_matches(out, exact_out.view_as(x))
    assert_matches(state, exact_state.reshape_as(state))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"u": t(8, 5)}, r"u has shape \[8, 5\]; it must be \[batch, channels, length\]"),
        (lambda t: {"A": t(8, 4).cfloat()}, "A is torch.complex64; it must be fp32"),
        (lambda t: {"A": t(8, 257)}, "state_size is 257; it must be 1 to 256"),
        (lambda t: {"delta": t(2, 8, 5).half()}, "delta is .*16; it must be .*32"),
        (lambda t: {"B": t(2, 5, 4)}, r"B has shape \[2, 5, 4\]"),
        (lambda t: {"B": t(2, 3, 4, 5)}, "8 channels cannot be divided into 3 groups"),
        (lambda t: {"B": t(2, 2, 4, 5)}, "B has 2 groups, but C has 1"),
        (lambda t: {"C": t(2, 4, 5).half()}, "C is .*16; it must be .*32"),
        (lambda t: {"initial_state": t(2, 4, 8)}, r"initial_state has shape \[2, 4, 8\]"),
    ],
)
def test_bad_arguments(device, change, message):
    changes = change(lambda *shape: torch.zeros(shape, device=device))
    with pytest.raises(fusejit.InvalidArgumentError, match=message):
        scan(**scan_inputs(device, 2, 8, 5, 4) | changes)
