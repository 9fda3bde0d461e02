"""Streams, graphs, threads and forks, and users' kernels, on a real GPU."""

import gc
import importlib.util
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusejit
from numerics import assert_rounded_once, exact_rms_norm
from processes import in_forked_child, in_new_process
from sources import SCALE, SLOW

pytestmark = pytest.mark.gpu


def random(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def scale(dtype, width):
    return fusejit.Kernel(SCALE, "scale<T, N>").specialize(T=dtype, N=width)


def check_a_launch():
    x = random(4, 64)
    assert_rounded_once(fusejit.rms_norm(x), exact_rms_norm(x))


def check_side_stream(double):
    """The input is written late, on a stream that the default one does not wait for."""
    source = random(8, 64)
    x, expected = torch.zeros_like(source), double(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = double(x.copy_(source))
        torch.cuda.current_stream().synchronize()
    assert torch.equal(y, expected)


def doubled(x):
    out = torch.empty_like(x)
    scale(x.dtype, x.shape[1]).launch(out, x, 2, grid=len(x), block=64)
    return out


@in_new_process
def test_eager_calls_without_gradients_never_register_the_operators():
    weight = torch.nn.Parameter(random(64))
    with torch.no_grad():
        fusejit.rms_norm(random(4, 64), weight, out=fusejit.rms_norm(random(4, 64), weight))
    assert (fusejit.counters().compiles, fusejit.counters().memory_hits) == (1, 1)
    assert not hasattr(torch.ops.fusejit, "rms_norm")


@in_new_process
def test_a_torch_without_the_exchange_api():
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        del torch.Tensor.__dlpack_c_exchange_api__
    files = [__file__.replace("python/test_gpu", "rows/test_rms_norm"), __file__]
    chosen = "cuda or callers_stream or devices or current or capture or test_a_kernel"
    assert pytest.main([*files, "-q", "-p", "no:cacheprovider", "-k", chosen]) == 0


def test_a_cuda_failure_is_not_hidden(empty_cache):
    with fusejit.configure(compile="off"):
        for requires_grad in False, True:
            with pytest.raises(fusejit.NotCachedError):
                fusejit.rms_norm(random(4, 64, requires_grad=requires_grad))
    with pytest.raises(fusejit.InvalidArgumentError, match="x is fp64"):
        fusejit.rms_norm(random(4, 64, dtype=torch.float64))


def test_a_recorded_training_step_runs_from_a_bundle(empty_cache, tmp_path):
    def step(rows):
        weight = random(96, requires_grad=True)
        fusejit.rms_norm(random(rows, 96), weight).sum().backward()
        doubled(random(rows, 96))

    with fusejit.record(tmp_path / "used.json"):
        step(4)
    fusejit.pack(tmp_path / "used.json", tmp_path / "used.fjb")
    with fusejit.configure(compile="off", cache_size=0, bundles=[tmp_path / "used.fjb"]):
        fusejit.preload(tmp_path / "used.fjb")
        before = fusejit.counters()
        step(1001)
        before.memory_hits += 4
        assert fusejit.counters() == before


def test_a_launch_is_a_new_threads_first_cuda_call(empty_cache):
    x, out, twice = random(4, 64), random(4, 64), random(4, 64)
    for launch in [
        lambda: fusejit.rms_norm(x, out=out),
        lambda: scale(x.dtype, 64).launch(twice, x, 2, grid=4, block=64),
    ]:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(launch).result()
    assert_rounded_once(out, exact_rms_norm(x))
    assert torch.equal(twice, 2 * x)


@in_new_process
def test_forks():
    manifest = fusejit.Manifest().add_op("rms_norm", hidden=64, dtype="fp32", weight=False)
    fusejit.warm(manifest, archs="sm_80,sm_90")
    assert in_forked_child(check_a_launch) == ""

    compiling = threading.Thread(target=fusejit.Kernel(SLOW, "slow").compile, args=["sm_90"])
    compiling.start()
    time.sleep(0.1)
    assert in_forked_child(lambda: doubled(random(4, 64)).cpu()) == ""
    compiling.join()

    x = random(4, 64)
    fusejit.rms_norm(x, out=x)
    assert "fork" in in_forked_child(lambda: fusejit.rms_norm(x, out=x))
    check_a_launch()


def test_a_first_call_inside_a_capture(tmp_path):
    def step():
        y = fusejit.rms_norm(x, weight, 0.125)
        return doubled(y.detach()), *torch.autograd.grad(y, [x, weight], dy)

    x, weight = random(8, 200, requires_grad=True), random(200, requires_grad=True)
    dy, graph, compiles = random(8, 200), torch.cuda.CUDAGraph(), fusejit.counters().compiles
    with fusejit.configure(cache_dir=tmp_path / "cache"), torch.cuda.graph(graph):
        captured = step()
    assert fusejit.counters().compiles == compiles + 4
    gc.collect()
    shutil.rmtree(tmp_path / "cache")
    for _ in range(2):
        x.data.normal_()
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


def test_compiled_with_cuda_graphs():
    fast = torch.compile(lambda x: fusejit.rms_norm(x + 1), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = random(8, 64)
        assert torch.equal(fast(x), fusejit.rms_norm(x + 1))


@pytest.mark.parametrize("function", [fusejit.rms_norm, doubled])
def test_the_callers_stream(function):
    check_side_stream(function)


def test_mixed_devices_and_overlapping_outputs():
    x, buffer = random(4, 64), random(5, 64)
    before = buffer.clone()
    for arguments, out, message in [
        ((x, torch.ones(64)), None, "weight is on cpu, but x is on cuda"),
        ((x.cpu(), x[0]), None, "weight is on cuda:0, but x is on cpu"),
        ((x,), x.cpu(), "out is on cpu"),
        ((buffer[:4],), buffer[1:], "out .*overlap.* x"),
        ((x, buffer[2]), buffer[1:], "out .*overlap.* weight"),
        ((x,), buffer[0].expand(4, 64), "elements overlap"),
    ]:
        with pytest.raises(fusejit.InvalidArgumentError, match=message):
            fusejit.rms_norm(*arguments, out=out)
    assert torch.equal(buffer, before)


def test_another_context_is_current():
    """With one GPU, a second context stands for a device that is not the tensors'."""
    import ctypes

    cuda, other, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    x, out, stream = random(4, 64), random(4, 64), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert cuda.cuCtxCreate_v2(ctypes.byref(other), 0, 0) == 0
        fusejit.rms_norm(x, out=out)
        cuda.cuCtxGetCurrent(ctypes.byref(current))
        assert cuda.cuCtxDestroy_v2(other) == 0
    stream.synchronize()
    assert current.value == other.value
    assert_rounded_once(out, exact_rms_norm(x))


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    x = random(4, 64).to("cuda:1")
    assert_rounded_once(fusejit.rms_norm(x), exact_rms_norm(x))
    assert torch.equal(doubled(x), 2 * x)
    assert torch.cuda.current_device() == 0
    with pytest.raises(fusejit.InvalidArgumentError, match="device"):
        fusejit.rms_norm(x, random(64))


def test_a_kernel_on_tensors():
    x = random(8, 100, dtype=torch.bfloat16)
    assert torch.equal(doubled(x), 2 * x)
    kernel, weight = scale(torch.float32, 100), random(8, 100, requires_grad=True)
    for tensor, message in [
        (x, "holds bf16, not fp32"),
        (weight, "needs a gradient"),
        (random(100, 8).t(), "not contiguous"),
    ]:
        with pytest.raises(fusejit.InvalidArgumentError, match=message):
            kernel.launch(random(8, 100), tensor, 2, grid=8, block=64)
    with torch.no_grad():
        assert torch.equal(doubled(weight), 2 * weight)


def test_addresses_go_to_torchs_stream():
    def double(x):
        out = torch.empty_like(x)
        scale(x.dtype, 64).launch(out.data_ptr(), x.data_ptr(), 2, grid=len(x), block=64)
        return out

    check_side_stream(double)


def test_a_custom_op_carries_a_kernel_through_compile():
    operator = torch.library.custom_op(
        "tests::doubled", doubled, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(lambda x: torch.empty_like(x))
    x = random(8, 64)
    assert torch.equal(torch.compile(lambda x: operator(x) + 1, fullgraph=True)(x), 2 * x + 1)


def test_cupy_arrays_and_streams():
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros((8, 64), cupy.float16)
    out, kernel = cupy.zeros_like(x), scale(x.dtype, 64)
    kernel.preload()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel.launch(out, x, 2, grid=8, block=64)
        graph = stream.end_capture()
        x += 3
        graph.launch(stream)
        assert (out == 6).all()

    tensor = torch.zeros(8, 64, device="cuda", dtype=torch.float16)
    kernel.launch(tensor, out, 0.5, grid=8, block=64)
    assert (tensor == 3).all()


LATE_COPY = """
__global__ void late_copy(float* out, const float* x) {
  for (long long start = clock64(); clock64() - start < 200'000'000;) {}
  out[threadIdx.x] = x[threadIdx.x];
}"""


def test_cupy_waits_for_a_launch_on_torchs_stream():
    cupy = pytest.importorskip("cupy")
    kernel, x, out = fusejit.Kernel(LATE_COPY, "late_copy"), random(64), cupy.zeros(64, "f4")
    kernel.preload()
    assert out.sum() == 0
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        kernel.launch(out, x, grid=1, block=64)
        assert out.tolist() == x.tolist()


@pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="JAX is not installed")
@in_new_process
def test_jax_arrays_are_read_in_order_and_never_written():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    kernel, out = fusejit.Kernel(LATE_COPY, "late_copy"), torch.zeros(64, device="cuda")
    overwrite = jax.jit(lambda x: x - 5, donate_argnums=0)
    for value in 1, 2:
        x = jnp.full(64, value, jnp.float32)
        kernel.launch(out, x, grid=1, block=64, device=x.device)
        overwrite(x).block_until_ready()
        assert jnp.from_dlpack(out).tolist() == [value] * 64
    with pytest.raises(fusejit.InvalidArgumentError, match="JAX's arrays are read-only"):
        kernel.launch(jnp.zeros(64), out, grid=1, block=64)

    x, out = jnp.ones((1, 64), jnp.bfloat16), out.bfloat16()
    for dtype in jnp.bfloat16, x.dtype, x.dtype.type:
        scale(dtype, 64).launch(out.zero_(), x, 3, grid=1, block=64)
        assert out.tolist() == [3] * 64


def test_a_plain_torch_stream_takes_a_launch():
    kernel, x, out = fusejit.Kernel(LATE_COPY, "late_copy"), random(64), random(64)
    kernel.preload()
    stream = torch.Stream(device="cuda")
    torch.cuda.synchronize()
    kernel.launch(out, x, grid=1, block=64, stream=stream)
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(out, x)
    with pytest.raises(fusejit.InvalidArgumentError, match="must be a CUDA stream"):
        kernel.launch(out, x, grid=1, block=64, stream=torch.Stream(device="cpu"))
