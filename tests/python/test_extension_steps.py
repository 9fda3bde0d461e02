"""What a build runs: after an edit, side by side, and once it has been refused."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusejit
from extension_sources import load_run
from fusejit.cpp_extension import load_inline
from fusejit.cpp_extension._jobs import Jobs, results
from fusejit.cpp_extension._request import RefusalError
from test_extension_routes import needs_nvcc

MODULE = r"""
#include <Python.h>
int run();
PyMODINIT_FUNC PyInit_edited() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "edited", nullptr, -1};
  return PyModule_Create(&definition);
}"""
SOURCE = """
namespace {{ __global__ void k(int* x) {{ {kernel} }} }}
int run() {{ k<<<{blocks}, 1>>>(nullptr); return 0; }}"""


@pytest.mark.parametrize(
    ("route", "cpp"),
    [
        ("nvrtc", "#include <torch/extension.h>\nPYBIND11_MODULE(edited, m) {}"),
        ("nvrtc", MODULE),
        ("hybrid", MODULE),
        pytest.param("nvcc", MODULE, marks=needs_nvcc),
    ],
    ids=["our headers", "a few of torch's", "hybrid", "nvcc"],
)
def test_an_edit_recompiles_only_its_half(route, cpp, capsys):
    def compiled(kernel, blocks):
        cuda = SOURCE.format(kernel=f"{kernel} {len(route + cpp)};", blocks=blocks)
        load_inline("edited", cpp, cuda, no_implicit_headers=True, routes=route, verbose=True)
        lines = capsys.readouterr().out.splitlines()
        host = [line for line in lines if re.search(r" -c .*(main.cpp|cuda.cu|host.ii) -o", line)]
        return len(host), sum(line.startswith("NVRTC") or " --cuda " in line for line in lines)

    assert compiled("*x =", 1)[1] == 1
    assert compiled("\nx[1] = 2;\n*x =", 1) == (0, 1)
    assert compiled("*x =", 2) == (1, int(route == "nvcc"))


def children():
    return {
        int(pid)
        for task in Path("/proc/self/task").iterdir()
        for pid in (task / "children").read_text().split()
    }


def test_a_refusal_stops_the_kernels_compile():
    # NVRTC would unroll this for hours.
    endless = """__global__ void k(double* x) {
      #pragma unroll
      for (int i = 0; i < 60000; ++i) *x = pow(*x, x[i]);
    }
    torch::Tensor run(torch::Tensor x) { k<<<1, 1>>>(nullptr); return x.no_such_method(); }"""
    before = children()
    with pytest.raises(fusejit.CompileError, match="no_such_method"):
        load_run(endless, routes="nvrtc")
    assert children() == before


@pytest.mark.parametrize("most", [1, 3])
def test_no_more_than_max_jobs_run_at_once(most, monkeypatch, tmp_path):
    monkeypatch.setenv("MAX_JOBS", str(most))
    jobs = Jobs(verbose=False)
    try:
        # A worker that is idle is used again, so there are as many as have ever run at once.
        worker = subprocess.getoutput, "sleep 0.2; echo $PPID"
        assert len(set(results([jobs.start(jobs.call, *worker) for _ in range(6)]))) == most
    finally:
        jobs.stop()


def test_a_worker_that_dies_is_a_refusal_that_is_not_remembered(tmp_path):
    jobs = Jobs(verbose=False)
    try:
        with pytest.raises(RefusalError, match="ended with status 9") as caught:
            jobs.call(os._exit, 9)
        assert not caught.value.is_lasting
        assert jobs.run([sys.executable, "-c", "print(1)"], tmp_path, tmp_path) == "1\n"
    finally:
        jobs.stop()
