"""The forwards that the `kernels` package has put on modules."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def set_aside(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Any]]:
    """Takes them off, and puts back those that are still in the dict at the end."""
    home = sys.modules.get("kernels._internals.layer.layer") or sys.modules.get(
        "kernels.layer.layer"
    )
    loaded = getattr(home, "_CACHED_LAYER", {})
    from_hub = {}
    for module in modules:
        function = getattr(vars(module).get("forward"), "__func__", None)
        if function and any(function is each.forward for each in loaded.values()):
            from_hub[module] = vars(module).pop("forward")
        elif hasattr(module, "kernel_layer_name") and function is type(module).forward:
            del vars(module)["forward"]  # The Hub had no kernel for it.
    try:
        yield from_hub
    finally:
        for module, forward in from_hub.items():
            vars(module)["forward"] = forward
