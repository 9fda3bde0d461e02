"""A runtime JIT for CUDA kernels: fused ops for PyTorch, and your own kernel templates.

Importing it loads neither torch nor CUDA, and writes nothing.
"""

# Importing `typing` would triple the time that this takes, so the modules below set TYPE_CHECKING
# themselves.

from fusejit import _native
from fusejit._errors import (
    BuildError,
    CommunicationError,
    CompileError,
    DriverError,
    Error,
    FileError,
    FormatError,
    FusionError,
    InvalidArgumentError,
    NoCompilerError,
    NotCachedError,
)
from fusejit._ops.attention import decode_attention
from fusejit._ops.conv import causal_conv1d, causal_conv1d_update
from fusejit._ops.delta import gated_delta, gated_delta_update
from fusejit._ops.fused import cross_entropy, layer_norm, quantize_fp8, rope, softmax
from fusejit._ops.linear import linear, linear_allreduce
from fusejit._ops.rows import act_and_mul, fused_add_rms_norm, rms_norm, rms_norm_split_rope
from fusejit._ops.scan import selective_scan, selective_state_update
from fusejit._ops.ssd import ssd

TYPE_CHECKING = False
if TYPE_CHECKING:  # A program that only calls ops never needs these, so __getattr__ imports them.
    from fusejit._backend import CompileReport as CompileReport
    from fusejit._backend import compile_report as compile_report
    from fusejit._fuse import Fused, Plan, fuse
    from fusejit._patch import PatchReport, kernel_mapping, patch, unpatch
    from fusejit._runtime.communicator import Communicator
    from fusejit._runtime.deploy import Manifest, WarmReport, pack, preload, warm
    from fusejit._runtime.kernel import Kernel, KernelInfo
    from fusejit._runtime.params import DType
    from fusejit._runtime.settings import (
        Counters,
        add_bundle,
        configure,
        counters,
        record,
        settings,
    )
    from fusejit.library._kernel_op import KernelOp as KernelOp

__version__: str = _native.version

__all__ = [
    "BuildError",
    "CommunicationError",
    "Communicator",
    "CompileError",
    "Counters",
    "DType",
    "DriverError",
    "Error",
    "FileError",
    "FormatError",
    "Fused",
    "FusionError",
    "InvalidArgumentError",
    "Kernel",
    "KernelInfo",
    "Manifest",
    "NoCompilerError",
    "NotCachedError",
    "PatchReport",
    "Plan",
    "WarmReport",
    "act_and_mul",
    "add_bundle",
    "causal_conv1d",
    "causal_conv1d_update",
    "configure",
    "counters",
    "cross_entropy",
    "decode_attention",
    "fuse",
    "fused_add_rms_norm",
    "gated_delta",
    "gated_delta_update",
    "kernel_mapping",
    "layer_norm",
    "linear",
    "linear_allreduce",
    "pack",
    "patch",
    "preload",
    "quantize_fp8",
    "record",
    "rms_norm",
    "rms_norm_split_rope",
    "rope",
    "selective_scan",
    "selective_state_update",
    "settings",
    "softmax",
    "ssd",
    "unpatch",
    "warm",
]


_OF_BACKEND = "CompileReport", "compile_report"
_WITH_TORCH = "KernelOp", *_OF_BACKEND
"""Left out of `__all__`, so that `import *` needs no torch."""


def _adopt(names: dict[str, object]) -> None:
    for name in names.keys() & {*__all__, *_WITH_TORCH}:
        public = globals()[name] = names[name]
        if callable(public):  # So that tracebacks, pickles and reprs use the public name.
            public.__module__ = __name__


_adopt(globals())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "compat":  # It needs torch.
            import fusejit.compat  # noqa: F401
        elif name in _OF_BACKEND:
            import fusejit._backend as compiling

            _adopt(vars(compiling))
        elif name == "KernelOp":
            import fusejit.library._kernel_op as wrapping

            _adopt(vars(wrapping))
        elif name in ("Fused", "Plan", "fuse"):
            import fusejit._fuse as fusing

            _adopt(vars(fusing))
        elif name in __all__:
            import fusejit._patch as patching
            from fusejit._runtime import communicator, deploy, kernel, params, settings

            for module in patching, communicator, deploy, kernel, params, settings:
                _adopt(vars(module))
        else:
            raise AttributeError(f"module 'fusejit' has no attribute {name!r}")
        return globals()[name]


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]
