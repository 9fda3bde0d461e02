"""Ops that write to an argument, in compiled and exported programs."""

import io
import re
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import metrics
from torch._inductor.utils import run_and_get_code

import fusejit
import fusejit.library
from fusejit import compat
from fusejit.compat import _conv_extension
from test_library import compiled

SIZE = 4
"""Of the last two dimensions of every target, and of each side of the weight."""


def conv_update(target, x, w, slots=None):
    return fusejit.causal_conv1d_update(x[:, 0], target, w, conv_state_indices=slots)


def scan_update(target, x, w, slots=None):
    u = x[:, 0]
    return fusejit.selective_state_update(
        target, u, u, w, u, u, dt_softplus=True, a_is_log=True, state_batch_indices=slots
    )


def rope(target, x, w):
    table = w[None, None, :, :2]
    return fusejit.rms_norm_split_rope(x, table, table, out=target)


def extension_update(target, x, w):
    out = x.clone()
    _conv_extension.causal_conv1d_update(x, target, w, None, out, True, None, None)
    return out


# Each takes a target, an x of the same shape, and a weight.
WRITERS = [
    conv_update,
    scan_update,
    rope,
    extension_update,
    lambda target, x, w: fusejit.rms_norm(x, w[0], out=target),
    lambda target, x, w: fusejit.rms_norm(target, out=target),
    lambda target, x, w: fusejit.fused_add_rms_norm(x, target, out=(x.clone(), target))[0],
    lambda target, x, w: fusejit.act_and_mul(target, x, out=target),
    lambda target, x, w: fusejit.linear(x, w, residual=target, out=target),
    lambda target, x, w: compat.fused_add_rms_norm(target[:, :2], target[:, 2:], w[0], 1e-5),
    lambda target, x, w: compat.rms_norm(target, x, w[0], 1e-5),
    lambda target, x, w: compat.causal_conv1d_fn(x, w, None, None, None, True, target[..., 1:])[0],
]
LAYERS = len(WRITERS)

# Each gives the i-th target, from a cache of [layers, batch, SIZE, SIZE].
VIEWS = {
    "layer": lambda cache, i: cache[i],
    "transposed": lambda cache, i: cache[i].mT,
    "interleaved": lambda cache, i: cache.view(-1, len(cache), SIZE, SIZE)[:, i],
    "detached": lambda cache, i: cache.detach()[i],
}

# Each gives the part of a buffer that a program gets as its cache.
INPUTS = {
    "whole": lambda buffer: buffer,
    "offset": lambda buffer: buffer[1:],
    "gaps": lambda buffer: buffer[1:, 1:],
}


def write_all(view, cache, x, w):
    return [write(view(cache, i), x, w) for i, write in enumerate(WRITERS)]


def with_fixed_widths(tensor):
    """As a model has them. With those as symbols too, torch takes far longer to compile."""
    torch._dynamo.mark_static(tensor, [tensor.dim() - 2, tensor.dim() - 1])
    return tensor


def assert_as_eager(fast, function, device, parts, layers=LAYERS, rest=lambda batch: ()):
    """With another batch size for each part. Later writes show whether results alias the cache."""
    for batch, part in enumerate(parts, 5):
        buffer = torch.randn(layers + 1, batch, SIZE, SIZE, device=device)
        buffer = buffer[1:].clone() if part == "whole" else buffer
        x = torch.randn(INPUTS[part](buffer).shape[1:], device=device)
        w = torch.randn(SIZE, SIZE, device=device)
        found = []
        for call in fast, function:
            own = buffer.clone()
            given = map(with_fixed_widths, (INPUTS[part](own), x, w))
            found.append([call(*given, *rest(len(x))), own])
            assert not torch.equal(own, buffer)
            own += 1
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def inductor(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("view", "parts"),
    [
        ("layer", ["gaps", "gaps"]),
        ("transposed", ["offset", "offset"]),
        ("interleaved", ["whole", "offset"]),  # Torch does not compile again for an offset.
        ("detached", ["offset", "offset"]),
    ],
)
def test_every_op_writes_to_a_view_as_it_does_eagerly(device, view, parts):
    def function(*arguments):
        return write_all(VIEWS[view], *arguments)

    with torch.inference_mode(view == "transposed"):
        assert_as_eager(compiled(function, device), function, device, parts)


