"""Runs kernels.py's measurement over a grid of widths and rows, to look for cliffs.

For each op it prints fusejit's speed as a percentage of torch.compile's, and of a device copy's
where the data is too large for the L2.
"""

import argparse
import json
from pathlib import Path

from kernels import measure_all

OPS = ("rms_norm", "fused_add_rms_norm", "rms_norm_split_rope", "rms_norm_backward", "silu_and_mul")
WIDTHS = (64, 256, 896, 1536, 3584, 4096, 5120, 7168, 11008, 16384, 18944, 32768)
ROWS = (1, 32, 512, 4096, 32768)
MOST_ELEMENTS = 1 << 28  # The fp64 reference has to fit in memory.


def share(times: dict[str, float], peer: str) -> str:
    fits_in_l2 = times["copy"] < 17  # An H100's.
    return (
        " " * 6 if peer == "copy" and fits_in_l2 else f"{100 * times[peer] / times['fusejit']:6.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=OPS)
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {case: {name: time}}")
    options = parser.parse_args()

    def names(op: str, rows: int) -> list[str]:
        return [f"{op}/{min(rows, MOST_ELEMENTS // width)}x{width}" for width in options.widths]

    cases = [name for op in options.ops for rows in options.rows for name in names(op, rows)]
    table = {}
    for name, times in measure_all(cases, ("fusejit", "torch.compile"), options.jobs):
        table[name] = times
        if options.json:
            options.json.write_text(json.dumps(table, indent=2) + "\n")
    for op in options.ops:
        for peer in "copy", "torch.compile":
            print(f"{op}, % of {peer}'s speed\n{'':>6}", *(f"{w:>6}" for w in options.widths))
            for rows in options.rows:
                print(f"{rows:>6}", *(share(table[name], peer) for name in names(op, rows)))


if __name__ == "__main__":
    main()
