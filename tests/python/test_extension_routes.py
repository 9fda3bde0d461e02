"""Which route builds an extension, and what a mistake costs."""

import inspect
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
from torch.utils import cpp_extension as torchs

import fusejit
from extension_sources import THRUST_SORT, load_run, write_files
from fusejit import cpp_extension
from fusejit.cpp_extension import _attempts, load, load_inline
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._tools import find_nvcc
from processes import in_forked_child, run_python

IDENTITY = "torch::Tensor run(torch::Tensor x) { return x; }\n"


def has_nvcc():
    try:
        return bool(find_nvcc())
    except RefusalError:
        return False


needs_nvcc = pytest.mark.skipif(not has_nvcc(), reason="there is no nvcc")


@pytest.fixture
def left_to_torch(monkeypatch):
    """The arguments of each call of torch's two functions, which build nothing here."""
    calls = []

    def note(**arguments):
        calls.append(arguments)
        return ModuleType(arguments["name"])

    monkeypatch.setattr(torchs, "load", note)
    monkeypatch.setattr(torchs, "load_inline", note)
    return calls


@pytest.fixture
def only_our_headers(monkeypatch):
    monkeypatch.setattr(_attempts, "_THROUGH_NVRTC", _attempts._THROUGH_NVRTC[:1])


@pytest.mark.parametrize("name", ["load", "load_inline"])
def test_the_arguments_are_torchs(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.default) for each in found if each.name != "routes"]

    ours, theirs = parameters(cpp_extension), parameters(torchs)
    assert ours[: len(theirs)] == theirs
    assert ours[len(theirs) :] in ([], [("gil_not_used", False)])  # Only a later torch has it.


@needs_nvcc
def test_what_cannot_be_split_goes_to_nvcc():
    module = load_run(THRUST_SORT)
    assert module.__fusejit_route__ == "nvcc"
    assert module.__fusejit_reason__ == "not nvrtc: cuda_sources:6 uses Thrust"


@pytest.mark.parametrize(
    ("cuda", "flags", "reason"),
    [
        ("__managed__ int n; int f() { return n; }", [], "__managed__"),
        ("void f() { auto g = [] __device__ () {}; }", [], "device code inside a host function"),
        ("__global__ void a() {} __global__ void b() { a<<<1, 1>>>(); }", [], "from device code"),
        ("__global__ void k(std::tuple<int, char>) {}", [], "may be given a std::tuple"),
        (
            "template <class F> __global__ void k(F) {} void f() { k<<<1, 1>>>([] {}); }",
            [],
            "cannot be written in C++",
        ),
        (
            "__global__ void k() {} void f() { cudaFuncGetName(nullptr, (void*)k); }",
            [],
            "needs kernels that nvcc built",
        ),
        ("__global__ void k(int& n) {} void f(int n) { k<<<1, 1>>>(n); }", [], "cuda_sources:1"),
        ("", ["--default-stream", "per-thread"], "--default-stream"),
        ("template <int N, bool B = N < 8> __global__ void k() {}", [], "angle brackets"),
        (
            "#define NDEBUG\n#include <cassert>\n__global__ void k(int n) { assert(n); }",
            [],
            "sets NDEBUG",
        ),
        ("torch::Tensor f() { return torch::tensor(uint8_t(5)); }", [], "Numbers"),
        ("", ["-rdc=true"], "-rdc"),
        ("", ["-DX=$(echo 1)"], "need a shell"),
        ("#include <thread>", [], "other threads"),
    ],
)
def test_what_the_first_attempt_cannot_honour_is_refused(cuda, flags, reason, only_our_headers):
    with pytest.raises(fusejit.CompileError, match=f"not nvrtc: .*{re.escape(reason)}"):
        load_run(f"{cuda}\n{IDENTITY}", extra_cuda_cflags=flags, routes="nvrtc")


def test_a_condition_on_a_macro_of_torchs_needs_its_headers(only_our_headers):
    cpp = "#ifndef TORCH_CHECK\n#error\n#endif\n#ifdef C10_API\n#endif"
    with pytest.raises(fusejit.CompileError, match="tests torch's macro C10_API"):
        load_inline("tested", cpp, functions=[], routes="nvrtc")


@pytest.mark.parametrize(
    "cpp",
    [
        "torch::Tensor run(torch::Tensor x) { return at::special_zeta(x, x); }",
        "struct F : torch::autograd::Function<F> {};" + IDENTITY,
        "using namespace at; Tensor run(Tensor x) { return hardshrink(x); }",
        "torch::Tensor run(torch::Tensor x) { return x.renorm(2, 0, 1); }",
        "void run(\nat::Generator generator,\nint n) {}",
        "void run(int n) { CUDA_KERNEL_LOOP(i, n) {} }",
    ],
)
def test_what_our_headers_lack_is_not_blamed_on_the_source(cpp, left_to_torch, only_our_headers):
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="left to torch's own build.*error") as caught:
            module = load_inline(
                "lacking", cpp, functions=["run"], use_pch=True, routes="nvrtc,torch"
            )
        assert [each.filename for each in caught] == [__file__]
        assert module.__fusejit_route__ == "torch"
        assert "error" in module.__fusejit_reason__
    given = {"name": "lacking", "cpp_sources": cpp, "functions": ["run"], "use_pch": True}
    assert left_to_torch == [given, given]


