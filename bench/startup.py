"""Times getting to a running kernel, with fusejit and with other JITs.

The kernel is a bf16 RMSNorm of width 4096, and the next shape has width 5120. Each first call is
timed in a new process that has imported its JIT and made its context, up to the end of the kernel.
One process starts with every cache empty, the driver's included, and the next finds what it left.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from jits import EPS, JITS, Call

WIDTHS = (4096, 5120)
SLOW_JITS = ("load_inline", "torch.compile")
CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "FUSEJIT_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
)
FIRST_CALL_ROWS = (
    "first call, empty cache (ms)",
    "next shape (ms)",
    "first call, warm disk (ms)",
    "next shape, warm disk (ms)",
)

Table = dict[str, dict[str, float]]


def tensors(width: int) -> tuple[Tensor, Tensor, Tensor]:
    x, weight = torch.randn(8, width).bfloat16(), torch.randn(width).bfloat16()
    return x.cuda(), weight.cuda(), torch.full_like(x, torch.nan).cuda()


def check(y: Tensor, x: Tensor, weight: Tensor) -> None:
    exact = torch.nn.functional.rms_norm(x.cpu().double(), weight.shape, weight.cpu().double(), EPS)
    torch.testing.assert_close(y.cpu().double(), exact, rtol=2**-7, atol=1e-6)


def time_first_calls(name: str) -> list[float]:
    # For load_inline another shape is another build.
    inputs = [tensors(width) for width in WIDTHS[: 1 if name == "load_inline" else None]]
    build = JITS[name]()
    torch.cuda.synchronize()
    times, outputs = [], []
    for x, weight, out in inputs:
        start = time.perf_counter()
        outputs.append(build(x, weight, out)())
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    for y, (x, weight, _) in zip(outputs, inputs, strict=True):
        check(y, x, weight)
    return times


def time_hot_calls(names: Sequence[str]) -> Table:
    """All in one process and in turn, so that they meet the same noise."""
    import fusejit

    x, weight, out = tensors(WIDTHS[0])
    shape = weight.shape
    given = {name: JITS[name]()(x, weight, out) for name in names}
    allocating: dict[str, Call] = {
        "fusejit": lambda: fusejit.rms_norm(x, weight, EPS),
        "F.rms_norm": lambda: torch.nn.functional.rms_norm(x, shape, weight, EPS),
    }
    if "torch.compile" in given:
        allocating["torch.compile"] = given.pop("torch.compile")
    rows = {"call, given an output (us)": given, "call, allocating (us)": allocating}

    samples: dict[Call, list[float]] = {call: [] for row in rows.values() for call in row.values()}
    for call in samples:
        out.fill_(torch.nan)
        check(call(), x, weight)
    for _ in range(101):
        for call, times in samples.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(500):
                call()
            times.append((time.perf_counter() - start) * 1e6 / 500)
    return {
        title: {name: median(samples[call]) for name, call in row.items()}
        for title, row in rows.items()
    }


def in_new_process(caches: Path, *arguments: str) -> str:
    variables = {name: value for name, value in os.environ.items() if "FUSEJIT_" not in name}
    variables |= {name: str(caches / name) for name in CACHE_VARIABLES}
    done = subprocess.run(
        [sys.executable, __file__, *arguments], env=variables, capture_output=True, text=True
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(arguments)} failed; --jits can leave it out:\n{done.stderr}")
    return done.stdout.splitlines()[-1]


def measure(names: Sequence[str], rounds: int, folder: Path) -> Table:
    samples: dict[tuple[str, str], list[float]] = {}
    for turn in range(rounds):
        for name in names:
            if turn > 0 and name in SLOW_JITS:
                continue
            for titles in FIRST_CALL_ROWS[:2], FIRST_CALL_ROWS[2:]:
                times = json.loads(in_new_process(folder / f"{name}-{turn}", "--first", name))
                print(f"round {turn + 1}, {name}, {titles[0]}: {times[0]:.2f}", file=sys.stderr)
                for title, value in zip(titles, times, strict=False):
                    samples.setdefault((title, name), []).append(value)

    table: Table = {title: {} for title in FIRST_CALL_ROWS}
    for (title, name), values in samples.items():
        table[title][name] = median(values)
    # These are load_inline's caches, which saves building it again.
    hot = in_new_process(folder / "load_inline-0", "--hot", "--jits", *names)
    return table | json.loads(hot)


def report(table: Table) -> None:
    names = list(dict.fromkeys(name for row in table.values() for name in row))
    print(f"{'':30}", *(f"{name:>15}" for name in names), " fusejit / best peer")
    for title, row in table.items():
        cells = (f"{row[name]:15.2f}" if name in row else " " * 15 for name in names)
        peers = [value for name, value in row.items() if name != "fusejit"]
        ratio = f" {row['fusejit'] / min(peers):.3f}" if peers and "fusejit" in row else ""
        print(f"{title:30}", *cells, ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jits", nargs="+", choices=JITS, default=list(JITS))
    parser.add_argument("--rounds", type=int, default=3, help="for all but the two slowest JITs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {row: {JIT: time}}")
    parser.add_argument("--first", help=argparse.SUPPRESS)
    parser.add_argument("--hot", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first or options.hot:
        times = time_first_calls(options.first) if options.first else time_hot_calls(options.jits)
        print(json.dumps(times))
        return

    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        table = measure(options.jits, options.rounds, Path(folder))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    report(table)
    if options.json:
        options.json.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main()
