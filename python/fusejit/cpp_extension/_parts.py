"""The parts of a build, each in the cache, so that an edit rebuilds only what it touches."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fusejit import _native
from fusejit.cpp_extension._installed import digest_of, stamp_of
from fusejit.cpp_extension._plan import make_key, own_digest, python_tag
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._torch import torch_version

Maker = tuple[str, int, int]
"""A compiler's name and version."""


class Part(NamedTuple):
    data: bytes
    read: Iterable[str] = ()
    """The installed headers that went into it."""


def part_key(name: str, kind: str, fields: dict[str, str]) -> list[tuple[str, bytes]]:
    always = {"torch": torch_version(), "python": python_tag(), "fusejit": own_digest()}
    return make_key({"name": name, "kind": kind, "arch": platform.machine(), **fields, **always})


def _stamps(paths: Iterable[str]) -> dict[str, str]:
    stamps = dict.fromkeys(sorted(paths), "")
    for path in stamps:
        with contextlib.suppress(OSError):
            stamps[path] = stamp_of(os.stat(path))
    return stamps


class Parts:
    """What is made is held back until `store`, by when it is known that no header changed."""

    def __init__(self) -> None:
        self._found: dict[str, Part] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._made: list[tuple[_native.Artifact, bytes, Maker]] = []

    def get(
        self, name: str, kind: str, fields: dict[str, str], maker: Maker, make: Callable[[], Part]
    ) -> Part:
        """A refusal is kept too, so that the next build need not find it again."""
        key = part_key(name, kind, fields)
        identity = ascii(key)
        with self._locks.setdefault(identity, threading.Lock()):
            if identity not in self._found:
                self._found[identity] = self._find_or_make(key, maker, make)
        return self._found[identity]

    def _find_or_make(
        self, key: list[tuple[str, bytes]], maker: Maker, make: Callable[[], Part]
    ) -> Part:
        while True:
            artifact = _native.Artifact(key, "", False)
            artifact.end_turn()  # The extension's own entry keeps others from building it too.
            if (stored := artifact.found()) is None:
                break
            head, _, data = stored.partition(b"\n")
            about = json.loads(head)
            if (stamps := _stamps(about["read"])) != about["read"]:
                key = [
                    *key,
                    (f"installed headers {len(key)}", digest_of(ascii(stamps).encode()).encode()),
                ]
            elif "refusal" in about:
                raise RefusalError(about["refusal"], log=about["log"])
            else:
                return Part(data, about["read"])

        def keep(about: dict[str, object], data: bytes) -> None:
            self._made.append((artifact, json.dumps(about).encode() + b"\n" + data, maker))

        try:
            part = make()
        except RefusalError as refusal:
            if refusal.is_lasting and refusal.log:
                keep({"read": {}, "refusal": str(refusal), "log": refusal.log}, b"")
            raise
        keep({"read": _stamps(part.read)}, part.data)
        return part

    def store(self) -> None:
        for artifact, data, maker in self._made:
            artifact.store(data, *maker, [])