@pytest.mark.newer_torch
@pytest.mark.parametrize("trains", [False, True])
def test_a_target_may_have_a_size_that_depends_on_the_data(device, trains):
    def function(x, w):
        x = x[x[:, 0, 0] > 0]
        rows, cache = x.detach(), x.new_zeros(2, x.shape[0], SIZE, SIZE)
        y = conv_update(cache[1], rows, w)
        fusejit.rms_norm(rows, out=cache[0].mT)
        return y * x[:, 0], cache

    fast, w = compiled(function, device), torch.randn(SIZE, SIZE, device=device)
    x = torch.randn(9, SIZE, SIZE, device=device, requires_grad=trains)
    torch.testing.assert_close(fast(*map(with_fixed_widths, (x, w))), function(x, w))


def test_inductor_writes_to_views_and_keeps_copies_of_them(device):
    def function(cache, x, w):
        x = cache[0] * 2  # Inductor puts this off, and it must not see the first write.
        results = [write(cache[i], x, w) for i, write in enumerate(WRITERS[:9])]
        between = cache[1].clone()
        state = cache[9].clone()
        results += [scan_update(cache[1], x, w), conv_update(state, x, w)]
        cache[9].copy_(state)
        return results, between

    assert_as_eager(inductor(function), function, device, ["offset", "offset"], layers=10)


def test_a_copy_of_a_written_state_is_not_the_state(device):
    def function(cache, x, w):
        conv_update(cache[1], x, w)
        between = cache[1].clone()
        conv_update(cache[1], x, w)
        return between, cache.clone(), cache[0].to(copy=True)

    assert_as_eager(inductor(function), function, device, ["offset"], layers=2)


def test_a_written_copy_of_a_state_is_not_the_state(device):
    def function(cache, x, w):
        copy = cache.clone()
        conv_update(copy[1], x, w)
        cache.copy_(copy)
        return copy

    assert_as_eager(inductor(function), function, device, ["offset"], layers=2)


def test_a_returned_view_of_a_written_input_is_in_its_place(device):
    def function(cache, x, w):
        return fusejit.rms_norm(cache, out=cache).view(len(x), -1)

    assert_as_eager(inductor(function), function, device, ["offset", "offset"], layers=2)


def decode(cache, x, w, slots):
    """Of a cache with more slots than the batch has rows."""
    y = conv_update(cache[0], x, w, slots)
    z = scan_update(cache[1], x, w, slots)
    fusejit.rms_norm(x, out=cache[2, : len(x)])
    fusejit.rms_norm(x, out=cache[2, -len(x) :].mT)
    # Few rows, since cuBLASLt's workspace is larger than the cache.
    fusejit.linear(x[:2], w, residual=cache[0, -2:], out=cache[0, -2:])
    compat.causal_conv1d_fn(x, w, None, None, None, True, cache[3, -len(x) :, :, 1:])
    return y, z, conv_update(cache.detach()[3, 1 : len(x) + 1], x, w)


