"""Ops and fused functions on other arrays than torch's, through the stand-in driver."""

import ctypes
import json
import math
import sys
import weakref
from types import SimpleNamespace

import numpy
import pytest

import fusejit
import mock_arrays
from array_functions import assert_close, check_functions, cross_entropy, draw
from fusejit import _native
from mock_arrays import BareArray, CuPyArray, JaxArray, OtherArray, cupy, state, without_torch
from on_host import Host
from processes import on_stand_in_driver, run_python, stand_in_folder
from test_launch import driver, last_launch


def waits():
    return driver().stand_in_waits().decode()


def alive():
    return [each() for each in state.made if each() is not None]


def refused(message, function, *arguments, error=fusejit.InvalidArgumentError, **options):
    with pytest.raises(error, match=message):
        function(*arguments, **options)


@on_stand_in_driver
@without_torch
def test_ops_keep_to_the_librarys_stream_device_and_memory():
    mock_arrays.install()
    x, weight = CuPyArray.of(draw(4, 64), device=1), CuPyArray.of(draw(64), device=1)
    for stream in 0, 2, driver().stand_in_new_stream(1):  # 2 is the thread's own default stream.
        state.streams[1], state.exports[:] = stream, []
        y = fusejit.rms_norm(x, weight, numpy.float32(0.5))
        assert (type(y), y.shape, y.dtype, y.number) == (CuPyArray, x.shape, x.dtype, 1)
        assert last_launch().startswith(f"device 1 stream {stream} ")
        assert (state.exports, waits(), state.device) == ([stream or 1] * 3, "", 0)
    assert fusejit.rms_norm(x, weight, 0.5, out=x) is x
    turned = x[::-1, ::-1]
    assert fusejit.rms_norm(turned, weight, 0.5, out=turned) is turned
    assert fusejit.rms_norm(x[:0], weight, 0.5).shape == (0, 64)
    assert fusejit.rms_norm(CuPyArray.of(numpy.ones((0, 8)), "bfloat16")).is_bf16

    # A graph keeps what the call made, and gives it up when it is destroyed.
    del y
    driver().stand_in_begin_graph(ctypes.c_void_p(stream))
    fusejit.rms_norm(x, weight, 0.5)
    fusejit.rms_norm(x, weight, 0.5, out=x)
    assert len(alive()) == 1
    driver().stand_in_end_graph(ctypes.c_void_p(stream))
    fusejit.rms_norm(x, weight, 0.5)
    assert alive() == []

    for kind in JaxArray, OtherArray:
        state.exports.clear()
        y = fusejit.rms_norm(kind.of(x, device=1), kind.of(weight, device=1), 0.5)
        assert (type(y), y.number, state.exports) == (kind, 1, [1] * 3)
        assert waits() == "the host waits for 0"
    bare = BareArray(x)
    assert fusejit.rms_norm(bare, BareArray(weight), 0.5, out=bare) is bare

    frozen, fixed = x.copy(), JaxArray.of(x)
    frozen.flags.writeable = False
    fusejit.rms_norm(frozen, weight, 0.5)
    norm = fusejit.rms_norm
    refused("BareArray has no __array_namespace__", norm, bare)
    refused("out is written, but the array is read-only", norm, x, out=frozen)
    refused("out is written, but JAX's arrays are read-only", norm, fixed, out=fixed)
    update = fusejit.causal_conv1d_update
    refused("conv_state is written, but JAX's", update, fixed, fixed[..., None], fixed)
    refused("weight is from jax, but the arrays before it are from cupy", norm, x, fixed[0])
    refused("weight is on device 0, but the arrays before", norm, x, CuPyArray.of(weight))
    refused("rms_norm: x is not on an NVIDIA GPU", norm, draw(4, 64))
    refused("weight is not on an NVIDIA GPU", norm, x, draw(64))
    refused("softmax cannot take this ndarray", fusejit.softmax, draw(4, 64))
    refused("x holds a type that fusejit does not know", norm, CuPyArray.of(x, "complex64"))
    refused("fp64", norm, CuPyArray.of(x, "float64"))
    refused("out overlaps x", norm, x[:3], out=x[1:])
    refused("x cannot be this list", norm, [1.0], error=TypeError)
    refused("eps cannot be this .*CuPyArray", norm, x, weight, weight[:1], error=TypeError)
    tables = [CuPyArray.of(draw(1, 1, 4, 32), device=1)] * 2
    rope = fusejit.rms_norm_split_rope
    refused("cupy has no arrays of float8_e4m3fn", rope, x[None], *tables, out_dtype="fp8_e4m3")


