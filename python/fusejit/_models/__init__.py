"""patch(). A module keeps its identity, and takes on a subclass that has another forward()."""

from functools import partial
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from fusejit._models import _hub, _logits, _loss, _rehearsal
from fusejit._models._children import is_plain_leaf
from fusejit._models._reach import UnfitError, listeners
from fusejit._models._recipes import Recipe, recipe_for, subclass
from fusejit._models._survey import original_of, unwatchable


def _check(model: nn.Module, verb: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{verb} takes a torch.nn.Module, not {type(model).__name__}")


def patch_modules(
    model: nn.Module, logits: bool, replaced: dict[str, str], left: dict[str, str]
) -> None:
    """Fills in a PatchReport's two parts."""
    _check(model, "patch")
    unpatch_modules(model)
    unwatchable.clear()
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, ScriptModule):  # It has no Python to trace.
            continue
        calls: list[str] = []
        try:
            _patch(module, logits, calls)
        except UnfitError as reason:
            left[name] = str(reason)
        if calls:
            replaced[name] = ", ".join(calls)
            listeners[module] = partial(left.__setitem__, name)
            layers += [module] * hasattr(module, "_fusejit_original")
    _rehearsal.expect(layers)
    if not logits and not any(each.endswith("linear") for each in replaced.values()):
        left.setdefault("", "it has no loss of transformers' to join its output projection to")


def _patch(module: Any, logits: bool, calls: list[str]) -> None:
    """Adds to `calls` what it has changed, before it raises for anything that it has not."""
    activations = [each for each in module.children() if not each._modules]
    with _hub.set_aside([module, *activations]) as from_hub:
        recipe, found, kept = recipe_for(module)
        if has_loss := _loss.has_causal_loss(module):
            module._loss_function = _loss.causal_lm_loss
            calls.append("cross_entropy")
        if has_loss and not logits:
            recipe, found = recipe._replace(head=_logits.head_of(module)), [*found, "linear"]
        if any(recipe) and module in from_hub and "forward" not in recipe.whole:
            raise UnfitError("it keeps the Hub's kernel, which does all of its work")
        if any(recipe):
            _adopt(module, subclass(original_of(module), recipe))
            from_hub.pop(module, None)
            calls += found
        for each in filter(is_plain_leaf, activations if recipe.staged else ()):
            if hasattr(each, "kernel_layer_name"):  # So that kernelize() leaves it to us.
                _adopt(each, subclass(original_of(each), Recipe()))
                from_hub.pop(each, None)
    if kept:
        raise UnfitError(kept)


def unpatch_modules(model: nn.Module) -> None:
    _check(model, "unpatch")
    for module in model.modules():
        listeners.pop(module, None)
        if vars(module).get("_loss_function") is _loss.causal_lm_loss:
            del module._loss_function
        if original_of(module) is not type(module):
            _adopt(module, original_of(module), is_strict=False)


def _adopt(module: nn.Module, kind: Any, is_strict: bool = True) -> None:
    # accelerate's hooks put their own forward() on the module, and call this one.
    slot = "_old_forward" if "_old_forward" in vars(module) else "forward"
    own = vars(module).get(slot)
    is_usual = getattr(own, "__func__", None) is type(module).forward
    if is_strict and own is not None and not is_usual:
        raise UnfitError("something else has replaced its forward()")
    module.__class__ = kind
    if is_usual:
        vars(module)[slot] = kind.forward.__get__(module)