def allocated_by(work, device):
    """In bytes: on a GPU at the peak, and otherwise in all."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@pytest.mark.parametrize(("part", "inference"), [("offset", True), ("gaps", False)])
def test_compiled_decode_touches_only_its_slots(device, part, inference):
    fast, w = inductor(decode), torch.randn(SIZE, SIZE, device=device)
    for rows in [7, -1, 0, 1 << 20, 3], [-1, -1, -1], [9, 8, 1, 2, 5, 6]:
        with torch.inference_mode(inference):
            buffer = torch.randn(5, 1 << 14, SIZE, SIZE, device=device)
            x = torch.randn(len(rows), SIZE, SIZE, device=device)
            slots = torch.tensor(rows, dtype=torch.int32, device=device)
            expected = buffer.clone()
            step = partial(fast, *map(with_fixed_widths, (INPUTS[part](buffer), x, w)), slots)
            if rows[0] == 7:
                metrics.reset()
                found, (code,) = run_and_get_code(step)
                assert metrics.generated_kernel_count == 0
                assert "lazy_copy.default(" not in code
            else:
                found = step()
            torch.testing.assert_close(found, decode(INPUTS[part](expected), x, w, slots))
            torch.testing.assert_close(buffer, expected)
            assert 0 < allocated_by(step, device) < buffer[0].nbytes / 16


def test_zeroing_a_slot_before_an_update_copies_nothing(device):
    def function(cache, x, w):
        for layer in cache[0], cache[1]:
            layer[2].zero_()
            y = conv_update(layer, x, w)
        return y

    check = partial(assert_as_eager, inductor(function), function, device, ["offset"], layers=2)
    _, (code,) = run_and_get_code(check)
    assert not re.search(
        r"= empty_strided|lazy_copy\.default\(", code.split("def get_args")[0].split("def call(")[1]
    )


def test_a_copy_made_between_zeroing_and_an_update_is_not_the_state(device):
    def function(cache, other, x, w):
        cache[1, 2].zero_()
        other[torch.arange(1, device=device)] = 0
        copies = cache.clone(), other[0].clone()
        return copies, conv_update(cache[1], x, w), conv_update(other[0], x, w)

    def with_other(call):
        return lambda cache, x, w: call(cache, cache.clone(), x, w)

    assert_as_eager(
        with_other(inductor(function)), with_other(function), device, ["whole"], layers=2
    )


def test_views_of_one_buffer_can_be_separate_arguments(device):
    def function(first, second, x, w):
        return conv_update(first, x, w), fusejit.rms_norm(x, out=second) + 1

    def on_layers(call):
        return lambda cache, x, w: call(cache[0], cache[1], x, w)

    fast = on_layers(compiled(function, device))
    assert_as_eager(fast, on_layers(function), device, ["offset", "offset"], layers=2)


def two_states(first, second, x, w):
    return conv_update(first, x, w) + conv_update(second, x, w)


def late_reader(first, second, x, w):
    return conv_update(first, x, w) + second[..., 0]


def assert_steps_as_eager(fast, function, pool, steps):
    """Each step takes the function's first arguments from the pool."""
    x, w, own = pool.new_ones(2, SIZE, SIZE), torch.randn(SIZE, SIZE).to(pool), pool.clone()
    for step in steps:
        torch.testing.assert_close(
            (fast(*step(own), x, w), own), (function(*step(pool), x, w), pool)
        )


def interleaved(layer):
    return lambda pool: (pool[layer, :, 0], pool[layer, :, 1])


@pytest.mark.parametrize(
    ("function", "inference", "dynamic"),
    [(two_states, False, False), (two_states, True, True), (late_reader, True, False)],
)
def test_interleaved_inputs_are_written_where_each_call_has_them(
    device, function, inference, dynamic
):
    def apart(pool):
        return pool[0, :, 0], (pool + 1)[0, :, 1]

    with torch.inference_mode(inference):
        # The second round finds the first one's programs in torch's disk cache.
        for layers, steps in (3, [interleaved(0), apart, interleaved(1)]), (4, [interleaved(2)]):
            torch.compiler.reset()
            fast = torch.compile(function, fullgraph=True, dynamic=dynamic)
            pool = torch.randn(layers, 2, 2, SIZE, SIZE, device=device)
            assert_steps_as_eager(fast, function, pool, [*steps, interleaved(layers - 1)])


@pytest.mark.parametrize(
    ("function", "views"),
    [
        (conv_update, lambda layer, pool: [pool[layer, :, 0]]),
        (two_states, lambda layer, pool: pool[layer].unbind()),
    ],
)
def test_inputs_that_lie_apart_share_one_program_for_all_layers(device, function, views):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(function, fullgraph=True, backend=counter)
    pool = torch.randn(3, 2, 2, SIZE, SIZE, device=device)
    assert_steps_as_eager(fast, function, pool, [partial(views, layer) for layer in range(3)])
    assert counter.frame_count == 1


def test_interleaved_inputs_from_a_detached_slice_are_refused(device):
    torch.compiler.reset()
    pool = torch.randn(3, 2, 2, SIZE, SIZE, device=device)[1:].detach()
    with pytest.raises(RuntimeError, match="conv_state is one of several inputs"):
        torch.compile(two_states)(*interleaved(1)(pool), pool[0, 0].clone(), pool[0, 0, 0].clone())


