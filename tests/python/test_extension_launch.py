"""What an extension's launches hand to the driver, on stand-ins for it and for the CUDA runtime."""

import ctypes
import os
import struct
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from extension_sources import load_norm, write_files
from fusejit import _native
from fusejit.cpp_extension import _builds, load, load_inline
from fusejit.cpp_extension._targets import Target
from processes import on_stand_in_runtime
from test_launch import driver, last_launch


def argument(index, layout):
    data = ctypes.string_at(driver().stand_in_argument(index), struct.calcsize(layout))
    return struct.unpack(layout, data)


def last_kernel():
    library = driver()
    library.stand_in_symbol.restype = ctypes.c_char_p
    symbol = library.stand_in_symbol().decode()
    return _native.demangle(symbol) if symbol.startswith("_Z") else symbol


def build(cuda, **options):
    """`cuda` defines `run`."""
    declaration = "int run(int which, torch::Tensor x);"
    return load_inline("launches", declaration, cuda, functions="run", routes="nvrtc", **options)


FORMS = r"""
#define LAUNCH(kernel, n) kernel<<<n, 1>>>(n)
#define KERNEL __global__ void

enum class Mode { a, b };
struct Twice { __host__ __device__ int operator()(int x) const { return 2 * x; } };
template <class T> struct Box { T value; };
__device__ int triple(int x) { return 3 * x; }
__device__ int sink;

__global__ void plain(int);
extern "C" __global__ void unmangled(int n) { sink = n; }
static KERNEL overloaded(int n) { sink = n; }
__global__ void overloaded(float* p, int n = 9) { *p = n; }
namespace outer::inner { template <int N, bool B = true> __global__ void nested(int) { sink = N; } }
template <class T> __global__ void special(T n) { sink = 1; }
template <> __global__ void special<char>(char n) { sink = 2; }
template <Mode mode, class F> __global__ void apply(int n, F f) { sink = f(n); }
template <int (*f)(int)> __global__ void through(int n) { sink = f(n); }
template <class... T> __global__ void packed(T... n) { sink = (n + ...); }
template <class T>
__global__ void boxed(const Box<T> box, const T* __restrict__) { sink = box.value; }
template <class T> __global__ void wide(T n) { static_assert(std::is_same_v<T, int64_t>); }
__global__ void plain(int n) { sink = n; }

int launching() { plain<<<99, 1>>>(0); return 15; }

int run(int n, torch::Tensor x) {
  using namespace outer;
  constexpr int size = 2 << 2;
  void (*table[])(int) = {plain, unmangled};
  switch (n) {
    case 1: plain<<<n, 1>>>(n); break;
    case 2: if (n > 0) unmangled << <n, 1 >> > (n); else plain<<<1, 1>>>(0); break;
    case 3: LAUNCH(overloaded, n); break;
    case 4: overloaded<<<dim3(n), 1>>>(x.data_ptr<float>()); break;
    case 5: inner::nested<size / 2><<<n, 2 >> 1>>>(n); break;
    case 6: special<<<n, 1>>>(n); break;
    case 7: special<char><<<n, 1>>>(n); break;
    case 8: apply<Mode::b><<<n, 1>>>(n, Twice()); break;
    case 9: through<triple><<<n, 1>>>(n); break;
    case 10: packed<<<n, 1>>>(n, 2.0f); break;
    case 11: boxed<<<n, 1>>>(Box<int>{n}, (int*)nullptr); break;
    case 12: table[1]<<<n, 1>>>(n); break;
    case 13: wide<<<n, 1>>>(x.numel() + 12); break;
    case 14: { void* arguments[] = {&n}; cudaLaunchKernel((void*)plain, n, 1, arguments); break; }
    case 15: unmangled<<<n, 1>>>(launching()); break;
    case 16: plain<<</* >>> */ n,
                     1>>>(16.9); break;  // A comment with k<<<1, 1>>>().
  }
  static_assert(__LINE__ == HERE && sizeof("<<<") == 4);
  return cudaGetLastError();
}
"""


