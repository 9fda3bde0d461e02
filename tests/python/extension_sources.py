"""Extensions that several tests build."""

from fusejit.cpp_extension import load, load_inline

# A binding, a header and a kernel, with a template that is instantiated across files.
NORM_FILES = {
    "include/norm/launch.h": r"""
#pragma once
#include <cuda_runtime.h>

#include "../shape.h"

template <typename Out>
void launch_norm(const void* x, const void* weight, void* out, Shape shape, cudaStream_t stream);
""",
    "include/shape.h": r"""
#ifndef SHAPE_H
#define SHAPE_H
#include <cstdint>
struct Shape { int rows, width; int64_t pitch; float eps; };
constexpr int kThreads = 128;
#endif
""",
    "binding.cpp": r"""
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>
#include <torch/python.h>

#include <norm/launch.h>

at::Tensor forward(at::Tensor& x, const at::Tensor& weight, double eps, bool fp8) {
  TORCH_CHECK(x.scalar_type() == at::ScalarType::BFloat16, "x must be bfloat16, not ", x.dtype());
  if (x.stride(-1) != 1) x = x.contiguous();
  at::Tensor out =
      torch::empty(x.sizes(), x.options().dtype(fp8 ? torch::kFloat8_e4m3fn : torch::kBFloat16));
  c10::optional<at::cuda::CUDAGuard> guard;
  if (x.is_cuda()) guard.emplace((char)x.get_device());
  const Shape shape{int(x.size(0)), int(x.size(1)), x.stride(0), float(eps)};
  auto launch = fp8 ? launch_norm<at::Float8_e4m3fn> : launch_norm<at::BFloat16>;
  launch(x.data_ptr(), weight.data_ptr(), out.data_ptr(), shape, at::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", &forward, "RMSNorm", py::arg("x"), py::arg("weight"), py::arg("eps") = 1e-5,
        py::arg("fp8") = false);
}
""",
    "kernels/norm.cu": r"""
#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <cub/cub.cuh>
#include <cuda_bf16.h>

#include "norm/launch.h"

namespace {
__device__ __forceinline__ float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

template <typename Out>
__global__ void __launch_bounds__(kThreads)
norm_kernel(const __nv_bfloat16* __restrict__ x, const __nv_bfloat16* weight, Out* out,
            Shape shape) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float scale;
  x += blockIdx.x * shape.pitch;
  float sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < shape.width; i += kThreads) sum += widen(x[i]) * widen(x[i]);
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) scale = rsqrtf(sum / shape.width + shape.eps);
  __syncthreads();
  for (int i = threadIdx.x; i < shape.width; i += kThreads)
    out[blockIdx.x * shape.width + i] = Out(widen(x[i]) * scale * widen(weight[i]));
}
}  // namespace

template <typename Out>
void launch_norm(const void* x, const void* weight, void* out, Shape shape, cudaStream_t stream) {
  norm_kernel<<<shape.rows, kThreads, 0, stream>>>(
      (const __nv_bfloat16*)x, (const __nv_bfloat16*)weight, (Out*)out, shape);
}

template void launch_norm<at::BFloat16>(const void*, const void*, void*, Shape, cudaStream_t);
template void launch_norm<at::Float8_e4m3fn>(const void*, const void*, void*, Shape, cudaStream_t);
""",
}

THRUST_SORT = r"""
#include <thrust/execution_policy.h>
#include <thrust/sort.h>
torch::Tensor run(torch::Tensor x) {
  auto y = x.clone();
  thrust::sort(thrust::device, y.data_ptr<float>(), y.data_ptr<float>() + y.numel());
  return y;
}
"""

DEVICE_SYMBOL = r"""
namespace { __constant__ float factors[2] = {1, 1}; }
static __device__ int calls;
template <int n> __global__ void scale(float* x) {
  x[threadIdx.x] *= factors[1];
  atomicAdd(&calls, n);
}
torch::Tensor run(torch::Tensor x) {
  const float three = 3;
  C10_CUDA_CHECK(cudaMemcpyToSymbol(factors, &three, 4, 4));
  TORCH_CHECK(cudaMemcpyToSymbol(factors, &three, 4, 8) == cudaErrorInvalidValue);
  TORCH_CHECK(cudaGetLastError() == cudaErrorInvalidValue);
  void* address = nullptr;
  size_t size = 0;
  C10_CUDA_CHECK(cudaGetSymbolAddress(&address, calls));
  C10_CUDA_CHECK(cudaGetSymbolSize(&size, calls));
  C10_CUDA_CHECK(cudaMemset(address, 0, size));
  C10_CUDA_CHECK(cudaFuncSetCacheConfig(scale<2>, cudaFuncCachePreferL1));
  C10_CUDA_CHECK(cudaFuncSetSharedMemConfig(scale<2>, cudaSharedMemBankSizeFourByte));
  scale<2><<<1, x.numel()>>>(x.data_ptr<float>());
  int count = 0;
  C10_CUDA_CHECK(cudaMemcpyFromSymbol(&count, calls, size));
  TORCH_CHECK(count == 2 * x.numel());
  return x;
}
"""

# With SORTS, it sorts its input before it sums it up.
CUB_SORT = r"""
#include <cub/cub.cuh>
torch::Tensor run(torch::Tensor x) {
  auto sorted = x.clone(), sums = torch::empty_like(x);
  auto scratch = torch::empty({1 << 24}, x.options().dtype(torch::kByte));
  size_t bytes = scratch.numel();
  void* room = scratch.data_ptr();
  int *from = x.data_ptr<int>(), *keys = sorted.data_ptr<int>(), n = x.numel();
#if SORTS
  C10_CUDA_CHECK(cub::DeviceRadixSort::SortKeys(room, bytes, from, keys, n));
#endif
  C10_CUDA_CHECK(cub::DeviceScan::InclusiveSum(room, bytes, keys, sums.data_ptr<int>(), n));
  return sums;
}
"""

# Each thread adds 3 to one of the middle elements, by each of torch's three functions.
ATOMIC_ADD = r"""
#include <ATen/cuda/Atomic.cuh>
template <class T> __global__ void add(T* x) {
  T* element = x + 1 + threadIdx.x % 5;
  gpuAtomicAdd(element, T(3));
  gpuAtomicAddNoReturn(element, T(3));
  atomicAdd(element, T(3));
}
torch::Tensor run(torch::Tensor x) {
  AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, x.scalar_type(), "run",
                             [&] { add<<<2, 50>>>(x.data_ptr<scalar_t>()); });
  return x;
}
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def load_norm(folder, **options):
    write_files(folder, NORM_FILES)
    sources = [str(folder / "binding.cpp"), str(folder / "kernels/norm.cu")]
    return load("norm", sources, extra_include_paths=[str(folder / "include")], **options)


def load_run(cuda, name="example", **options):
    """`cuda` defines `run`, from a tensor to a tensor."""
    declaration = "torch::Tensor run(torch::Tensor x);"
    return load_inline(name, declaration, cuda, functions=["run"], **options)