def test_as_strided_writes_in_its_place_or_is_refused(device):
    layout = (2, SIZE, SIZE), (20, SIZE, 1)

    def absolute(flat, x, w):
        return conv_update(flat.as_strided(*layout, 30).mT, x, w)

    def relative(flat, x, w):
        return conv_update(flat[30:].as_strided(*layout).mT, x, w)

    torch.compiler.reset()
    pool, steps = torch.randn(200, device=device), [lambda x: [x[:100]], lambda x: [x[16:116]]]
    assert_steps_as_eager(torch.compile(relative, fullgraph=True), relative, pool, steps)
    fast = torch.compile(absolute, fullgraph=True)
    assert_steps_as_eager(fast, absolute, pool, steps[:1])
    with pytest.raises(RuntimeError, match=r"conv_state comes from as_strided.*x\[start:\]"):
        assert_steps_as_eager(fast, absolute, pool, steps[1:])


def test_a_state_can_be_written_in_a_program_with_gradients(device):
    def function(cache, x, w):
        y = fusejit.rms_norm(x, w[0])
        return y * compat.causal_conv1d_update(y, cache[1], w)

    def gradient(call):
        def find(cache, x, w):
            w = w.clone().requires_grad_()
            return torch.autograd.grad(call(cache, x, w).sum(), w)

        return find

    fast = gradient(compiled(function, device))
    assert_as_eager(fast, gradient(function), device, ["offset", "offset"], layers=2)


def test_a_base_in_another_layout_is_written_at_the_same_elements(device):
    padded = torch.zeros(2, 3, 5, device=device)
    value = torch.arange(1.0, 7, device=device)
    torch.ops.fusejit.copy_within(padded[..., :4], [12, 4, 1], [6], [2], 12, value)
    expected = torch.zeros_like(padded)
    expected[1, :, :4:2] = value.view(3, 2)
    assert torch.equal(padded, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_writes_as_the_module_does(device, strict):
    class Step(torch.nn.Module):
        def forward(self, cache, x, w, slots):
            y = conv_update(cache[0], x, w, slots) + scan_update(cache[1].mT, x, w, slots)
            fusejit.rms_norm(x, out=cache[2])
            return y

    def slots(batch):
        return [torch.arange(batch, dtype=torch.int32, device=device).flip(0) - 1]

    batch, file = torch.export.Dim("batch", max=1024), io.BytesIO()
    shapes = (3, 7, SIZE, SIZE), (7, SIZE, SIZE), (SIZE, SIZE)
    program = torch.export.export(
        Step(),
        (*(torch.randn(shape, device=device) for shape in shapes), *slots(7)),
        dynamic_shapes=[{1: batch}, {0: batch}, None, {0: batch}],
        strict=strict,
    )
    torch.export.save(program if strict else program.run_decompositions(), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_as_eager(loaded, Step(), device, ["whole", "offset"], layers=3, rest=slots)


def test_compiled_graphs_are_not_those_that_torch_may_have_cached_wrong_code_for():
    graphs = []
    torch.compiler.reset()
    torch.compile(
        lambda x, w: fusejit.linear(fusejit.rms_norm(x, out=x), w),
        backend=lambda graph, _: graphs.append(graph.code) or graph,
    )(torch.randn(2, SIZE), torch.randn(SIZE, SIZE))
    assert "fusejit.rms_norm_out(" in graphs[0]
    assert "fusejit.linear(" in graphs[0]


@pytest.mark.gpu
def test_what_an_eager_run_records_serves_the_compiled_one(empty_cache, tmp_path):
    def function(*arguments):
        return write_all(VIEWS["transposed"], *arguments)

    shapes = (LAYERS, 5, SIZE, SIZE), (5, SIZE, SIZE), (SIZE, SIZE)
    with fusejit.record(tmp_path / "used.json"):
        function(*(torch.randn(shape, device="cuda") for shape in shapes))
    fusejit.warm(tmp_path / "used.json")
    with fusejit.configure(compile="off"):
        assert_as_eager(inductor(function), function, "cuda", ["offset", "offset"])