@on_stand_in_runtime
def test_each_form_of_launch_reaches_its_own_kernel():
    line = FORMS.partition("HERE")[0].count("\n") + 1
    module = build(FORMS.replace("HERE", str(line)))
    kernels = [
        "plain(int)",
        "unmangled",
        "overloaded(int)",
        "overloaded(float*, int)",
        "void outer::inner::nested<4, true>(int)",
        "void special<int>(int)",
        "void special<char>(char)",
        "void apply<(Mode)1, Twice>(int, Twice)",
        "void through<&(triple(int))>(int)",
        "void packed<int, float>(int, float)",
        "void boxed<int>(Box<int>, int const*)",
        "unmangled",
        "void wide<long>(long)",
        "plain(int)",
        "unmangled",
        "plain(int)",
    ]
    x = torch.zeros(1)
    for n, kernel in enumerate(kernels, start=1):
        assert module.run(n, x) == 0
        assert last_kernel().endswith(kernel)
        assert f"stream 0 grid {n},1,1 block 1,1,1" in last_launch()
        if n == 4:
            assert argument(0, "P") + argument(1, "i") == (x.data_ptr(), 9)
        else:
            assert argument(0, "b") == (n,)


@on_stand_in_runtime
def test_errors_and_attributes_are_the_runtimes():
    module = build(r"""
        template <class T> __global__ void k(T* x) { extern __shared__ float s[]; *x = s[0]; }
        int run(int which, torch::Tensor x) {
          if (which == 2)
            cudaFuncSetAttribute(k<float>, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 16);
          k<<<1, which == 0 ? 2048 : 32, which == 0 ? 0 : 1 << 16>>>(x.data_ptr<float>());
          return cudaGetLastError();
        }""")
    assert [module.run(which, torch.zeros(1)) for which in range(3)] == [1, 1, 0]
    assert last_launch().endswith("shared 65536")


@on_stand_in_runtime
def test_dispatch_launches_the_instance_for_the_tensors_type():
    module = build(r"""
        template <class T>
        __global__ void k(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x, T y) {
          x[0][1] = max(x[1][0] * y, T(0));
        }
        int run(int which, torch::Tensor x) {
          AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "run", [&] {
            auto packed = x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>();
            k<scalar_t><<<1, 1>>>(packed, 1.5);
          });
          return cudaGetLastError();
        }""")
    kernels = set()
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        x = torch.zeros(2, 3, dtype=dtype).t()
        assert module.run(0, x) == 0
        assert argument(0, "P4i") == (x.data_ptr(), 3, 2, 1, 3)
        expected = bytes(torch.tensor([1.5], dtype=dtype).view(torch.uint8).tolist())
        assert argument(1, f"{dtype.itemsize}s") == (expected,)
        kernels.add(last_kernel())
    assert len(kernels) == 4
    with pytest.raises(NotImplementedError, match="\"run\" not implemented for 'Int'"):
        module.run(0, torch.zeros(2, 3, dtype=torch.int32))


@on_stand_in_runtime
def test_several_files_launch_on_torchs_current_stream():
    stream = driver().stand_in_new_stream(0)
    torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda device: stream
    with tempfile.TemporaryDirectory() as folder:
        module = load_norm(Path(folder))
    assert module.__fusejit_route__ == "nvrtc"

    x, weight = torch.ones(3, 80).bfloat16()[:, :64], torch.ones(64).bfloat16()
    out = module.forward(x, weight, fp8=True)
    assert (out.dtype, out.shape) == (torch.float8_e4m3fn, x.shape)
    assert f"stream {stream} grid 3,1,1 block 128,1,1" in last_launch()
    assert argument(2, "P") == (out.data_ptr(),)
    assert argument(3, "iiqf") == (3, 64, 80, pytest.approx(1e-5))
    with pytest.raises(RuntimeError, match="x must be bfloat16, not float"):
        module.forward(x.float(), weight)


@on_stand_in_runtime
def test_the_headers_need_not_have_nvrtcs_minor_version():
    toolkit = _builds.toolkit_of_nvrtc()
    _builds.toolkit_of_nvrtc = lambda: replace(toolkit, version=toolkit.version + 100)
    module = build(
        r"""
        #include <cuda/std/type_traits>
        __global__ void k(int n) { static_assert(cuda::std::is_signed_v<int>); }
        __global__ void version() { static_assert(__CUDACC_VER_MINOR__ == EXPECTED); }
        int run(int which, torch::Tensor x) {
          k<<<1, 1>>>(which);
          version<<<1, 1>>>();
          return cudaGetLastError();
        }""",
        extra_cuda_cflags=[f"-DEXPECTED={toolkit.version % 1000 // 10 + 10}"],
    )
    assert module.run(0, torch.ones(1)) == 0
    assert last_kernel() == "version()"


