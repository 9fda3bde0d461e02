"""Extensions that need torch's own headers: a few of them, or all."""

import ctypes
import importlib
import sys

import pytest
import torch

import fusejit
from fusejit.cpp_extension import load_inline
from processes import on_stand_in_runtime
from test_extension_launch import argument, last_kernel

STRICT = ["-Werror=invalid-pch"]
BINDINGS = r"""
struct Counter { int n; };
enum class Side { left, right };
torch::Tensor fresh(torch::Tensor like) {
  at::DimVector sizes(like.sizes());
  return torch::zeros(sizes, like.options().requires_grad(true));
}
TORCH_LIBRARY(beside_a_module, m) { m.def("fresh", fresh); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  py::class_<Counter>(m, "Counter").def(py::init<int>()).def_readonly("n", &Counter::n);
  py::enum_<Side>(m, "Side").value("RIGHT", Side::right);
  m.def("step", [](Counter& c, Side s) { c.n += s == Side::right; },
        py::call_guard<py::gil_scoped_release>());
  m.def("fresh", fresh).def("fail", [] { TORCH_CHECK_INDEX(false, "too far"); });
}"""


def test_classes_and_operators_are_pybind11s_and_torchs_own():
    module = load_inline("bindings", BINDINGS, extra_cflags=STRICT, routes="nvrtc")
    assert (
        "with torch's headers, and not ours: main.cpp uses TORCH_LIBRARY"
        in module.__fusejit_reason__
    )
    counter = module.Counter(4)
    module.step(counter, module.Side.RIGHT)
    assert counter.n == 5
    # at::zeros, which would be found if torch's own were left out, asks for no gradients.
    assert module.fresh(torch.ones(2)).requires_grad
    assert torch.ops.beside_a_module.fresh(torch.ones(3)).shape == (3,)
    with pytest.raises(IndexError, match="too far"):
        module.fail()
    # Under another key it is the same library, which must not register its operators again.
    assert load_inline("bindings", BINDINGS, extra_cflags=STRICT, routes="nvrtc,nvcc") is module


def test_a_library_that_is_no_module_gives_its_path():
    cpp = r"""
        #include <torch/csrc/stable/library.h>
        #include <torch/csrc/stable/tensor.h>
        int64_t count(const torch::stable::Tensor& x) { return x.numel(); }
        extern "C" int seven() { return 7; }
        STABLE_TORCH_LIBRARY(kept_stable, m) { m.def("count(Tensor x) -> int"); }
        STABLE_TORCH_LIBRARY_IMPL(kept_stable, CPU, m) { m.impl("count", TORCH_BOX(&count)); }"""
    options = {"is_python_module": False, "no_implicit_headers": True, "routes": "nvrtc"}
    path = load_inline("stable", cpp, **options)
    assert torch.ops.kept_stable.count(torch.ones(5)) == 5
    assert ctypes.CDLL(path).seven() == 7
    assert path in torch.ops.loaded_libraries
    torch.ops.load_library(path)


def test_a_module_is_imported_by_its_name_unless_that_is_taken():
    for number in 1, 2:
        module = load_inline("by_name", f"int f() {{ return {number}; }}", functions="f")
        assert importlib.import_module("by_name") is module
        assert (module.__name__, module.f(), hasattr(module, "__file__")) == (
            "by_name",
            number,
            False,
        )
    assert load_inline("ctypes", "int f() { return 3; }", functions="f").f() == 3
    assert sys.modules["ctypes"] is ctypes


def test_what_the_few_headers_lack_gets_them_all():
    cpp = "int f() { return torch::nn::Linear(2, 3)->weight.numel(); }"
    module = load_inline("layers", cpp, functions="f")
    assert (module.f(), module.__fusejit_route__) == (6, "hybrid")
    assert "not nvrtc: " in module.__fusejit_reason__
    assert "nn" in module.__fusejit_reason__
    with pytest.raises(fusejit.CompileError, match=r"not nvrtc: .*\bnn\b"):
        load_inline("layers", cpp, functions="f", routes="nvrtc")


def test_a_module_that_fails_to_start_is_not_loaded_twice():
    cpp = r"""
        #include <Python.h>
        #include <cstdlib>
        extern "C" PyObject* PyInit_failing() {
          if (std::getenv("FAILING_STARTED")) std::abort();
          setenv("FAILING_STARTED", "1", 1);
          return PyErr_Format(PyExc_ValueError, "not today");
        }"""
    with pytest.raises(ValueError, match="not today"):
        load_inline("failing", cpp, no_implicit_headers=True)


DEVICE_CODE = r"""
#include <ATen/AccumulateType.h>
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/DeviceUtils.cuh>
#include <ATen/cuda/detail/IndexUtils.cuh>
#include <ATen/cuda/detail/KernelUtils.h>

struct Model : torch::CustomClassHolder { at::Tensor weights; float gain; };
__global__ void tune(Model model, float* out) { *out = model.gain; }
void start(const Model& model) { tune<<<1, 1>>>(model, nullptr); }

template <class T> C10_LAUNCH_BOUNDS_1(64) __global__ void sum(
    at::PackedTensorAccessor32<T, 1, at::RestrictPtrTraits> x,
    at::cuda::detail::TensorInfo<T, int> info) {
  at::acc_type<T, true> total = std::numeric_limits<T>::lowest();
  CUDA_KERNEL_LOOP(i, x.size(0)) total += WARP_SHFL_XOR(float(x[i]), 1);
  CUDA_KERNEL_ASSERT(info.dims == 1);
  gpuAtomicMax(info.data, T(total));
}
__global__ void turn(c10::complex<float> z, float* out) { *out = std::abs(std::exp(z) * z); }

extern "C" int run(int which) {
  const at::Tensor x = at::ones({3}, at::kHalf);
  if (which == 0) {
    sum<<<1, 32>>>(x.packed_accessor32<at::Half, 1, at::RestrictPtrTraits>(),
                   at::cuda::detail::getTensorInfo<at::Half, int>(x));
  } else {
    turn<<<1, 1>>>({2, 3}, nullptr);
  }
  return cudaGetLastError();
}"""


@on_stand_in_runtime
def test_kernels_use_torchs_own_device_code():
    cuda = "#include <ATen/ATen.h>\n" + DEVICE_CODE
    options = {"is_python_module": False, "no_implicit_headers": True, "routes": "nvrtc"}
    library = ctypes.PyDLL(load_inline("device_code", "", cuda, **options))
    assert library.run(0) == 0
    assert last_kernel().startswith("void sum<c10::Half>(")
    assert argument(0, "Pii")[1:] == (3, 1)
    assert library.run(1) == 0
    assert argument(0, "ff") == (2, 3)
