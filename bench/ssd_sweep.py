"""Compares Mamba-2's scan with mamba_ssm's: in speed over a grid of sizes, in error, or in memory.

The timing is that of kernels.py, and mamba_ssm gets its best chunk size in each case. The grid
leaves out cases whose x has over 2^30 elements.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from case import Function
from kernels import bind, time_in_graph
from ssd_cases import HEAD_SIZE, SIZES, ssd

Rows = Iterator[tuple[str, dict[str, float]]]
RESULTS = "out", "dx", "ddt", "dA", "dB", "dC", "dD", "ddt_bias"
GRID = (1, 4, 32), (1, 100, 512, 4096, 65536), (8, 32, 128)


def speed() -> Rows:
    """Microseconds."""
    for batch, length, heads in itertools.product(*GRID):
        elements = batch * length * heads * HEAD_SIZE
        if elements > 1 << 30:
            continue
        case = ssd(batch, length, heads)
        inputs, count = case.make_inputs(), 1 if elements > 1 << 27 else 4
        for op, grads in ("ssd", None), ("ssd_backward", [torch.randn_like(inputs[0])]):
            times = {}
            for who, function in case.contenders.items():
                times[who] = time_in_graph([bind(function, inputs, grads)], count)
                if elements > 1 << 27:
                    torch.cuda.empty_cache()
            yield f"{op}/{batch}x{length}x{heads}", times


def error() -> Rows:
    """The norm of the difference from fp64, over that of the result."""
    settings = {"usual": (2048, 1.0), "strong": (2048, 300.0), "weak": (2048, 1e-4)}
    for name, (length, factor) in (settings | {"long": (65536, 1e-3)}).items():
        torch.manual_seed(0)
        case = ssd(1, length, 32 if length > 2048 else 80)
        inputs = case.make_inputs()
        inputs[2] *= factor
        dy = torch.randn_like(inputs[0])

        def results(function: Function, *given: torch.Tensor) -> list[torch.Tensor]:
            return [function(*given[1:]), *bind(function, given[1:], given[:1])()]

        exact = results(case.formula, *(each.double() for each in (dy, *inputs)))
        found = {who: results(function, dy, *inputs) for who, function in case.contenders.items()}
        for i, (result, its) in enumerate(zip(RESULTS, exact, strict=True)):
            errors = {who: float((found[who][i] - its).norm() / its.norm()) for who in found}
            yield f"{name}/{result}", errors


def memory() -> Rows:
    """The peak of a forward and a backward pass, beyond the inputs and dy, in MiB."""
    for sizes in SIZES:
        case = ssd(*map(int, sizes.split("x")))
        inputs, peaks = case.make_inputs(), {}
        grads = [torch.randn_like(inputs[0])]
        for who, function in case.contenders.items():
            bind(function, inputs, grads)()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            bind(function, inputs, grads)()
            peaks[who] = (torch.cuda.max_memory_allocated() - before) / 2**20
        yield sizes, peaks


def main() -> None:
    measures = {each.__name__: each for each in (memory, error, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {case: {name: figure}}")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    table = {}
    for measure in options.measures:
        for name, row in measures[measure]():
            table[f"{measure}/{name}"] = row
            ours, *theirs = row.values()
            ratio = f"{min(theirs) / ours:5.2f}x" if theirs and ours else ""
            print(
                f"{measure}/{name:28}",
                ratio,
                *(f"{each:9.4g}" for each in row.values()),
                flush=True,
            )
            if options.json:
                options.json.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main()
