"""Times load_inline by each route: building, finding the build again, and calling it.

Each load is in a new process that has imported torch, and includes importing the loader. Without a
GPU, set TORCH_CUDA_ARCH_LIST; then no kernel is launched.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

ROUTES = ("nvrtc", "nvcc", "torch")

CUDA = r"""
#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

__device__ float warp_sum(float x) {
  for (int step = 16; step > 0; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

__global__ void norm_kernel(float* out, const float* x, const float* weight, int width) {
  x += blockIdx.x * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += 32) sum += x[i] * x[i];
  const float scale = rsqrtf(warp_sum(sum) / width + 1e-5f);
  for (int i = threadIdx.x; i < width; i += 32)
    out[blockIdx.x * width + i] = x[i] * scale * weight[i];
}

template <class T>
__global__ void gate_kernel(T* out, const T* x, const T* gate, int64_t count) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) out[i] = float(x[i]) * float(gate[i]) / (1 + expf(-float(gate[i])));
}

int64_t check(torch::Tensor x, torch::Tensor y) {
  TORCH_CHECK(x.is_contiguous() && y.is_contiguous() && x.size(-1) == y.size(-1));
  return x.data_ptr<float>() - y.data_ptr<float>();
}

torch::Tensor allocate(torch::Tensor x, torch::Tensor y) {
  return torch::empty({x.size(0), y.size(-1)}, x.options());
}

torch::Tensor normalize(torch::Tensor x, torch::Tensor weight) {
  auto out = torch::empty_like(x);
  norm_kernel<<<x.size(0), 32>>>(out.data_ptr<float>(), x.data_ptr<float>(),
                                 weight.data_ptr<float>(), x.size(1));
  return out;
}

torch::Tensor gate(torch::Tensor x, torch::Tensor y) {
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "gate", [&] {
    gate_kernel<<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        out.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
  });
  return out;
}
"""
RESULTS = {"check": "int64_t"} | dict.fromkeys(("allocate", "normalize", "gate"), "torch::Tensor")
EXAMPLE = {
    "name": "example",
    "cpp_sources": "".join(f"{v} {k}(torch::Tensor, torch::Tensor);" for k, v in RESULTS.items()),
    "cuda_sources": CUDA,
    "functions": list(RESULTS),
    "extra_cuda_cflags": ["-O3", "--use_fast_math"],
}


def load(route: str, arguments: dict[str, Any]) -> Any:
    if route == "torch":
        from torch.utils.cpp_extension import load_inline

        return load_inline(**arguments)
    from fusejit import cpp_extension

    return cpp_extension.load_inline(**arguments, routes=route)


def time_load(route: str, arguments: dict[str, Any], folder: Path) -> float:
    variables = os.environ | {
        "FUSEJIT_CACHE_DIR": str(folder / route),
        "TORCH_EXTENSIONS_DIR": str(folder / "torch"),
    }
    command = [sys.executable, __file__, "--load", route]
    text = json.dumps(arguments).encode()
    seconds = float(subprocess.check_output(command, input=text, env=variables).splitlines()[-1])
    print(f"{route} loaded {arguments['name']} in {seconds:.3f} s", file=sys.stderr)
    return seconds


def edited(arguments: dict[str, Any], number: int) -> dict[str, Any]:
    """With a line more in each kernel, which compiles to nothing."""
    cuda = re.sub(r"__global__[^;{]*\{", rf"\g<0>\n(void){number};", arguments["cuda_sources"])
    return arguments | {"cuda_sources": cuda}


def time_loads(route: str, arguments: dict[str, Any], rounds: int, folder: Path) -> list[float]:
    def typical(variants: list[dict[str, Any]]) -> float:
        return median(time_load(route, each, folder) for each in variants)

    first = time_load(route, arguments, folder)
    cached = typical([arguments] * rounds)
    if route == "torch":  # It keeps nothing for another extension.
        return [first, first, typical([edited(arguments, 0)]), cached]
    # Under another name the host code is compiled again, but the precompiled headers are found.
    others = [edited(arguments, n) | {"name": f"{arguments['name']}{n}"} for n in range(rounds)]
    edits = [edited(arguments, rounds + n) for n in range(rounds)]
    return [first, typical(others), typical(edits), cached]


def time_calls(routes: list[str], name: str, device: str) -> list[float]:
    """All routes in one process and in turn, so that they meet the same noise."""
    x, y = torch.randn(2, 8, 256, device=device)
    samples: dict[Callable[..., Any], list[float]] = {
        getattr(load(route, EXAMPLE), name): [] for route in routes
    }
    if name != "allocate":
        first, *others = (torch.as_tensor(call(x, y)) for call in samples)
        assert all(torch.equal(first, other) for other in others), f"the routes disagree on {name}"
    for _ in range(101):
        for call, times in samples.items():
            start = time.perf_counter()
            for _ in range(500):
                call(x, y)
            times.append((time.perf_counter() - start) * 1e6 / 500)
            x[0, 0].item()  # Waits for the kernels.
    return [median(times) for times in samples.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--arguments", type=Path, help="time only loading, with these, in JSON")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load:
        arguments, start = json.load(sys.stdin), time.perf_counter()
        load(options.load, arguments)
        print(time.perf_counter() - start)
        return

    def report(title: str, values: list[float]) -> None:
        print(f"{title:28}", *(f"{value:9.3f}" for value in values), flush=True)

    arguments = json.loads(options.arguments.read_text()) if options.arguments else EXAMPLE
    print(f"{'':28}", *(f"{route:>9}" for route in options.routes))
    with tempfile.TemporaryDirectory() as folder:
        loads = [
            time_loads(each, arguments, options.rounds, Path(folder)) for each in options.routes
        ]
        for row, title in enumerate(("first ever", "new source", "kernel edit", "cached")):
            report(f"load, {title} (s)", [times[row] for times in loads])
        if options.arguments:
            return
        os.environ["FUSEJIT_CACHE_DIR"] = f"{folder}/{options.routes[0]}"
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{folder}/torch"
        device = "cuda" if torch.cuda.is_available() else "cpu"
        for name in RESULTS if device == "cuda" else ("check", "allocate"):
            report(f"{name} on {device} (us)", time_calls(options.routes, name, device))


if __name__ == "__main__":
    main()
