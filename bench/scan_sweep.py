"""Times the selective scan over a grid of batches, lengths and state sizes, to look for cliffs.

It prints microseconds per call, and the speed against mamba_ssm's if that is installed. The timing
is that of kernels.py. Eight channels of each result are checked against fp64. Cases of over
2^34 steps of a state are left out.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch

from kernels import bind, check, time_in_graph
from mamba_cases import LAYOUTS, selective_scan

MOST_STATE_STEPS = 1 << 34


def measure(
    batch: int, channels: int, length: int, layout: str, state: int, backward: bool
) -> dict[str, float]:
    case = selective_scan(batch, channels, length, layout, str(state))
    sets = [case.make_inputs() for _ in range(2)]
    grads = [torch.randn_like(sets[0][0])] if backward else None

    # The last channels of the last row. The first result, out or du, depends on no others.
    def corner(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor[-1:, -8:] if tensor.dim() == 3 else tensor[-8:]).double()

    few = [x[-1:].double() if i in (3, 4) else corner(x) for i, x in enumerate(sets[0])]
    few_grads = grads and [corner(grads[0])]
    exact = bind(selective_scan(1, 8, length, layout, str(state)).formula, few, few_grads)()[0]
    times = {}
    for who, function in (case.contenders | (case.backward_contenders if backward else {})).items():
        calls = [bind(function, inputs, grads) for inputs in sets]
        check(who, [calls[0]()[0][-1:, -8:]], [exact])
        count = 2 if batch * channels * length * state > 1 << 28 else 10
        times[who] = time_in_graph(calls, count)
        # The longest cases have room for the results of one contender at a time.
        del calls
        torch.cuda.empty_cache()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=2048)
    parser.add_argument("--layout", choices=LAYOUTS, default="channel_major")
    parser.add_argument("--states", nargs="+", type=int, default=(8, 16, 64, 128))
    parser.add_argument("--batches", nargs="+", type=int, default=(1, 2, 3, 5, 8, 17, 64))
    parser.add_argument("--lengths", nargs="+", type=int, default=(1, 16, 130, 1023, 4096, 65536))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {case: {name: time}}")
    options = parser.parse_args()

    table = {}
    torch.cuda.set_stream(torch.cuda.Stream())
    for backward, state in itertools.product((False, True), options.states):
        op = "selective_scan_backward" if backward else "selective_scan"
        print(f"{op}, state {state}\n{'':>5}", *(f"{length:>13}" for length in options.lengths))
        for batch in options.batches:
            cells = []
            for length in options.lengths:
                if batch * options.channels * length * state > MOST_STATE_STEPS:
                    break
                times = measure(batch, options.channels, length, options.layout, state, backward)
                table[f"{op}/{batch}x{options.channels}x{length}/{options.layout}/{state}"] = times
                ratio = (
                    f"{times['mamba_ssm'] / times['fusejit']:.1f}x" if "mamba_ssm" in times else ""
                )
                cells.append(f"{times['fusejit']:7.0f} {ratio:>5}")
            print(f"{batch:>5}", *cells, flush=True)
            if options.json:
                options.json.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main()
