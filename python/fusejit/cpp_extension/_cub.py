"""CUB in a split source. Its device-wide algorithms launch kernels, which are split too."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from pathlib import Path

from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._split.declarations import Parser
from fusejit.cpp_extension._split.launches import rewrite_launches, write_stub
from fusejit.cpp_extension._split.tokens import Edits, Tokens
from fusejit.cpp_extension._tools import Toolkit

PLAIN_NAMESPACES = """CUB_DISABLE_NAMESPACE_MAGIC CUB_IGNORE_NAMESPACE_MAGIC_ERROR
    THRUST_DISABLE_ABI_NAMESPACE THRUST_IGNORE_ABI_NAMESPACE_ERROR""".split()
"""Without these macros, names differ between the halves."""

_LAUNCHER = "thrust/system/cuda/detail/core/triple_chevron_launch.h"
_KERNEL = re.compile(
    r"^template <(?:(?!^template <|^[{}#]).)*?\bCUB_DETAIL_KERNEL_ATTRIBUTES\b.*?^\{?\}$",
    re.MULTILINE | re.DOTALL,
)
_READ_BY_NVRTC = re.compile(
    r"cub/(config|version|util_(arch|macro|math|namespace|policy|ptx|type|vsmem)|grid/"
    r"|iterator/|(agent|block|warp|thread)/|detail/(?!nvtx|launcher|temporary|device_|detect))"
)


def _headers_named(
    kinds: str, words: Collection[str], exists: Callable[[str], object]
) -> list[str]:
    """BlockReduce is in cub/block/block_reduce.cuh, and so on."""
    headers = []
    for word in sorted(words):
        if found := re.match(rf"({kinds})(?=[A-Z])", word):
            stem = re.sub(r"(?<!^)[A-Z]", r"_\g<0>", word).lower()
            headers.append(f"cub/{found[0].lower()}/{stem}.cuh")
    return list(filter(exists, headers))


def device_wide_headers(words: Collection[str], exists: Callable[[str], object]) -> list[str]:
    return _headers_named("Device", words, exists)


def is_of_cccl(header: str) -> bool:
    return header.startswith(("cub/", "cuda/", "nv/", "thrust/"))


def is_device_wide(path: str, text: str) -> bool:
    """Whether a file has host code beside what kernels need."""
    name = "cub/" + path.rpartition("/cub/")[2]
    return "/cub/" in path and not _READ_BY_NVRTC.match(name)


def parts_of(header: str, words: Collection[str], toolkit: Toolkit, is_device: bool) -> list[str]:
    """What a half reads for one of CUB's headers. cub.cuh is slow, and is not for NVRTC."""
    if header != "cub/cub.cuh":
        return [header] * bool(not is_device or _READ_BY_NVRTC.match(header))
    kinds = "Block|Warp" if is_device else "Block|Warp|Device"
    named = _headers_named(kinds, words, lambda name: _find(name, toolkit))
    return ["cub/thread/thread_operators.cuh", *named]


def _find(header: str, toolkit: Toolkit) -> Path | None:
    return next(filter(Path.is_file, (folder / header for folder in toolkit.include_dirs)), None)


@functools.cache
def host_replacements(toolkit: Toolkit) -> dict[str, str]:
    """CUB's headers that define or launch kernels, as the host half has them."""
    launcher = _find(_LAUNCHER, toolkit)
    if launcher is None:
        raise RefusalError("this version of CUB launches its kernels otherwise", about="split")
    root = Path(str(launcher).removesuffix(_LAUNCHER))
    files = {_LAUNCHER: re.sub(r".*<<<.*", _launch, launcher.read_text(encoding="latin-1"))}
    for path in [root / "cub/util_device.cuh", *sorted(root.glob("cub/device/**/*.cuh"))]:
        text = path.read_text(encoding="latin-1")
        if "CUB_DETAIL_KERNEL_ATTRIBUTES" in text:
            files[str(path.relative_to(root))] = _KERNEL.sub(_stub, text)
    return files


def _launch(line: re.Match[str]) -> str:
    tokens = Tokens(line[0])
    edits = Edits(tokens)
    rewrite_launches(tokens, 0, len(tokens), edits)
    return edits.result()


def _stub(definition: re.Match[str]) -> str:
    """A kernel that cannot be read is deleted, so that only an algorithm which needs it fails."""
    try:
        tokens = Tokens(definition[0])
        (kernel,) = Parser(tokens).declarations(0, len(tokens))
    except (RefusalError, ValueError):
        return definition[0].partition("\n{")[0] + " = delete;"
    edits = Edits(tokens)
    write_stub(kernel, tokens[kernel.name_range().start], edits)
    return edits.result()
