"""What the benchmarks of whole models share."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

MODELS: dict[str, dict[str, Any]] = {
    "Llama-3 8B": {
        "model_type": "llama",
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "rms_norm_eps": 1e-5,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "Mamba 2.8B": {"model_type": "mamba", "hidden_size": 2560},
    "Mamba-2 2.7B": {"model_type": "mamba2", "hidden_size": 2560, "num_heads": 80, "n_groups": 1},
    "Qwen3-Next": {"model_type": "qwen3_next", "num_experts": 32},  # Of its 512.
}

Figures = dict[str, float]


def config_of(name: str, layers: int) -> Any:
    return transformers.AutoConfig.for_model(
        **MODELS[name], num_hidden_layers=layers, dtype="bfloat16"
    )


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start