@on_stand_in_runtime
def test_each_device_gets_code_for_its_architecture():
    cuda = r"""
        __global__ void k() {}
        int run(int device, torch::Tensor) {
          cudaSetDevice(device);
          k<<<1, 1>>>();
          return cudaGetLastError();
        }"""
    x = torch.zeros(1)
    os.environ.pop("TORCH_CUDA_ARCH_LIST", None)
    module = build(cuda)
    for device in range(4):
        assert module.run(device, x) == 0
        assert last_launch().startswith(f"device {device} ")

    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0a"
    only_there = '__global__ void fence() { asm("wgmma.fence.sync.aligned;"); }'
    assert build(only_there + cuda.replace("k<<<", "fence<<<")).run(0, x) == 0

    os.environ["TORCH_CUDA_ARCH_LIST"] = "8.0"
    module = build(cuda)
    assert module.run(2, x) == 0
    with pytest.raises(RuntimeError, match="built for sm_80, and device 0 is sm_90"):
        module.run(0, x)


@on_stand_in_runtime
def test_a_tegras_cubin_is_offered_to_no_other_gpu():
    cuda = r"""
        __global__ void k() {}
        int run(int device, torch::Tensor) {
          cudaSetDevice(device);
          k<<<1, 1>>>();
          return cudaGetLastError();
        }"""
    os.environ["TORCH_CUDA_ARCH_LIST"] = "8.6;8.7"
    assert build(cuda).run(2, torch.zeros(1)) == 0
    os.environ["TORCH_CUDA_ARCH_LIST"] = "8.7"
    with pytest.raises(RuntimeError, match="built for sm_87, and device 2 is sm_86"):
        build(cuda).run(2, torch.zeros(1))


@pytest.mark.parametrize(
    ("target", "devices"),
    [
        ("sm_80", [80, 86, 89]),
        ("sm_87", [87]),
        ("sm_88", [88]),
        ("sm_100", [100, 103]),
        ("sm_100a", [100]),
        ("sm_100f", [100, 103]),
        ("sm_101", [101]),
        ("sm_120f", [120, 121]),
        ("compute_100a", [100]),
        ("compute_100f", [100, 103]),
        ("compute_101f", [101]),
        ("compute_103", [103, 110, 120, 121]),
    ],
)
def test_a_target_serves_only_the_gpus_that_can_run_it(target, devices):
    every = [75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 110, 120, 121]
    assert [n for n in every if Target.parse(target).runs_on(Target(str(n)))] == devices


@on_stand_in_runtime
def test_from_blob_checks_the_pointers_device():
    cpp = """torch::Tensor run(int64_t address, torch::Device device) {
      return torch::from_blob(reinterpret_cast<void*>(address), {1}, device);
    }"""
    module = load_inline("blob", cpp, functions="run", routes="nvrtc")
    with pytest.raises(ValueError, match="device cuda:0, and a pointer to memory on cuda:2"):
        module.run(3, torch.device("cuda:0"))
    with pytest.raises(RuntimeError, match="a pointer to host memory"):
        module.run(torch.ones(1).data_ptr(), torch.device("cuda"))


@on_stand_in_runtime
def test_kernels_of_one_name_in_two_files_stay_apart():
    unit = "static __global__ void k(int* p) { *p = %d; }\nvoid %s() { k<<<1, 1>>>(nullptr); }"
    binding = """#include <torch/extension.h>
        void one(); void two();
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("one", one).def("two", two); }"""
    files = {"a/k.cu": unit % (1, "one"), "b/k.cu": unit % (2, "two"), "main.cpp": binding}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        module = load("twins", [Path(folder, name) for name in files], routes="nvrtc")
    module.one()
    module.two()
    module.one()
    assert driver().stand_in_libraries() == 2
