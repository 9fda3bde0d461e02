"""A request, read and checked: all that decides what is built, and so the key in the cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import re
import shlex
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fusejit import _native
from fusejit.cpp_extension._flags import CudaFlags, HostFlags, split_words
from fusejit.cpp_extension._installed import SearchPath
from fusejit.cpp_extension._request import RefusalError, Request
from fusejit.cpp_extension._snapshot import COMPILERS_FOLDERS, Snapshot
from fusejit.cpp_extension._targets import choose_targets
from fusejit.cpp_extension._tools import Toolkit, toolkit_of
from fusejit.cpp_extension._torch import torch_folder, torch_version

EXTENSION = Path(_native.__file__).with_name("extension").resolve()
"""Our headers and their runtime, which CMake puts beside the native module."""

Key = list[tuple[str, bytes]]


def make_key(fields: dict[str, str]) -> Key:
    return [(label, os.fsencode(value)) for label, value in fields.items()]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("latin-1")).hexdigest()


@functools.cache
def own_digest() -> str:
    """Of the headers and the runtime, and of the Python that rewrites sources for them."""
    digest = hashlib.sha256()
    for root in EXTENSION, Path(__file__).parent:
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                digest.update(hashlib.sha256(Path(folder, name).read_bytes()).digest())
    return digest.hexdigest()


def python_tag() -> str:
    return str(sysconfig.get_config_var("SOABI"))


def _processor() -> str:
    with open("/proc/cpuinfo", encoding="latin-1") as info:
        features = re.findall(r"^(?:flags|Features|model name).*", info.read(), re.MULTILINE)
    return _digest("\n".join(sorted(set(features))))


def _folders_in(*variables: str) -> list[str]:
    lists = (os.environ.get(name, "") for name in variables)
    return [folder for each in lists for folder in each.split(":") if folder]


def search_path(toolkit: Toolkit | None, given: Sequence[Path] = ()) -> SearchPath:
    inherited = filter(os.path.isabs, _folders_in("CPATH", "CPLUS_INCLUDE_PATH"))
    return SearchPath([*given, *inherited, *(toolkit.include_dirs if toolkit else ())])


class Folders(NamedTuple):
    """The caller's, in the order in which torch's build searches them for one kind of source."""

    early: list[Path]
    late: list[Path]
    """The system's, which come after the toolkit's."""


class Plan:
    def __init__(self, request: Request) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", request.name, re.ASCII):
            raise RefusalError(f"the name {request.name!r} is not an identifier")
        has_cuda_source = any(source.is_cuda for source in request.sources)
        if has_cuda_source and not request.with_cuda:
            raise RefusalError("with_cuda is False, and a source is CUDA")
        if has_cuda_source and os.environ.get("PYTORCH_NVCC"):
            raise RefusalError("PYTORCH_NVCC is set")

        self.request = request
        self.cflags = HostFlags()
        self.cflags.read(request.cflags)
        self.ldflags = list(request.ldflags)
        self.cuda_flags = CudaFlags()
        if has_cuda_source:
            before, after = (
                os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND")
            )
            self.cuda_flags.read(
                [*split_words([before]), *request.cuda_cflags, *split_words([after])]
            )
        self.targets = choose_targets(self.cuda_flags) if has_cuda_source else []

        self.snapshot = Snapshot(request.build_directory)
        self.folders_for: dict[bool, Folders] = {}
        """By whether the source is CUDA."""
        for source in request.sources:
            if source.is_cuda not in self.folders_for:
                flags = self.cuda_flags.host if source.is_cuda else self.cflags
                self.folders_for[source.is_cuda] = self._folders(flags)
            early, late = self.folders_for[source.is_cuda]
            self.snapshot.add_unit(source, [*early, *late])
        every = (each for early, late in self.folders_for.values() for each in (*early, *late))
        self.folders = list(dict.fromkeys(every))

    def _folders(self, flags: HostFlags) -> Folders:
        """A compiler ignores -I for a folder that is also the system's, as Python's is to torch."""
        early = self._anchored([*flags.folders, *_folders_in("CPATH")])
        late = self._anchored([*flags.system_folders, *_folders_in("CPLUS_INCLUDE_PATH")])
        early[:0] = self.request.include_paths
        if any(folder.name.startswith("python") for folder in early):
            late[:0] = {Path(sysconfig.get_path("include"))} & set(early)

        def kept(folders: list[Path]) -> list[Path]:
            torchs = f"{torch_folder()}/" if folders else ""
            return [
                f for f in folders if f not in COMPILERS_FOLDERS and not str(f).startswith(torchs)
            ]

        return Folders(kept([folder for folder in early if folder not in late]), kept(late))

    def _anchored(self, given: Sequence[str]) -> list[Path]:
        """torch compiles in its build folder, which holds no headers unless the caller chose it."""
        base = self.request.build_directory
        return [Path(base or "", folder) for folder in given if base or os.path.isabs(folder)]

    def search_path(self, route: str) -> SearchPath:
        toolkit = None
        if self.request.with_cuda:
            with contextlib.suppress(RefusalError):  # A machine that only loads needs none.
                toolkit = toolkit_of(route)
        return search_path(toolkit, self.folders)

    def key(self, routes: Sequence[str]) -> Key:
        """As with a kernel, the compilers' versions are no part of it. Manifests and bundles hold
        it, so it has only a digest of each absolute path."""

        def hidden(word: str) -> str:
            path = re.search(r"""(?:^(?:-[A-Za-z]+)?|[=,:@"' ])(/.*)""", word, re.DOTALL)
            return word[: path.start(1)] + stand_in(path[1]) if path else word

        def stand_in(path: str) -> str:
            return f"PATH:{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"

        cuda = self.cuda_flags
        compilers = {name: os.environ[name] for name in ("CXX", "CC") if os.environ.get(name)}
        flags = {
            "flags": [*self.cflags.options, *self.cflags.macros],
            "nvcc flags": [*cuda.for_nvcc(), *cuda.host.macros],
            "link flags": self.ldflags,
        }
        fields = {
            "name": self.request.name,
            "kind": "host",
            "arch": " ".join(map(str, self.targets)) or platform.machine(),
            "routes": " ".join(routes),
            "units": " ".join(self.snapshot.units),
            **{f"source {name}": _digest(file.text) for name, file in self.snapshot.files.items()},
            **{label: shlex.join(map(hidden, words)) for label, words in flags.items() if words},
            **{name: hidden(command) for name, command in compilers.items()},
            "with cuda": str(self.request.with_cuda),
            "torch": torch_version(),
            "python": python_tag(),
            "fusejit": own_digest(),
        }
        if not self.request.is_python_module:
            fields["module"] = "none"
        if any("=native" in word for word in [*self.cflags.options, *cuda.host.options]):
            fields["processor"] = _processor()
        given = [(each.folders, each.system_folders) for each in (self.cflags, cuda.host)]
        if every := [folder for pair in given for folders in pair for folder in folders]:
            # Which compiler searches which. Their paths may differ between machines.
            places = [[every.index(f) for f in folders] for pair in given for folders in pair]
            fields["folders"] = str(places)
        if self.ldflags and self.request.build_directory:
            fields["link folder"] = stand_in(str(self.request.build_directory))
        return make_key(fields)
