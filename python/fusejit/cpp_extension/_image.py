"""A built extension, as the cache holds it, and how it becomes a module.

It is a zip archive:

    about.json    the route, the reason, the installed headers, and whether it is a module
    module.so     the library, with its kernels; empty if the extension is left to torch
"""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import importlib.util
import io
import itertools
import json
import os
import shutil
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType

from fusejit import _native
from fusejit.cpp_extension._installed import Record
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._torch import load_operators

_opened = itertools.count()
_with_operators: dict[bytes, ModuleType | str] = {}
_names: set[str] = set()
"""Those that modules have been made under."""


@dataclass
class Image:
    route: str
    installed: Record
    library: bytes = b""
    is_python_module: bool = True
    reason: str = ""
    tools: str = ""
    """Those that built it, or refused to."""

    def encode(self) -> bytes:
        about = {name: value for name, value in vars(self).items() if name != "library"}
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            archive.writestr(zipfile.ZipInfo("about.json"), json.dumps(about))
            archive.writestr(zipfile.ZipInfo("module.so"), self.library)
        return data.getvalue()

    @staticmethod
    def decode(data: bytes) -> Image:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return Image(
                library=archive.read("module.so"), **json.loads(archive.read("about.json"))
            )

    def open(self, name: str) -> ModuleType | str:
        """As in torch, a library that is no module gives its path."""
        if b"\0libtorch_cpu.so\0" not in self.library:
            return self._open(name)
        # It may register operators, and torch ends the process if that happens twice.
        identity = hashlib.sha256(self.library).digest()
        if identity not in _with_operators:
            _with_operators[identity] = self._open(name)
        return _with_operators[identity]

    def _open(self, name: str) -> ModuleType | str:
        return self._open_module(name) if self.is_python_module else self._open_file(name)

    def _open_module(self, name: str) -> ModuleType:
        """From memory, so it is the bytes that were checked, and needs no folder that can run."""
        with open(_native.memory_file(name[:200]), "wb") as file:
            file.write(self.library)
            file.flush()
            # dlopen answers a path that it has seen with the same library, and descriptors are
            # reused. So each path also spells a number, in parts that lead nowhere.
            detour = f"{next(_opened):b}".replace("0", "/").replace("1", "./")
            path = f"{os.path.realpath('/proc/self')}/fd/{detour}{file.fileno()}"
            _open_library(path)
            return _make_module(name, path)

    def _open_file(self, name: str) -> str:
        """Callers hand its path to torch.ops.load_library, which takes only a real file's."""
        try:
            folder = tempfile.mkdtemp(prefix="fusejit-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            path = Path(folder, f"{name[:200]}.so")
            path.write_bytes(self.library)
        except OSError as error:
            raise RefusalError(f"cannot use a scratch folder: {error}", is_lasting=False) from None
        _open_library(str(path))
        load_operators(str(path))
        return str(path)


def _open_library(path: str) -> None:
    try:
        ctypes.PyDLL(path)
    except OSError as error:
        raise refusal_to_load(str(error).removeprefix(f"{path}: ")) from None


def refusal_to_load(problem: str) -> RefusalError:
    start, mark, symbol = problem.partition("undefined symbol: ")
    if symbol.startswith("_Z"):
        problem = start + mark + (_native.demangle(symbol) or symbol)
    return RefusalError(problem, log=problem, is_lasting=bool(mark))


def _make_module(name: str, path: str) -> ModuleType:
    # pybind11 answers a name that it has seen with the same module.
    unique = f"fusejit_{next(_opened)}.{name}" if name in _names else name
    _names.add(name)
    loader, earlier = ExtensionFileLoader(unique, path), sys.modules.get(name)
    spec = importlib.util.spec_from_loader(unique, loader)
    assert spec is not None
    spec.has_location = False  # The file is gone once it is loaded.
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except Exception as error:
        raise RefusalError(f"the module did not start: {error}", is_lasting=False) from error
    module.__name__ = name
    vars(module).pop("__file__", None)
    # Scripts import an extension by its name. That must not hide another module.
    is_free = earlier is None or hasattr(earlier, "__fusejit_route__")
    sys.modules[name] = earlier if earlier and not is_free else module
    return module
