"""Times transformers' models with and without fusejit.patch, in bf16 with random weights.

The layers have real models' sizes. Each figure for a first token is from a new process that has
imported everything and built the model; it includes patching. The others are medians of 5.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that importing leaves CUDA fit to fork.

import torch
import transformers

import fusejit

MODELS: dict[str, dict[str, Any]] = {
    "Llama-3 8B": {
        "model_type": "llama",
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "rms_norm_eps": 1e-5,
    },
    "Mamba 2.8B": {"model_type": "mamba", "hidden_size": 2560},
    "Mamba-2 2.7B": {"model_type": "mamba2", "hidden_size": 2560, "num_heads": 80, "n_groups": 1},
}
NEW_TOKENS = 32


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def steady_seconds(work: Callable[[], object]) -> float:
    work()
    return median(seconds(work) for _ in range(5))


def measure(folder: Path, length: int, settings: Any, steady: bool) -> dict[str, float]:
    """Without settings the model is not patched."""
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        prompt = torch.randint(config.vocab_size, (1, length))
        mask = torch.ones_like(prompt)

    def generate(count: int) -> None:
        model.generate(prompt, attention_mask=mask, min_new_tokens=count, max_new_tokens=count)

    def start() -> None:
        if settings is not None:
            fusejit.configure(**settings)
            fusejit.patch(model)
        generate(1)

    def train() -> None:
        model.zero_grad()
        model(prompt, labels=prompt, use_cache=False).loss.backward()

    figures = {"first token (ms)": 1e3 * seconds(start)}
    if steady:
        prefill = steady_seconds(lambda: generate(1))
        decode = steady_seconds(lambda: generate(1 + NEW_TOKENS)) - prefill
        model.train()
        figures |= {
            "later first token (ms)": 1e3 * prefill,
            "decode (tokens/s)": NEW_TOKENS / decode,
            "training step (ms)": 1e3 * steady_seconds(train),
        }
    return figures


def pack(folder: Path, arch: str) -> dict[str, float]:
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
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="of the prompt and of a step")
    parser.add_argument("--arch", default="sm_90", help="the GPU's, for the bundle")
    options = parser.parse_args()

    def report(name: str, how: str, figures: dict[str, float]) -> None:
        print(f"{name:13} {how:14}", *(f"{k} {v:<8.1f}" for k, v in figures.items()), flush=True)

    for name in options.models:
        config = transformers.AutoConfig.for_model(
            **MODELS[name], num_hidden_layers=options.layers, dtype="bfloat16"
        )
        with torch.device("meta"):  # This imports the model's code.
            transformers.AutoModelForCausalLM.from_config(config)
        with tempfile.TemporaryDirectory() as path:
            config.save_pretrained(folder := Path(path))
            report(name, "bundle", pack(folder, options.arch))
            for how, settings, steady in (
                ("unpatched", None, True),
                ("empty cache", {"cache_dir": folder / "cache"}, True),
                ("from a bundle", {"bundles": [folder / "m.fjb"], "compile": "off"}, False),
            ):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    report(
                        name, how, pool.apply(measure, (folder, options.length, settings, steady))
                    )


if __name__ == "__main__":
    main()