@without_torch
def reach_every_kernel():
    """With compiling off, a call fails only after all that the arrays have a part in."""
    mock_arrays.install()
    fusejit.configure(compile="off")
    empty = CuPyArray.empty
    for name, inputs, dtypes in json.loads(sys.argv[1]):
        made = []
        cupy.empty = lambda *given, made=made: made.append(str(given[1])) or empty(*given)
        given = [empty(*each) if isinstance(each, list) else each for each in inputs]
        refused(None, _native.ops[name], 0, tuple(given), error=fusejit.NotCachedError)
        assert made[: len(dtypes)] == dtypes, name

    q, mask = empty((2, 4, 1, 16), "float32"), empty((1,), "bool")
    for each in mask, mask.astype("float32"):
        refused(None, fusejit.decode_attention, q, q, q, each, error=fusejit.NotCachedError)
    u, a = empty((1, 2, 4), "float32"), empty((2, 4), "float32")
    refused(None, fusejit.selective_scan, u, u, a, a, a, error=fusejit.NotCachedError)


def test_every_op_takes_arrays_and_makes_its_outputs(tmp_path):
    from op_examples import OPS, valid_draws

    calls, named = [], _native.usual_dtype_name
    for name in OPS.keys() - {"linear_allreduce"}:  # A communicator loads its kernels at once.
        drawn = tuple(valid_draws(name)[0].values())
        inputs = [[it[1], named(it[0])] if isinstance(it, tuple) else it for it in drawn]
        outputs = _native.plan_outputs(name, drawn, True)
        calls.append([name, inputs, [named(each[0]) for each in outputs if each]])
    script = "import test_arrays; test_arrays.reach_every_kernel()"
    variables = {"LD_LIBRARY_PATH": stand_in_folder(), "FUSEJIT_CACHE_DIR": tmp_path}
    run_python("-c", script, json.dumps(calls), **variables)


@on_stand_in_driver
@without_torch
def test_fused_functions_give_what_the_library_would():
    mock_arrays.install()
    host = Host()
    for xp, kind in (cupy, CuPyArray), (mock_arrays.jnp, JaxArray), (mock_arrays.other, OtherArray):
        check_functions(xp, kind.of)

    logits, labels = draw(4, 8), numpy.array([1, -100, 7, 0])
    loss = fusejit.cross_entropy(CuPyArray.of(logits), CuPyArray.of(labels, "int64"))
    assert (type(loss), loss.dtype) == (CuPyArray, "float32")
    assert_close(loss, cross_entropy(logits, labels))

    @fusejit.fuse
    def store(cache, slots, rows, factor):
        cache[slots] = rows * factor

    cache, slots, rows = (
        CuPyArray.of(numpy.zeros((4, 8))),
        CuPyArray.of([3, 0], "int32"),
        draw(5, 8),
    )
    store(cache, slots, CuPyArray.of(rows)[3:0:-2], 2.0)
    assert_close(cache[[3, 0]], 2 * rows[[3, 1]])
    assert not cache[1:3].any()
    cache.flags.writeable = False
    refused("is written, but the array is read-only", store, cache, slots, cache[:2].copy(), 2.0)
    del host


def graphs(function, *arguments):
    return fusejit.fuse(function).plan(*arguments).graphs


def test_the_built_in_functions_have_the_graphs_that_torchs_tensors_get():
    import torch

    from fusejit._ops import lazy

    x, row, labels = draw(4, 8), draw(8), numpy.zeros(4, "int64")
    for name, arguments in {
        "layer_norm": (x, row, row, 1e-5, x),
        "rope": (x.astype("float16"), x[:, :2], x[:, :2], True),
        "softmax": (x,),
        "cross_entropy": (x, labels, -100, "mean", 0.1, 30.0, 1e-4),
        "quantize_fp8": (x, 4),
    }.items():
        tensors = [torch.tensor(it) if isinstance(it, numpy.ndarray) else it for it in arguments]
        fused = getattr(lazy, f"fused_{name}")
        assert fused.plan(*arguments).graphs == fused.plan(*tensors).graphs != []


