"""Draws the charts of docs/performance.md from the results that are saved in bench/results.

Those are the --json files of startup.py and kernels.py. It needs matplotlib, and no GPU.
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = Path(__file__).parent / "results"
OURS, OTHERS, BEHIND = "#1565c0", "#9e9e9e", "#c62828"
NOT_PEERS = ("fusejit", "generated", "unordered", "copy")

Row = dict[str, float]


def draw_bars(axes: Axes, values: Row, colours: list[str], labels: list[str]) -> None:
    bars = axes.barh(list(values), list(values.values()), color=colours)
    axes.bar_label(bars, labels, padding=3)
    axes.set_ylim(len(values) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)


def draw_startup(rows: dict[str, Row], path: Path) -> None:
    figure, panels = plt.subplots(2, 1, figsize=(7, 4), sharex=True, layout="constrained")
    titles = "first call, empty cache (ms)", "first call, warm disk (ms)"
    for axes, title in zip(panels, titles, strict=True):
        times = dict(sorted(rows[title].items(), key=lambda item: item[1]))
        colours = [OURS if who == "fusejit" else OTHERS for who in times]
        draw_bars(axes, times, colours, [f"{float(f'{time:.3g}'):,g}" for time in times.values()])
        axes.set(xscale="log", xlim=(0.1, 2e5))
        axes.set_title(title.capitalize(), loc="left")
    panels[-1].set_xlabel("Time to the end of the first kernel, on a log scale")
    figure.savefig(path, metadata={"Date": None})


def draw_kernels(cases: dict[str, Row], path: Path) -> None:
    speeds, labels = {}, []
    for case, times in cases.items():
        if peers := {who: time for who, time in times.items() if who not in NOT_PEERS}:
            best = min(peers, key=peers.__getitem__)
            speeds[case] = peers[best] / times["fusejit"]
            labels.append(f"{speeds[case]:.2f}  {best}")
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.2 * len(speeds)), layout="constrained")
    colours = [BEHIND if round(speed, 2) < 1 else OURS for speed in speeds.values()]
    draw_bars(axes, speeds, colours, labels)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xlim=(0, 1.3 * max(speeds.values())), xlabel="fusejit's speed over the best peer's")
    figure.savefig(path, metadata={"Date": None})


def is_hand_written(case: str) -> bool:
    """Whether it times a hand-written kernel. Above 16 rows, `linear` calls cuBLASLt."""
    op, sizes, *_ = case.split("/")
    if op == "linear":
        return int(sizes.partition("x")[0]) <= 16
    return op not in ("fuse", "fuse_backward")


def main() -> None:
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "fusejit"})
    draw_startup(json.loads((RESULTS / "startup.json").read_text()), DOCS / "startup.svg")
    cases = json.loads((RESULTS / "kernels.json").read_text())
    draw_kernels(
        {case: cases[case] for case in cases if is_hand_written(case)}, DOCS / "kernels.svg"
    )


if __name__ == "__main__":
    main()
