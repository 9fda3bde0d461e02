"""Ops and fused functions on real arrays of CuPy's and JAX's."""

import os
from importlib.util import find_spec

import numpy
import pytest

import fusejit
from array_functions import assert_close, check_functions, cross_entropy, draw, host
from fusejit import _native
from mock_arrays import without_torch
from processes import in_new_process

pytestmark = pytest.mark.gpu

LATE_COPY = """
__global__ void late_copy(float* out, const float* x) {
  for (long long start = clock64(); clock64() - start < 400'000'000;) {}
  out[threadIdx.x] = x[threadIdx.x];
}"""


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")


def rms_norm(x, weight=1):
    return x / numpy.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def softmax(x):
    return numpy.exp(x) / numpy.exp(x).sum(-1, keepdims=True)


def check_ops(to_device):
    x, weight, matrix, labels = draw(4, 64), draw(64), draw(16, 64), numpy.int32([1, -100, 7, 0])
    q, k, mask = draw(1, 2, 1, 16), draw(1, 2, 9, 16), numpy.arange(9) != 3
    attended = softmax(numpy.where(mask, q @ k.swapaxes(-1, -2) / 4, -numpy.inf)) @ k
    many = draw(32, 64)  # Over 16 rows go to cuBLASLt, with a workspace.
    for op, arguments, wanted in [
        (fusejit.rms_norm, (x, weight), rms_norm(x, weight)),
        (fusejit.linear, (x, matrix), x @ matrix.T),
        (fusejit.linear, (many, matrix), many @ matrix.T),
        (fusejit.decode_attention, (q, k, k, mask), attended),
        (fusejit.softmax, (x,), softmax(x)),
        (fusejit.cross_entropy, (x, labels), cross_entropy(x, labels)),
    ]:
        given = [*map(to_device, arguments)]
        got = op(*given)
        assert (type(got), got.dtype) == (type(given[0]), "float32")
        assert_close(got, wanted, 1e-4)
        for each, before in zip(given, arguments, strict=True):
            assert (host(each) == before).all()


@needs("cupy")
@in_new_process
@without_torch
def test_cupy_needs_no_torch():
    import cupy

    check_ops(cupy.asarray)
    check_functions(cupy, cupy.asarray)


@needs("jax")
@in_new_process
@without_torch
def test_jax_needs_no_torch_and_its_arrays_are_never_written():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    check_ops(jnp.asarray)
    check_functions(jnp, jnp.asarray)

    def gated(x):
        return jax.nn.gelu(x) * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) + jax.nn.softmax(
            x
        )

    x, fused = jnp.asarray(draw(4, 64)), fusejit.fuse(gated)
    assert_close(fused(x), gated(x), 1e-4)
    assert_close(jax.jit(fused)(x), gated(x), 1e-4)
    jitted = jax.jit(gated)
    assert_close(fusejit.fuse(jitted)(x), gated(x), 1e-4)
    assert_close(fusejit.fuse(lambda x: jitted(x) + 1)(x), gated(x) + 1, 1e-4)
    for op in fusejit.rms_norm, fusejit.softmax:
        with pytest.raises((TypeError, fusejit.InvalidArgumentError), match=r"outside jax\.jit"):
            jax.jit(op)(x)
    with pytest.raises(fusejit.InvalidArgumentError, match="JAX's arrays are read-only"):
        fusejit.rms_norm(x, out=x)

    narrow = fusejit.rms_norm(x.astype(jnp.bfloat16))
    assert narrow.dtype == jnp.bfloat16
    assert_close(narrow.astype(jnp.float32), rms_norm(host(x)), 2e-2)

    @jax.jit
    def slowly(x):
        big = jnp.tile(x, (1024, 64))
        for _ in range(32):
            big = jnp.tanh(big @ big / 64)
        return x + big[:4, :64]

    for value in x, x + 1:  # The second time it has been compiled, and so is still running.
        late = slowly(value)
        assert_close(fusejit.rms_norm(late) + 1, rms_norm(host(late)) + 1)


