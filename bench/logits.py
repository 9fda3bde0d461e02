"""Measures how far a pretrained model's logits are from fp32's while it decodes in bf16.

Every way takes the tokens that fp32 generated. As in `generate`, eager torch runs the prompt.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

sys.path.pop(0)  # kernels.py would hide the package of that name from transformers.

PROMPTS = (
    "The oldest bridge in the city was built in",
    "def median(values):\n    ordered = sorted(values)\n",
    "Tides rise and fall twice a day because the Moon pulls harder on the near side of the Earth",
    "Thank you for your letter of last week. I am sorry to say that the parcel has still not",
    "To find the area of a circle whose radius is 7, we first",
    "Preheat the oven. In a large bowl, whisk the flour, the sugar and a pinch of salt, and then",
)

Step = Callable[..., Any]


def decode(model: Any, step: Step, cache: Any, prompt: Tensor, tokens: Tensor) -> Tensor:
    cache.reset()
    model(prompt, past_key_values=cache)
    results = (step(each, past_key_values=cache) for each in tokens.view(-1, 1, 1))
    return torch.cat([each.logits[0].clone() for each in results])  # Inductor overwrites its own.


def exact_step(fp32: Any, token: Tensor, past_key_values: Any) -> Any:
    """The best that a backend could do: it rounds only the cache and the logits."""

    def cast_cache(dtype: torch.dtype) -> None:
        for layer in past_key_values.layers:
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)

    cast_cache(torch.float32)
    result = fp32(token, past_key_values=past_key_values)
    cast_cache(torch.bfloat16)
    result.logits = result.logits.bfloat16()
    return result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=48, help="after each prompt")
    parser.add_argument("--backends", nargs="*", default=["fusejit", "inductor"])
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()

    def load(dtype: torch.dtype) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        return model.to(options.device)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    fp32, model = load(torch.float32), load(torch.bfloat16)
    prompts = [tokenizer(it, return_tensors="pt").input_ids.to(options.device) for it in PROMPTS]
    cases, exact = [], []
    for prompt in prompts:
        length = prompt.shape[1]
        count = {"min_new_tokens": options.steps, "max_new_tokens": options.steps}
        tokens = fp32.generate(prompt, do_sample=False, **count)
        cases.append((prompt, tokens[0, length:]))
        exact.append(fp32(tokens).logits[0, length:])

    def errors(step: Step) -> Tensor:
        """Of each step: the root mean square, and the largest."""
        cache = transformers.StaticCache(model.config, max_cache_len=64 + options.steps)
        found = torch.cat([decode(model, step, cache, *each) for each in cases]) - torch.cat(exact)
        return torch.stack([found.square().mean(1).sqrt(), found.abs().amax(1)])

    ways: dict[str, Step] = {"eager torch": model, "exact steps": partial(exact_step, fp32)}
    for each in options.backends:
        ways[each] = torch.compile(model.forward, backend=each, mode="reduce-overhead")
    found = {}
    for name, step in ways.items():
        found[name] = errors(step)
        rms, largest = found[name].mean(1).tolist()
        counts = (found[name] <= found["eager torch"]).sum(1).tolist()
        print(
            f"{name:12} rms {rms:.3f}, largest {largest:.3f}; no more than eager's at",
            f"{counts[0]} and {counts[1]} of {found[name].shape[1]} steps",
            flush=True,
        )


if __name__ == "__main__":
    main()
