"""The cases of kernels.py for `fuse`: fuse/FUNCTION/TOKENS, or fuse/FUNCTION/TOKENSxWIDTH."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import fusejit
from case import Case, Function
from fused_functions import EXAMPLES, inputs_of

DEFAULT_CASES = tuple(
    case
    for name, example in EXAMPLES.items()
    for case in (f"fuse/{name}/{example.tokens}", f"fuse/{name}/1")
    + (f"fuse_backward/{name}/{example.tokens}",) * (example.trained > 0)
)


def with_liger(name: str) -> dict[str, Function]:
    if not find_spec("liger_kernel") or name not in ("layer_norm", "softmax"):
        return {}
    from liger_kernel.transformers import functional

    return {
        "Liger": partial(functional.liger_layer_norm, eps=1e-5)
        if name == "layer_norm"
        else functional.liger_softmax
    }


def fuse(name: str, tokens: int, width: int = 0) -> Case:
    example = EXAMPLES[name]
    contenders = {"fusejit": fusejit.fuse(example.function), **with_liger(name)}
    return Case(
        lambda: inputs_of(name, tokens, width),
        example.function,
        contenders,
        rows=tokens,
        trained=example.trained,
    )


OPS: dict[str, Callable[..., Case]] = {"fuse": fuse}
