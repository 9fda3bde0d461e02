"""Reads from a host half's object file which kernels it needs, and has NVRTC compile them."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from fusejit import _native
from fusejit._errors import CompileError, InvalidArgumentError, NoCompilerError
from fusejit._runtime.settings import configure, settings
from fusejit.cpp_extension._plan import EXTENSION
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._targets import Target
from fusejit.cpp_extension._tools import refusal_from

_DEVICE_HEADERS = """device_half.h torch_on_device.h atomic.h aten/accessor.h aten/narrow.h
    aten/macros.h""".split()
_NEED_NVCCS_KERNELS = re.compile(
    r"\bcuda(FuncGetName|FuncGetParamInfo|GetKernel|GetFuncBySymbol|GraphAddNode|GraphAddKernelNode"
    r"|OccupancyAvailableDynamicSMemPerBlock|OccupancyMaxPotentialClusterSize|Graph\w+Symbol"
    r"|Graph\w*KernelNode[GS]etParams|Launch\w*_ptsz)\b"
)


class Kernel(NamedTuple):
    marker: str
    """The mangled name of its fusejit_kernel type."""
    name: str
    signature: str
    sizes: list[int]
    """Of its parameters, on the host."""

    def expression(self, overloaded: Collection[str]) -> str:
        if self.name.partition("<")[0].rpartition("::")[2] in overloaded:
            return f"static_cast<{self.signature}>({self.name})"
        return self.name


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    symbols: list[tuple[str, list[int]]]
    """For each expression, with the sizes of its parameters."""

    def encode(self) -> bytes:
        return json.dumps([len(self.cubin), self.symbols]).encode() + b"\n" + self.cubin + self.ptx

    @staticmethod
    def decode(data: bytes) -> Compiled:
        head, _, code = data.partition(b"\n")
        size, symbols = json.loads(head)
        return Compiled(code[:size], code[size:], symbols)


class DeviceBinary(NamedTuple):
    target: Target
    code: bytes
    symbols: dict[str, str]
    """By the name that the host code knows each by."""


def check_calls(names: str) -> None:
    """Refuses the runtime's functions that the launcher does not stand in front of."""
    if used := _NEED_NVCCS_KERNELS.search(names):
        raise RefusalError(f"{used[0]} needs kernels that nvcc built", about="split")


def needed_kernels(host_object: bytes) -> list[Kernel]:
    check_calls(b" ".join(re.findall(rb"\0cuda\w+", host_object)).decode())
    markers = set(re.findall(rb"_ZTS(14fusejit_kernelI[^\0]+)", host_object))
    return sorted((_read_marker(marker.decode()) for marker in markers), key=lambda k: k.name)


def _read_marker(marker: str) -> Kernel:
    """It reads `fusejit_kernel<0, void (*)(float*), &(void ns::k<float>(float*)), 8ul>`."""
    text = (_native.demangle(marker) or "").replace("(anonymous namespace)::", "")
    found = re.fullmatch(r"fusejit_kernel<\d+, (.*?) ?>", text)
    if found is None or re.search(r"\{(lambda|unnamed)", text):
        problem = f"a kernel's name cannot be written in C++: {text or marker}"
        raise RefusalError(problem[:300], about="split")
    signature, address, *sizes = _split_outside_brackets(found[1], ",")
    return Kernel(marker, _function_in(address), signature, [int(n.rstrip("ul")) for n in sizes])


def _split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth = [""], 0
    for character in text:
        is_outside = depth == 0
        depth += (character in "(<") - (character in ")>")
        if is_outside and character == separator:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _function_in(address: str) -> str:
    """The name in `&k` or `&(void k<float>(float*))`, and likewise for its template arguments."""
    text = address.removeprefix("&")
    if text.startswith("("):
        text = "(".join(_split_outside_brackets(text[1:-1], "(")[:-1])
    name, bracket, arguments = _split_outside_brackets(text, " ")[-1].partition("<")
    parts = _split_outside_brackets(arguments[:-1], ",")
    spelled = ", ".join(_function_in(part) if part.startswith("&(") else part for part in parts)
    return f"{name}<{spelled}>" if bracket else name


@functools.cache
def _own_headers() -> list[tuple[str, bytes]]:
    names = [f"fusejit/{name}" for name in _DEVICE_HEADERS]
    return [(name, (EXTENSION / "include" / name).read_bytes()) for name in names]


def compile_kernels(
    nvrtc: Path, name: str, text: str, flags: list[str], arch: str, expressions: list[str]
) -> Compiled:
    """For a worker."""
    if settings()["nvrtc"] != nvrtc:
        configure(nvrtc=nvrtc)
    files = [(name, text.encode("latin-1")), *_own_headers()]
    try:
        return Compiled(*_native.compile_kernels(files, flags, f"sm_{arch}", expressions))
    except (CompileError, InvalidArgumentError, NoCompilerError) as error:
        raise refusal_from(str(error), str(error).splitlines()[0]) from None
