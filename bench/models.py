"""Times transformers' models with and without fusejit, in bf16 with random weights.

The layers have real models' sizes. Each figure for a first token is from a new process that has
imported everything and built the model; it includes patching. The others are medians. Each way of
training has a process of its own, since Liger changes transformers' classes.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that importing leaves CUDA fit to fork.

import torch
import transformers

import compiled_models
import fusejit
from model_sizes import MODELS, Figures, config_of, seconds

sys.path.pop(0)  # kernels.py would hide the package of that name from transformers.

NEW_TOKENS = 32
TRAININGS = "eager", "patched", "patched, no logits", "Liger", "Liger, no logits", "torch.compile"


class Workload:
    """A model on the GPU, and a prompt for it."""

    def __init__(self, folder: Path, length: int) -> None:
        transformers.logging.set_verbosity_error()
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
            self.prompt = torch.randint(config.vocab_size, (1, length))
        self.mask = torch.ones_like(self.prompt)

    def generate(self, count: int) -> None:
        self.model.generate(
            self.prompt, attention_mask=self.mask, min_new_tokens=count, max_new_tokens=count
        )

    def train(self) -> None:
        self.model.zero_grad()
        self.model(self.prompt, labels=self.prompt, use_cache=False).loss.backward()


def first_token(folder: Path, length: int, settings: Any) -> Figures:
    """Without settings the model is not patched."""
    workload = Workload(folder, length)

    def start() -> None:
        if settings is not None:
            fusejit.configure(**settings)
            fusejit.patch(workload.model)
        workload.generate(1)

    return {"first token (ms)": 1e3 * seconds(start)}


def steady_state(folder: Path, length: int, rounds: int) -> dict[str, Figures]:
    """Both models in one process and in turn, so that they meet the same noise."""
    workloads = {how: Workload(folder, length) for how in ("unpatched", "patched")}
    fusejit.configure(cache_dir=folder / "cache")
    fusejit.patch(workloads["patched"].model)

    def medians(work: Callable[[Workload], None]) -> Figures:
        turns = [
            {how: seconds(partial(work, each)) for how, each in workloads.items()}
            for _ in range(1 + rounds)
        ]
        return {how: median(turn[how] for turn in turns[1:]) for how in workloads}

    prefill = medians(lambda each: each.generate(1))
    whole = medians(lambda each: each.generate(1 + NEW_TOKENS))
    for each in workloads.values():
        each.model.train()
    step = medians(Workload.train)
    return {
        how: {
            "later first token (ms)": 1e3 * prefill[how],
            "decode (tokens/s)": NEW_TOKENS / (whole[how] - prefill[how]),
            "training step (ms)": 1e3 * step[how],
        }
        for how in workloads
    }


def training(folder: Path, tokens: int, rounds: int, how: str) -> Figures:
    if how.startswith("Liger"):
        from liger_kernel import transformers as liger

        family = transformers.AutoConfig.from_pretrained(folder).model_type
        getattr(liger, f"apply_liger_kernel_to_{family}")(
            cross_entropy=how == "Liger", fused_linear_cross_entropy=how != "Liger"
        )
    workload = Workload(folder, tokens)
    workload.model.train()
    if how.startswith("patched"):
        fusejit.patch(workload.model, logits=how == "patched")
    elif how == "torch.compile":
        workload.model.compile()
    for _ in range(2):
        workload.train()
    torch.cuda.reset_peak_memory_stats()
    step = median(seconds(workload.train) for _ in range(rounds))
    return {"step (ms)": 1e3 * step, "peak (GiB)": torch.cuda.max_memory_allocated() / 2**30}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def pack(folder: Path, arch: str) -> Figures:
    command = [sys.executable, "-m", "fusejit", "pack", str(folder), "--arch", arch]
    variables = os.environ | {"FUSEJIT_CACHE_SIZE": "0", "CUDA_VISIBLE_DEVICES": ""}
    start = time.perf_counter()
    subprocess.run(
        [*command, "-o", f"{folder}/m.fjb"], env=variables, check=True, capture_output=True
    )
    time_taken = time.perf_counter() - start
    return {"pack (s)": time_taken, "size (kB)": (folder / "m.fjb").stat().st_size / 1e3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="of the prompt and of a step")
    parser.add_argument("--training", nargs="*", choices=TRAININGS, help="time only these steps")
    parser.add_argument("--tokens", type=int, default=4096, help="of such a step")
    parser.add_argument("--rounds", type=int, default=9, help="of each steady figure")
    parser.add_argument("--arch", default="sm_90", help="the GPU's, for the bundle")
    parser.add_argument(
        "--compiled",
        nargs="*",
        choices=compiled_models.STEPS,
        metavar="STEP",
        help="time these, or all, with torch.compile's backends: "
        + ", ".join(compiled_models.STEPS),
    )
    parser.add_argument("--jobs", type=int, default=2, help="such steps that compile side by side")
    options = parser.parse_args()
    if options.compiled is not None:
        return compiled_models.compare(
            options.compiled or [*compiled_models.STEPS], options.rounds, options.jobs
        )

    def report(name: str, how: str, figures: Figures) -> None:
        print(f"{name:13} {how:18}", *(f"{k} {v:<8.1f}" for k, v in figures.items()), flush=True)

    for name in options.models or [*MODELS][: None if options.training is None else 2]:
        config = config_of(name, options.layers)
        with torch.device("meta"):  # This imports the model's code.
            transformers.AutoModelForCausalLM.from_config(config)
        with tempfile.TemporaryDirectory() as path:
            config.save_pretrained(folder := Path(path))
            if options.training is not None:
                for how in options.training or TRAININGS:
                    work = training, folder, options.tokens, options.rounds, how
                    report(name, how, in_new_process(*work))
                continue
            report(name, "bundle", pack(folder, options.arch))
            for how, settings in (
                ("unpatched", None),
                ("empty cache", {"cache_dir": folder / "cache"}),
                ("warm cache", {"cache_dir": folder / "cache"}),
                ("from a bundle", {"bundles": [folder / "m.fjb"], "compile": "off"}),
            ):
                report(name, how, in_new_process(first_token, folder, options.length, settings))
            steady = in_new_process(steady_state, folder, options.length, options.rounds)
            for how, figures in steady.items():
                report(name, how, figures)


if __name__ == "__main__":
    main()
