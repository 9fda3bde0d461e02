"""A copy of an extension's sources and their headers, read once.

The key covers these bytes, and the compilers are given them. The copy is one flat folder, in which
each include of the user's own headers names its file exactly. Headers in a folder where libraries
are installed stay there, and a survey records them instead.
"""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fusejit import _native
from fusejit.cpp_extension._request import RefusalError, Source, read_source, readable
from fusejit.cpp_extension._torch import torch_folder

C_HEADERS = """assert complex ctype dlfcn endian errno fcntl features fenv float inttypes limits
    locale malloc math memory omp pthread sched semaphore signal stdalign stdarg stdatomic stdbool
    stddef stdint stdio stdlib string strings time unistd wchar""".split()

COMPILERS_FOLDERS = (Path("/usr/local/include"), Path("/usr/include"))
"""Searched last, wherever the flags name them."""

_TAKES_A_FOLDER = r"\b(dirname|parent_path|(remove|replace)_filename|find_last_of|rfind) *\("


@dataclass
class File:
    source: Source
    text: str = ""
    """With its includes rewritten."""
    includes: list[str] = field(default_factory=list)
    """The snapshot's files that it names."""
    system_includes: list[str] = field(default_factory=list)
    macros: list[str] = field(default_factory=list)
    tested: list[str] = field(default_factory=list)
    """The names in its conditions."""

    @functools.cached_property
    def code(self) -> str:
        """Without comments and installed includes, neither of which is a use of anything."""
        return re.sub(
            r'("(?:\\.|[^"\\\n])*")|#\s*include\s*<.*>|//.*|(?s:/\*.*?\*/)', r"\1 ", self.text
        )

    @functools.cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.code))


def is_c_header(name: str) -> bool:
    """Whether the C library or Linux has one of this name."""
    is_listed = name.endswith(".h") and name[:-2] in C_HEADERS
    return is_listed or name.startswith(("sys/", "bits/", "linux/"))


def is_standard_header(name: str) -> bool:
    return is_c_header(name) or re.fullmatch(r"[a-z_]+|(\w+intrin|arm_\w+)\.h", name) is not None


def _is_system_folder(folder: Path) -> bool:
    """Whether torch, Python or a toolkit is installed there, whose headers cannot be copied."""
    signs = ("ATen/ATen.h", "torch/all.h", "Python.h", "cuda_runtime.h")
    root = folder.parent if folder.name == "cccl" else folder  # CUDA 13 has CUB and its kin there.
    return any((root / sign).exists() for sign in signs)


class Snapshot:
    def __init__(self, build_directory: Path | None) -> None:
        self.files: dict[str, File] = {}
        self.units: list[str] = []
        """The files that are compiled, in order."""
        self._build_directory = build_directory
        self._names: dict[tuple[str, tuple[Path, ...]], str] = {}
        self._copies: Counter[str] = Counter()
        self._is_system: dict[Path, bool] = {}

    def add_unit(self, source: Source, folders: list[Path]) -> None:
        if not re.fullmatch(r".+\.(cu|c|cc|cpp|cxx|C)", source.name):
            raise RefusalError(f"{source.name} is neither C++ nor CUDA")
        for folder in folders:
            if folder not in self._is_system:
                self._is_system[folder] = _is_system_folder(folder)
        self.units.append(self._add(source, tuple(folders)))

    def files_of(self, unit: str) -> dict[str, File]:
        """The unit and all that it may include."""
        found: dict[str, File] = {}
        pending = [unit]
        while pending:
            name = pending.pop()
            if name not in found:
                found[name] = self.files[name]
                pending += found[name].includes
        return found

    def includes_of(self, unit: str) -> set[str]:
        """The installed headers that it may include."""
        return {name for file in self.files_of(unit).values() for name in file.system_includes}

    def words_of(self, unit: str) -> set[str]:
        return set().union(*(file.words for file in self.files_of(unit).values()))

    @functools.cached_property
    def words(self) -> set[str]:
        return set().union(*(file.words for file in self.files.values()))

    def _add(self, source: Source, folders: tuple[Path, ...]) -> str:
        identity = (os.path.realpath(source.path) if source.path else source.name, folders)
        name = plain = re.sub(r"^[^A-Za-z0-9_]|[^A-Za-z0-9_.+-]", "_", source.name)
        while name in self.files:
            self._copies[plain] += 1
            name = f"{self._copies[plain] + 1}_{plain}"
        self._names[identity] = name
        file = self.files[name] = File(source)

        includes, file.macros, file.tested, is_opaque = _native.scan_directives(
            source.text.encode("latin-1")
        )
        if is_opaque:
            raise RefusalError(f"{source.name} reads a file without spelling out its name")
        if "__FILE__" in source.text and re.search(_TAKES_A_FOLDER, source.text):
            raise RefusalError(f"{source.name} may look for its own folder, through __FILE__")
        parts, copied = [], 0
        for spelled, is_angled, begin, end in includes:
            parts.append(source.text[copied:begin])
            parts.append(self._resolve(os.fsdecode(spelled), is_angled, file, folders))
            parts.append("\\\n" * source.text.count("\n", begin, end))
            copied = end
        file.text = "".join([*parts, source.text[copied:]])
        return name

    def _resolve(self, name: str, is_angled: bool, file: File, folders: tuple[Path, ...]) -> str:
        beside = file.source.path.parent if file.source.path else self._build_directory
        places = [beside] if beside and not is_angled else []
        for folder in [Path("/")] if os.path.isabs(name) else [*places, *folders]:
            if (folder / name).is_file():
                if self._is_system.get(folder) and folder not in places:
                    break
                known = self._names.get((os.path.realpath(folder / name), folders))
                file.includes.append(known or self._add(_read_header(folder / name), folders))
                return f'"{file.includes[-1]}"'

        file.system_includes.append(name)
        return "<" + os.fsencode(name).decode("latin-1") + ">"

    def quote(self, name: str, line: int, before: int = 0) -> str:
        """A line as the user wrote it. `name` is what a compiler calls the file."""
        text = self.files[name].source.text if name in self.files else ""
        for unit in self.units:
            _, mark, rest = self.files[unit].source.text.partition(f'#line 1 "{name}"\n')
            text = rest if mark else text
        return readable("\n".join(text.split("\n")[max(line - 1 - before, 0) : line]))


def _read_header(path: Path) -> Source:
    # Through a symbolic link, "link/../x.h" is not what shortening the text would give.
    return read_source(Path(os.path.realpath(path.parent), path.name))


@functools.cache
def is_torchs(header: str) -> bool:
    include = torch_folder() / "include"
    if not re.match(r"(torch|ATen|c10|THC|pybind11)/", header):
        return False
    return (include / header).is_file() or (include / "torch/csrc/api/include" / header).is_file()
