"""Compiles host code against our headers, and links it with their runtime."""

from __future__ import annotations

import functools
import platform
import re
import shlex
import sysconfig
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from fusejit import _native
from fusejit._runtime.settings import settings
from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._flags import HostFlags
from fusejit.cpp_extension._plan import (
    EXTENSION,
    Plan,
    make_key,
    own_digest,
    python_tag,
    search_path,
)
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._snapshot import C_HEADERS, is_standard_header
from fusejit.cpp_extension._survey import Survey, installed_includes, paths_in_rule
from fusejit.cpp_extension._tools import Toolkit, describe_cxx, find_cxx, identify, run

# Macros that change what the standard library's or the toolkit's headers declare.
_SHAPES_HEADERS = re.compile(r"NDEBUG|_GLIBCXX\w*|_\w+_SOURCE|CUDA_API_\w+|_FILE_OFFSET_BITS")

_LEAST_CACHE_FOR_HEADERS = 512 << 20
"""Precompiled headers take about 70 MB a set, and would push all else out of a small cache."""

_CUDA_LIBRARIES = "cudart cublas cublasLt cudnn cusparse cufft curand cusolver".split()
_TAKE_OUR_KERNELS = """cudaLaunchKernel cudaLaunchCooperativeKernel cudaLaunchKernelExC
    cudaFuncSetAttribute cudaFuncGetAttributes cudaOccupancyMaxActiveBlocksPerMultiprocessor
    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cudaOccupancyMaxActiveClusters""".split()
# These are wrapped too but have no wrapper, so an extension that calls one does not load.
_NEED_NVCCS_KERNELS = """cudaMemcpyToSymbol cudaMemcpyToSymbolAsync cudaMemcpyFromSymbol
    cudaMemcpyFromSymbolAsync cudaGetSymbolAddress cudaGetSymbolSize cudaFuncSetCacheConfig
    cudaFuncSetSharedMemConfig cudaFuncGetName cudaFuncGetParamInfo cudaGetKernel
    cudaGetFuncBySymbol cudaOccupancyAvailableDynamicSMemPerBlock
    cudaOccupancyMaxPotentialClusterSize cudaGraphAddNode cudaGraphAddKernelNode
    cudaGraphKernelNodeSetParams cudaGraphExecKernelNodeSetParams cudaGraphKernelNodeGetParams
    cudaGraphAddMemcpyNodeToSymbol cudaGraphAddMemcpyNodeFromSymbol""".split()
_SYSTEMS_OWN = re.compile(r"lib(gcc\w*|\w+_nonshared|pthread|rt|dl|util)\.a|\w*crt\w*\.o")


