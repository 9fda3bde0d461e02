"""ssd and its gradients against the recurrence in fp64."""

import pytest
import torch
from ssd_examples import TENSORS, by_chunks, by_steps, check, example

import fusejit
from fused_examples import compiles
from on_host import on_host_and_gpu
from recurrences import errors, results

EVERYTHING = "channel_D z dt_bias initial_state"


@on_host_and_gpu
def test_any_length_and_grouping_runs_the_same_kernels(device):
    def case(*sizes):
        return example(device, torch.bfloat16, *sizes, states=128, having="D dt_bias initial_state")

    check(case(1, 1, 2))
    before = compiles()
    for sizes in (2, 64, 2, 2), (1, 150, 13), (1, 65, 6, 3), (2, 0, 2), (1, 900, 1):
        check(case(*sizes))
    check(case(1, 70, 1) | {"cu_seqlens": torch.tensor([0, 70], dtype=torch.int32, device=device)})
    assert compiles() == before


@pytest.mark.long
@on_host_and_gpu
def test_odd_sizes_with_every_option(device):
    check(example(device, torch.float16, 2, 70, 2, 1, 80, 20, EVERYTHING, dt_min=0.05, dt_max=0.2))
    check(example(device, torch.float32, 1, 130, 2, 2, 7, 70, EVERYTHING))


@pytest.mark.long
@on_host_and_gpu
def test_the_largest_state(device):
    check(example(device, torch.bfloat16, 1, 130, 2, 1, 32, 256, EVERYTHING))


@on_host_and_gpu
def test_packed_sequences_have_a_state_each(device):
    for offsets in [0, 1, 1, 65, 200, 200], [3, 67, 70], [0, 5, 850, 900]:
        length = offsets[-1] + offsets[0]
        check(example(device, torch.float32, 1, length, 1, having=EVERYTHING, cu_seqlens=offsets))


@on_host_and_gpu
def test_the_state_starts_again_where_seq_idx_changes(device):
    starts = torch.zeros(2, 800, dtype=torch.int32)
    starts[0, [1, 2, 63, 64, 127, 300]] = starts[1, [31, 32, 799]] = 1
    inputs = example(
        device, torch.float32, 2, 800, 1, having="initial_state", seq_idx=starts.cumsum(1)
    )
    check(inputs)


@pytest.mark.long
@on_host_and_gpu
def test_very_strong_and_very_weak_decay(device):
    for dtype in torch.bfloat16, torch.float32:
        inputs = example(device, dtype, 1, 200, 4, having="initial_state")
        for rate in 1e-6, 30, 1e6:
            check(inputs | {"A": inputs["A"].new_full([4], -rate)})


@on_host_and_gpu
def test_bf16_keeps_its_range_and_gives_the_gradient_of_A_more_bits(device):
    inputs = example(device, torch.bfloat16, 1, 200, 6)
    inputs["A"].fill_(-1e-3)
    uneven = 2.0 ** (torch.arange(64, device=device).roll(16) // 8 * 2)
    for size in 2.0**-70, 2.0**60:
        scaled = inputs | {"x": inputs["x"] * (size * uneven).bfloat16()}
        assert errors(check(scaled), results(by_steps, scaled, wide=True))["A"] < 8e-4


@pytest.mark.parametrize("packing", [{}, {"cu_seqlens": [2, 2, 90, 140]}])
def test_the_definition_is_the_recurrence(packing):
    starts = (torch.rand(1, 150) < 0.03).cumsum(1)
    inputs = example(
        "cpu", torch.float64, 1, 150, 4, 2, 3, 5, EVERYTHING, seq_idx=starts, **packing
    )
    exact = results(by_steps, inputs, wide=True)
    assert max(errors(results(fusejit.ssd, inputs, wide=True), exact).values()) < 1e-12


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, (1, 65536, 8, 1, 64, 128)),
        (torch.bfloat16, (3, 1500, 50, 2, 64, 128)),
        (torch.bfloat16, (1, 2100, 32, 1, 64, 128)),
        (torch.float16, (2, 3000, 24, 8, 128, 192)),
        (torch.float32, (1, 9000, 7, 1, 96, 256)),
    ],
)
def test_large_calls_take_several_passes_and_repeat_exactly(dtype, sizes):
    inputs = example("cuda", dtype, *sizes, "D z dt_bias initial_state")
    inputs["A"][0] = -1e-4
    found, again = check(inputs, by_chunks), results(fusejit.ssd, inputs)
    assert all(torch.equal(found[name], again[name]) for name in found)


@pytest.mark.gpu
def test_many_packed_sequences_of_all_lengths():
    lengths = torch.tensor([0, 1, 63, 64, 65, 0, 5000, 128, 700] * 3).cumsum(0)
    sizes = 1, int(lengths[-1]) + 9, 12, 1, 64, 128
    check(example("cuda", torch.bfloat16, *sizes, EVERYTHING, cu_seqlens=lengths), by_chunks)


def steps_of(inputs, part):
    return {k: v[:, part] if k in ("x", "dt", "B", "C", "z") else v for k, v in inputs.items()}


