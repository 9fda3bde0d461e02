"""Extensions at work, by each of our routes."""

import pytest
import torch

from extension_sources import (
    ATOMIC_ADD,
    CUB_SORT,
    DEVICE_SYMBOL,
    THRUST_SORT,
    load_norm,
    load_run,
    write_files,
)
from fusejit.cpp_extension import load, load_inline

pytestmark = pytest.mark.gpu
each_route = pytest.mark.parametrize("route", ["nvrtc", "nvcc"])


@pytest.fixture(autouse=True)
def _for_this_gpu(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")


@each_route
def test_several_files_on_a_side_stream_and_in_a_graph(route, tmp_path):
    module = load_norm(tmp_path, routes=route)
    x, weight = torch.randn(7, 1000).bfloat16().cuda(), torch.randn(1000).bfloat16().cuda()
    exact = torch.nn.functional.rms_norm(x.double(), [1000], weight.double(), 1e-5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = module.forward(x, weight)
    out.zero_()
    graph.replay()
    torch.testing.assert_close(out.double(), exact, rtol=2**-8, atol=1e-5)
    narrow = module.forward(x, weight, fp8=True)
    torch.testing.assert_close(narrow.double(), exact, rtol=2**-4, atol=2**-10)


@each_route
def test_dispatch_computes_in_each_type(route):
    module = load_run(
        r"""
        template <class T> __global__ void k(T* x, int64_t n) {
          if (threadIdx.x < n) x[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x];
        }
        torch::Tensor run(torch::Tensor x) {
          auto y = x.clone();
          AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "run",
                                     [&] { k<<<1, 256>>>(y.data_ptr<scalar_t>(), y.numel()); });
          return y;
        }""",
        routes=route,
    )
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64):
        x = (torch.randn(200, device="cuda") * 9).to(dtype)
        assert torch.equal(module.run(x), x * x)


@each_route
def test_the_runtime_knows_our_kernels(route):
    module = load_run(
        r"""
        __global__ void k(float* x) { extern __shared__ float s[]; s[15000] = 5; x[4] = s[15000]; }
        torch::Tensor run(torch::Tensor x) {
          int few = 0, many = 0, grid = 0, block = 0;
          cudaFuncAttributes attributes;
          k<<<1, 1, 60004>>>(x.data_ptr<float>());
          x[0] = cudaGetLastError() != cudaSuccess;
          cudaFuncSetAttribute(k, cudaFuncAttributeMaxDynamicSharedMemorySize, 60004);
          C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, k));
          x[1] = attributes.maxDynamicSharedSizeBytes;
          C10_CUDA_CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&few, k, 32, 60004));
          C10_CUDA_CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&many, k, 32, 0));
          x[2] = 0 < few && few < many;
          C10_CUDA_CHECK(cudaOccupancyMaxPotentialBlockSize(&grid, &block, k));
          x[3] = grid > 0 && block >= 256;
          k<<<1, 1, 60004>>>(x.data_ptr<float>());
          C10_CUDA_KERNEL_LAUNCH_CHECK();
          return x;
        }""",
        routes=route,
    )
    assert module.run(torch.zeros(5, device="cuda")).tolist() == [1, 60004, 1, 1, 5]


@each_route
def test_atomic_addition_loses_nothing_and_spares_its_neighbours(route):
    module = load_run(ATOMIC_ADD, routes=route)
    start, added = torch.tensor([-7, -1, 0, -100, 5, -2, 0]), torch.tensor([0, *[180] * 5, 0])
    integers = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)
    for dtype in (*integers, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert torch.equal(module.run(start.to(dtype).cuda()).cpu(), (start + added).to(dtype))


@each_route
def test_the_host_reads_and_writes_device_variables(route):
    x = torch.randn(100, device="cuda")
    assert torch.equal(load_run(DEVICE_SYMBOL, routes=route).run(x.clone()), x * 3)


def test_cubs_device_wide_algorithms():
    module = load_run(CUB_SORT.replace("SORTS", "1"), routes="nvrtc")
    for count in 100, 1_000_003:
        x = torch.randint(-999, 999, [count], dtype=torch.int32, device="cuda")
        assert torch.equal(module.run(x), x.sort().values.cumsum(0, dtype=torch.int32))


def test_sources_of_nvcc_and_of_nvrtc_share_a_library(tmp_path):
    head = "#include <torch/extension.h>\n#include <c10/cuda/CUDAException.h>\n"
    binding = """torch::Tensor sort(torch::Tensor), run(torch::Tensor);
        PYBIND11_MODULE(mixed, m) { m.def("sort", sort).def("scale", run); }"""
    files = {
        "sort.cu": head + THRUST_SORT.replace("run(", "sort("),
        "scale.cu": head + DEVICE_SYMBOL,
        "main.cpp": head + binding,
    }
    write_files(tmp_path, files)
    module, x = load("mixed", [tmp_path / name for name in files]), torch.randn(100, device="cuda")
    assert module.__fusejit_route__ == "nvcc"
    assert torch.equal(module.scale(module.sort(x)), x.sort().values * 3)


def test_from_blob_takes_the_gpus_memory_and_not_the_hosts():
    cpp = """torch::Tensor run(torch::Tensor x) {
      return torch::from_blob(x.data_ptr(), x.sizes(), torch::requires_grad().device(torch::kCUDA));
    }"""
    module, x = load_inline("blob", cpp, functions="run", routes="nvrtc"), torch.randn(2, 3).cuda()
    seen = module.run(x)
    assert (seen.data_ptr(), seen.device, seen.requires_grad) == (x.data_ptr(), x.device, True)
    assert torch.equal(seen, x)
    with pytest.raises(RuntimeError, match="a pointer to host memory"):
        module.run(torch.ones(3))


@each_route
def test_a_predicate_of_a_number_is_zero_or_one(route):
    module = load_run(
        r"""
        __global__ void k(double* x) {
          const double y = x[threadIdx.x];
          x[threadIdx.x] = isnan(y) + 2 * isinf(y) + 4 * isfinite(y) + 8 * signbit(y);
        }
        torch::Tensor run(torch::Tensor x) { k<<<1, 4>>>(x.data_ptr<double>()); return x; }""",
        routes=route,
    )
    x = torch.tensor([torch.nan, -torch.inf, -0.0, 3.0], dtype=torch.float64).cuda()
    assert module.run(x).tolist() == [1, 10, 12, 4]


def test_ptx_serves_a_newer_gpu(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5+PTX")
    cuda = """__global__ void k(float* x) { *x = __CUDA_ARCH__; }
        torch::Tensor run(torch::Tensor x) { k<<<1, 1>>>(x.data_ptr<float>()); return x; }"""
    assert load_run(cuda, routes="nvrtc").run(torch.zeros(1, device="cuda")).item() == 750
