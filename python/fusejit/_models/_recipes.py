"""What to change in a module, and the subclass that has those changes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fusejit._models import _kinds, _logits, _mixers
from fusejit._models._attempts import Layer
from fusejit._models._functions import called_by, calling, plain
from fusejit._models._reach import UnfitError
from fusejit._models._staged import Staged
from fusejit._models._survey import original_of, survey

GATE = "_apply_gate"
"""transformers' kernels for routed experts call this method between their two products."""


class Recipe(NamedTuple):
    """It is pickled with the module."""

    whole: tuple[str, ...] = ()
    """The methods that become one kernel."""
    staged: tuple[str, ...] = ()
    """Those that call children."""
    functions: tuple[str, ...] = ()
    """The globals that its forward calls ours in place of."""
    head: str = ""
    """The output projection, if that is joined to the loss."""
    packs: bool = False
    """Whether it hands `seq_idx` on, which the original does not."""


def _listed(operations: Any) -> str:
    return f"fused({', '.join(dict.fromkeys(it for it in operations if not _kinds.is_free(it)))})"


def _is_one_kernel(operations: Any) -> bool:
    return _kinds.gains(operations) or not _kinds.NORMS.isdisjoint(operations)


def _is_own_layer(module: nn.Module, method: Any) -> bool:
    """Of the modules that could not be recorded, these are worth a line in the report."""
    is_flat = not any(each._modules for each in module.children())
    has_weights = next(module.parameters(), None) is not None
    passes_on = method.__code__.co_flags & inspect.CO_VARKEYWORDS  # As attention does.
    is_torchs = type(module).__module__.startswith("torch.")
    return is_flat and has_weights and not passes_on and not is_torchs


def recipe_for(module: nn.Module) -> tuple[Recipe, list[str], str]:
    """Also what the module will then call, and why some part of it is left."""
    kind = original_of(module)
    whole, staged, calls, left = [], [], [], ""
    for name in "forward", GATE:
        method = inspect.getattr_static(kind, name, None)
        if not inspect.isfunction(method):
            continue
        found = survey(method, module)
        # A row that a transpose has made would be read a column at a time.
        operations = () if module._modules else found.operations or ()
        if _kinds.TRANSPOSES.isdisjoint(operations) and _is_one_kernel(operations):
            whole.append(name)
            calls.append(_listed(found.operations))
        elif found.regions and not found.hindrance:
            staged.append(name)
            calls += map(_listed, found.regions)
        elif found.regions or (found.hindrance and _is_own_layer(module, method)):
            left = found.hindrance or left
    functions: dict[str, str] = {}
    if "forward" not in (*whole, *staged):
        functions = _functions_in(kind.forward)
    recipe = Recipe((*whole,), (*staged,), (*functions,), packs=_mixers.drops_seq_idx(kind))
    return recipe, [*dict.fromkeys(filter(None, [*calls, *functions.values()]))], left


def _functions_in(forward: Any) -> dict[str, str]:
    helpers = called_by(forward)
    found = _mixers.ops_for(helpers)
    for name, helper in helpers.items():
        is_direct = name in inspect.unwrap(forward).__code__.co_names
        if is_direct and name not in found and _kinds.gains(survey(helper).operations or ()):
            found[name] = f"fused({name})"
    return found


class _Hidden:
    """kernelize() passes over a class that has no `kernel_layer_name`."""

    def __get__(self, *_: object) -> Any:
        raise AttributeError("kernel_layer_name")


def subclass(original: Any, recipe: Recipe) -> Any:
    methods = [getattr(original, name, None) for name in ("forward", GATE)]
    return _subclass(original, recipe, *methods)


@functools.cache
def _subclass(original: Any, recipe: Recipe, *_depends_on: object) -> Any:
    """It has the original's names, by which transformers and FSDP find layers."""

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not made:  # Someone has derived from it since.
            return original.__reduce_ex__(self, protocol)
        return revive, (original, recipe), self.__getstate__()

    members = {
        "_fusejit_original": original,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
    }
    for kind, names in (Layer, recipe.whole), (Staged, recipe.staged):
        for name in names:
            members[name] = _method(
                original, name, kind(getattr(original, name), original.__name__)
            )
    if recipe.functions:
        scope = inspect.unwrap(original.forward).__globals__
        ours = {
            name: _mixers.substitute(name, scope[name], recipe.functions)
            or Layer(plain(scope[name]), name)
            for name in recipe.functions
        }
        members["forward"] = _method(original, "forward", calling(original.forward, ours))
    if recipe.packs:
        members["forward"] = _mixers.passing_on_seq_idx(members.get("forward", original.forward))
    if recipe.head:
        members["forward"] = _logits.without_logits(
            members.get("forward", original.forward), recipe.head
        )
    if hasattr(original, "kernel_layer_name") and ("forward" in recipe.whole or not any(recipe)):
        members["kernel_layer_name"] = _Hidden()
    try:
        made = type(original)(original.__name__, (original,), members)
    except Exception as error:
        raise UnfitError(f"its class takes no subclass: {error}") from None
    return made


def _method(original: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    theirs = getattr(original, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        now = getattr(original, name)  # Someone may have replaced it since.
        return (ours if now is theirs else now)(self, *args, **kwargs)

    functools.update_wrapper(method, theirs)
    method.__code__ = method.__code__.replace()  # torch.compile keeps what it compiles with that.
    method.__name__ = name  # A bound method is pickled by its name.
    vars(method)["_stands_for"] = original  # A Watch follows this.
    return method


def revive(original: Any, recipe: Recipe) -> Any:
    return object.__new__(subclass(original, recipe))
