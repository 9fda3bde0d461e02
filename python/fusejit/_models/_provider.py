"""fusejit as a source of layers for the `kernels` package."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from inspect import Parameter, Signature, signature
from typing import Any

import torch
from torch import nn

from fusejit._models import _mixers
from fusejit._models._attempts import Layer
from fusejit._models._functions import plain
from fusejit._models._staged import Staged

_INPUTS = {
    "RMSNorm": "x",
    "RMSNormZeroCentered": "x",
    "RMSNormGated": "x gate",
    "SwiGLUMLP": "x",
    "GeGLUMLP": "x",
}
"""By transformers' names for its layers. `kernels` compares their number and kinds."""
_EXAMPLES = {
    "rotary_pos_emb": ("llama", "apply_rotary_pos_emb"),
    "causal_conv1d_fn": ("mamba", "causal_conv1d_fn"),
    "causal_conv1d_update": ("mamba", "causal_conv1d_update"),
}
"""Functions' parameters change among its versions, so they are read from one family's."""


def _signature_of(layer_name: str) -> Signature:
    if layer_name in _INPUTS:
        names = "self", *_INPUTS[layer_name].split()
        return Signature([Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in names])
    family, name = _EXAMPLES[layer_name]
    module = import_module(f"transformers.models.{family}.modeling_{family}")
    return signature(type(getattr(module, name)).forward)


@cache
def _runner(kind: Any, function: Any, has_children: bool) -> Callable[..., Any]:
    """As for patch(), the layer's own code says what to compute."""
    if function is None:
        return (Staged if has_children else Layer)(kind.forward, kind.__name__)
    name = kind.kernel_layer_name
    ours = _mixers.substitute(name, function) or Layer(function, name)
    return lambda _, *args, **kwargs: ours(*args, **kwargs)


@dataclass(frozen=True)
class Repository:
    layer_name: str

    def load(self) -> type[nn.Module]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return type(self).forward(self, *args, **kwargs)
            function = None if (found := plain(self)) is self else found
            kind: Any = type(self)
            return _runner(kind, function, bool(self._modules))(self, *args, **kwargs)

        forward.__signature__ = _signature_of(self.layer_name)  # type: ignore[attr-defined]
        return type(self.layer_name, (nn.Module,), {"forward": forward})


def mapping() -> dict[str, Any]:
    return {name: {"cuda": Repository(name)} for name in (*_INPUTS, *_EXAMPLES)}
