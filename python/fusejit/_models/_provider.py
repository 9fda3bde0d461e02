"""fusejit as a source of layers for the `kernels` package."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import nn

from fusejit._models import _mixers
from fusejit._models._attempts import Layer
from fusejit._models._functions import plain
from fusejit._models._staged import Staged

_PARAMETERS = {
    "RMSNorm": "x",
    "RMSNormZeroCentered": "x",
    "RMSNormGated": "x gate",
    "SwiGLUMLP": "x",
    "GeGLUMLP": "x",
    "rotary_pos_emb": "q k cos sin unsqueeze_dim",
    "causal_conv1d_fn": "x weight bias activation **options",
    "causal_conv1d_update": "x state weight bias activation",
}
"""By transformers' names for its layers. `kernels` compares their number and kinds."""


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

        kinds = Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_KEYWORD
        names = ["self", *_PARAMETERS[self.layer_name].split()]
        forward.__signature__ = Signature(  # type: ignore[attr-defined]
            [Parameter(each.lstrip("*"), kinds["*" in each]) for each in names]
        )
        return type(self.layer_name, (nn.Module,), {"forward": forward})


def mapping() -> dict[str, Any]:
    return {name: {"cuda": Repository(name)} for name in _PARAMETERS}
