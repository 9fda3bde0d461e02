"""Completes the halves of a split source: the headers that each needs, and checks on macros."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusejit.cpp_extension._integers import declare_integers
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._snapshot import Snapshot, is_standard_header
from fusejit.cpp_extension._split import NVCC_MACROS, Half, Split
from fusejit.cpp_extension._tools import Toolkit

_MOST_BYTES = 1 << 20
"""Above this, nvcc is about as quick as the splitter."""

# A toolkit header can cost more than all the rest, so a half gets it only if it has such a word.
_TRIGGERS = {
    r"cuda\.h": r"cu[A-Z]|CU[a-z_]|CUDA_(ERROR|SUCCESS)",
    r"cuda_fp16\.h": r".*half|CUDART_\w+_FP16|__h[a-z]",
    r"cuda_bf16\.h": r".*bfloat16|CUDART_\w+_BF16",
    r"cuda_fp8\.h": r".*fp8",
    r"cublas(_v2|_api|Lt|Xt)?\.h": r"(?i)cublas",
    r"cudnn\.h": r"(?i)cudnn",
    r"curand(_kernel)?\.h": r"(?i)curand",
    r"mma\.h": r"wmma|nvcuda",
    r"cooperative_groups(\.h|/.*)": r"cooperative_groups",
    r"cub/.*": r"cub$",
    r"thrust/.*": r"thrust$",
}
_FOR_DEVICE_ONLY = re.compile(
    r"mma\.h|cooperative_groups(\.h|/.*)|cub/.*|cuda_(pipeline|awbarrier)(_primitives)?\.h"
)
_FOR_HOST_ONLY = re.compile(
    r"fusejit/(torch|context)\.h|cuda_runtime(_api)?\.h|device_(launch_parameters|functions)\.h"
    r"|cu(blas|dnn|sparse|fft|solver)(_v2|_api|Lt|Xt|Dn|Sp)?\.h|curand\.h|nccl\.h|nvToolsExt\.h|nvtx3/.*"
)
_BROUGHT_BY_TORCH = ("cuda_fp16.h", "cuda_bf16.h")

# Macros that a condition may test, because both halves have them as nvcc would.
_SAME_IN_BOTH = re.compile(
    r"__CUDA_ARCH__|__cplusplus|NDEBUG|CUDART_VERSION|CUDA_VERSION|__CUDA_NO_\w+|INFINITY|NAN"
    r"|M_(E|LOG2E|LOG10E|LN2|LN10|PI|PI_2|PI_4|1_PI|2_PI|2_SQRTPI|SQRT2|SQRT1_2)"
    r"|(FLT|DBL|U?INT|U?L?LONG)_(MIN|MAX|EPSILON)|TORCH_(EXTENSION_NAME|VERSION_(MAJOR|MINOR|PATCH))"
)
# These come from nvcc itself, or from a header that both halves may leave out.
_ONLY_WITH_NVCC = re.compile(
    r"__(CUDACC|NVCC|NV)_|_*(CUDA_FP|CUDA_BF|CUB_|_CG_|THRUST_|CUBLAS_V|CUDNN_[MPV])"
)


@dataclass
class Halves:
    host: dict[str, str]
    """By name. The unit is first."""
    device: dict[str, str]
    certain_kernels: list[str]


def make_halves(
    index: int, snapshot: Snapshot, macros: Sequence[str], toolkit: Toolkit, wanted: Iterable[str]
) -> Halves:
    unit = snapshot.units[index]
    files = {name: file.text for name, file in snapshot.files_of(unit).items()}
    if sum(map(len, files.values())) > _MOST_BYTES:
        raise RefusalError(f"{unit} and its headers are too large to split")
    defines = [f"#define {flag[2:].replace('=', ' ', 1)}" for flag in macros if flag[1] == "D"]
    split = Split(index, files, defines, wanted)
    if "thrust" in split.host.words | split.device.words:
        raise RefusalError(f"{unit} uses Thrust")
    if "cub" in split.host.words and any(re.match(r"Device[A-Z]", w) for w in split.host.words):
        raise RefusalError(f"{unit} uses CUB's device-wide algorithms")
    if "CUDA_API_PER_THREAD_DEFAULT_STREAM" in split.macros:
        raise RefusalError(f"{unit} asks for a default stream for each thread")
    changed = {
        d.operands[0]
        for ds in split.directives.values()
        for d in ds
        if d.kind in ("define", "undef") and d.operands
    }
    if "NDEBUG" in changed and "assert" in split.device.words:
        raise RefusalError(f"{unit} sets NDEBUG for its kernels")

    given = {flag[2:].partition("=")[0] for flag in macros}
    unsure = sorted(
        name
        for name in split.macros.tested - given - NVCC_MACROS
        if not _SAME_IN_BOTH.fullmatch(name)
    )
    if left_out := list(filter(_ONLY_WITH_NVCC.match, unsure)):
        raise RefusalError(f"{unit} tests {left_out[0]}")

    texts = []
    for half in (split.host, split.device):
        includes = _choose_includes(split, half, toolkit)
        texts.append(half.texts())
        head = _head(half, half is split.device, toolkit, includes) + _must_be_undefined(unsure)
        tail = _must_be_undefined([name for name in unsure if name not in split.macros])
        texts[-1][unit] = f"{head}#line 1\n{texts[-1][unit]}\n\n{tail}"
    return Halves(texts[0], texts[1], split.certain_kernels())


def _is_wanted(header: str, half: Half) -> bool:
    for pattern, trigger in _TRIGGERS.items():
        if re.fullmatch(pattern, header):
            return any(re.match(trigger, word) for word in half.words)
    return True


def _head(half: Half, is_device: bool, toolkit: Toolkit, includes: list[str]) -> str:
    major, minor = toolkit.version // 1000, toolkit.version % 1000 // 10
    values = {"__CUDACC_VER_MAJOR__": major, "__CUDACC_VER_MINOR__": minor}
    lines = [f"#define FUSEJIT{name} {values.get(name, 1)}" for name in sorted(NVCC_MACROS)]
    lines.append(f"#define CUDA_VERSION {toolkit.version}")
    if is_device:  # CUDART_VERSION itself is NVRTC's version, and libcu++ insists on that.
        lines.append(f"#define fusejit_CUDART_VERSION {toolkit.version}")
        lines += declare_integers(includes)
    lines.append(f"#include <fusejit/{'device' if is_device else 'host'}_half.h>")
    lines += [f"#include <{header}>" for header in _BROUGHT_BY_TORCH if _is_wanted(header, half)]
    return "\n".join(lines) + "\n"


def _must_be_undefined(names: Sequence[str]) -> str:
    """A macro that only one half's headers define would send the two down different branches."""
    return "".join(
        f"#ifdef {name}\n#error the source tests {name}, which its halves may not share\n#endif\n"
        for name in names
    )


