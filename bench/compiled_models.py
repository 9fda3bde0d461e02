"""Times steps of whole models with torch.compile's backends, for models.py.

Each pair of a step and a backend has a process of its own, with empty caches. They compile side by
side, and then take turns to be timed. "eager" is Dynamo alone.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from torch import nn

import dit
import fusejit
from model_sizes import Figures, config_of, seconds

PROMPT, CACHE, CALLS, STARTS = 512, 1024, 20, 3
BACKENDS = "eager", "inductor", "fusejit"

Compile = Callable[..., Any]
Step = Callable[[], object]


def language_model(name: str, layers: int) -> Any:
    return transformers.AutoModelForCausalLM.from_config(config_of(name, layers))


def decode(name: str, layers: int, batch: int, compile: Compile) -> Step:
    model = language_model(name, layers).eval().requires_grad_(False)
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE)
    tokens = torch.randint(model.config.vocab_size, (batch, PROMPT))
    model(tokens, past_key_values=cache, logits_to_keep=1)
    forward, token = compile(model.forward, mode="reduce-overhead"), tokens[:, :1].clone()
    return lambda: forward(token, past_key_values=cache).logits


def prefill(name: str, compile: Compile) -> Step:
    model = language_model(name, 8).eval().requires_grad_(False)
    tokens = torch.randint(model.config.vocab_size, (1, 4096))
    return partial(compile(model), tokens, use_cache=False, logits_to_keep=1)


def train(name: str, compile: Compile) -> Step:
    model = language_model(name, 8).train()
    tokens, forward = torch.randint(model.config.vocab_size, (1, 4096)), compile(model)

    def step() -> None:
        model.zero_grad()
        forward(tokens, labels=tokens, use_cache=False).loss.backward()

    return step


def infer(model: nn.Module, compile: Compile, *shapes: Sequence[int]) -> Step:
    inputs = [torch.randn(*each, dtype=torch.bfloat16) for each in shapes]
    return partial(compile(model.bfloat16().eval().requires_grad_(False)), *inputs)


def vit(compile: Compile) -> Step:
    return infer(transformers.ViTModel(transformers.ViTConfig()), compile, (128, 3, 224, 224))


def diffuse(compile: Compile) -> Step:
    return infer(dit.DiT(8), compile, (32, 1024, dit.WIDTH), (32, dit.WIDTH))


LLAMA, QWEN = "Llama-3 8B", "Qwen3-0.6B"
STEPS: dict[str, Callable[[Compile], Step]] = {
    "llama/decode": partial(decode, LLAMA, 8, 1),
    "qwen3/decode": partial(decode, QWEN, 8, 1),
    "llama/decode-batch-8": partial(decode, LLAMA, 8, 8),
    "qwen3/decode-batch-8": partial(decode, QWEN, 8, 8),
    "llama/decode-32-layers": partial(decode, LLAMA, 32, 1),
    "qwen3/decode-28-layers": partial(decode, QWEN, 28, 1),
    "llama/prefill": partial(prefill, LLAMA),
    "qwen3/prefill": partial(prefill, QWEN),
    "llama/train": partial(train, LLAMA),
    "vit": vit,
    "dit": diffuse,
}


def start(name: str, backend: str, folder: str) -> tuple[Step, float]:
    """Gives the step, and the seconds that its first call took."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = folder
    fusejit.configure(cache_dir=folder)

    def compile(function: Any, mode: str | None = None) -> Any:
        return torch.compile(function, backend=backend, mode=None if backend == "eager" else mode)

    with torch.device("cuda"):
        step = STEPS[name](compile)
    return step, seconds(step)


def measure(name: str, backend: str, folder: str, rounds: int, meeting: Any, turn: Any) -> None:
    try:
        step, first = start(name, backend, folder)
        torch.cuda.empty_cache()
    finally:
        meeting.wait()
    with turn:
        calls = CALLS if "decode" in name else 2
        torch.cuda.reset_peak_memory_stats()
        times = [seconds(partial(repeat, step, calls)) for _ in range(1 + rounds)]
        figures: Figures = {
            "first call (s)": first,
            "step (ms)": 1e3 * median(times[1:]) / calls,
            "peak (GiB)": torch.cuda.max_memory_allocated() / 2**30,
        }
        print(f"{name:23} {backend:9}", *(f"{k} {v:<8.3f}" for k, v in figures.items()), flush=True)
        del step
        torch.cuda.empty_cache()
    meeting.wait()


def repeat(step: Step, count: int) -> None:
    for _ in range(count):
        step()


def first_call(pair: tuple[str, str, str]) -> float:
    return start(*pair)[1]


def start_again(pairs: Sequence[tuple[str, str, str]]) -> None:
    """From the caches. Dynamo alone starts again too, so that both meet the same load."""
    times = []
    for _ in range(STARTS):
        with ProcessPoolExecutor(len(pairs), multiprocessing.get_context("fork")) as pool:
            times.append([*pool.map(first_call, pairs)])
    for (name, backend, _), *its in zip(pairs, *times, strict=True):
        print(f"{name:23} {backend:9} a later start (s) {median(its):.3f}", flush=True)


def in_processes(works: Sequence[Callable[[], None]]) -> None:
    processes = [multiprocessing.get_context("fork").Process(target=each) for each in works]
    for each in processes:
        each.start()
    for each in processes:
        each.join()


def compare(names: Sequence[str], rounds: int, jobs: int) -> None:
    __import__("torch._inductor.compile_fx")
    with torch.device("meta"):  # This imports the models' code.
        language_model(LLAMA, 1), language_model(QWEN, 1), transformers.ViTModel
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as root:
        for first in range(0, len(names), jobs):
            group = names[first : first + jobs]
            pairs = [
                (name, backend, f"{root}/{name}/{backend}")
                for name in group
                for backend in BACKENDS
            ]
            turns = rounds, context.Barrier(len(pairs)), context.Lock()
            in_processes([partial(measure, *each, *turns) for each in pairs])
            start_again([each for each in pairs if each[1] != "inductor"])
