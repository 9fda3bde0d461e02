"""Users' kernels over <fusejit/device.cuh>, and a way to run them without a GPU."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import torch

import fusejit
from on_host import COMMAND, COMPILER, SHIM, Host, _for_host

HEADER = "#include <fusejit/device.cuh>\nusing namespace fusejit::device;\n"

NORM = f"""{HEADER}
using Values = Row<T, N, THREADS>;

__global__ void __launch_bounds__(THREADS == 32 ? 128 : THREADS)  // Warps may share a block.
    norm_rows(const T* x, const float* weight, float eps, T* y, float* scale, float* top) {{
  wait_for_previous_kernel();
  release_next_kernel();
  const Values values = Values::load(x + Values::start());
  // The 1 would show in a sum that took in columns past the row's end.
  const float factor = rsqrtf((values * values + 1).sum() / N + eps);
  const float greatest = (-(64 - values)).max();
  (values * factor * Values::load(weight)).store(y + Values::start());
  if (threadIdx.x == 0) scale[Values::index()] = factor, top[Values::index()] = greatest;
}}

__global__ void __launch_bounds__(THREADS)
    gradient(const T* x, const float* weight, const float* scale, const T* dy, T* dx, float* dw) {{
  wait_for_previous_kernel();
  const Values unit = Values::load(x + Values::start()) * scale[Values::index()];
  const Values given = Values::load(dy + Values::start());
  const Values weighted = given * Values::load(weight);
  const float mean = (weighted * unit).sum() / N;
  const auto less_along = [&](float w, float u) {{ return w - u * mean; }};
  (weighted.map(less_along, unit) / (1 / scale[Values::index()])).store(dx + Values::start());
  (given * unit).store(dw + Values::start());
}}"""

CONVERT = f"""{HEADER}
__global__ void convert(const T* x, U* packed, U* single, long long n) {{
  const long long at = (blockIdx.x * 1LL * blockDim.x + threadIdx.x) * 8;
  const auto pack = Pack<T, 8>::load(x + at, n - at);
  Pack<U, 8>::from([&](int i) {{ return pack[i]; }}).store(packed + at, n - at);
  for (long long i = at; i < n && i < at + 8; ++i) single[i] = from_float<U>(to_float(x[i]));
}}"""

NORM_SIGNATURE = """x: T[..., N], weight: fp32[N], eps: float
    -> y: like x, scale: fp32[...], top: like scale"""


def norm_gradient(**options):
    signature = """x: T[..., N], weight: fp32[N], scale: fp32[...], dy: like x
        -> dx: like x, dweight: fp32[..., N]"""
    return fusejit.KernelOp(fusejit.Kernel(NORM, "gradient"), signature, **options)


def norm_op(**options):
    return fusejit.KernelOp(fusejit.Kernel(NORM, "norm_rows"), NORM_SIGNATURE, **options)


def exact_norm(x, weight, eps):
    x = x.double()
    scale = torch.rsqrt((x * x + 1).mean(-1) + eps)
    return x * scale[..., None] * weight.double(), scale, (x - 64).amax(-1)


ENTRY = """
#include <utility>
extern "C" const void* stand_in_argument(int index);
template <class... A, std::size_t... I>
void call(void (*kernel)(A...), std::index_sequence<I...>) {{
  kernel(*(const A*)stand_in_argument(I)...);
}}
template <class... A>
void call(void (*kernel)(A...)) {{ call(kernel, std::index_sequence_for<A...>()); }}
#pragma GCC visibility push(default)
extern "C" void run(const void*) {{ call({}); }}
extern "C" char* anchor() {{ static thread_local char place; return &place; }}
"""


class UsersHost(Host):
    def __init__(self):
        super().__init__(1)
        ctypes.CDLL("libcuda.so.1", os.RTLD_GLOBAL)
        for header, name in ("cuda_fp16.h", "__half"), ("cuda_bf16.h", "__nv_bfloat16"):
            (self.root / header).write_text(f"struct {name} {{ unsigned short x; }};")

    def build(self, kernel):
        start = ctypes.c_void_p()
        size = self.driver.stand_in_cubin(ctypes.c_void_p(kernel), ctypes.byref(start))
        cubin, symbol = ctypes.string_at(start, size), self.driver.stand_in_symbol().decode()
        entries = Path(fusejit.settings()["cache_dir"]).glob("kernels-v1/*/*/*.fjk")
        name = next(each.parent.name for each in entries if cubin in each.read_bytes())
        shown = subprocess.check_output([COMMAND, "cache", "show", name, "--source"], text=True)
        shown = _for_host(shown.replace("/dev/null/fusejit/", ""))
        _, _, preamble, _, source, *headers = re.split(r"^// ==== (.*) ====\n", shown, flags=re.M)
        for header, text in zip(headers[::2], headers[1::2], strict=True):
            (self.root / header).write_text(text)
        length, rest = re.match(r"_Z(\d+)(.*)", symbol).groups()
        library = self.root / f"{name}.so"
        flags = ["-I.", "-include", SHIM / "cuda_on_host.hpp", "-shared", "-nostdlib"]
        subprocess.run(
            [*COMPILER, *flags, "-o", library, "-xc++", "-"],
            input=(preamble + source + ENTRY.format(rest[: int(length)])).encode(),
            check=True,
            cwd=self.root,
        )
        return ctypes.CDLL(str(library))
