"""Compares each hand-written row kernel with the one that `fuse` generates from its formula.

Run times are measured as in kernels.py. A first call includes compiling, and is the median over
nine widths, with the two sides taking turns in one process.
"""

import os
import sys
import tempfile
import time
from statistics import median

import torch

import kernels
import transformer_cases

SIDES = "fusejit", "generated"
CASES = [
    *(name for name in transformer_cases.DEFAULT_CASES if "norm_backward" not in name),
    "rms_norm_split_rope/1x4096/bf16",
]


def first_calls(op: str, width: int) -> list[float]:
    samples = []
    for more in range(1, 10):
        case = transformer_cases.OPS[op](8, width + 256 * more)
        inputs = case.make_inputs()
        for side in SIDES:
            torch.cuda.synchronize()
            start = time.perf_counter()
            case.contenders[side](*inputs)
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1e3)
    return [median(samples[0::2]), median(samples[1::2])]


def report(title: str, written: float, generated: float) -> None:
    print(f"{title:50}{written:9.2f}{generated:10.2f}{generated / written - 1:+8.1%}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a GPU.")
    print(f"{'':47}hand-written generated")
    widths = {}
    for name in CASES:
        times = kernels.measure(name, SIDES)
        torch.cuda.empty_cache()
        report(f"{name} (us)", *(times[side] for side in SIDES))
        op, size, *_ = name.split("/")
        widths.setdefault(op.removesuffix("_backward"), int(size.split("x")[1]))
    for op, width in widths.items():
        report(f"{op}, first call (ms)", *first_calls(op, width))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FUSEJIT_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")
        main()