@pytest.mark.parametrize("name", sorted(_native.ops))
def test_every_op_gives_cupy_what_it_gives_torch(name):
    cupy = pytest.importorskip("cupy")
    import torch

    from op_examples import arguments_of

    def arguments():
        torch.manual_seed(0)
        return arguments_of(name, -1, lambda *shape: torch.randn(shape, device="cuda"))

    tensors = arguments()
    arrays = [cupy.from_dlpack(it) if torch.is_tensor(it) else it for it in arguments()]
    wanted, got = fusejit._ops.run(name, *tensors), fusejit._ops.run(name, *arrays)
    wanted, got = (it if isinstance(it, tuple) else (it,) for it in (wanted, got))
    inputs, outputs = _native.describe_op(name)[:2]
    all_three = zip((*inputs, *outputs), (*arrays, *got), (*tensors, *wanted), strict=True)
    for key, array, tensor in all_three:
        if torch.is_tensor(tensor) and key != "checkpoints":  # Not all of those are written.
            assert isinstance(array, cupy.ndarray)
            torch.testing.assert_close(torch.from_dlpack(array), tensor, equal_nan=True)


@pytest.mark.parametrize("per_thread", [False, True])
def test_a_call_follows_a_slow_producer_on_cupys_stream(per_thread):
    cupy = pytest.importorskip("cupy")
    late_copy, doubled = fusejit.Kernel(LATE_COPY, "late_copy"), fusejit.fuse(lambda x: x * 2)
    source, x = cupy.asarray(draw(4, 64)), cupy.ones((4, 64), "float32")
    stream = cupy.cuda.Stream.ptds if per_thread else cupy.cuda.Stream(non_blocking=True)
    late_copy.preload()
    cupy.cuda.Device().synchronize()
    with stream:
        doubled(fusejit.rms_norm(x)) + 1  # It loads the kernels, and fills the stream's pool.
        late_copy.launch(x, source, grid=1, block=256)
        y = doubled(fusejit.rms_norm(x)) + 1
        assert not stream.done
        assert_close(y, 2 * rms_norm(draw(4, 64)) + 1)


def test_a_graph_keeps_the_arrays_that_its_calls_made():
    cupy = pytest.importorskip("cupy")
    x, doubled = cupy.ones((4, 64), "float32"), fusejit.fuse(lambda x: x * 2)
    source = cupy.asarray(draw(4, 64))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        doubled(fusejit.rms_norm(x))
        stream.begin_capture()
        y = doubled(fusejit.rms_norm(x))
        graph = stream.end_capture()
        others = [cupy.zeros_like(x) for _ in range(4)]
        x[...] = source
        graph.launch(stream)
        assert_close(y, 2 * rms_norm(draw(4, 64)))
        assert not any(host(each).any() for each in others)


def test_cupys_views_are_read_and_written_where_they_lie():
    cupy = pytest.importorskip("cupy")
    whole, doubled = draw(6, 130), fusejit.fuse(lambda x: x * 2)
    for key in numpy.s_[1:, 1:65], numpy.s_[::2, 2::2], numpy.s_[::-1, 64:0:-1]:
        base, wanted = cupy.asarray(whole), whole.copy()
        view, wanted[key] = base[key], rms_norm(whole[key])
        assert_close(doubled(view), 2 * whole[key])
        assert fusejit.rms_norm(view, out=view) is view
        assert_close(base, wanted)


def test_cupys_bfloat16():
    cupy, ml_dtypes = pytest.importorskip("cupy", "14"), pytest.importorskip("ml_dtypes")
    x = draw(4, 64).astype(ml_dtypes.bfloat16)
    for op, plain in (fusejit.rms_norm, rms_norm), (fusejit.softmax, softmax):
        y = op(cupy.asarray(x))
        assert y.dtype == ml_dtypes.bfloat16
        assert_close(y.get().astype("float32"), plain(x.astype("float32")), 1e-2)
