"""The norms and the gated MLPs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules import module as modules

from fusejit._models._reach import obstacle, warn_of_original
from fusejit._models._shards import on_shards
from fusejit._ops.rows import act_and_mul, rms_norm
from fusejit.compat import fused_rmsnorm, fused_swiglu

# By the names of transformers' classes. deploy/model.cpp has the same by their names in configs.
_ACTIVATIONS: dict[str, Any] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}


class UnfitError(Exception):
    """A module has to stay as it is. The message says why."""


def is_stock(function: Any) -> bool:
    """Whether torch or transformers wrote it. functools.wraps copies __module__, but not this."""
    origin: str = getattr(function, "__globals__", {}).get("__name__", "")
    return origin.startswith(("transformers.", "torch.nn."))


def _activation_of(act: Any) -> Any:
    """Our name for what this module computes, or None."""
    found = _ACTIVATIONS.get(type(act).__name__)
    if found is None or "forward" in vars(act) or not is_stock(type(act).forward):
        return None
    return found


def _attributes_read(module: Any) -> set[str]:
    """Those of the instance that transformers' code for it names."""
    kind = getattr(module, "_fusejit_original", type(module))
    methods = [inspect.unwrap(getattr(kind, n)) for n in ("forward", "_norm") if hasattr(kind, n)]
    names = {name for each in methods if is_stock(each) for name in each.__code__.co_names}
    return {name for name in names if hasattr(module, name) and not hasattr(kind, name)}


class Replacement:
    """Another forward() for a class of modules."""

    def forward(self, original: Any) -> Callable[..., Any]:
        raise NotImplementedError

    def ops(self) -> Sequence[str]:
        raise NotImplementedError

    def check(self, module: Any) -> None:
        """Raises UnfitError if this module cannot take it."""

    def kept(self) -> str:
        """The part of the work that it leaves alone, if any, and why."""
        return ""


class Layer(Replacement):
    """One that is written out here. It reads these attributes, and any of the optional."""

    def __init__(
        self, function: Callable[..., Tensor], ops: str, attributes: str, optional: str = ""
    ) -> None:
        function.__name__ = "forward"  # A bound method is pickled by its name.
        self._function, self._ops, self._attributes = function, ops.split(), attributes.split()
        self._known = {*self._attributes, *optional.split()}

    def forward(self, original: Any) -> Callable[..., Any]:
        if not is_stock(original.forward):
            raise UnfitError("something else has replaced its class's forward()")
        return self._function

    def ops(self) -> Sequence[str]:
        return self._ops

    def check(self, module: Any) -> None:
        for name in self._attributes:
            if not hasattr(module, name):
                raise UnfitError(f"in this version of transformers it has no {name}")
        if hasattr(module, "_norm") and not is_stock(module._norm):
            raise UnfitError("something else has replaced its _norm()")
        read = _attributes_read(module)
        if others := read - self._known:
            raise UnfitError(f"in this version of transformers it also reads {min(others)}")
        if "group_size" in read and module.group_size != module.weight.numel():
            raise UnfitError("it normalises several groups in a row")
        if "weight" in self._attributes and module.weight.numel() > 2**20:
            raise UnfitError(f"its width is over {2**20}")
        if "act_fn" in self._attributes and _activation_of(module.act_fn) is None:
            name = type(module.act_fn).__name__
            if name in _ACTIVATIONS:
                raise UnfitError(f"something else has replaced its {name}'s forward()")
            raise UnfitError(f"fusejit has no activation {name}")


def _normalise(
    layer: Any, function: Callable[..., Tensor], eps: Any, weight: Tensor | None, *inputs: Tensor
) -> Any:
    """function(*inputs, weight, eps), or else what the layer's original gives."""
    if isinstance(eps, Tensor):
        reason: str | None = "a tensor for eps"
    else:
        reason = obstacle(*inputs, weight)
        if reason is None:
            return function(*inputs, weight, eps)
        y = on_shards(lambda *parts: function(*parts, eps), inputs, weight, needs_whole_rows=True)
        if y is not None:
            return y
    warn_of_original(reason, type(layer).__name__)
    return layer._fusejit_original.forward(layer, *inputs)


def _norm(self: Any, hidden_states: Tensor) -> Any:
    return _normalise(self, fused_rmsnorm, self.variance_epsilon, self.weight, hidden_states)


def _gemma_norm(self: Any, x: Tensor) -> Any:
    return _normalise(self, _offset_rms_norm, self.eps, self.weight, x)


def _weightless_norm(self: Any, x: Tensor) -> Any:
    eps = self.eps if hasattr(self, "eps") else self.variance_epsilon
    return _normalise(self, rms_norm, eps, None, x)


def _gated_norm(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    if gate is None:
        return _norm(self, hidden_states)
    eps = self.variance_epsilon
    return _normalise(self, _gated_rms_norm, eps, self.weight, hidden_states, gate)


def _offset_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, weight, eps, weight_offset=1.0)


def _gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As in the original, the product stays in fp32, and its norm is rounded before weighting."""
    product = fused_swiglu(gate.float(), x.float())
    if x.dtype == torch.float32:
        return rms_norm(product, weight, eps)
    # With a weight of ones, one kernel serves both the fp32 of a prompt and the steps after it.
    return weight * rms_norm(product, torch.ones_like(weight), eps).to(x.dtype)


def _act_and_mul(gate: Tensor, up: Tensor, activation: Any) -> Tensor:
    if gate.dtype != up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return act_and_mul(gate, up, activation=activation)


def _gated(layer: Any, gate: Tensor, up: Tensor, activation: str, original: Any) -> Any:
    """activation(gate) * up, where `original` is the layer's own form of that activation."""
    reason = obstacle(gate, up)
    if reason is None:
        return _act_and_mul(gate, up, activation)
    y = on_shards(
        lambda a, b, _: _act_and_mul(a, b, activation), (gate, up), None, needs_whole_rows=False
    )
    if y is not None:
        return y
    warn_of_original(reason, type(layer).__name__)
    return original(gate) * up


def _has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def _mlp(self: Any, x: Tensor) -> Any:
    act = self.act_fn
    activation = _activation_of(act)
    if activation is None or _has_hooks(act):  # It may have been swapped since, too.
        warn_of_original("an activation that has hooks or has been changed", type(self).__name__)
        return self.down_proj(act(self.gate_proj(x)) * self.up_proj(x))
    return self.down_proj(_gated(self, self.gate_proj(x), self.up_proj(x), activation, act))


def _lfm2_mlp(self: Any, x: Tensor) -> Any:
    return self.w2(_gated(self, self.w1(x), self.w3(x), "silu", functional.silu))


norm = Layer(_norm, "rms_norm", "weight variance_epsilon")
gemma_norm = Layer(_gemma_norm, "rms_norm", "weight eps")
weightless_norm = Layer(_weightless_norm, "rms_norm", "", optional="eps variance_epsilon")
gated_norm = Layer(
    _gated_norm, "act_and_mul rms_norm", "weight variance_epsilon", optional="group_size"
)
mlp = Layer(_mlp, "act_and_mul", "gate_proj up_proj down_proj act_fn")
lfm2_mlp = Layer(_lfm2_mlp, "act_and_mul", "w1 w2 w3")
