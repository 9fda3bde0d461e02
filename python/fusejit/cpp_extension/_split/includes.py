"""Completes a half: the installed headers that it keeps, and the lines that it starts with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._snapshot import is_standard_header
from fusejit.cpp_extension._split.integers import declare_integers

INCLUDE = re.compile(r"^#include <(.*)>$", re.MULTILINE)

# A toolkit header can cost more than all the rest, so a half gets it only if it has such a word.
_TRIGGERS = {
    r"cuda\.h": r"cu[A-Z]|CU[a-z_]|CUDA_(ERROR|SUCCESS|VERSION)",
    r"cuda_fp16\.h": r".*half|CUDART_\w+_FP16|__h[a-z]",
    r"cuda_bf16\.h": r".*bfloat16|CUDART_\w+_BF16",
    r"cuda_fp8\.h": r".*fp8",
    r"cublas(_v2|_api|Lt|Xt)?\.h": r"(?i)cublas",
    r"cudnn\.h": r"(?i)cudnn",
    r"curand(_kernel)?\.h": r"(?i)curand",
    r"mma\.h": r"wmma|nvcuda",
    r"cooperative_groups(\.h|/.*)": r"cooperative_groups",
    r"cuda_(pipeline|awbarrier)(_primitives)?\.h": r"__pipeline|__mbarrier|nvcuda",
    r"cuda/.*": r"cuda$",
    r"cub/.*": r"cub$",
    r"thrust/.*": r"thrust$",
}
_FOR_DEVICE_ONLY = re.compile(
    r"mma\.h|cooperative_groups(\.h|/.*)|cuda_(pipeline|awbarrier)(_primitives)?\.h"
    r"|device_(atomic_)?functions\.h|sm_\d+_\w+\.h|math_functions\.h"
)
_FOR_HOST_ONLY = re.compile(
    r"cuda_runtime(_api)?\.h|device_(launch_parameters|(atomic_)?functions)\.h|math_functions\.h"
    r"|cu(blas|dnn|sparse|fft|solver)(_v2|_api|Lt|Xt|Dn|Sp)?\.h|curand\.h|nccl\.h|nvToolsExt\.h"
    r"|nvtx3/.*|cuda_profiler_api\.h|Python\.h|vector_(types|functions)\.h|sm_\d+_\w+\.h"
    r"|driver_(types|functions)\.h|builtin_types\.h|cuda/std/__cuda/.*"
    r"|thrust/(?!(tuple|pair|swap|.*/make_load_iterator)\.h).*"
)
_DEPENDENT_LAUNCH = r"cudaGridDependencySync|cudaTriggerProgrammaticLaunch|<cub/agent/"
# Under nvcc, torch's headers include these, so a source may use them unasked.
_BROUGHT_BY_TORCH = {
    r"(?<!\w::)\bcuda::(ceil_div|round_up|round_down)\b": ["cuda/cmath"],
    r"\bcuda::std::": ["cuda/std/limits", "cuda/std/type_traits", "cuda/std/utility"],
}

# What the standard headers that NVRTC is given lack, by the header of libcu++ that has it.
_FROM_LIBCUDACXX = {
    "array": "array size",
    "complex": "complex",
    "functional": "plus minus multiplies divides modulus negate less less_equal greater"
    " greater_equal equal_to not_equal_to logical_and logical_or bit_and bit_or bit_xor invoke",
    "tuple": "tuple make_tuple tie forward_as_tuple tuple_size tuple_size_v tuple_element_t apply",
    "type_traits": "invoke_result invoke_result_t is_invocable is_invocable_v is_scalar"
    " is_scalar_v is_pod extent extent_v add_lvalue_reference add_lvalue_reference_t",
}


def _is_wanted(header: str, words: set[str]) -> bool:
    for pattern, trigger in _TRIGGERS.items():
        if re.fullmatch(pattern, header):
            return any(map(re.compile(trigger).match, words))
    return True


def is_optional(header: str, words: set[str]) -> bool:
    """Whether it need not be installed: a half may leave it out, and no #if can need its macros."""
    macros = {*filter(str.isupper, words)}
    return header == "cuda_profiler_api.h" or not _is_wanted(header, macros)


def _brought_by_torch(text: str) -> list[str]:
    return [
        h for use, headers in _BROUGHT_BY_TORCH.items() if re.search(use, text) for h in headers
    ]


def _including(headers: Iterable[str]) -> str:
    return "\n".join(f"#include <{each}>" for each in headers)


def complete_host_half(
    text: str, words: set[str], head: str, replace: Callable[[str], list[str]]
) -> str:
    """`replace` gives the headers that are read in place of one."""

    def choose(include: re.Match[str]) -> str:
        headers = [] if _FOR_DEVICE_ONLY.fullmatch(include[1]) else replace(include[1])
        return _including(each for each in headers if _is_wanted(each, words))

    start = _including(["fusejit/host_half.h", *_brought_by_torch(text)])
    return f"{start}\n{head}{INCLUDE.sub(choose, text)}"


def complete_device_half(
    text: str, words: set[str], head: str, replace: Callable[[str], list[str]]
) -> str:
    if "assert" in words and re.search(r"^#(define|undef) NDEBUG\b", text, re.MULTILINE):
        raise RefusalError("the source sets NDEBUG for its kernels", about="split")
    kept: list[str] = []

    def choose(include: re.Match[str]) -> str:
        header = include[1]
        if is_standard_header(header) or _FOR_HOST_ONLY.fullmatch(header):
            return ""
        chosen = [each for each in replace(header) if _is_wanted(each, words)]
        kept.extend(chosen)
        return _including(chosen)  # A #line always follows.

    text = INCLUDE.sub(choose, text)
    borrowed = []
    for header, names in _FROM_LIBCUDACXX.items():
        if used := [
            name for name in names.split() if re.search(rf"(?<!cuda::)\bstd::{name}\b", text)
        ]:
            kept.append(f"cuda/std/{header}")
            used += ["get"] * (header in ("array", "tuple"))
            borrowed.append(f"#include <{kept[-1]}>")
            borrowed += [f"namespace std {{ using cuda::std::{name}; }}" for name in used]
    if "cuda/std/array" not in kept:
        borrowed.append("#include <array>")
    if "tuple" in words and "cuda/std/tuple" in kept:
        _check_no_tuple_is_shared(text)
    brought = _brought_by_torch(text)
    if re.search(_DEPENDENT_LAUNCH, text):  # nvcc includes it unasked.
        brought.insert(0, "cuda_device_runtime_api.h")
    lines = [*declare_integers([*kept, *brought]), "#include <fusejit/device_half.h>", *borrowed]
    return "\n".join([*lines, head, _including(brought), text])


def _check_no_tuple_is_shared(text: str) -> None:
    """libcu++ orders a tuple's members otherwise than the host's library does."""
    parameter = r"__global__[^;{]*\bstd::tuple\b"
    alias_or_member = r"(using|typedef)[^;{]*std::tuple\b|std::tuple\b[^;{}()=]*;"
    if re.search(f"{parameter}|{alias_or_member}", text):
        raise RefusalError("a kernel may be given a std::tuple", about="split")
