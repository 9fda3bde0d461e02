"""A module's children, and copies of it in which calls of those go elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fusejit._fuse.watch import HOOKS

Path = tuple[str, ...]


def is_plain_leaf(module: nn.Module) -> bool:
    """Such as an activation. Only these may be fused into their parent's kernels."""
    return not (
        module._modules
        or module._buffers
        or any(each is not None for each in module._parameters.values())
        or "forward" in vars(module)
    )


def has_hooks(module: nn.Module) -> bool:
    return any(
        getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in HOOKS
    )


def redirected(module: nn.Module, call: Callable[..., Any], path: Path = ()) -> Any:
    """A shallow copy, where a call of a descendant is `call(its path, itself, *args, **kwargs)`."""
    return _copy(module, call, path, redirected)


def _copy(module: nn.Module, call: Callable[..., Any], path: Path, of_child: Any) -> Any:
    copy: Any = object.__new__(type(module))
    children = {
        name: None if child is None else of_child(child, call, path=(*path, name))
        for name, child in module._modules.items()
    }
    # Module.__call__ prefers that attribute to the hooks and forward().
    own = {"_compiled_call_impl": partial(call, path, module)} if path else {}
    vars(copy).update(vars(module), _modules=children, **own)
    return copy


class Sealed:
    """Stands for a child whose call may change its state. Only its parameters can be read."""

    def __init__(self, child: nn.Module, path: Path, call: Callable[..., Any], refuse: Any) -> None:
        vars(self)["_its"] = child, path, call, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._its[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        child, path, call, _ = self._its
        return call(path, child, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        child, path, call, refuse = self._its
        if name in child._parameters:
            return child._parameters[name]
        if child._modules.get(name) is not None:
            return sealed(child._modules[name], call, refuse, (*path, name))
        refuse(f"it reads {'.'.join(path)}.{name}, which a call of that child may change")

    def __setattr__(self, name: str, value: Any) -> None:
        self._its[3]("it changes a child")


def sealed(module: nn.Module, call: Callable[..., Any], refuse: Any, path: Path = ()) -> Any:
    """Like `redirected`, with each descendant Sealed but for torch's containers."""
    if path and type(module) not in (nn.ModuleList, nn.ModuleDict, nn.Sequential):
        return Sealed(module, path, call, refuse)
    return _copy(module, call, path, partial(sealed, refuse=refuse))


def changes(module: nn.Module, copy: nn.Module) -> dict[str, Any]:
    """The attributes that have been set on such a copy."""
    old = vars(module)
    return {
        name: each
        for name, each in vars(copy).items()
        if name != "_modules" and old.get(name, old) is not each
    }
