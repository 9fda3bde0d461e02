"""Gives a device half the host's integer types.

Under NVRTC, each header that declares int64_t makes it long long, and on the host it is long. So
those headers are read first, with other names in place of the types', and the names are then free.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

_LONG = ("int64", "int_least64", "int_fast16", "int_fast32", "int_fast64", "intptr", "intmax")
_TYPES = {f"{stem}_t": "long" for stem in _LONG} | {f"u{stem}_t": "unsigned long" for stem in _LONG}

_SUFFIXES = {"8": ("", ""), "16": ("", ""), "32": ("", "U"), "64": ("L", "UL"), "MAX": ("L", "UL")}
_MACROS = {
    "LONG_MIN": "(-LONG_MAX - 1)",
    "LONG_MAX": f"{2**63 - 1}L",
    "ULONG_MAX": f"{2**64 - 1}UL",
    **{f"{stem.upper()}_MIN": "LONG_MIN" for stem in (*_LONG, "ptrdiff")},
    **{f"{stem.upper()}_MAX": "LONG_MAX" for stem in (*_LONG, "ptrdiff")},
    **{f"U{stem.upper()}_MAX": "ULONG_MAX" for stem in _LONG},
    "SIZE_MAX": "ULONG_MAX",
    **{
        f"{sign}INT{width}_C(x)": f"x##{suffix}" if suffix else "x"
        for width, suffixes in _SUFFIXES.items()
        for sign, suffix in zip(("", "U"), suffixes, strict=True)
    },
}

_DECLARES_NONE = re.compile(r"fusejit/.*|cuda(_fp\d+|_bf16)?\.h|mma\.h|math_constants\.h")

# libcu++ names them in a versioned namespace. The two helpers declare them only for NVRTC.
_FOR_LIBRARIES = """\
#ifdef _CCCL_BEGIN_NAMESPACE_CUDA_STD
_CCCL_BEGIN_NAMESPACE_CUDA_STD using {names}; _CCCL_END_NAMESPACE_CUDA_STD
#else
_LIBCUDACXX_BEGIN_NAMESPACE_STD using {names}; _LIBCUDACXX_END_NAMESPACE_STD
#endif
#include <nv/target>
#undef __CUDACC_RTC__
#include <cuda_awbarrier_helpers.h>
#include <cuda_pipeline_helpers.h>
#define __CUDACC_RTC__ 1"""


def declare_integers(includes: Iterable[str]) -> list[str]:
    """The first lines of a half that has these includes. libcu++ is slow, so not all get it."""
    has_libraries = not all(map(_DECLARES_NONE.fullmatch, includes))
    names = ", ".join(f"::{name}" for name in _TYPES)
    lines = [f"#define {name} nvrtc_{name}" for name in _TYPES]
    lines.append("#include <cstdint>")
    if has_libraries:
        lines.append("#include <cuda/std/cstdint>")
    for name, meaning in _TYPES.items():
        lines += [f"#undef {name}", f"using {name} = {meaning};"]
    for macro, meaning in _MACROS.items():
        lines += [f"#undef {macro.removesuffix('(x)')}", f"#define {macro} {meaning}"]
    lines.append(f"namespace std {{ using {names}; }}")
    if has_libraries:
        lines.append(_FOR_LIBRARIES.format(names=names))
    return lines
