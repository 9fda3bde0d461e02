"""The gated delta rule, its gradients and its update against the recurrence in fp64."""

import pytest
import torch
from delta_examples import by_chunks, by_steps, check, example, results

import fusejit
from fused_examples import compiles
from on_host import on_host_and_gpu
from recurrences import errors


@on_host_and_gpu
def test_any_length_grouping_and_packing_runs_the_same_kernels(device):
    def case(*sizes, **more):
        return example(device, torch.bfloat16, *sizes, keys=128, values=128, **more)

    check(case(4, 1, 4))
    before = compiles()
    for sizes in (2, 64, 2, 2), (1, 130, 3), (2, 0, 2):
        check(case(*sizes))
    check(case(1, 80, 1, cu_seqlens=[2, 2, 70, 77]))
    plain = case(1, 70, 1, l2_norm=False, g=None, scale=0.3, initial_state=None)
    check(plain | {"k": plain["k"] / 12})
    assert compiles() == before


@pytest.mark.long
@on_host_and_gpu
def test_keys_of_several_parts_and_odd_sizes(device):
    check(example(device, torch.float32, 1, 130, 2, 1, 70, 7, cu_seqlens=[0, 0, 129]))
    check(example(device, torch.bfloat16, 1, 70, 1, 1, 256, 96))


@pytest.mark.long
@on_host_and_gpu
def test_extreme_gates_rates_and_keys(device):
    inputs = example(device, torch.float16, 1, 100, 4, 2, 32, 32)
    for g in 0, -50, -torch.inf:
        check(
            inputs
            | {"g": torch.where(torch.arange(100, device=device)[:, None] % 3 < 2, inputs["g"], g)}
        )
    for beta in 0, 1:
        check(inputs | {"beta": torch.full_like(inputs["beta"], beta)})
    # These steps are reflections, which let no error fade.
    check(inputs | {"beta": torch.full_like(inputs["beta"], 2)}, roundings=6)
    check(inputs | {"k": inputs["k"][:, torch.arange(100) // 4]})
    inputs["k"][:, 10:20] = inputs["q"][:, 15:30] = 0
    check(inputs)
    for size in 1e-3, 300:  # The product of their norms is beyond fp16.
        check(inputs | {name: size * inputs[name] for name in "qk"})


@pytest.mark.parametrize("packing", [{}, {"cu_seqlens": [2, 2, 90, 140]}])
def test_the_definition_is_the_recurrence(packing):
    inputs = example("cpu", torch.float64, 1, 150, 4, 2, 3, 5, scale=0.25, **packing)
    exact = results(by_steps, inputs, wide=True)
    assert max(errors(results(fusejit.gated_delta, inputs, wide=True), exact).values()) < 1e-12


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, (1, 65536, 2, 1, 128, 128)),
        (torch.bfloat16, (3, 1500, 30, 6, 96, 192)),
        (torch.float16, (2, 1000, 8, 8, 192, 96)),
        (torch.float32, (1, 3000, 4, 2, 256, 256)),
    ],
)
def test_large_calls_repeat_exactly(dtype, sizes):
    inputs = example("cuda", dtype, *sizes)
    found, again = check(inputs, by_chunks), results(fusejit.gated_delta, inputs)
    assert all(torch.equal(found[name], again[name]) for name in found)


def steps_of(inputs, part):
    return [inputs[name][:, part] for name in ("q", "k", "v", "g", "beta")]


@on_host_and_gpu
def test_chained_calls_and_updates_give_the_whole(device):
    inputs = example(device, torch.float32, 2, 74, 2, 1, 40, 36)
    whole = fusejit.gated_delta(**inputs, return_last_state=True)
    parts, state = [], inputs["initial_state"]
    for part in slice(0, 3), slice(3, 70):
        out, state = fusejit.gated_delta(
            *steps_of(inputs, part), l2_norm=True, initial_state=state, return_last_state=True
        )
        parts.append(out)
    for part in slice(70, 71), slice(71, 74):
        parts.append(fusejit.gated_delta_update(state, *steps_of(inputs, part), l2_norm=True))
    torch.testing.assert_close((torch.cat(parts, 1), state), whole, rtol=1e-5, atol=2e-6)


