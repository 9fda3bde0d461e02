"""The parts that only torch's tensors need, or only other arrays. Each is imported at its first
use, as in _ops/lazy.py."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.compiler import is_dynamo_compiling

    from fusejit._fuse.arrays.trace import trace_arrays
    from fusejit._fuse.shards import runner_for
    from fusejit._fuse.trace import Trace, device_of, kinds_of, shapes_of
    from fusejit._runtime.watchers import needs_gradient

__all__ = [
    "Trace",
    "device_of",
    "is_dynamo_compiling",
    "kinds_of",
    "needs_gradient",
    "runner_for",
    "shapes_of",
    "trace_arrays",
]

_MODULES = {
    "is_dynamo_compiling": "torch.compiler",
    "needs_gradient": "fusejit._runtime.watchers",
    "runner_for": "fusejit._fuse.shards",
    "trace_arrays": "fusejit._fuse.arrays.trace",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        if name == "is_dynamo_compiling" and sys.modules.get("torch") is None:
            return bool  # It gives False.
        module = import_module(_MODULES.get(name, "fusejit._fuse.trace"))
        globals()[name] = found = getattr(module, name)
        return found
