"""Makes the record of the installed headers that a build may have read.

NVRTC does not say what it reads, and neither does a precompiled header. So includes are followed
here, through every branch of every condition, and the compilers' own lists only add to that.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from fusejit import _native
from fusejit.cpp_extension._installed import Record, SearchPath, changes_since, digest_of, stamp_of
from fusejit.cpp_extension._probes import Line, Probes, lines_of
from fusejit.cpp_extension._snapshot import is_standard_header

_COARSEST_CLOCK_NS = 2 * 10**9
"""Two writes to a file that are closer than this may leave it with one stamp."""

# Thrust's macros name a header of a back end, as in thrust/system/cuda/detail/x.h. Only nvcc, which
# lists what it reads, can use the back ends that run threads.
_THRUSTS_INCLUDE = re.compile(rb"include _*THRUST_\w+")
_THRUSTS_HEADER = re.compile(rb"__THRUST_\w+[/(][\w/]+\.h")
_ASKS_BY_MACRO = re.compile(rb"__has_include *\(\w+\)")
"""It reads no file, so it hides none."""


class _Scan(NamedTuple):
    includes: list[tuple[str, bool]]
    """Each name, and whether it has angle brackets."""
    is_opaque: bool


class _File(NamedTuple):
    name: str
    digest: str
    text: bytes


_scans: dict[str, _Scan] = {}
"""By digest."""
_lines: dict[str, list[Line]] = {}
"""By digest."""


def _scan(text: bytes) -> _Scan:
    plain = _THRUSTS_INCLUDE.sub(b"pragma", _ASKS_BY_MACRO.sub(b"1", text))
    includes, _, _, is_opaque = _native.scan_directives(plain)
    names = [(os.fsdecode(name), is_angled) for name, is_angled, *_ in includes]
    for use in map(os.fsdecode, _THRUSTS_HEADER.findall(text)):
        end = "detail/" * ("detail" in use.lower()) + re.split("[/(]", use)[-1]
        names += [(f"thrust/system/{back_end}/{end}", True) for back_end in ("cpp", "cuda")]
    return _Scan(names, is_opaque)


def installed_includes(text: bytes) -> list[str]:
    """Of a snapshot's file or one of ours, where only these have angle brackets."""
    names = [name for name, is_angled in _scan(text).includes if is_angled]
    return [name for name in names if not name.startswith("fusejit/")]


def paths_in_rule(rule: bytes) -> list[str]:
    """The absolute ones, in what a compiler writes for make."""
    words = re.findall(r"(?:\\[ #]|\S)+", os.fsdecode(rule))
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words if word.startswith("/")]


class Survey:
    """It must be made before the compilers start."""

    def __init__(self, search: SearchPath) -> None:
        self.record = Record(headers={}, stamps={})
        self.opaque: list[str] = []
        """Headers that read a file whose name cannot be told."""
        self.files: dict[str, _File] = {}
        """By path."""
        self._is_settled = True
        self._search = search
        self._started = time.time_ns()
        self._inodes: set[tuple[int, int]] = set()

    def digest(self) -> str:
        return digest_of(ascii(sorted(self.record["headers"].items())).encode())

    def still_holds(self) -> bool:
        """Whether the headers have been as recorded ever since the survey was made."""
        search = SearchPath(self._search.folders)
        return self._is_settled and not changes_since(self.record, search, is_builder=True)

    def follow(self, names: Iterable[str]) -> None:
        pending = list(names)
        while pending:
            name = pending.pop()
            if name not in self.record["headers"]:
                self.record["headers"][name] = []
                for path, status in self._search.find(name).items():
                    pending += self._visit(name, path, status)

    def follow_probes(self, own: Mapping[str, bytes]) -> Probes:
        """Follows the names that conditions ask for through macros, here or in `own` texts."""
        lines = {name: lines_of(text) for name, text in own.items()}
        while True:
            count = len(self.files)
            for path, file in self.files.items():
                if file.digest not in _lines:
                    _lines[file.digest] = lines_of(file.text)
                lines[path] = _lines[file.digest]
            probes = Probes(lines)
            names = [name[1:-1] for name in probes.names]
            quoted = [name[1:-1] for name in probes.names if name.startswith('"')]
            for path in probes.askers & self.files.keys():
                asker = self.files[path].name
                beside = (os.path.join(os.path.dirname(asker), name) for name in quoted)
                names += [_shortened(name, path.removesuffix(asker)) for name in beside]
            self.follow(sorted(names))
            if len(self.files) == count:
                return probes

    def add(self, read: Collection[str], standard: Collection[str]) -> None:
        """Takes in the files that compilers have listed, but for the rest of the standard library,
        whose folders are `standard`."""
        absent = [name for name, digests in self.record["headers"].items() if not digests]
        elsewhere = {f"/{name}" for name in absent if not is_standard_header(name)}
        # After an include that could not be followed, the standard library looks like the rest.
        is_unsure = self.opaque or any(elsewhere & _endings(path) for path in read)
        left_out = () if is_unsure else tuple(os.path.realpath(each) + "/" for each in standard)
        folders = [os.path.realpath(f) + "/" for f in self._search.folders if f != "/usr/include"]
        for path in sorted(read):
            status = os.stat(path)
            if (status.st_dev, status.st_ino) not in self._inodes:
                whole = os.path.join(os.path.realpath(os.path.dirname(path)), Path(path).name)
                names = [whole.removeprefix(each) for each in folders if whole.startswith(each)]
                self.follow(names or ([] if whole.startswith(left_out) else [path]))

    def _visit(self, name: str, path: str, status: os.stat_result) -> list[str]:
        """Records a file, and gives the names of those that it includes."""
        try:
            text = Path(path).read_bytes()
        except PermissionError:  # No compiler has read it either.
            return []
        digest, changed = digest_of(text), os.stat(path).st_ctime_ns
        self._inodes.add((status.st_dev, status.st_ino))
        self.files[path] = _File(name, digest, text)
        if digest not in self.record["headers"][name]:
            self.record["headers"][name].append(digest)
        if changed > self._started:
            self._is_settled = False
        elif time.time_ns() - changed > _COARSEST_CLOCK_NS:
            self.record["stamps"][stamp_of(status)] = digest

        if digest not in _scans:
            _scans[digest] = _scan(text)
        scan, root = _scans[digest], path.removesuffix(name)
        if scan.is_opaque:
            self.opaque.append(path)
        names = []
        for included, is_angled in scan.includes:
            beside = os.path.join(os.path.dirname(name), included)
            if not is_angled:
                names.append(_shortened(beside, root))
            if is_angled or not os.path.isfile(root + beside):
                names.append(included)
        return names


def _endings(path: str) -> set[str]:
    return {path[slash.start() :] for slash in re.finditer("/", path)}


def _shortened(name: str, root: str) -> str:
    """Through a symbolic link, "link/../x.h" is not what shortening the text would give."""
    short = os.path.normpath(name)
    if ".." in name and (whole := os.path.realpath(root + name)) != os.path.realpath(root + short):
        return whole
    return short
