"""Lists what fusejit.patch does to each of transformers' causal families. It needs no GPU.

Each is built on the meta device from its default config.
"""

import argparse
import sys
import time
import warnings

sys.path.pop(0)  # kernels.py would hide the package of that name from transformers.

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fusejit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    reports, times = [], []
    for family in parser.parse_args().families:
        try:
            with torch.device("meta"):
                config = transformers.AutoConfig.for_model(family)
                model = transformers.AutoModelForCausalLM.from_config(config).eval()
        except Exception as error:
            print(f"{family}: transformers does not build it ({type(error).__name__})\n")
            continue
        start = time.perf_counter()
        reports.append(fusejit.patch(model))
        times.append(time.perf_counter() - start)
        print(f"{family}, in {times[-1]:.2f} s\n{reports[-1]}\n")
    for title, words in [
        ("norms or MLPs", ("_norm", "pow", "square", "silu", "gelu")),
        ("RoPE", ("rotary",)),
        ("convolutions", ("conv1d",)),
        ("loss", ("cross_entropy",)),
    ]:
        texts = [" ".join(each.replaced.values()) for each in reports]
        count = sum(any(word in text for word in words) for text in texts)
        print(f"{title}: {count} of {len(reports)}")
    print(f"the slowest patch took {max(times, default=0):.2f} s")


if __name__ == "__main__":
    main()
