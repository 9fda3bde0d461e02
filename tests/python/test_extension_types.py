"""A kernel's types through NVRTC are those of the host's half, and those that nvcc gives."""

import pytest

from extension_sources import ATOMIC_ADD, load_run
from test_extension_routes import IDENTITY, needs_nvcc

SIGNED = {
    "signed char": "int8_t int_least8_t int_fast8_t",
    "short": "int16_t int_least16_t",
    "int": "int32_t int_least32_t",
    "long": "int64_t int_least64_t int_fast16_t int_fast32_t int_fast64_t intptr_t intmax_t",
}
NAMES = {"ptrdiff_t": "long", "size_t": "unsigned long"}
for kind, names in SIGNED.items():
    NAMES |= dict.fromkeys(names.split(), kind)
    NAMES |= {f"u{name}": "unsigned " + kind.removeprefix("signed ") for name in names.split()}

EXPRESSIONS = {
    "long": "INT64_MIN INT64_MAX INT64_C(1) INTPTR_MAX INTMAX_C(1) PTRDIFF_MIN LONG_MAX",
    "unsigned long": "UINT64_MAX UINT64_C(1) UINTPTR_MAX UINT_FAST16_MAX SIZE_MAX ULONG_MAX",
    "int": "INT8_C(1) UINT16_C(1) UINT8_MAX",
    "float": "pow(1.f,1.f) PASTE(po,w)(1.f,1.f)",
    "double": "pow(1.f,2) std::pow(2,2) PASTE(po,w)(1.f,2)",
    "bool": " ".join(
        f"{spelling}({value})"
        for name in ("isnan", "isinf", "isfinite", "signbit")
        for spelling in (name, f"::{name}", f"std::{name}", f"PASTE({name[:2]},{name[2:]})")
        for value in ("1.f", "1.0", "1", "at::Half(1)")
    ),
}

# Each declares the integer types for NVRTC in its own way, or uses them.
LIBRARIES = r"""
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cub/block/block_reduce.cuh>
#include <cuda/std/cmath>
#include <cuda/std/cstdint>
#include <cuda_awbarrier.h>
#include <cuda_pipeline.h>

__global__ void uses_them(int64_t* x) {
  using Reduce = cub::BlockReduce<int64_t, 32>;
  __shared__ Reduce::TempStorage storage;
  __shared__ uint64_t barrier, copy;
  __mbarrier_init(&barrier, 32);
  __pipeline_memcpy_async(&copy, x, 8);
  cooperative_groups::this_thread_block().sync();
  *x = Reduce(storage).Sum(x[threadIdx.x]) + cuda::std::isnan(cuda::std::pow(1.f, float(*x)));
}
void launch_it() { uses_them<<<1, 32>>>(nullptr); }
"""


def source(has_libraries):
    spaces = ["", "std::", "cuda::std::"][: 2 + has_libraries]
    types = {space + name: kind for space in spaces for name, kind in NAMES.items()}
    types |= {f"PASTE({name[:-2]}, _t)": kind for name, kind in NAMES.items()}
    types |= {
        f"decltype({e})": kind for kind, listed in EXPRESSIONS.items() for e in listed.split()
    }
    checks = "".join(f"static_assert(std::is_same_v<{a}, {b}>);\n" for a, b in types.items())
    return f"""{LIBRARIES * has_libraries}
        #define PASTE(a, b) a##b
        template <class T> __global__ void k(T) {{
          static_assert(std::is_same_v<T, PASTE(int, 64_t)>);
          {checks}
        }}
        void f(torch::Tensor x) {{ k<<<1, 1>>>(x.numel()); {checks} }}
        {IDENTITY}"""


@pytest.mark.parametrize(
    ("route", "has_libraries"),
    [("nvrtc", False), ("nvrtc", True), pytest.param("nvcc", True, marks=needs_nvcc)],
)
def test_integer_types_and_predicates_are_the_same_on_each_route(route, has_libraries):
    assert load_run(source(has_libraries), routes=route).__fusejit_route__ == route


@pytest.mark.parametrize("route", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_atomic_addition_builds_for_each_real_type_that_torch_has(route):
    assert load_run(ATOMIC_ADD, routes=route).__fusejit_route__ == route