def test_what_a_function_captures_is_watched_and_left_as_it_was():
    class Layer:
        def __init__(self):
            self.weight, self.options = draw(8), SimpleNamespace(act=numpy.tanh, power=2)

        def scaled(self, x):
            return numpy.multiply(x, self.weight * 2)

        def __call__(self, x):
            return self.options.act(self.scaled(x)) ** self.options.power

    layer, x = Layer(), draw(4, 8)
    fused, weight = fusejit.fuse(layer), layer.weight
    assert fused.plan(x).graphs == graphs(lambda x, w: numpy.tanh(x * (w * 2)) ** 2, x, weight)
    layer.options.act = numpy.exp
    assert fused.plan(x).graphs == graphs(lambda x, w: numpy.exp(x * (w * 2)) ** 2, x, weight)
    assert layer.weight is weight

    inner = fusejit.fuse(lambda x: numpy.exp(x) if isinstance(x, numpy.ndarray) else x)
    assert graphs(lambda x: fusejit.softmax(inner(x)), x) == graphs(
        lambda x: fusejit.softmax(x.__array_namespace__().exp(x)), x
    )
    assert graphs(lambda x: x * 2, x[:0]) == graphs(lambda x: x * 2, x) != []
    assert graphs(lambda x, eps: x * math.sqrt(eps), x, 4.0) == graphs(lambda x: x * 2.0, x)

    kept = weakref.ref(x)
    del x
    assert kept() is None


CALLS = []


def counts(x):
    CALLS.append(1)
    return x


def imports(x):
    import numpy

    return numpy.exp(x)


class Holder:
    weight = draw(8)

    def __call__(self, x):
        return x * float(self.weight[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: numpy.sort(x), r"sort at .*test_arrays.py:\d+: it is not among"),
        (lambda x: x.cumsum(-1), "cumsum at .* it is not among"),
        (lambda x: numpy.add.reduce(x), "add.reduce at"),
        (lambda x: numpy.add(x, 1, x), "add at .* does not take these arguments"),
        (lambda x: x.sum(axis=-1, where=x > 0), "sum at .* does not take these arguments"),
        (lambda x: x.sum(axis=()), "axis is empty"),
        (lambda x: x.max(axis=0), "max at .* not within a row"),
        (lambda x: x @ x.T, "matmul at"),
        (lambda x: x if x.max(-1) > 0 else -x, "not known while tracing; choose with where"),
        (lambda x: x.astype(float), "fp64"),
        (lambda x: x * numpy.random.rand(), "no random numbers"),
        (lambda x: x + numpy.arange(8), "pass it as an argument"),
        (lambda x: x.__iadd__(1), "changes an argument in place"),
        (lambda x: x - x.mean(), "a sum over all rows"),
        (lambda x: fusejit.rms_norm(x), "a kernel of its own"),
        (counts, "changes something that it captured"),
        (imports, r"take it from x.__array_namespace__\(\)"),
        (Holder(), "reaches an array in a way that cannot be traced"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    refused(message, graphs, function, draw(4, 8), error=fusejit.FusionError)
    assert CALLS == []


def test_arrays_of_two_kinds_are_refused_and_the_cpus_run_the_function():
    import torch

    x, tensor, add = OtherArray.of(draw(4, 8)), torch.ones(8), fusejit.fuse(lambda x, y: x + y)
    refused("weight is from torch", fusejit.rms_norm, x, tensor)
    refused("x is from torch", fusejit.rms_norm, tensor, x)
    refused("one array is from other and another from torch", add, tensor, x)
    refused("one array is from other and another from numpy", add, x, draw(8))
    assert_close(add(draw(8), draw(8)), 2 * draw(8))

    on_cpu = OtherArray.of(x, device=None)  # As in JAX, it has the type of those on a GPU.
    refused("an array is not on an NVIDIA GPU", add, x, on_cpu)
    assert_close(add(on_cpu, on_cpu), 2 * draw(4, 8))
