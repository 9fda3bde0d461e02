"""Sources as people write them, split between the host's compiler and NVRTC."""

import ctypes
import os
import tempfile
from pathlib import Path

import pytest
import torch

import fusejit
from extension_sources import CUB_SORT, load_run, write_files
from fusejit.cpp_extension import load, load_inline
from fusejit.cpp_extension._library import Library
from fusejit.cpp_extension._tools import toolkit_of
from processes import on_stand_in_runtime
from test_extension_launch import argument, build, last_kernel
from test_extension_routes import IDENTITY
from test_launch import driver, last_launch


def holds(checks, before="", **options):
    """Builds a kernel and a host function that both make these checks."""
    cuda = f"{before}\n__global__ void k() {{\n{checks}\n}}\n"
    cuda += f"void f() {{\n{checks}\nk<<<1, 1>>>(); }}\n{IDENTITY}"
    assert load_run(cuda, routes="nvrtc", **options).__fusejit_reason__.startswith(
        "it is the fastest"
    )


def test_a_header_may_be_missing_only_if_no_condition_can_need_it(monkeypatch):
    path_of = Library.path_of
    monkeypatch.setattr(
        Library, "path_of", lambda self, name: None if name == "cudnn.h" else path_of(self, name)
    )
    holds("", "#include <cudnn.h>")
    with pytest.raises(fusejit.CompileError, match=r"cudnn\.h"):
        holds("", "#include <cudnn.h>\n#if CUDNN_MAJOR > 7\n#endif")


@pytest.mark.skipif(
    not Path(os.getenv("CUDA_HOME", "/usr/local/cuda"), "include/cublas_v2.h").exists(),
    reason="the toolkit has no cuBLAS",
)
def test_conditions_see_the_macros_of_installed_headers_from_their_include_on():
    holds(
        "static_assert(before == 0 && after == 1 && sizeof(QUOTED(CUDART_VERSION)) == 6);",
        r"""
        #define QUOTE(x) #x
        #define QUOTED(x) QUOTE(x)
        #ifdef CUBLAS_VER_MAJOR
        constexpr int before = 1;
        #else
        constexpr int before = 0;
        #endif
        #include <cublas_v2.h>
        #define IS_NEW (CUBLAS_VERSION > 110000 && INT_MAX > 1 << 20)
        #if IS_NEW && defined(TORCH_CHECK) && defined(__GNUC__) && !defined(USE_ROCM)
        constexpr int after = 1;
        #endif""",
    )


def test_ndebug_as_a_flag_takes_the_assertions_out_of_both_halves():
    holds("assert(undeclared);", "#include <cassert>", extra_cuda_cflags=["-DNDEBUG"])


def test_kernels_may_use_what_only_nvcc_takes_unasked():
    cuda = """struct Sizes { static constexpr int tile = 8; int rows; };
        __device__ int part(const Sizes& sizes) { constexpr int n = sizes.tile / 2; return n; }
        __global__ void k(Sizes sizes, int* out) {
          static_assert(__builtin_ctz(40) == 3 && __builtin_clzll(2) == 62);
          const auto [a, b] = std::array<int, 2>{__builtin_popcount(*out), 1};
          cudaGridDependencySynchronize();
          *out = std::divides<int>()(sizes.rows + a + b, part(sizes));
        }
        void f() { k<<<1, 1>>>(Sizes{1}, nullptr); }"""
    assert load_run(cuda + IDENTITY, routes="nvrtc").run


def test_a_source_that_looks_beside_itself_is_left_to_torch():
    with pytest.raises(fusejit.CompileError, match="may look for its own folder"):
        holds("", "const auto home = std::filesystem::path(__FILE__).parent_path();")


def test_another_source_may_not_hand_a_kernel_to_what_needs_nvccs():
    cpp = "#include <cuda_runtime.h>\nvoid name(void* k) { cudaFuncGetName(nullptr, k); }"
    with pytest.raises(fusejit.CompileError, match="cudaFuncGetName needs kernels that nvcc built"):
        load_inline("named", cpp, "__global__ void k() {}", routes="nvrtc")


def test_the_compiler_accepts_the_precompiled_headers():
    holds("", extra_cflags=["-Werror=invalid-pch"])


def test_a_macro_is_expanded_once():
    holds("static_assert(n == 2);", "constexpr int n = 1;\n#define n (n + 1)\n#include <cfloat>")


def test_gencode_may_name_an_older_architecture_for_the_source():
    checks = "#ifdef __CUDA_ARCH__\nstatic_assert(__CUDA_ARCH__ == 800);\n#endif"
    holds(checks, extra_cuda_cflags=["-gencode=arch=compute_80,code=sm_90"])
    with pytest.raises(fusejit.CompileError, match="asks for code that its source cannot give"):
        holds("", extra_cuda_cflags=["-gencode=arch=compute_90,code=sm_80"])


