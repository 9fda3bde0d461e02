"""Times each op beside a device copy of as many bytes, torch, torch.compile and installed peers.

A figure is microseconds per call: the median of 9 replays of a CUDA graph of 20 to 50 calls on
random data. Cases of over 64 rows rotate through sets of inputs that together exceed the L2, and
products through ten. Every result is first checked against fp64.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.synchronize import Lock
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

import attention_cases
import delta_cases
import fused_cases
import linear_cases
import mamba_cases
import ssd_cases
import transformer_cases
from case import Function

Call = Callable[[], Sequence[Tensor]]

DECODE_ROWS = 64

# A case's name is an op, perhaps with "_backward"; its dimensions; and any further arguments.
FAMILIES = (
    transformer_cases,
    mamba_cases,
    ssd_cases,
    delta_cases,
    linear_cases,
    attention_cases,
    fused_cases,
)
OPS = {name: make for family in FAMILIES for name, make in family.OPS.items()}
DEFAULT_CASES = [name for family in FAMILIES for name in family.DEFAULT_CASES]


def as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def bind(
    function: Function,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor] | None,
    trained: int | None = None,
) -> Call:
    """The forward pass; or given its outputs' gradients, the backward pass alone."""
    if grads is None:
        return lambda: as_list(function(*inputs))
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:trained]]
    outputs = as_list(function(*leaves, *inputs[len(leaves) :]))
    return lambda: torch.autograd.grad(outputs, leaves, grads, retain_graph=True)


def check(name: str, outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> None:
    for output, expected in zip(outputs, exact, strict=True):
        error = float((output.double() - expected).norm() / expected.norm())
        # An fp32 gradient is still that of a function with bf16 outputs.
        allowed = max(torch.finfo(output.dtype).eps, torch.finfo(torch.bfloat16).eps)
        if output.shape != expected.shape or not error < allowed:
            raise AssertionError(f"{name} is wrong: its relative error is {error:.3g}")


def time_in_graph(calls: Sequence[Callable[[], object]], count: int) -> float:
    graph = torch.cuda.CUDAGraph()
    # An output lives until its set's next turn, so that outputs rotate as inputs do.
    outputs = [call() for call in calls]
    torch.cuda.synchronize()
    graph.capture_begin()
    for i in range(count):
        outputs[i % len(calls)] = None
        outputs[i % len(calls)] = calls[i % len(calls)]()
    graph.capture_end()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(3 + 9):
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) * 1e3 / count)
    return median(samples[3:])


def measure(name: str, wanted: Sequence[str], backend: Any = "inductor") -> dict[str, float]:
    torch.manual_seed(0)
    torch._functorch.config.donated_buffer = False  # Each backward pass is run many times.
    # A backward pass runs on its forward's stream, so both must be on the one that is captured.
    with torch.cuda.stream(torch.cuda.Stream()):
        return measure_on_stream(name, wanted, backend)


def measure_on_stream(name: str, wanted: Sequence[str], backend: Any) -> dict[str, float]:
    op, *words = name.split("/")
    arguments = [
        it for word in words for it in (map(int, word.split("x")) if word[0].isdigit() else [word])
    ]
    case = OPS[op.removesuffix("_backward")](*arguments)
    bound = partial(bind, trained=case.trained)
    backward, ours = op.endswith("_backward"), case.contenders["fusejit"]

    def make_set() -> tuple[list[Tensor], list[Tensor] | None]:
        inputs = case.make_inputs()
        if not backward:
            return inputs, None
        return inputs, [torch.randn_like(output) for output in as_list(ours(*inputs))]

    inputs, grads = make_set()
    results = bound(ours, inputs, grads)()
    moved = sum(tensor.nbytes for tensor in [*inputs, *(grads or []), *results])
    moved -= backward * case.unneeded_in_backward * inputs[0].nbytes
    moved += 0 if case.state is None else inputs[case.state].nbytes

    decode = (case.rows or arguments[0]) <= DECODE_ROWS
    cache = torch.cuda.get_device_properties().L2_cache_size
    set_count = 1 if decode else min(max(math.ceil(4 * cache / moved), 2), 50)
    set_count = max(set_count, case.least_sets)
    count = 20 if moved > cache else 50

    functions = case.contenders | (case.backward_contenders if backward else {})
    if case.compiles:
        torch.compiler.reset()
        functions["torch.compile"] = torch.compile(
            case.formula, dynamic=False, fullgraph=True, backend=backend
        )
    outputs = {
        who: bound(
            function, [x.clone() if i == case.state else x for i, x in enumerate(inputs)], grads
        )()
        for who, function in functions.items()
        if not wanted or who in wanted
    }
    exact_grads = grads and [grad.double() for grad in grads]
    exact = bound(
        case.formula, [it.double() if it.is_floating_point() else it for it in inputs], exact_grads
    )()
    for who in outputs:
        check(f"{who}'s {name}", outputs[who], exact)

    sets = [make_set() for _ in range(set_count)]
    times = {
        who: time_in_graph([bound(functions[who], *each) for each in sets], count)
        for who in outputs
    }
    buffers = torch.randn(set_count, 2, math.ceil(moved / 512) * 64, device="cuda")
    # In a graph, a memcpy is sometimes a fifth slower than a kernel that moves the same bytes.
    times["copy"] = min(
        time_in_graph([partial(copy, *pair) for pair in buffers], count)
        for copy in (Tensor.copy_, lambda target, source: torch.neg(source, out=target))
    )
    return times


gpu: Lock


def start_worker(lock: Lock) -> None:
    global gpu
    gpu = lock


def measure_in_turn(name: str, wanted: Sequence[str]) -> dict[str, float]:
    from torch._inductor.compile_fx import compile_fx

    def compile_without_gpu(graph: Any, inputs: Any) -> Callable[..., Any]:
        torch.cuda.synchronize()
        gpu.release()
        try:
            return compile_fx(graph, inputs)
        finally:
            gpu.acquire()

    torch._functorch.config.force_non_lazy_backward_lowering = True
    with gpu:
        times = measure(name, wanted, compile_without_gpu)
        torch.cuda.empty_cache()
    return times


def measure_all(
    names: Sequence[str], wanted: Sequence[str], jobs: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """Processes compile side by side, and take turns on the GPU."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with context.Pool(min(jobs, len(names)), start_worker, [context.Lock()]) as pool:
        yield from zip(
            names, pool.imap(partial(measure_in_turn, wanted=wanted), names), strict=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="an op, or any case such as rms_norm/4096x896")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these contenders")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {case: {name: time}}")
    options = parser.parse_args()
    names = []
    for given in options.cases:
        if given.split("/")[0].removesuffix("_backward") not in OPS:
            parser.error(f"{given} names no op; there are {', '.join(OPS)}")
        names += (
            [given] if "/" in given else [c for c in DEFAULT_CASES if c.startswith(given + "/")]
        )
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds per call")
    table = {}
    for name, times in measure_all(names or DEFAULT_CASES, options.only, options.jobs):
        table[name] = times
        print(f"{name:50}", *(f"{who} {time:<8.2f}" for who, time in times.items()), flush=True)
        if options.json:
            options.json.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main()
