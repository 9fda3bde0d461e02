"""Times the first call of each function in fused_functions.py, with `fuse` and with torch.compile.

Each is timed in a new process that has imported its JIT and made its context, up to the end of the
kernel: first with every cache empty, then with what that left. Processes start together, and take
turns to be timed. Hot calls of a fused norm alternate with those of fusejit.rms_norm.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from statistics import median

import torch

from fused_functions import EXAMPLES, inputs_of
from startup import CACHE_VARIABLES

JITS = "fusejit", "torch.compile"
ROWS = ("fusejit", "empty caches"), ("fusejit", "from disk"), ("torch.compile", "empty caches")


def time_first_call(jit: str, name: str) -> float:
    inputs, function = inputs_of(name, 8), EXAMPLES[name].function
    if jit == "fusejit":
        from fusejit import fuse as wrap
    else:
        __import__("torch._inductor.compile_fx")
        wrap = torch.compile
    torch.cuda.synchronize()
    print(flush=True)
    sys.stdin.readline()
    begin = time.perf_counter()
    wrap(function)(*inputs)
    torch.cuda.synchronize()
    return (time.perf_counter() - begin) * 1e3


def time_hot_calls() -> dict[str, float]:
    import fusejit

    x, weight = inputs_of("rms_norm", 8)
    fused = fusejit.fuse(EXAMPLES["rms_norm"].function)
    samples = {"fuse": [], "rms_norm": []}
    for _ in range(101):
        for times, function in zip(samples.values(), (fused, fusejit.rms_norm), strict=True):
            torch.cuda.synchronize()
            begin = time.perf_counter()
            for _ in range(500):
                function(x, weight)
            times.append((time.perf_counter() - begin) * 1e6 / 500)
    return {name: median(times) for name, times in samples.items()}


def start(jit: str, name: str, folder: Path) -> subprocess.Popen[str]:
    caches = {variable: str(folder / name / variable) for variable in CACHE_VARIABLES}
    return subprocess.Popen(
        [sys.executable, __file__, "--first", jit, name],
        env=os.environ | caches,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def first_call(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jits", nargs="+", choices=JITS, default=JITS)
    parser.add_argument("--jobs", type=int, default=1, help="how many to time at once")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {row: {function: time}}")
    parser.add_argument("--first", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first:
        print(time_first_call(*options.first), flush=True)
        sys.stdin.readline()
        return
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")

    names, table = [name for name in EXAMPLES if name not in ("rms_norm", "swiglu")], {}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ThreadPoolExecutor(options.jobs) as pool,
    ):
        rows = {
            f"{jit}, {state} (ms)": [start(jit, name, Path(folder, jit)) for name in names]
            for jit, state in ROWS
            if jit in options.jits
        }
        for process in chain(*rows.values()):
            process.stdout.readline()
        for row, processes in rows.items():
            times = [*pool.map(first_call, processes)]
            table[row] = dict(zip(names, times, strict=True))
            print(f"{row}: median {median(times):.1f}, most {max(times):.1f}", flush=True)
        for process in chain(*rows.values()):
            process.kill()
            process.wait()
    table["hot call (us)"] = time_hot_calls()
    print("hot call:", *(f"{name} {each:.2f} us" for name, each in table["hot call (us)"].items()))
    if options.json:
        options.json.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main()
