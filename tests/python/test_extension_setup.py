"""Projects that build in a setup.py."""

import subprocess
import sys
import zipfile

import pytest
from setuptools import Distribution
from torch.utils import cpp_extension as torchs

import fusejit
from extension_sources import write_files
from fusejit.cpp_extension import BuildExtension, CUDAExtension
from processes import run_python

SETUP = """
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

fast = CUDAExtension(
    "mine._C", ["src/main.cpp", "src/k.cu"], include_dirs=["include"],
    define_macros=[("GREETING", '"a $b"')], runtime_library_dirs=["$ORIGIN"],
    extra_compile_args={"cxx": ["-O1"], "nvcc": ["-DN=5"]},
)
setup(name="mine", version="1", packages=["mine"], ext_modules=[fast, Extension("mine.c", ["c.c"])],
      cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)})
"""
PROJECT = {
    "setup.py": SETUP,
    "mine/__init__.py": "",
    "c.c": "int plain(int new) { return new; }",
    "include/count.h": "int count();",
    "src/k.cu": "__global__ void k() {}\nint count() { return N; }",
    "src/main.cpp": """#include <torch/extension.h>
        #include <count.h>
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
          m.def("count", count).def("twice", [](torch::Tensor x) { return 2 * x; });
          m.attr("greeting") = GREETING;
        }""",
}


def test_an_unedited_setup_makes_a_wheel_that_needs_no_fusejit(tmp_path, monkeypatch):
    write_files(tmp_path, PROJECT)
    monkeypatch.chdir(tmp_path)
    printed = run_python("-m", "fusejit.cpp_extension", "setup.py", "-q", "bdist_wheel")
    assert "built mine._C by the route nvrtc" in printed
    [wheel] = tmp_path.glob("dist/mine-1-cp*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert sum(name.endswith(".so") for name in archive.namelist()) == 2
        archive.extractall(tmp_path / "site")
    script = """import sys; sys.modules["fusejit"] = None
import torch
from mine import _C
print(_C.__name__, _C.count(), _C.twice(torch.ones(())).item(), _C.greeting)"""
    used = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site", text=True)
    assert used == "mine._C 5 2.0 a $b\n"


def build(folder, extension, **options):
    command = BuildExtension(Distribution({"ext_modules": [extension]}), **options)
    command.build_lib = command.build_temp = str(folder)
    command.ensure_finalized()
    command.run()


def test_what_no_route_builds_goes_to_torch_with_its_folders(tmp_path, monkeypatch):
    write_files(tmp_path, {"k.cu": ""})
    left = []
    monkeypatch.setattr(
        torchs.BuildExtension, "build_extensions", lambda self: left.extend(self.extensions)
    )
    extension = CUDAExtension("linked", [f"{tmp_path}/k.cu"], extra_compile_args=["-rdc=true"])
    with pytest.raises(fusejit.CompileError, match=r"'linked'.*-rdc"):
        build(tmp_path, extension, routes="nvrtc")
    with pytest.warns(RuntimeWarning, match=r"linked is left to torch's own build.*-rdc"):
        build(tmp_path, extension)
    assert left == [extension]
    assert set(torchs.include_paths()) <= set(extension.include_dirs)


def test_a_wheel_is_not_made_of_a_library_that_cannot_load(tmp_path):
    write_files(tmp_path, {"k.cu": "__device__ int g();\nauto f() { return &g; }"})
    with pytest.raises(fusejit.CompileError, match=r"undefined symbol: g\(\)"):
        build(tmp_path, CUDAExtension("broken", [f"{tmp_path}/k.cu"]), routes="nvrtc")
    assert not list(tmp_path.glob("*.so"))
