"""What the C API computes, on the DLTensors that torch exports."""

import ctypes
from functools import partial

import pytest
import torch
from c_api import (
    DTYPES,
    Call,
    DType,
    Tensor,
    c,
    engine_with,
    listed,
    lone_communicator,
    new,
    type_and_shape,
    values,
)

import fusejit
import fusejit.library
from fusejit import _native
from fusejit._definitions import fused as definitions
from op_examples import LISTED, OPS, arguments_of
from sources import SCALE

open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def exported(value):
    """One on the CPU claims to be on a GPU."""
    if not torch.is_tensor(value):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value.detach())
    its = Tensor.from_address(open_capsule(capsule, b"dltensor"))
    its.capsule, its.device_type = capsule, 2
    return its


def with_outputs(call, device, arguments, wanted):
    call.set(**{name: exported(each) for name, each in arguments.items()})
    outputs = {}
    for name in wanted:
        dtype, shape = type_and_shape(call.output(name))
        outputs[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    call.set(**{name: exported(each) for name, each in outputs.items()})
    return [*outputs.values()]


def launch(call, device):
    room = torch.empty(call.workspace(), dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else None
    call.run(stream, room.data_ptr(), len(room))


def computed(engine, op, device, wanted=None, **arguments):
    call = Call(engine, op)
    outputs = with_outputs(call, device, arguments, wanted or call.outputs)
    launch(call, device)
    return outputs


def assert_close(found, exact):
    for ours, theirs in zip(found, exact, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=1e-4, atol=1e-5)


def test_every_op_is_listed_but_for_patchs_names():
    names = [op["op"] for op in LISTED if not op["op"].startswith("patched_")]
    assert [*listed("list_ops")] == names
    assert set(names) == set(OPS) | {name for name, *_ in generated_cases("cpu")}


@pytest.mark.parametrize("name", OPS)
def test_an_op_agrees_with_pythons(device, name):
    """On the CPU, that is only in its outputs' types and shapes."""

    def drawn(which):
        torch.manual_seed(0)
        made = arguments_of(name, which, lambda *shape: torch.randn(shape, device=device))
        made = [each.contiguous() if torch.is_tensor(each) else each for each in made]
        return dict(zip(_native.describe_op(name)[0], made, strict=True))

    engine = engine_with()
    for which in 0, -1:
        ours, theirs, call = drawn(which), drawn(which), Call(engine, name)
        expected = getattr(torch.ops.fusejit, name)(*theirs.values())
        expected = expected if isinstance(expected, tuple) else (expected,)
        pairs = zip(call.outputs, expected, strict=True)
        expected = {key: it for key, it in pairs if it is not None and it.numel() > 0}

        given = {key: it for key, it in ours.items() if key in call.arguments and it is not None}
        if "communicator" in given:
            if device == "cpu":
                pytest.skip("a communicator needs a GPU")
            given["communicator"] = lone_communicator(engine)
        found = with_outputs(call, device, given, expected)
        assert [(it.dtype, it.shape) for it in found] == [
            (it.dtype, it.shape) for it in expected.values()
        ]
        assert call.workspace() < 1 << 30
        if device == "cuda":
            launch(call, device)
            updated = [key for key in given if call.arguments[key].is_written]
            assert_close(found, expected.values())
            assert_close(map(ours.get, updated), map(theirs.get, updated))


def generated_cases(device):
    """Each is an op's name, its arguments, and its exact outputs."""
    make = partial(torch.randn, device=device, requires_grad=True)
    x, residual, weight, bias = make(3, 5, 32), make(3, 5, 32), make(32), make(32)
    dy, dsum, dlosses = make(3, 5, 32), make(3, 5, 32), make(3, 5, 1)
    labels = torch.arange(15, device=device, dtype=torch.int32).view(3, 5, 1)
    grad = torch.autograd.grad

    given = {"x": x, "weight": weight, "bias": bias, "residual": residual, "eps": 0.25}
    y = definitions.layer_norm(x.double(), weight, bias, 0.25, residual)
    yield "layer_norm", given, y
    gradients = grad(y, [x, weight, bias, residual], [dy, dsum])
    yield "layer_norm_backward", given | {"dy": dy, "dsum": dsum}, gradients

    given = {"x": x, "cos": make(5, 8), "sin": make(5, 8), "interleaved": True}
    y = definitions.rope(x.double(), given["cos"], given["sin"], True)
    yield "rope", given, [y]
    yield "rope_backward", given | {"dy": dy}, grad(y, x, dy)

    y = definitions.softmax(x.double())
    yield "softmax", {"x": x}, [y]
    yield "softmax_backward", {"x": x, "dy": dy}, grad(y, x, dy)

    options = {"ignore_index": 3, "label_smoothing": 0.125, "soft_cap": 4.0, "z_loss": 0.25}
    given = {"logits": x, "labels": labels, **options}
    y = definitions.cross_entropy(x.double(), labels[..., 0], reduction="none", **options)
    yield "cross_entropy", given, [y[..., None]]
    yield "cross_entropy_backward", given | {"dlosses": dlosses}, grad(y[..., None], x, dlosses)

    # These need no rounding, so none can go another way.
    whole = torch.randint(-8, 8, (3, 2, 16), device=device).float()
    whole[..., 0] = 448
    whole = (whole * torch.tensor([[0.5], [4]], device=device)).view(3, 32)
    yield "quantize_fp8", {"x": whole, "group_size": 16}, definitions.quantize_fp8(whole, 16)


on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@on_gpu
def test_the_generated_ops_compute_their_definitions(device):
    engine = engine_with()
    for name, arguments, exact in generated_cases(device):
        assert_close(computed(engine, name, device, **arguments), exact)


@on_gpu
def test_a_function_that_python_fused_runs_from_its_bundle(tmp_path, device):
    def gated(x, gate, weight, gain, eps):
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
        return gain * weight * h * torch.nn.functional.silu(gate), h.amax(-1, keepdim=True)

    meta = partial(torch.empty, device="meta")
    plan = fusejit.fuse(gated).plan(meta(2, 96), meta(2, 96), meta(96), 1.5, 1e-6)
    fusejit.pack(plan.manifest(), tmp_path / "gated.fjb")

    engine = engine_with(cache_size="0", compile="off")
    bundle = new("bundle_open", tmp_path / "gated.fjb")
    c("engine_add_bundle", engine, bundle)
    c("engine_preload", engine, -1)
    (name,) = listed("bundle_list_ops", bundle)
    make = partial(torch.randn, device=device)
    inputs = make(7, 3, 96), make(3, 7, 96).transpose(0, 1), make(96)
    given = {f"input{i}": each for i, each in enumerate(inputs)}
    found = computed(engine, name, device, **given, number0=3.0, number1=0.5)
    assert_close(found, gated(*[each.double() for each in inputs], 3.0, 0.5))


@pytest.mark.gpu
def test_an_op_and_a_kernel_can_be_captured_in_a_graph():
    engine, source = engine_with(), new("source_create", SCALE, None)
    c("source_set_dtype", source, "T", DType(*DTYPES["float32"]))
    c("source_set_int", source, "N", 64)
    kernel, config = new("kernel_create", engine, source, "scale<T, N>"), c("launch_defaults")
    config.grid[0], config.block[0] = 4, 32
    x, out = torch.zeros(4, 64, device="cuda"), torch.zeros(4, 64, device="cuda")
    call = Call(engine, "rms_norm")
    (normed,) = with_outputs(call, "cuda", {"x": x}, ["out"])
    arguments = exported(out), exported(normed), ctypes.c_float(3)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        config.stream = torch.cuda.current_stream().cuda_stream
        call.run(config.stream)
        c("kernel_launch", kernel, config, *values(*arguments))
    x.normal_()
    graph.replay()
    assert_close([out], [3 * torch.nn.functional.rms_norm(x.double(), [64], eps=1e-6)])