def _choose_includes(split: Split, half: Half, toolkit: Toolkit) -> list[str]:
    """Gives the installed headers that the half keeps."""
    is_device, kept = half is split.device, []
    for name, directives in split.directives.items():
        for directive in directives:
            if directive.kind != "include" or directive.operands[:1] != ["<"]:
                continue
            header = "".join(directive.operands[1:-1])
            is_others = (_FOR_HOST_ONLY if is_device else _FOR_DEVICE_ONLY).fullmatch(header)
            is_in_head = is_device and is_standard_header(header)
            if is_others or is_in_head or not _is_wanted(header, half):
                half.edits[name].erase(directive.tokens)
                continue
            kept.append(header)
            if header == "cub/cub.cuh":
                half.edits[name].erase(directive.tokens[2:])
                half.edits[name].insert(directive.tokens[2].start, '"fusejit_cub.cuh"')
                half.extra["fusejit_cub.cuh"] = _parts_of_cub(half.words, toolkit)
    return kept


def _parts_of_cub(words: set[str], toolkit: Toolkit) -> str:
    """cub.cuh itself is not for NVRTC. BlockReduce is in block/block_reduce.cuh, and so on."""
    headers = ["cub/thread/thread_operators.cuh"]
    for word in sorted(words):
        if found := re.match(r"(Block|Warp)(?=[A-Z])", word):
            stem = re.sub(r"(?<!^)[A-Z]", r"_\g<0>", word).lower()
            header = f"cub/{found[0].lower()}/{stem}.cuh"
            if any((folder / header).is_file() for folder in toolkit.include_dirs):
                headers.append(header)
    return "".join(f"#include <{header}>\n" for header in headers)
