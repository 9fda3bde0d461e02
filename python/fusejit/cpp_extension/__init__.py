"""torch.utils.cpp_extension's load, load_inline and classes for setup.py, without the wait.

The arguments are torch's. The module's `__fusejit_route__` says which route built it, and its
`__fusejit_reason__` why. `routes`, or else FUSEJIT_EXTENSION_ROUTES, names those that may:

    nvrtc   kernels through NVRTC, and host code against small headers: ours, or a few of torch's
    hybrid  kernels through NVRTC, and host code against all the headers that it includes
    nvcc    nvcc, for the sources that NVRTC cannot compile
    torch   torch's own build, with a warning
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusejit._errors import InvalidArgumentError
from fusejit._runtime.settings import StrPath
from fusejit.cpp_extension._flags import split_words
from fusejit.cpp_extension._request import (
    RefusalError,
    Request,
    Source,
    binding_code,
    inline_source,
    read_sources,
)
from fusejit.cpp_extension._routes import Loader, choose_routes

if TYPE_CHECKING:
    from fusejit.cpp_extension._setuptools import BuildExtension, CppExtension, CUDAExtension

__all__ = ["BuildExtension", "CUDAExtension", "CppExtension", "load", "load_inline"]

_originals: dict[str, Callable[..., Any]] = {}
"""torch's functions, once ours have taken their place."""
_is_torchs_turn = ContextVar("_is_torchs_turn", default=False)


def __getattr__(name: str) -> object:
    """What a setup.py uses is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusejit.cpp_extension import _setuptools

    return getattr(_setuptools, name)


def load(
    name: str,
    sources: StrPath | Sequence[StrPath],
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    routes: str | Sequence[str] | None = None,
) -> Any:
    """Builds an extension from files, or finds it in the cache, and gives its module."""
    arguments = dict(locals())

    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    return _load(load, arguments, lambda: read_sources(paths))


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str],
    cuda_sources: str | Sequence[str] | None = None,
    sycl_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
    *,
    routes: str | Sequence[str] | None = None,
) -> Any:
    """Builds an extension from strings, or finds it in the cache, and gives its module."""
    arguments = dict(locals())

    def includes(*headers: str) -> str:
        return "" if no_implicit_headers else "".join(f"#include <{each}>\n" for each in headers)

    def join_sources() -> list[Source]:
        binding = ""
        if functions is not None:
            docs = functions
            if not isinstance(docs, Mapping):
                docs = {each: each for each in _strings("functions", docs)}
            binding = binding_code(docs, with_pytorch_error_handling)
        head, parts = includes("torch/extension.h"), _strings("cpp_sources", cpp_sources)
        sources = [inline_source("main.cpp", head, "cpp_sources", parts, binding)]
        if cuda_sources:
            head = includes("torch/types.h", "cuda.h", "cuda_runtime.h")
            parts = _strings("cuda_sources", cuda_sources)
            sources.append(inline_source("cuda.cu", head, "cuda_sources", parts))
        return sources

    return _load(load_inline, arguments, join_sources)


def _jit_compile(*arguments: Any, **options: Any) -> Any:
    """torch's function of this name takes what load does, and its own load calls it."""
    import inspect

    original = _originals["_jit_compile"]
    if _is_torchs_turn.get():
        return original(*arguments, **options)
    return load(**inspect.signature(original).bind(*arguments, **options).arguments)


def _strings(label: str, given: object) -> list[str]:
    values = [given] if isinstance(given, str) else given
    if not isinstance(values, Sequence) or not all(isinstance(each, str) for each in values):
        raise InvalidArgumentError(f"{label} must be a string or a list of strings, not {given!r}")
    return list(values)


def _load(
    function: Callable[..., Any], given: dict[str, Any], make_sources: Callable[[], list[Source]]
) -> Any:
    routes = choose_routes(given.pop("routes"))

    def make_request() -> Request:
        for option in ("sycl_sources", "with_sycl", "is_standalone"):
            if given.get(option):
                raise RefusalError(f"{option} is given")
        sources = make_sources()
        folder, with_cuda = given["build_directory"], given["with_cuda"]
        flags = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
        cflags, cuda_cflags, ldflags = (
            split_words(_strings(each, given[each] or [])) for each in flags
        )
        paths = [os.fspath(path).strip() for path in given["extra_include_paths"] or []]
        return Request(
            name=given["name"],
            sources=sources,
            cflags=cflags,
            cuda_cflags=cuda_cflags,
            ldflags=ldflags,
            include_paths=[Path(os.path.abspath(path)) for path in paths],
            build_directory=Path(os.path.abspath(folder)) if folder else None,
            with_cuda=any(each.is_cuda for each in sources)
            if with_cuda is None
            else bool(with_cuda),
            verbose=bool(given["verbose"]),
            is_python_module=bool(given["is_python_module"]),
        )

    return Loader(given["name"], routes, lambda: _call_torch(function, given)).load(make_request)


def _call_torch(ours: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Passes only what differs from the defaults, since an older torch has fewer arguments."""
    import inspect

    from torch.utils import cpp_extension

    parameters = inspect.signature(ours).parameters
    changed = {
        name: value for name, value in given.items() if value is not parameters[name].default
    }
    before = _is_torchs_turn.set(True)
    try:
        return _originals.get(ours.__name__, getattr(cpp_extension, ours.__name__))(**changed)
    finally:
        _is_torchs_turn.reset(before)