class Host:
    """The host's compiler, at work in a scratch folder. Its methods may run at once."""

    def __init__(self, plan: Plan, folder: Path, toolkit: Toolkit | None, words: set[str]) -> None:
        self._plan, self._folder, self._toolkit, self._words = plan, folder, toolkit, words
        self._cxx = find_cxx()
        self._maker = describe_cxx(self._cxx)
        self._preludes: dict[tuple[str, ...], Path] = {}
        self._prelude_locks: dict[tuple[str, ...], threading.Lock] = {}
        self.untracked: set[str] = set()
        """What the linker has read that the key does not cover."""
        self.read: set[str] = set()
        """The installed headers that the compilers have listed."""
        self.own_includes = [*_standard_includes(), *(["cuda_runtime.h"] if toolkit else [])]
        """Those that the precompiled headers and the runtime start from."""
        self._own_survey = Survey(search_path(toolkit))
        self._own_survey.follow(self.own_includes)

        saturates = any("e4m3" in word for word in words) and _torch.e4m3_saturates()
        self.own_macros = [
            _torch.abi_macro(),
            f"-DFUSEJIT_WITH_CUDA={int(toolkit is not None)}",
            f"-DFUSEJIT_E4M3_SATURATES={int(saturates)}",
        ]
        self.module_macros = [
            f"-DTORCH_EXTENSION_NAME={plan.request.name}",
            "-DTORCH_API_INCLUDE_EXTENSION_H",
            f"-DFUSEJIT_USES_CUBLAS={int(self._mentions('cublas'))}",
            *_torch.version_macros(),
        ]
        self._own_folders = _isystem(
            [EXTENSION / "include", *(toolkit.include_dirs if toolkit else ())]
        )
        self._is_overridden = bool(plan.folders) and self._overrides_own_includes()

    def _overrides_own_includes(self) -> bool:
        """Whether the caller's folders have other versions of the headers that are precompiled."""
        survey = Survey(search_path(self._toolkit, self._plan.folders))
        survey.follow(self.own_includes)
        return survey.digest() != self._own_survey.digest()

    def folders(self, unit: str) -> list[str]:
        """The snapshot needs none of the caller's, but an installed header may."""
        early, late = self._plan.folders_for[self._plan.snapshot.files[unit].source.is_cuda]
        return [*(f"-I{folder}" for folder in early), *self._own_folders, *_isystem(late)]

    def _mentions(self, library: str) -> bool:
        return any(word.lower().startswith(library.lower()) for word in self._words)

    def run(self, command: Sequence[str | Path], folder: Path | None = None) -> str:
        return run(command, folder or self._folder, self._plan.request.verbose)

    def compile(self, folder: Path, unit: str, flags: HostFlags, needs_torch: bool) -> Path:
        options = ["-fPIC", _torch.standard_flag(), *flags.options, *self.own_macros]
        command = [*self._cxx, *options, *self.module_macros, *flags.macros, *self.folders(unit)]
        files = self._plan.snapshot.files_of(unit).values()
        is_shaped = any(_SHAPES_HEADERS.fullmatch(name) for file in files for name in file.macros)
        has_room = settings()["cache_size"] >= _LEAST_CACHE_FOR_HEADERS
        is_usual = not is_shaped and not self._is_overridden
        if needs_torch and has_room and is_usual and self._maker[0] == "GCC":
            shaping = [
                m for m in flags.macros if _SHAPES_HEADERS.fullmatch(m[2:].partition("=")[0])
            ]
            affecting = [each for each in options if not re.match(r"-(W|w$|pedantic|pipe)", each)]
            command += ["-include", str(self._prelude((*affecting, *shaping)))]
        return self.make_object([*command, "-x", "c++"], folder, unit)

    def make_object(self, compiler: Sequence[str], folder: Path, unit: str) -> Path:
        self.run([*compiler, "-MD", "-MF", f"{unit}.d", "-c", unit, "-o", f"{unit}.o"], folder)
        listed = paths_in_rule((folder / f"{unit}.d").read_bytes())
        ours = (f"{EXTENSION}/", f"{self._folder}/")
        self.read.update([path for path in listed if not path.startswith(ours)])
        return folder / f"{unit}.o"

    def _cached(
        self, name: str, flags: Sequence[str], path: Path, make: Callable[[], object]
    ) -> None:
        """Puts a file that every extension shares at `path`, where `make` writes it on a miss."""
        fields = {
            "name": name,
            "kind": "prelude",
            "arch": platform.machine(),
            "compiler": shlex.join([identify(self._cxx[0]), *self._cxx[1:]]),
            "flags": shlex.join(flags),
            "cuda": str(self._toolkit.version if self._toolkit else None),
            "installed headers": self._own_survey.digest(),
            "python": python_tag(),
            "fusejit": own_digest(),
        }
        artifact = _native.Artifact(make_key(fields), "", False)
        try:
            if not artifact.copy_to(path):
                make()
                if self._own_survey.still_holds():
                    artifact.store(path.read_bytes(), *self._maker, [])
        finally:
            artifact.end_turn()

    def _prelude(self, flags: tuple[str, ...]) -> Path:
        """A header that has been precompiled with these flags."""
        with self._prelude_locks.setdefault(flags, threading.Lock()):
            if flags not in self._preludes:
                header = self._folder / f"prelude{list(self._prelude_locks).index(flags)}.h"
                header.write_text("#include <fusejit/torch.h>\n")
                compiled = header.with_suffix(".h.gch")
                command = [*self._cxx, *flags, *self._own_folders, "-x", "c++-header", str(header)]
                self._cached(
                    "(headers)", flags, compiled, lambda: self.run([*command, "-o", compiled])
                )
                self._preludes[flags] = header
        return self._preludes[flags]

    def runtime(self) -> Path:
        flags = ["-O2", "-fPIC", "-fvisibility=hidden", _torch.standard_flag(), *self.own_macros]
        flags += _torch.binding_macros()

        def make() -> None:
            include = Path(sysconfig.get_path("include"))
            if not (include / "Python.h").is_file():
                raise RefusalError(f"there is no Python.h in {include}", is_lasting=False)
            parts = sorted(path.name for path in (EXTENSION / "runtime").glob("*.cpp"))
            parts = [p for p in parts if self._toolkit or p not in ("cuda.cpp", "kernels.cpp")]
            whole = "".join(f'#include "{part}"\n' for part in ["python.h", *parts])
            (self._folder / "runtime.cpp").write_text(whole)
            folders = [
                *self._own_folders,
                "-iquote",
                str(EXTENSION / "runtime"),
                *_isystem([include]),
            ]
            self.run([*self._cxx, *flags, *folders, "-c", "runtime.cpp", "-o", "runtime.o"])

        self._cached("(runtime)", flags, self._folder / "runtime.o", make)
        return self._folder / "runtime.o"

    def link(self, objects: Sequence[Path], is_split: bool) -> bytes:
        # Nothing else is exported, so two extensions never share a symbol.
        exports, library = self._folder / "exports.map", self._folder / "module.so"
        exports.write_text("{ global: fusejit_bind; local: *; };\n")
        command: list[str | Path] = [*self._cxx, "-shared", *objects, "-o", library]
        command += ["-Xlinker", f"--version-script={exports}", *self._libraries()]
        if self._toolkit:
            wrapped = _TAKE_OUR_KERNELS + (_NEED_NVCCS_KERNELS if is_split else [])
            command.append("-Wl," + ",".join(f"--wrap={name}" for name in wrapped))
        base = self._plan.request.build_directory
        if self._plan.ldflags:
            command.append("-Wl,-t")
        read = self.run(command, base if base and base.is_dir() else None)
        for path in re.findall(r"^\(?([^\s(][^(\n]*?\.[ao])\b(?:[()].*)?$", read, re.MULTILINE):
            if Path(path) not in objects and not _SYSTEMS_OWN.fullmatch(Path(path).name):
                self.untracked.add(path)
        return library.read_bytes()

    def _libraries(self) -> list[str]:
        """The user's flags, and then CUDA's libraries: those that torch has loaded, if it has."""
        flags = [*self._plan.ldflags, f"-L{_torch.torch_folder() / 'lib'}"]
        if not self._toolkit:
            return flags
        loaded = _torch.loaded_libraries()
        used = [name for name in _CUDA_LIBRARIES[1:] if name in loaded and self._mentions(name)]
        paths = {f"-l{name}": loaded[name] for name in _CUDA_LIBRARIES if name in loaded}
        flags += [f"-l{name}" for name in ("cudart", *used)]
        root = self._toolkit.include_dirs[0].parent
        return [*(paths.get(flag, flag) for flag in flags), f"-L{root}/lib64", f"-L{root}/lib"]


@functools.cache
def _standard_includes() -> set[str]:
    texts = (path.read_bytes() for path in EXTENSION.glob("include/**/*.h"))
    names = {name for text in texts for name in installed_includes(text)}
    return {*filter(is_standard_header, names), *(f"{name}.h" for name in C_HEADERS)}


def _isystem(folders: Sequence[Path]) -> list[str]:
    """Naming /usr/include would put it ahead of the C++ library's own headers."""
    return [
        word for each in folders if each != Path("/usr/include") for word in ("-isystem", str(each))
    ]
