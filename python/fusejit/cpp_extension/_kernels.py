"""Reads from a host half's object file which kernels it needs, and has NVRTC compile them."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fusejit import _native
from fusejit._errors import CompileError, InvalidArgumentError, NoCompilerError
from fusejit.cpp_extension._image import DeviceBinary
from fusejit.cpp_extension._plan import EXTENSION
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._targets import Target
from fusejit.cpp_extension._tools import refusal_from

_DEVICE_HEADERS = ("device_half.h", "atomic.h", "aten/accessor.h", "aten/narrow.h", "aten/macros.h")


class Kernel(NamedTuple):
    marker: str
    """The mangled name of its fusejit_kernel type."""
    name: str
    signature: str

    @property
    def expression(self) -> str:
        return f"static_cast<{self.signature}>({self.name})"


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    kernels: dict[str, tuple[str, list[int]]]
    """By the expression that named it."""


def needed_kernels(host_object: Path) -> list[Kernel]:
    markers = set(re.findall(rb"_ZTS(14fusejit_kernelI[^\0]+)", host_object.read_bytes()))
    return [_read_marker(marker.decode()) for marker in sorted(markers)]


def _read_marker(marker: str) -> Kernel:
    """It reads `fusejit_kernel<0, void (*)(float*), &(void ns::k<float>(float*))>`."""
    text = (_native.demangle(marker) or "").replace("(anonymous namespace)::", "")
    found = re.fullmatch(r"fusejit_kernel<\d+, (.*?) ?>", text)
    if found is None:
        raise RefusalError(f"the kernel {marker} has a name that cannot be read")
    signature, address = _split_outside_brackets(found[1], ",")
    return Kernel(marker, _function_in(address), signature)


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
    files: dict[str, str], flags: list[str], arch: str, expressions: list[str]
) -> Compiled:
    if arch.endswith("f"):
        raise RefusalError(f"sm_{arch} is for a family of GPUs")
    texts = [(name, text.encode("latin-1")) for name, text in files.items()]
    try:
        cubin, ptx, kernels = _native.compile_kernels(
            texts + _own_headers(), flags, f"sm_{arch}", expressions
        )
    except (CompileError, InvalidArgumentError, NoCompilerError) as error:
        raise refusal_from(str(error), str(error).splitlines()[0]) from None
    return Compiled(cubin, ptx, dict(zip(expressions, kernels, strict=True)))


def covers(compiled: Compiled, kernels: Sequence[Kernel]) -> bool:
    """A bare name compiles only if it is not overloaded, so then it names the same kernel."""
    return all(kernel.name.replace(" ", "") in compiled.kernels for kernel in kernels)


def binary_of(compiled: Compiled, kernels: Sequence[Kernel], target: Target) -> DeviceBinary:
    found = compiled.kernels
    symbols = {k.marker: found.get(k.expression) or found[k.name.replace(" ", "")] for k in kernels}
    return DeviceBinary(target, compiled.ptx if target.is_ptx else compiled.cubin, symbols)