def test_a_program_goes_to_torch(left_to_torch):
    with pytest.warns(RuntimeWarning, match="is_standalone is given"):
        load("program", [], is_python_module=False, is_standalone=True)
    assert len(left_to_torch) == 1


def test_the_variable_restricts_the_routes(left_to_torch, monkeypatch):
    monkeypatch.setenv("FUSEJIT_EXTENSION_ROUTES", "torch")
    assert load_inline("chosen", IDENTITY, functions="run").__fusejit_route__ == "torch"
    assert load_inline("chosen", IDENTITY, functions="run", routes=["nvrtc"]).run
    monkeypatch.setenv("FUSEJIT_EXTENSION_ROUTES", "nvrtc,fast")
    with pytest.raises(fusejit.InvalidArgumentError, match="EXTENSION_ROUTES is 'nvrtc,fast'"):
        load_inline("chosen", IDENTITY)


@needs_nvcc
@pytest.mark.parametrize(
    ("cuda", "place"),
    [
        (
            "\n__global__ void k(float* x) {\n  x[0] = 1 +;\n}\nvoid f() { k<<<1, 1>>>(0); }",
            "cuda_sources(3)",
        ),
        ("void f() {\n  int n = 1\n  n += 2;\n}", "cuda_sources(3)"),
    ],
    ids=["device", "host"],
)
def test_a_mistake_in_cuda_comes_back_with_its_line(cuda, place, left_to_torch):
    with pytest.raises(fusejit.CompileError, match=re.escape(place)):
        load_run(f"{cuda}\n{IDENTITY}")
    assert not left_to_torch


def test_a_mistake_in_a_header_comes_back_with_its_path(tmp_path, left_to_torch):
    main = '#include <torch/extension.h>\n#include "sub/a.h"'
    write_files(tmp_path, {"main.cpp": main, "sub/a.h": "\nint f() { return misspelt; }"})
    with pytest.raises(RuntimeError, match=re.escape(f"{tmp_path}/sub/a.h:2:")):
        load("mistaken", [tmp_path / "main.cpp"])
    with pytest.raises(ImportError, match=r"run\(.*defined nowhere"):
        load_inline("mistaken", "torch::Tensor run(torch::Tensor x);", functions="run")
    with pytest.raises(fusejit.FileError, match=r"absent\.cpp"):
        load("mistaken", [tmp_path / "absent.cpp"])
    assert not left_to_torch


def test_flags_and_macros_reach_both_halves():
    checks = """
        static_assert(__cplusplus == 202002L && TWO == 2 && THREE == 3 && sizeof(WIDE) == 8);
        #if !defined(__CUDA_NO_HALF_CONVERSIONS__) || defined(__CUDA_NO_HALF_OPERATORS__)
        #error
        #elif !defined(__CUDACC__)
        #error
        #endif"""
    cuda = (
        f"__global__ void k() {{ {checks}\n}}\nvoid f() {{ {checks}\nk<<<1, 1>>>(); }}\n{IDENTITY}"
    )
    flags = ["-std=c++20 -DTWO=2,THREE=3", "-D", "WIDE=int64_t", "-U__CUDA_NO_HALF_OPERATORS__"]
    flags += ["-use_fast_math", "-Xptxas=-v", "-gencode", "arch=compute_80,code=sm_80", "-lineinfo"]
    assert load_run(cuda, extra_cuda_cflags=flags, routes="nvrtc").run


def test_kernels_see_what_they_would_with_nvcc(only_our_headers):
    cuda = """
        template <int N> struct Trait { static constexpr int n = 1; };
        template <> struct Trait<1 << 4> { static constexpr int n = 2; };
        template <class T> const int tile = 1;
        #define TILE(T, N) template <> const int tile<T> = N;
        TILE(float, 2)
        const int shadowed = 1;
        namespace inner {
        const int shadowed(2);
        template <int N, int M = 1 << N> __global__ void k(float x) {
          static_assert(Trait<M>::n == 2 && tile<float> == 2 && shadowed == 2);
          static_assert(sizeof(pow(x, 2)) == 8 && sizeof(std::pow(x, x)) == 4);
          static_assert(std::is_same_v<int64_t, long> && sizeof(int_fast32_t) == 8);
        }
        }
        void f() { inner::k<1 << 2><<<1, 1>>>(0); }"""
    assert load_run(cuda + IDENTITY, routes="nvrtc").run
    with pytest.raises(fusejit.CompileError, match="static assertion failed"):
        load_run(cuda.replace("1 << 2", "3") + IDENTITY, routes="nvrtc")


