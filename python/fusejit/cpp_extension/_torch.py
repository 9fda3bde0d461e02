"""What the installed torch would do in a build, learnt without importing its slow cpp_extension."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

from fusejit.cpp_extension._request import RefusalError

CUDA_MACROS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
]

MACRO = re.compile(
    r"(TORCH|AT|ATEN|C10|CAFFE2?|PYBIND11|PY|THC?|CUDA_KERNEL|HAVE|SIZEOF)_\w+|Py\w+"
    r"|D?CHECK(_[A-Z]{2})?|[DV]?LOG"
)
"""The names that its headers' macros have."""


@functools.cache
def torch_folder() -> Path:
    import torch  # Here and below: the processes that run NVRTC do without it.

    return Path(torch.__file__).parent


def load_operators(path: str) -> None:
    import torch

    torch.ops.load_library(path)


def torch_version() -> str:
    import torch

    return f"{torch.__version__}, CUDA {torch.version.cuda}, {abi_macro()}"


def torch_cuda_version() -> int:
    """As in CUDART_VERSION: 13000 for 13.0. It is 0 for a torch without CUDA."""
    import torch

    major, minor, *_ = (torch.version.cuda or "0.0").split(".")
    return 1000 * int(major) + 10 * int(minor)


@functools.cache
def standard_flag() -> str:
    code = (torch_folder() / "utils/cpp_extension.py").read_text(encoding="utf-8")
    found = re.search(
        r"-std=c\+\+\d\d", code.partition("def _write_ninja_file_to_build_library")[2]
    )
    if found is None:
        raise RefusalError("the C++ standard that this torch builds with is not known")
    return found[0]


def abi_macro() -> str:
    import torch

    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"


def version_macros() -> list[str]:
    numbers = re.findall(r"\d+", torch_version())
    parts = ("MAJOR", "MINOR", "PATCH")
    return [f"-DTORCH_VERSION_{part}={n}" for part, n in zip(parts, numbers, strict=False)]


def e4m3_saturates() -> bool:
    """Whether a number too large for float8_e4m3fn becomes the largest one, or else NaN."""
    import torch

    large = torch.tensor(1e4, dtype=torch.float32, device="cpu")
    return not large.to(torch.float8_e4m3fn).float().isnan().item()


def _header_has(name: str, pattern: bytes) -> int:
    path = torch_folder() / "include" / name
    return int(path.is_file() and re.search(pattern, path.read_bytes()) is not None)


def binding_macros() -> list[str]:
    """Where its bindings differ between versions."""
    index_errors = _header_has("torch/csrc/Exceptions.h", rb"catch \(const std::out_of_range")
    ints = _header_has(
        "pybind11/cast.h", rb"PyFloat_Check\(src.ptr\(\)\)\s*\|\| PYBIND11_LONG_CHECK"
    )
    return [f"-DFUSEJIT_KEEPS_INDEX_ERRORS={index_errors}", f"-DFUSEJIT_INTS_ARE_FLOATS={ints}"]


def loaded_libraries() -> dict[str, str]:
    """The paths of the shared libraries in this process, by the name that -l takes."""
    with open("/proc/self/maps", "rb") as maps:
        found = set(re.findall(rb" (/(?:.*/)?lib(\w+)[-\w]*\.so[.\d]*)\n", maps.read()))
    return {os.fsdecode(name): os.fsdecode(path) for path, name in sorted(found)}
