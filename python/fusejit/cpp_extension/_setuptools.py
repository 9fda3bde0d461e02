"""torch's CUDAExtension, CppExtension and BuildExtension, for a setup.py."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext
from torch.utils import cpp_extension as torchs

from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._attempts import build_first
from fusejit.cpp_extension._headers import python_headers
from fusejit.cpp_extension._image import Image, refusal_to_load
from fusejit.cpp_extension._plan import Plan
from fusejit.cpp_extension._request import RefusalError, Refusals, Request, read_sources
from fusejit.cpp_extension._routes import choose_routes, refused_error, warn_left_to_torch

# `python -m fusejit.cpp_extension` replaces these in torch's module.
_TORCHS_CUDA: Callable[..., setuptools.Extension] = torchs.CUDAExtension
_TORCHS_CPP: Callable[..., setuptools.Extension] = torchs.CppExtension
_ADDED_LIBRARIES = re.compile(r"c10(_cuda)?|torch(_cpu|_cuda|_python)?|cudart")


def CppExtension(
    name: str, sources: Sequence[str], *more: Any, **options: Any
) -> setuptools.Extension:
    """As torch's, for BuildExtension to build."""
    libraries = [*options.pop("libraries", ()), "torch"]
    options |= {"libraries": libraries, "language": "c++"}
    return setuptools.Extension(name, list(sources), *more, **options)


def CUDAExtension(
    name: str, sources: Sequence[str], *more: Any, **options: Any
) -> setuptools.Extension:
    """As torch's, for BuildExtension to build. It needs no CUDA_HOME."""
    if options.get("dlink") or options.get("dlink_libraries"):
        return _TORCHS_CUDA(name, sources, *more, **options)
    options = {key: value for key, value in options.items() if not key.startswith("dlink")}
    options["libraries"] = [*options.get("libraries", ()), "cudart"]
    return CppExtension(name, sources, *more, **options)


class BuildExtension(torchs.BuildExtension):
    """Builds each of torch's extensions by the first route that can. It takes `routes`, too."""

    extensions: list[setuptools.Extension]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._routes = choose_routes(options.pop("routes", None))
        self._left: list[setuptools.Extension] | None = None
        """While it is our turn, those that are left to torch."""
        super().__init__(*arguments, **options)

    def build_extensions(self) -> None:
        left = self._left = []
        build_ext.build_extensions(self)
        every, self.extensions, self._left = self.extensions, left, None
        try:
            if left:
                super().build_extensions()
        finally:
            self.extensions = every

    def build_extension(self, ext: setuptools.Extension) -> None:
        if self._left is None:
            super().build_extension(ext)
        elif "torch" not in ext.libraries:
            self._left.append(ext)
        elif (image := self._build(ext)) is None:
            _add_torchs_folders(ext)
            self._left.append(ext)
        else:
            path = Path(self.get_ext_fullpath(ext.name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(image.library)
            path.chmod(0o755)
            print(f"fusejit: built {ext.name} by the route {image.route}: {image.reason}")

    def _build(self, extension: setuptools.Extension) -> Image | None:
        if self._routes == ["torch"]:
            return None
        refusals = Refusals()
        try:
            plan = Plan(self._request(extension))
        except RefusalError as refusal:
            refusals.update({route: refusal for route in self._routes if route != "torch"})
        else:
            if built := build_first(plan, self._routes, refusals, _check_symbols):
                return built[0]
        if "torch" not in self._routes:
            raise refused_error(extension.name, refusals)
        warn_left_to_torch(extension.name, refusals.explain())
        return None

    def _request(self, extension: setuptools.Extension) -> Request:
        """With the flags that torch's BuildExtension would give each compiler."""
        compiler, given = self.compiler, extension.extra_compile_args
        by_tool = given if isinstance(given, dict) else {"cxx": given, "nvcc": given}
        if "nvcc_dlink" in by_tool:
            raise RefusalError("it links device code")
        macros = [
            *compiler.macros,
            *extension.define_macros,
            *((n,) for n in extension.undef_macros),
        ]
        shared = [*map(_macro_flag, macros), *["-g"] * bool(self.debug)]
        if extension.py_limited_api:
            shared.append(f"-DPy_LIMITED_API={torchs.min_supported_cpython}")
        # -B is how conda's Python chooses its linker.
        pythons = re.sub(r"(^|\0)-B\0?[^\0]+", "", "\0".join(compiler.compiler_so[1:])).split("\0")

        folders = map(Path, map(os.path.abspath, [*extension.include_dirs, *compiler.include_dirs]))
        added = {python_headers(), Path(torchs.CUDA_HOME or "/", "include")}
        libraries = [*self.get_libraries(extension), *compiler.libraries]
        ldflags = [
            *extension.extra_objects,
            *(flag for flag in compiler.linker_so if flag.startswith(("-L", "-Wl,"))),
            *(f"-L{each}" for each in [*extension.library_dirs, *compiler.library_dirs]),
            *(
                f"-Wl,-rpath,{each}"
                for each in [*extension.runtime_library_dirs, *compiler.runtime_library_dirs]
            ),
            *(f"-l{each}" for each in libraries if not _ADDED_LIBRARIES.fullmatch(each)),
            *extension.extra_link_args,
        ]
        sources = read_sources(extension.sources)
        return Request(
            name=extension.name.rpartition(".")[2],
            sources=sources,
            cflags=[*filter(None, pythons), *shared, *by_tool.get("cxx", ())],
            cuda_cflags=[*shared, *by_tool.get("nvcc", ())],
            ldflags=ldflags,
            include_paths=[folder for folder in folders if folder not in added],
            build_directory=Path.cwd(),
            with_cuda="cudart" in extension.libraries or any(each.is_cuda for each in sources),
            verbose=False,
            links_python=not extension.py_limited_api,
        )


def _macro_flag(macro: tuple[str] | tuple[str, str | None]) -> str:
    name, *value = macro
    return f"-U{name}" if not value else f"-D{name}" if value[0] is None else f"-D{name}={value[0]}"


def _add_torchs_folders(extension: setuptools.Extension) -> None:
    make = _TORCHS_CUDA if "cudart" in extension.libraries else _TORCHS_CPP
    added = make(extension.name, [], py_limited_api=extension.py_limited_api)
    for name in "include_dirs", "library_dirs", "libraries":
        setattr(
            extension, name, list(dict.fromkeys([*getattr(extension, name), *getattr(added, name)]))
        )


def _check_symbols(image: Image) -> None:
    """Without loading it, which would register its operators in this process."""
    folders = {os.path.dirname(path) for path in _torch.loaded_libraries().values()}
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(image.library)
        file.flush()
        listing = subprocess.run(
            ["ldd", "-r", file.name],
            env=os.environ | {"LC_ALL": "C", "LD_LIBRARY_PATH": ":".join(sorted(folders))},
            capture_output=True,
            errors="replace",
        )
    report = listing.stdout + listing.stderr
    missing = re.search(rf"(undefined symbol: (?!_?Py)\S+)\s+\({re.escape(file.name)}", report)
    if missing and "not found" not in report:
        raise refusal_to_load(missing[1])
