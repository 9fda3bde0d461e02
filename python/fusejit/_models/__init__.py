"""patch(). A module keeps its identity, and takes on a subclass that has another forward()."""

import functools
import re
import warnings
from typing import Any

from torch import nn

from fusejit._models import _layers, _mixers
from fusejit._models._layers import Replacement, UnfitError

# By the family's folder in transformers.models, and the class's name.
_REPLACEMENTS: dict[tuple[str, str], Replacement] = {
    ("llama", "LlamaRMSNorm"): _layers.norm,
    ("llama", "LlamaMLP"): _layers.mlp,
    ("mistral", "MistralRMSNorm"): _layers.norm,
    ("mistral", "MistralMLP"): _layers.mlp,
    ("qwen2", "Qwen2RMSNorm"): _layers.norm,
    ("qwen2", "Qwen2MLP"): _layers.mlp,
    ("qwen3", "Qwen3RMSNorm"): _layers.norm,
    ("qwen3", "Qwen3MLP"): _layers.mlp,
    ("gemma", "GemmaRMSNorm"): _layers.gemma_norm,
    ("gemma", "GemmaMLP"): _layers.mlp,
    ("gemma2", "Gemma2RMSNorm"): _layers.gemma_norm,
    ("gemma2", "Gemma2MLP"): _layers.mlp,
    ("gemma3", "Gemma3RMSNorm"): _layers.gemma_norm,
    ("gemma3", "Gemma3MLP"): _layers.mlp,
    ("mamba", "MambaRMSNorm"): _layers.norm,
    ("mamba", "MambaMixer"): _mixers.mamba,
    ("falcon_mamba", "FalconMambaRMSNorm"): _layers.norm,
    ("falcon_mamba", "FalconMambaWeightlessRMSNorm"): _layers.weightless_norm,
    ("falcon_mamba", "FalconMambaMixer"): _mixers.mamba,
    ("mamba2", "Mamba2RMSNorm"): _layers.norm,
    ("mamba2", "MambaRMSNormGated"): _layers.gated_norm,
    ("mamba2", "Mamba2RMSNormGated"): _layers.gated_norm,
    ("mamba2", "Mamba2Mixer"): _mixers.mamba2,
    ("jamba", "JambaRMSNorm"): _layers.norm,
    ("jamba", "JambaMLP"): _layers.mlp,
    ("jamba", "JambaMambaMixer"): _mixers.mamba,
    ("lfm2", "Lfm2RMSNorm"): _layers.norm,
    ("lfm2", "Lfm2MLP"): _layers.lfm2_mlp,
    ("lfm2", "Lfm2ShortConv"): _mixers.short_conv,
}


def patch_modules(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """Gives what it replaced and what it left, as PatchReport has them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    if any(getattr(module, "_use_kernels", False) for module in model.modules()):
        warnings.warn(
            "transformers puts the Hub's kernels in this model's layers, also after fusejit.patch; "
            "load it with use_kernels=False",
            stacklevel=3,
        )
    replaced, left = {}, {}
    for name, module in model.named_modules():
        original = vars(type(module)).get("_fusejit_original", type(module))
        try:
            replacement = _replacement_of(original)
            if replacement is None:
                continue
            replacement.check(module)
            _adopt(module, _subclass(original))
        except UnfitError as reason:
            left[name] = str(reason)
            continue
        replaced[name] = ", ".join(replacement.ops())
        if kept := replacement.kept():
            left[name] = kept
    return replaced, left


def _replacement_of(kind: type) -> Replacement | None:
    """A subclass or a copy of a class that we know may compute anything, so it does not count."""
    family = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\1", kind.__module__)
    found = _REPLACEMENTS.get((family[1], kind.__name__)) if family else None
    if found is None and re.search("RMSNorm|MLP|Mixer|ShortConv|Experts", kind.__name__):
        raise UnfitError(f"fusejit does not know {kind.__module__}.{kind.__name__}")
    return found


def _subclass(original: Any) -> Any:
    replacement = _replacement_of(original)
    assert replacement is not None
    return _make_subclass(original, replacement, original.forward, replacement.kept())


@functools.cache
def _make_subclass(original: Any, replacement: Replacement, *_depends_on: object) -> Any:
    """It has the original's name, by which transformers and FSDP find layers."""

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not made:  # Someone has derived from it since.
            return original.__reduce_ex__(self, protocol)
        return _revive, (original,), self.__getstate__()

    members = {
        "forward": replacement.forward(original),
        "_fusejit_original": original,
        "__reduce_ex__": reduce,
        "__module__": __name__,
    }
    made = type(original.__name__, (original,), members)
    return made


def _revive(original: Any) -> Any:
    return object.__new__(_subclass(original))


def _adopt(module: nn.Module, subclass: Any) -> None:
    # accelerate's hooks put their own forward() on the module, and call this one.
    slot = "_old_forward" if "_old_forward" in vars(module) else "forward"
    own = vars(module).get(slot)
    if own is not None and getattr(own, "__func__", None) is not type(module).forward:
        raise UnfitError("something else has replaced its forward()")
    module.__class__ = subclass
    if own is not None:
        vars(module)[slot] = subclass.forward.__get__(module)
