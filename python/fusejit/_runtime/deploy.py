"""Getting kernels ready before they are needed."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

from fusejit import _native
from fusejit._errors import BuildError, InvalidArgumentError
from fusejit._runtime.kernel import Kernel
from fusejit._runtime.params import to_param
from fusejit._runtime.settings import StrPath
from fusejit._runtime.streams import device_index

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


def _listing() -> Any:
    """None without transformers. That layer is above this one, since it runs the model."""
    can_run = all(map(find_spec, ("torch", "transformers")))
    return import_module("fusejit._models._listing") if can_run else None


def is_traced_whole(path: str) -> bool:
    """Whether it is a multimodal model's config that transformers can build."""
    listing = _native.lists_only_text(path) and _listing()
    return bool(listing and listing.can_build(path))


class Manifest:
    """The kernels and extensions that a workload needs. Its `add` methods return it."""

    def __init__(self) -> None:
        self._native = _native.Manifest()
        self._files: set[str] = set()
        """The real paths that it was read from."""

    @classmethod
    def from_file(cls, path: StrPath) -> Manifest:
        """Reads a manifest file, the manifest that a bundle carries, or a model."""
        if _native.is_model(os.fspath(path)):
            return cls.from_model(path)
        manifest = cls()
        manifest._native = _native.Manifest.from_file(os.fspath(path))
        manifest._files.add(_real(path))
        return manifest

    @classmethod
    def from_model(
        cls,
        path: StrPath,
        *,
        dtype: Any = None,
        tensor_parallel: int = 1,
        training: bool = False,
        trust_remote_code: bool = False,
    ) -> Manifest:
        """The kernels of a patched model, from its config.json or the folder that holds that.

        `dtype` is by default the config's. `training` adds the backward passes. A checkpoint's own
        code runs only with `trust_remote_code`.
        """
        name = "" if dtype is None else str(to_param("dtype", dtype)[1])
        options = os.fspath(path), name, tensor_parallel, training
        is_traced = trust_remote_code or is_traced_whole(options[0])
        listed = "" if is_traced else _native.Manifest.from_model(*options)
        manifest = cls()
        if not isinstance(listed, str):
            manifest._native = listed
        elif listing := _listing():
            listing.add(manifest, *options, trust_remote_code)
        else:
            raise InvalidArgumentError(listed or "trust_remote_code needs torch and transformers")
        return manifest

    @classmethod
    def from_json(cls, text: str) -> Manifest:
        """Reads a manifest from text, such as `to_json` gives."""
        manifest = cls()
        manifest._native = _native.Manifest.from_json(text)
        return manifest

    def to_json(self) -> str:
        """The manifest as text, with your own kernels' sources inside, so that it stands alone."""
        return self._native.to_json()

    def add_op(self, op: str, /, **params: Any) -> Manifest:
        """Adds a built-in op, with the parameters that `fusejit ops` lists.

        Lists give every combination: `add_op("rms_norm", hidden=[4096, 8192], dtype="bf16")`.
        """
        words = [op]
        for name, given in params.items():
            values = given if isinstance(given, (list, tuple, range)) else [given]
            if not values:
                raise InvalidArgumentError(f"{op}: {name} has no value")
            words.append(f"{name}={','.join(str(to_param(name, value)[1]) for value in values)}")
        self._native.add_op(" ".join(words))
        return self

    def add_kernel(self, kernel: Kernel) -> Manifest:
        """Adds one specialization of a kernel of your own."""
        self._native.add_kernel(kernel._native)
        return self

    def add_graph(self, graph: str) -> Manifest:
        """Adds one of the `graphs` of a fused function's plan."""
        self._native.add_graph(graph)
        return self

    def add_arch(self, arch: str) -> Manifest:
        """Adds an architecture to build for, such as "sm_90"."""
        self._native.add_arch(str(arch))
        return self

    def add(self, other: Manifest) -> Manifest:
        """Adds all that another manifest holds."""
        self._native.add(other._native)
        self._files |= other._files
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest.from_json, (self.to_json(),), {"_files": self._files}

    def __len__(self) -> int:
        return self._native.size()


class WarmReport(SimpleNamespace):
    """How many kernels had to be compiled, and how many were stored already."""

    compiled: int
    cached: int
    published: int
    """Sent to the remote cache, which lacked them."""
    unpublished: int
    """Not sent, because the remote failed."""


def warm(
    manifest: Manifest | StrPath, *, archs: str | Sequence[str] = (), jobs: int = 0
) -> WarmReport:
    """Puts a manifest's kernels in the disk cache, unless a bundle has them, and in the remote.

    With `archs`, such as "sm_90", it needs no GPU and does not initialise CUDA. Without, it takes
    the manifest's or else this machine's. `jobs` is the number of threads; 0 is one per core.
    If any kernel fails, the rest are built and then BuildError is raised. An extension is not
    built here: it fails unless a cache or a named bundle has it.
    """
    return _report(*_native.warm(_open(manifest)._native, _listed(archs), _counted(jobs)))


def pack(
    manifest: Manifest | StrPath, path: StrPath, *, archs: str | Sequence[str] = (), jobs: int = 0
) -> WarmReport:
    """Like warm(), and writes the kernels to a bundle file. After a failure it writes nothing.

    If the manifest was read from that bundle, what others have added to the bundle since is kept.
    """
    opened = _open(manifest)
    extends = _real(path) in opened._files
    return _report(*_native.pack(opened._native, path, _listed(archs), _counted(jobs), extends))


def preload(manifest: Manifest | StrPath, *, device: object = None) -> None:
    """Loads a manifest's kernels onto a device, so that no first call compiles or waits."""
    _native.preload(_open(manifest)._native, device_index(device))


def _open(manifest: Manifest | StrPath) -> Manifest:
    return manifest if isinstance(manifest, Manifest) else Manifest.from_file(manifest)


def _real(path: StrPath) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _listed(archs: str | Sequence[str]) -> list[str]:
    return [archs] if isinstance(archs, str) else [str(arch) for arch in archs]


def _counted(jobs: int) -> int:
    if not 0 <= jobs <= 4096:
        raise InvalidArgumentError(f"jobs is {jobs}; it must be from 0 to 4096")
    return jobs


def _report(
    compiled: int, cached: int, published: int, unpublished: int, failures: list[tuple[str, str]]
) -> WarmReport:
    if not failures:
        return WarmReport(
            compiled=compiled, cached=cached, published=published, unpublished=unpublished
        )
    total = compiled + cached + len(failures)
    kernel, why = failures[0]
    raise BuildError(f"{len(failures)} of {total} kernels failed, first {kernel}: {why}", failures)
