"""A built extension, as the cache holds it, and how it becomes a module.

It is a zip archive:

    about.json    the route, the reason, the installed headers, and each binary's target and kernels
    module.so     the host code; absent if the extension is left to torch
    N.bin         the Nth device binary, a cubin or PTX; only on the route through NVRTC
"""

from __future__ import annotations

import ctypes
import functools
import io
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType

from fusejit import _native
from fusejit._errors import DriverError
from fusejit.cpp_extension._installed import Record
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._targets import Target, visible_devices


@dataclass
class DeviceBinary:
    target: Target
    code: bytes
    kernels: dict[str, tuple[str, list[int]]]
    """By the name that the host code knows it by, each kernel's symbol and parameter sizes."""

    @functools.cached_property
    def library(self) -> int:
        return _native.load_library(self.code)


@dataclass
class Image:
    route: str
    installed: Record
    library: bytes = b""
    binaries: list[DeviceBinary] = field(default_factory=list)
    """For each unit, the best target comes first."""
    reason: str = ""
    tools: str = ""
    """Those that built it, or refused to."""

    def encode(self) -> bytes:
        binaries = [{"target": str(each.target), "kernels": each.kernels} for each in self.binaries]
        about = {"route": self.route, "reason": self.reason, "tools": self.tools}
        lists = {"installed": self.installed, "binaries": binaries}
        members = {
            "about.json": json.dumps(about | lists).encode(),
            "module.so": self.library,
            **{f"{index}.bin": each.code for index, each in enumerate(self.binaries)},
        }
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)
        return data.getvalue()

    @staticmethod
    def decode(data: bytes) -> Image:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            about = json.loads(archive.read("about.json"))
            binaries = [
                DeviceBinary(
                    Target.parse(each["target"]), archive.read(f"{n}.bin"), each["kernels"]
                )
                for n, each in enumerate(about["binaries"])
            ]
            library = archive.read("module.so")
        return Image(
            about["route"], about["installed"], library, binaries, about["reason"], about["tools"]
        )

    def open(self, name: str) -> ModuleType:
        bind = _open_library(name, self.library).fusejit_bind
        bind.argtypes, bind.restype = [ctypes.py_object, ctypes.py_object], None
        module = ModuleType(name)
        try:
            bind(module, self._enrol)
        except Exception as error:
            raise RefusalError(f"the module did not start: {error}", is_lasting=False) from error
        return module

    def _enrol(self, kernel: str, sizes: Sequence[int]) -> Callable[[int], int]:
        choices = [binary for binary in self.binaries if kernel in binary.kernels]
        if not choices or any(list(sizes) != each.kernels[kernel][1] for each in choices):
            raise RefusalError(f"host and device disagree about {_native.demangle(kernel)}")

        def find_handle(device: int) -> int:
            arch = visible_devices()[device]
            for binary in choices:
                if binary.target.runs_on(arch):
                    return _native.find_kernel(binary.library, binary.kernels[kernel][0])
            built = " and ".join(str(binary.target) for binary in choices)
            raise DriverError(
                f"the extension was built for {built}, and device {device} is {arch};"
                " add it to TORCH_CUDA_ARCH_LIST, or unset that"
            )

        return find_handle


_opened = itertools.count()


def _open_library(name: str, code: bytes) -> ctypes.PyDLL:
    """From memory, so that it is the bytes that were checked, and needs no folder that can run."""
    with open(_native.memory_file(name[:200]), "wb") as file:
        file.write(code)
        file.flush()
        # dlopen answers a path that it has seen with the same library, and descriptors are reused.
        # So each path also spells a number, in parts that lead nowhere.
        detour = f"{next(_opened):b}".replace("0", "/").replace("1", "./")
        path = f"{os.path.realpath('/proc/self')}/fd/{detour}{file.fileno()}"
        try:
            return ctypes.PyDLL(path)
        except OSError as error:
            problem = str(error).removeprefix(f"{path}: ")
    start, mark, symbol = problem.partition("undefined symbol: ")
    if symbol.startswith("__wrap_"):
        raise RefusalError(f"{symbol.removeprefix('__wrap_')} needs kernels that nvcc built")
    if symbol.startswith("_Z"):
        problem = start + mark + (_native.demangle(symbol) or symbol)
    raise RefusalError(problem, log=problem, is_lasting=bool(mark))