@on_host_and_gpu
def test_an_update_keeps_to_its_slots_in_any_layout(device):
    indices = torch.tensor([3, -1, 0, 5], dtype=torch.int32, device=device)
    for keys, values, dtype in (128, 128, torch.float32), (20, 7, torch.bfloat16):
        inputs = example(device, torch.bfloat16, 4, 2, 4, 2, keys, values)
        first = torch.randn(5, 4, keys, values, device=device).to(dtype)
        steps = [each[::2].double() for each in steps_of(inputs, slice(2))]
        exact, last = by_steps(*steps, l2_norm=True, initial_state=first[[3, 0]].double())
        for state in first.clone(), first.mT.contiguous().mT:
            out = fusejit.gated_delta_update(
                state, *steps_of(inputs, slice(2)), l2_norm=True, state_indices=indices
            )
            torch.testing.assert_close(out[::2].double(), exact, rtol=2**-8, atol=1e-6)
            torch.testing.assert_close(
                state[[3, 0]].double(), last, rtol=torch.finfo(dtype).eps, atol=1e-6
            )
            assert not out[1::2].any()
            assert torch.equal(state[[1, 2, 4]], first[[1, 2, 4]])


@pytest.mark.long
@on_host_and_gpu
def test_layouts_padding_and_bad_offsets(device):
    """Run it under compute-sanitizer too."""
    inputs = example(device, torch.float32, 1, 80, 1, 1, 72, 8, cu_seqlens=[2, 9, 75])
    plain, moved = results(fusejit.gated_delta, inputs), {}
    for name in "q", "k", "v", "g", "beta":
        moved[name] = torch.nn.functional.pad(inputs[name], (1, 2))[..., 1:-2]
        moved[name][:, :2] = moved[name][:, 75:] = torch.nan
    torch.testing.assert_close(results(fusejit.gated_delta, inputs | moved), plain, rtol=0, atol=0)
    for offsets in [-(2**31), 2**31 - 1, 300], [70, 3, 60]:
        offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
        results(fusejit.gated_delta, inputs | {"cu_seqlens": offsets})


@pytest.mark.gpu
def test_a_graph_follows_offsets_that_change():
    inputs = example("cuda", torch.bfloat16, 1, 3000, 4, cu_seqlens=[0, 10, 20, 3000])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fusejit.gated_delta(**inputs, return_last_state=True)
    inputs["cu_seqlens"].copy_(torch.tensor([0, 2000, 2000, 2900]))
    graph.replay()
    assert all(map(torch.equal, found, fusejit.gated_delta(**inputs, return_last_state=True)))


def test_one_compiled_program_serves_every_packing(device):
    compiled = torch.compile(fusejit.gated_delta, backend="aot_eager", fullgraph=True, dynamic=True)
    for turn, offsets in enumerate([[0, 5, 6, 30], [0, 9, 40, 41, 90, 100]]):
        inputs = example(device, torch.float32, 1, offsets[-1], 6, 2, 16, 8, cu_seqlens=offsets)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            found = results(compiled, inputs)
        torch.testing.assert_close(found, results(fusejit.gated_delta, inputs))


@pytest.mark.parametrize(
    ("sizes", "changes", "message"),
    [
        ((1, 4, 3, 2), {}, "v has 3 heads, which is no multiple of k's 2"),
        ((2, 4, 1), {"cu_seqlens": [0, 4]}, "with cu_seqlens the batch must be 1, but it is 2"),
        ((1, 4, 1, 1, 257), {}, "key_size is 257"),
        ((1, 4, 1), {"q": None}, "q is None"),
    ],
)
def test_bad_arguments_are_named(device, sizes, changes, message):
    with pytest.raises(fusejit.InvalidArgumentError, match=message):
        fusejit.gated_delta(**example(device, torch.float32, *sizes, **changes))
