"""Times linear beside cuBLAS on the projections of two models, for each of 1 to 16 rows.

The timing is that of kernels.py, rotating over weights that together exceed the L2. Each line gives
a shape's microseconds at the fewest and the most rows, and its lowest speed against cuBLAS's.
"""

import argparse
import json
import math
from functools import partial
from pathlib import Path

import torch

from case import random
from kernels import check, time_in_graph
from linear_cases import linear

# The width, that of the keys, that of the MLP, and the vocabulary.
MODELS = {"Llama-3 8B": (4096, 1024, 14336, 128256), "Qwen2.5 7B": (3584, 512, 18944, 152064)}


def projections(width: int, keys: int, mlp: int, vocabulary: int) -> list[tuple[int, int]]:
    """Apart, and packed as servers pack them."""
    outputs = width, keys, width + 2 * keys, mlp, 2 * mlp, vocabulary
    return [(count, width) for count in outputs] + [(width, mlp)]


def measure(rows: int, weights: list[torch.Tensor]) -> dict[str, float]:
    x, times = random(rows, weights[0].shape[1]), {}
    exact = x.double() @ weights[0][-4096:].double().T
    for who, function in linear(rows, *weights[0].shape).contenders.items():
        calls = [partial(function, x, weight) for weight in weights]
        check(who, [torch.as_tensor(calls[0]())[:, -4096:]], [exact])
        times[who] = time_in_graph(calls, 2 * len(calls))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=range(1, 17))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {case: {name: time}}")
    options = parser.parse_args()

    table = {}
    torch.cuda.set_stream(torch.cuda.Stream())
    for model, sizes in MODELS.items():
        for outputs, inputs in projections(*sizes):
            count = max(math.ceil(2e8 / (outputs * inputs)), 2)
            weights = [random(outputs, inputs) for _ in range(count)]
            times = [measure(rows, weights) for rows in options.rows]
            for rows, each in zip(options.rows, times, strict=True):
                table[f"linear/{rows}x{outputs}x{inputs}"] = each
            ends = (f"{t['fusejit']:7.1f} ({t['cuBLAS']:6.1f})" for t in (times[0], times[-1]))
            lowest = min(each["cuBLAS"] / each["fusejit"] for each in times)
            print(f"{model} {outputs:6} x {inputs:<5}", *ends, f"{lowest:5.2f}x", flush=True)
    if options.json:
        options.json.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main()
