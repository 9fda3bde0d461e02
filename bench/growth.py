"""Times recording and reading headers at a usual size and at ten times that. Needs no GPU."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import fusejit

EMPTY = "__global__ void k() {}"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def record(count: int, folder: Path) -> float:
    """The kernels are on disk already."""
    kernels = [fusejit.Kernel(EMPTY, "k").specialize(N=number) for number in range(count)]
    manifest = fusejit.Manifest()
    for kernel in kernels:
        manifest.add_kernel(kernel)
    fusejit.warm(manifest, archs="sm_90")
    path = folder / f"{count}.json"

    def use_all() -> None:
        with fusejit.record(path):
            for kernel in kernels:
                kernel.compile("sm_90")

    taken = seconds(use_all)
    assert len(fusejit.Manifest.from_file(path)) == count
    return taken


def read_conditions(count: int, folder: Path) -> float:
    source = "".join(f"#ifdef NAME_{number}\n#endif\n" for number in range(count))
    return seconds(lambda: fusejit.Kernel(source + EMPTY, "k"))


def compile_namesakes(count: int, folder: Path) -> float:
    headers = {f"{number}/util.h": f"#pragma once\n// {number}\n" for number in range(count)}
    source = "".join(f"#include <{name}>\n" for name in headers)
    return seconds(lambda: fusejit.Kernel(source + EMPTY, "k", headers=headers).compile("sm_90"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, fusejit.configure(cache_dir=f"{folder}/cache"):
        for work, usual in (record, 200), (read_conditions, 2000), (compile_namesakes, 200):
            small, large = (work(count, Path(folder)) * 1e3 for count in (usual, 10 * usual))
            print(f"{work.__name__:17} {usual:5}: {small:8.2f} ms; ten times that: {large:8.2f} ms")


if __name__ == "__main__":
    main()