def test_sources_load_as_editors_save_them(tmp_path):
    folder = tmp_path / "my $(files) é"
    main = '#include <torch/extension.h>\n#include "ä b.h"\n// \xe9\n'
    main += (
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.attr("n") = N; m.attr("line") = __LINE__; }'
    )
    header = b"\xef\xbb\xbf// caf\xe9\r\n#define N \\\r\n 7"
    write_files(folder, {"main file.cpp": main.replace("\n", "\r\n"), "ä b.h": header})
    module = load("saved", folder / "main file.cpp", routes="nvrtc")
    assert (module.n, module.line) == (7, 4)


@pytest.mark.parametrize("mark", ["\ufeff", ""])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_in_a_wide_encoding_is_to_be_saved_as_utf_8(encoding, mark, tmp_path, left_to_torch):
    wide = f"{mark}int f();\n".encode(encoding)
    write_files(tmp_path, {"wide.cu": wide, "wide.h": wide, "main.cpp": '#include "wide.h"'})
    for source, named in ("wide.cu", "wide.cu"), ("main.cpp", "wide.h"):
        with pytest.raises(fusejit.CompileError, match=f"{named} is in UTF-.* save it as UTF-8"):
            load("wide", tmp_path / source)


def test_link_flags_are_honoured(tmp_path):
    write_files(tmp_path, {"answer.cpp": "int answer() { return 42; }"})
    subprocess.run("c++ -shared -fPIC answer.cpp -o libanswer.so".split(), cwd=tmp_path, check=True)
    flags = [f"-L{tmp_path}", "-lanswer", f"-Wl,-rpath,{tmp_path}"]
    module = load_inline("linked", "int answer();", functions="answer", extra_ldflags=flags)
    assert (module.answer(), module.__fusejit_route__) == (42, "nvrtc")

    subprocess.run("c++ -c -fPIC answer.cpp".split(), cwd=tmp_path, check=True)
    with pytest.warns(RuntimeWarning, match=r"not cached.*answer\.o"):
        load_inline(
            "linked", "int answer();", functions="answer", extra_ldflags=[f"{tmp_path}/answer.o"]
        )


def test_a_script_runs_unedited(tmp_path):
    script = """
import sys, torch, sibling
from torch.utils.cpp_extension import load_inline
source = "torch::Tensor run(torch::Tensor x) { return x + 1; }"
module = load_inline("script", source, functions="run")
print(__name__, sys.argv[1:], module.__fusejit_route__, module.run(torch.ones(())).item())
path = sys.path[0] + "/main.cpp"
inner = torch.utils.cpp_extension._jit_compile(
    "inner", [path], [], [], None, [], [], sys.path[0], False, None, None, True, False)
print(inner.__fusejit_route__)
"""
    main = "#include <torch/extension.h>\nPYBIND11_MODULE(inner, m) {}"
    write_files(tmp_path, {"script.py": script, "sibling.py": "", "main.cpp": main})
    printed = run_python("-m", "fusejit.cpp_extension", tmp_path / "script.py", "--flag")
    assert printed == "__main__ ['--flag'] nvrtc 2.0\nnvrtc\n"


def test_threads_take_turns_in_an_extension():
    cpp = "int n; int run(torch::Tensor x) { int seen = n; x.mm(x); return n = seen + 1; }"
    module = load_inline("turns", cpp, functions="run", routes="nvrtc")
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(module.run, [torch.ones(64, 64)] * 400)) == list(range(1, 401))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_child_forked_during_a_call_can_call():
    inside, forked = threading.Event(), threading.Event()

    class Slow:
        @property
        def real(self):
            inside.set()
            return forked.wait()

    cpp = 'int run(py::object x) { return x.attr("real").cast<int>(); }'
    module = load_inline("forked", cpp, functions="run", routes="nvrtc")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(module.run, Slow())
        inside.wait()
        try:
            assert in_forked_child(lambda: (signal.alarm(60), module.run(1))) == ""
        finally:
            forked.set()


def test_calls_keep_no_references():
    cpp = """std::vector<torch::Tensor> run(torch::Tensor x, bool fail) {
      auto y = x.view({-1}) + torch::zeros_like(x);
      return {x, fail ? y.view({5}) : y};
    }"""
    module, x = load_inline("references", cpp, functions="run", routes="nvrtc"), torch.ones(4)
    before = sys.getrefcount(x)
    for _ in range(100):
        assert sys.getrefcount(module.run(x, False).pop()) <= 2
        with pytest.raises(RuntimeError, match="invalid for input of size 4"):
            module.run(x, True)
    assert sys.getrefcount(x) == before
