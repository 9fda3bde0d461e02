"""Compares Mamba-2's scan with mamba_ssm's, or the gated delta rule with FLA's: in speed over a
grid of sizes, in error, or in memory.

The timing is that of kernels.py, and mamba_ssm gets its best chunk size in each case. The grid
leaves out cases whose output has over 2^30 elements.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import delta_cases
import ssd_cases
from case import Function
from kernels import bind, time_in_graph

Rows = Iterator[tuple[str, dict[str, float]]]
Changes = dict[int, Callable[[Tensor], Tensor]]


class Recurrence(NamedTuple):
    cases: Any
    heads: Sequence[int]
    """Those of the grid."""
    inputs: str
    like_output: int
    settings: dict[str, tuple[int, int, Changes]]
    """For the errors: the length, the heads, and what is done to which inputs."""


RECURRENCES = {
    "ssd": Recurrence(ssd_cases, (8, 32, 128), "x dt A B C D dt_bias", 0, {
        "usual": (2048, 80, {}),
        "strong": (2048, 80, {2: lambda A: A * 300}),
        "weak": (2048, 80, {2: lambda A: A * 1e-4}),
        "long": (65536, 32, {2: lambda A: A * 1e-3}),
    }),
    "gated_delta": Recurrence(delta_cases, (32,), "q k v g beta", 2, {
        "usual": (2048, 32, {}),
        "strong": (2048, 32, {3: lambda g: g - 50}),
        "weak": (2048, 32, {3: lambda g: g * 1e-4}),
        "beta 0": (2048, 32, {4: torch.zeros_like}),
        "beta 1": (2048, 32, {4: torch.ones_like}),
        "beta 2": (2048, 32, {4: lambda beta: torch.full_like(beta, 2)}),
        "repeated keys": (2048, 32, {1: lambda k: k[:, ::8].repeat_interleave(8, 1)}),
        "zero keys": (2048, 32, {1: lambda k: k * (k[..., :1] > -1)}),
        "long": (65536, 32, {3: lambda g: g * 1e-3}),
    }),
}  # fmt: skip


def speed(op: str, its: Recurrence) -> Rows:
    """Microseconds."""
    for batch, length, heads in itertools.product(
        (1, 4, 32), (1, 100, 512, 4096, 65536), its.heads
    ):
        elements = batch * length * heads * its.cases.HEAD_SIZE
        if elements > 1 << 30:
            continue
        case = its.cases.OPS[op](batch, length, heads)
        inputs, count = case.make_inputs(), 1 if elements > 1 << 27 else 4
        for suffix, grads in ("", None), ("_backward", [torch.randn_like(inputs[its.like_output])]):
            times = {}
            for who, function in case.contenders.items():
                times[who] = time_in_graph([bind(function, inputs, grads)], count)
                if elements > 1 << 27:
                    torch.cuda.empty_cache()
            yield f"{op}{suffix}/{batch}x{length}x{heads}", times


def error(op: str, its: Recurrence) -> Rows:
    """The norm of the difference from fp64, over that of the result unless that is 0."""
    for name, (length, heads, changes) in its.settings.items():
        torch.manual_seed(0)
        case = its.cases.OPS[op](1, length, heads)
        inputs = [changes.get(i, Tensor.detach)(it) for i, it in enumerate(case.make_inputs())]
        dy = torch.randn_like(inputs[its.like_output])

        def results(function: Function, *given: Tensor) -> list[Any]:
            with torch.no_grad():
                out = function(*given[1:])
            return [out, *bind(function, given[1:], given[:1])()]

        exact = results(case.formula, *(each.double() for each in (dy, *inputs)))
        found = {who: results(function, dy, *inputs) for who, function in case.contenders.items()}
        for i, result in enumerate(["out", *(f"d{each}" for each in its.inputs.split())]):
            size = float(exact[i].norm()) or 1.0
            yield (
                f"{name}/{result}",
                {who: float((found[who][i] - exact[i]).norm()) / size for who in found},
            )


def memory(op: str, its: Recurrence) -> Rows:
    """The peak of a forward and a backward pass, beyond the inputs and dy, in MiB."""
    for sizes in its.cases.SIZES:
        case = its.cases.OPS[op](*map(int, sizes.split("x")))
        inputs, peaks = case.make_inputs(), {}
        grads = [torch.randn_like(inputs[its.like_output])]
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
    parser.add_argument("op", choices=RECURRENCES)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {case: {name: figure}}")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    table = {}
    for measure in options.measures:
        for name, row in measures[measure](options.op, RECURRENCES[options.op]):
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
