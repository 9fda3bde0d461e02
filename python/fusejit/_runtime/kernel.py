"""Users' own kernels."""

from __future__ import annotations

import os
from operator import index
from types import SimpleNamespace

from fusejit import _native
from fusejit._runtime.params import Param, to_param
from fusejit._runtime.settings import StrPath
from fusejit._runtime.streams import device_index, stream_handle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    Extent = int | Sequence[int]


class KernelInfo(SimpleNamespace):
    """What compiling a kernel gave."""

    id: str
    """As `fusejit cache` shows it."""
    symbol: str
    """The lowered name, as profilers show it."""
    registers: int
    shared_bytes: int
    local_bytes: int
    spill_bytes: int
    log: str
    """The compiler's warnings."""


class Kernel:
    """A CUDA kernel, compiled at its first launch and cached.

    `source` is CUDA C++ text, or a `pathlib.Path` to a file of it. `name` is a `__global__`
    function, or an instance of a template such as `scale<T, N>`. The source and its headers are
    read now.

    `include_dirs` are searched for the source's headers, and `headers` gives them as text. `flags`
    go to NVRTC. `arch_specific` compiles for sm_90a in place of sm_90, and so on.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str,
        *,
        include_dirs: Sequence[StrPath] = (),
        headers: Mapping[str, str] | None = None,
        flags: Sequence[str] = (),
        arch_specific: bool = False,
    ) -> None:
        for argument, value in ("include_dirs", include_dirs), ("flags", flags):
            if isinstance(value, str | os.PathLike):
                raise TypeError(f"{argument} must be a list, as in [{value!r}]")
        if isinstance(source, str) and source.endswith((".cu", ".cuh")) and "\n" not in source:
            raise TypeError(f"a str is the source itself; for a file, pass Path({source!r})")
        is_text = isinstance(source, str)
        options = [os.path.abspath(path) for path in include_dirs], dict(headers or {}), list(flags)
        self._recipe = (
            is_text,
            source if is_text else os.path.abspath(source),
            name,
            *options,
            arch_specific,
        )
        self._template = _native.Template(
            _native.Source(str(source)) if is_text else _native.Source.from_file(source),
            name,
            *options,
            bool(arch_specific),
        )
        self._bind({})

    def _bind(self, params: dict[str, Param]) -> None:
        self._params = params
        self._native = self._template.specialize(tuple((n, *param) for n, param in params.items()))
        self._specializations: dict[tuple[Any, ...], Kernel] = {}

    def specialize(self, /, **params: Any) -> Kernel:
        """This kernel with more compile-time parameters, which are declared ahead of its source.

        A dtype of torch, NumPy or JAX, or a DType, becomes a type alias. A bool, int or str becomes
        a constant. A float becomes a `double`, and a `numpy.float32` or `ctypes.c_float` a `float`.
        """
        added = {name: to_param(name, value) for name, value in params.items()}
        key = tuple(added.items())
        kernel = self._specializations.get(key)
        if kernel is None:
            kernel = object.__new__(Kernel)
            kernel._recipe, kernel._template = self._recipe, self._template
            kernel._bind(self._params | added)
            self._specializations[key] = kernel
        return kernel

    def launch(
        self,
        *arguments: object,
        grid: Extent,
        block: Extent,
        shared_bytes: int = 0,
        cluster: Extent = 1,
        stream: object = None,
        device: object = None,
        dependent_launch: bool = False,
        cooperative: bool | None = None,
        strided: bool = False,
    ) -> None:
        """Checks the arguments against the kernel's parameters, and launches it.

        A pointer takes a torch tensor, a CuPy or other DLPack array, an address or None. Arrays
        must be contiguous unless `strided` is set. A number takes a Python number that fits. Any
        other type takes its bytes.

        The launch goes to the arrays' device and their library's current stream, unless `device`
        or `stream` says otherwise. With arrays of a library other than torch and CuPy, the call
        waits for the kernel. By default it is `cooperative` if the kernel syncs its whole grid.
        """
        self._native.launch(
            arguments,
            (grid, block, cluster),
            index(shared_bytes),
            -1 if stream is None else stream_handle(stream),
            -1 if device is None else device_index(device),
            bool(dependent_launch),
            -1 if cooperative is None else int(bool(cooperative)),
            bool(strided),
        )

    def preload(self, *, device: object = None) -> KernelInfo:
        """Does now all that the first launch on a device would do, except launch."""
        return KernelInfo(**self._native.preload(device_index(device)))

    def compile(self, arch: str) -> KernelInfo:
        """Fetches or compiles the cubin for an architecture such as "sm_90". Needs no GPU."""
        return KernelInfo(**self._native.compile(str(arch)))

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return self._recipe, self._params

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Reads any files again."""
        from pathlib import Path

        (is_text, source, name, folders, headers, flags, specific), params = state
        Kernel.__init__(
            self,
            source if is_text else Path(source),
            name,
            include_dirs=folders,
            headers=headers,
            flags=flags,
            arch_specific=specific,
        )
        self._bind(params)

    def __repr__(self) -> str:
        return f"<fusejit.Kernel {self._native.describe()}>"