@on_stand_in_runtime
def test_macros_and_classes_may_mix_host_and_device_code():
    module = build(r"""
        #include <cuda_profiler_api.h>
        #define KERNEL(name, ...) __global__ void name##_kernel(Span s) { __VA_ARGS__; }
        namespace geometry {
        #include <cstdint>
        struct Span {
          explicit Span(const torch::Tensor& x) : data(x.data_ptr<float>()), n(x.numel()) {}
          std::vector<float> copy() const { return {data, data + n}; }
          __device__ float& operator[](int i) const { return data[i]; }
          float* data;
          int n;
        };
        struct Padded : Span { using Span::Span; int more = 9; };
        }
        using namespace geometry;
        #ifdef NEVER
        __device__ int pick(long n) {
        #else
        __device__ int pick(int n) {
        #endif
          return n;
        }
        KERNEL(fill, std::aligned_storage_t<8, 8> both;
               auto [a, b] = std::make_tuple(1, 2); s[pick(a)] = b)
        __global__ void padded(Padded p) { static_assert(sizeof(p) == 16); }
        int run(int which, torch::Tensor x) {
          if (which) padded<<<1, 1>>>(Padded(x));
          if (!which) fill_kernel<<<1, 1>>>(Span(x));
          return cudaGetLastError();
        }""")
    x = torch.zeros(3)
    assert module.run(0, x) == 0
    assert (last_kernel(), argument(0, "Pi")) == ("fill_kernel(geometry::Span)", (x.data_ptr(), 3))
    assert module.run(1, x) == 0
    assert argument(0, "Pii") == (x.data_ptr(), 3, 9)


@on_stand_in_runtime
def test_the_host_takes_the_size_of_cubs_storage():
    module = build(r"""
        #include <cub/cub.cuh>
        using Load = cub::BlockLoad<float, 64, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
        template <int bytes> __global__
        void k() { static_assert(bytes == sizeof(Load::TempStorage)); }
        int run(int, torch::Tensor) {
          k<sizeof(Load::TempStorage)><<<1, 64, sizeof(Load::TempStorage)>>>();
          return cudaGetLastError();
        }""")
    assert module.run(0, torch.zeros(1)) == 0
    assert int(last_launch().rpartition(" ")[2]) >= 64 * 4 * 4


def test_cubs_device_wide_algorithms_need_no_nvcc():
    cuda = "#include <cuda/std/functional>\n" + CUB_SORT.replace("SORTS", "false")
    toolkits = [str(each) for each in toolkit_of("nvrtc").include_dirs]
    assert load_run(cuda, routes="nvrtc", extra_include_paths=toolkits).run


@on_stand_in_runtime
def test_a_static_initializer_may_launch():
    module = build(r"""
        template <int n> __global__ void k() {}
        static const int early = (k<5><<<7, 1>>>(), cudaGetLastError());
        int run(int, torch::Tensor) { return early; }""")
    assert (module.run(0, torch.zeros(1)), last_kernel()) == (0, "void k<5>()")


def test_what_runs_as_the_library_loads_is_kept_though_nothing_mentions_it():
    cuda = """int count = 0;
        struct Add { Add(int n) { count += n; } };
        constexpr int two = 2;
        static Add one(1);
        static Add named(two);
        struct Lone { static inline Add four = 4; };
        __attribute__((constructor)) static void eight() { count += 8; }
        int f() { return count; }"""
    assert load_inline("early", "int f();", cuda, functions="f", routes="nvrtc").f() == 15


@on_stand_in_runtime
def test_each_source_launches_its_own_instance_of_a_template():
    unit = "template <class T> __global__ void k(T* p) { *p = %d; }\n"
    unit += "void %s() { k<int><<<1, 1>>>(0); }"
    files = {"a.cu": unit % (1, "one"), "b.cu": unit % (2, "two")}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        paths = [Path(folder, name) for name in files]
        library = ctypes.PyDLL(load("twins", paths, is_python_module=False, routes="nvrtc"))
    library._Z3onev()
    library._Z3twov()
    assert driver().stand_in_libraries() == 2


def test_the_source_may_allow_halfs_operators_before_it_includes_them():
    cuda = """#undef __CUDA_NO_HALF_OPERATORS__
        #include <torch/types.h>
        __global__ void k(__half* x) { *x += x[1]; }"""
    cpp = "#include <torch/extension.h>\nPYBIND11_MODULE(halves, m) {}"
    assert load_inline("halves", cpp, cuda, no_implicit_headers=True, routes="nvrtc")


@pytest.mark.parametrize(
    ("state", "modules"),
    [
        ("", 2),
        ("__device__ int count;", 1),
        ("__device__ int count(0);", 1),
        ("__device__ void count() { static int n; ++n; }", 1),
    ],
)
def test_kernels_are_compiled_apart_unless_they_share_state(state, modules, capsys, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    cuda = f"{state}\ntemplate <int n> __global__ void k() {{ {'(void)count;' * bool(state)} }}\n"
    cuda += f"void f() {{ {''.join(f'k<{n}><<<1, 1>>>();' for n in range(8))} }}\n{IDENTITY}"
    load_run(cuda, routes="nvrtc", verbose=True)
    assert capsys.readouterr().out.count("NVRTC: ") == modules
