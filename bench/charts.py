"""Draws the charts of docs/performance.md from its tables, so that the two cannot disagree.

It needs matplotlib, and no GPU.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).parents[1] / "docs"
OURS, OTHERS, BEHIND = "#1565c0", "#9e9e9e", "#c62828"
NOT_PEERS = ("fusejit", "Copy")

Row = dict[str, float]


def rows_of(page: str) -> Iterator[tuple[str, str, Row]]:
    """For each row of each table: the table's corner, the row's title, and its numbers."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page):
        (corner, *columns), _, *rows = (
            [cell.strip() for cell in line.replace("`", "").split("|")[1:-1]]
            for line in table.splitlines()
        )
        for title, *cells in rows:
            numbers = (re.match(r"\d[\d,.]*", cell) for cell in cells)
            found = zip(columns, numbers, strict=True)
            yield corner, title, {who: float(n[0].replace(",", "")) for who, n in found if n}


def draw_bars(axes: Axes, values: Row, colours: list[str], labels: list[str]) -> None:
    bars = axes.barh(list(values), list(values.values()), color=colours)
    axes.bar_label(bars, labels, padding=3)
    axes.set_ylim(len(values) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)


def draw_startup(rows: dict[str, Row], path: Path) -> None:
    figure, panels = plt.subplots(2, 1, figsize=(7, 4), sharex=True, layout="constrained")
    titles = "First call, empty caches (ms)", "First call, from disk (ms)"
    for axes, title in zip(panels, titles, strict=True):
        times = dict(sorted(rows[title].items(), key=lambda item: item[1]))
        colours = [OURS if who == "fusejit" else OTHERS for who in times]
        draw_bars(axes, times, colours, [f"{time:,g}" for time in times.values()])
        axes.set(xscale="log", xlim=(0.1, 2e5))
        axes.set_title(title, loc="left")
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


def main() -> None:
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "fusejit"})
    rows = list(rows_of((DOCS / "performance.md").read_text()))
    draw_startup({title: row for _, title, row in rows}, DOCS / "startup.svg")
    cases = {title: row for corner, title, row in rows if corner == "Case"}
    draw_kernels(cases, DOCS / "kernels.svg")


if __name__ == "__main__":
    main()
