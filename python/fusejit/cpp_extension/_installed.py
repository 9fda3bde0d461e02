"""The headers that a build reads where they are installed, which a snapshot does not copy.

No key can cover them, since a machine that only loads an extension need not have them. So an
extension holds a record of them, and each load compares that with the headers that are there.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from fusejit.cpp_extension._snapshot import COMPILERS_FOLDERS, is_c_header

_LARGEST_LISTED_FOLDER = 64 << 10


class Record(TypedDict):
    headers: dict[str, list[str]]
    """By the name that an include gives, the digest of each file of that name."""
    stamps: dict[str, str]
    """The digests again, by each file's stamp, so that an untouched file need not be read."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def stamp_of(status: os.stat_result) -> str:
    """Unlike the time of modification, that of change cannot be set back."""
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _listing(folder: str) -> set[str] | None:
    """In lower case, which some file systems ignore. None if each name must be tried instead."""
    try:
        if os.stat(folder).st_size > _LARGEST_LISTED_FOLDER:
            return None
        return {".", "..", *map(str.lower, os.listdir(folder))}
    except PermissionError:
        return None
    except OSError:
        return set()


class SearchPath:
    """All the folders that any compiler searches. They differ in order, so every match counts."""

    def __init__(self, folders: Iterable[str | Path]) -> None:
        self.folders = list(dict.fromkeys(map(str, [*folders, *COMPILERS_FOLDERS])))
        self._listings = [(f"{folder}/", _listing(folder)) for folder in self.folders]
        self._folders_with: dict[str, list[str]] = {"": [""]}

    def find(self, name: str) -> dict[str, os.stat_result]:
        """By path. The C library's headers are left out, as a part of the compiler."""
        first = name.partition("/")[0]
        if first not in self._folders_with:
            entry = first.lower()
            self._folders_with[first] = [
                folder for folder, listed in self._listings if listed is None or entry in listed
            ]
        found = {}
        for folder in self._folders_with[first]:
            if folder == "/usr/include/" and is_c_header(name):
                continue
            try:
                status = os.stat(folder + name)
            except OSError:
                continue
            if stat.S_ISREG(status.st_mode):
                found[folder + name] = status
        return found


def changes_since(record: Record, search: SearchPath, is_builder: bool) -> str:
    """A digest of the headers that differ from the record, or nothing if none does.

    That one is missing counts only if `is_builder`, which says that these tools made the record.
    """
    changes = []
    digests: dict[str, str | None] = dict(record["stamps"])
    for name, recorded in record["headers"].items():
        found = []
        for path, status in search.find(name).items():
            if (stamp := stamp_of(status)) not in digests:
                digests[stamp] = _read_digest(path)
            if (digest := digests[stamp]) and digest not in found:
                found.append(digest)
        if found == recorded or not (found or is_builder):
            continue
        if is_builder or found[:1] != recorded[:1] or not set(found) <= set(recorded):
            changes.append((name, found))
    return digest_of(ascii(changes).encode()) if changes else ""


def _read_digest(path: str) -> str | None:
    with contextlib.suppress(OSError):
        return digest_of(Path(path).read_bytes())
    return None
