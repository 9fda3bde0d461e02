"""The process's settings and counters."""

from __future__ import annotations

import os
from types import SimpleNamespace

from fusejit import _native

StrPath = str | os.PathLike[str]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from contextlib import AbstractContextManager
    from typing import Any, Literal, TypedDict

    from typing_extensions import Unpack

    class Changes(TypedDict, total=False):
        cache_dir: StrPath | None
        cache_size: int | str
        bundles: Sequence[StrPath]
        compile: Literal["on", "warn", "off"]
        record: StrPath | None
        nvrtc: StrPath | None
        cublaslt: StrPath | None
        nccl: StrPath | None
        exact_compiler: bool
        dependent_launch: bool
        lock_timeout: float | str
        remote: str | None
        remote_secret: str | None
        remote_read_only: bool
        remote_expiry: float | str
        remote_timeout: float | str
        remote_ca_file: StrPath | None
        remote_run_unsigned_code: bool


class Counters(SimpleNamespace):
    """Where this process's kernels came from, and what they cost."""

    memory_hits: int
    bundle_hits: int
    disk_hits: int
    remote_hits: int
    compiles: int
    failed_compiles: int
    compile_seconds: float
    """Spent in NVRTC, summed over threads."""
    load_seconds: float
    """Spent handing cubins to the driver."""


class _Change:
    """A change of settings, which a `with` statement takes back at its end."""

    def __init__(self, changes: dict[str, object]) -> None:
        before = settings()
        # The bundles stay open for as long as there is a way back to them.
        self._earlier_bundles = _native.configure(changes, False)
        self._earlier = {name: before[name] for name in changes}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _native.configure(self._earlier, True)
        self._earlier_bundles = None


def settings() -> dict[str, Any]:
    """A copy of the settings in force. They start as the FUSEJIT_ variables say.

    The remote and its secret are objects that configure() takes, and that print no password.
    """
    return _native.settings()


def configure(**changes: Unpack[Changes]) -> AbstractContextManager[None]:
    """Changes settings for every thread: from now on, or for the length of a `with` block.

    The keywords are the fields of C++'s `Config`, such as `cache_dir`, `bundles` and `compile`.
    Kernels are looked up afresh under the new settings, so configure first and preload after.
    """
    return _Change(dict(changes))


def record(path: StrPath) -> AbstractContextManager[None]:
    """Adds each op, kernel and extension in use to a manifest: from now on, or in a `with`."""
    return configure(record=path)


def add_bundle(path: StrPath) -> AbstractContextManager[None]:
    """Takes kernels and extensions from this file too. Raises if it is missing or no bundle."""
    _native.check_bundle(path)
    return configure(bundles=[*settings()["bundles"], path])


def counters() -> Counters:
    """How many kernels were compiled or found, and at what cost, since the process began."""
    return Counters(**_native.counters())