def test_chained_calls_and_updates_give_the_whole(device):
    inputs = example(device, torch.float32, 2, 140, 4, 2, 32, 16, "D z dt_bias")
    whole, last = fusejit.ssd(**inputs, return_last_state=True)
    parts, state = [], None
    for part in slice(0, 37), slice(37, 137):
        out, state = fusejit.ssd(
            **steps_of(inputs, part), initial_state=state, return_last_state=True
        )
        parts.append(out)
    for t in range(137, 140):
        x, dt, A, B, C, D, z, bias = map(steps_of(inputs, t).get, TENSORS[:-1])
        dt, D, bias = (each[..., None].expand(*each.shape, 32) for each in (dt, D, bias))
        A = A[:, None, None].expand(-1, 32, 16)
        out = fusejit.selective_state_update(state, x, dt, A, B, C, D, z, bias, dt_softplus=True)
        parts.append(out[:, None])
    torch.testing.assert_close((torch.cat(parts, 1), state), (whole, last), rtol=1e-5, atol=1e-5)


@pytest.mark.long
@on_host_and_gpu
def test_layouts_and_empty_tensors(device):
    inputs = example(device, torch.bfloat16, 2, 70, 2, having=EVERYTHING)
    plain = results(fusejit.ssd, inputs)
    for arrange in (
        lambda it: torch.nn.functional.pad(it, (1, 2))[..., 1:-2],
        lambda it: it.transpose(1, -1).contiguous().transpose(1, -1),
    ):
        moved = {
            name: arrange(inputs[name]) for name in ("x", "dt", "B", "C", "z", "initial_state")
        }
        found = results(fusejit.ssd, inputs | moved)
        assert all(torch.equal(found[name], plain[name]) for name in plain)
    for sizes in (0, 5, 2), (2, 5, 0):
        found = results(fusejit.ssd, example(device, torch.bfloat16, *sizes, having=EVERYTHING))
        assert not any(each.any() for each in found.values())


@on_host_and_gpu
def test_bad_offsets_touch_nothing_out_of_range(device):
    """Run it under compute-sanitizer too. What is valid of them still gives its result."""
    good = example(device, torch.float32, 1, 200, 1, cu_seqlens=[0, 0, 70, 200, 200])
    expected = fusejit.ssd(**good)
    for offsets in [-(2**31), -5, 70, 2**31 - 1, 300], [0, 150, 20, -7, 190]:
        offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
        found = results(fusejit.ssd, good | {"cu_seqlens": offsets})
        assert offsets[1] > 0 or torch.equal(found["out"], expected)


@pytest.mark.gpu
def test_a_graph_follows_offsets_that_change():
    inputs = example("cuda", torch.bfloat16, 1, 3000, 4, cu_seqlens=[0, 10, 20, 3000])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fusejit.ssd(**inputs, return_last_state=True)
    inputs["cu_seqlens"].copy_(torch.tensor([0, 2000, 2000, 2900]))
    graph.replay()
    assert all(map(torch.equal, found, fusejit.ssd(**inputs, return_last_state=True)))
    assert not found[0][:, 2900:].any()


def test_one_compiled_program_serves_every_packing(device):
    compiled = torch.compile(fusejit.ssd, backend="aot_eager", fullgraph=True, dynamic=True)
    for turn, offsets in enumerate([[0, 5, 6, 30], [0, 9, 40, 41, 90, 100]]):
        sizes = 1, offsets[-1], 6, 2, 16, 8
        inputs = example(device, torch.float32, *sizes, "D initial_state", cu_seqlens=offsets)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            found = results(compiled, inputs)
        torch.testing.assert_close(found, results(fusejit.ssd, inputs))


@pytest.mark.parametrize(
    ("sizes", "changes", "message"),
    [
        ((1, 4, 3, 2), {}, "3 heads cannot be divided into 2 groups"),
        ((2, 4, 1), {"cu_seqlens": [0, 4]}, "with cu_seqlens the batch must be 1, but it is 2"),
        ((1, 4, 1), {"cu_seqlens": []}, "cu_seqlens is empty"),
        ((1, 4, 1), {"dt_min": 2.0, "dt_max": 1.0}, "dt's limits are 2 and 1"),
        ((1, 4, 1, 1, 8, 257), {}, "state_size is 257"),
    ],
)
def test_bad_arguments_are_named(device, sizes, changes, message):
    with pytest.raises(fusejit.InvalidArgumentError, match=message):
        fusejit.ssd(**example(device, torch.float32, *sizes, **changes))


def check_padding(device):
    inputs = example(device, torch.float32, 1, 12, 1, having=EVERYTHING, cu_seqlens=[2, 9])
    clean = results(fusejit.ssd, inputs)
    for name in "x", "dt", "B", "C", "z":
        inputs[name][:, :2] = inputs[name][:, 9:] = torch.nan
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(results(fusejit.ssd, inputs), clean, rtol=0, atol=0)


@on_host_and_gpu
def test_neither_padding_nor_autocast_changes_a_result(device):
    check_padding(device)


def test_nor_do_they_on_the_cpu():
    check_padding("cpu")
