"""Has one class's forward call other functions than its module's, and leaves all others alone."""

import functools
import inspect
from collections.abc import Callable, Collection
from types import CellType, CodeType, FunctionType
from typing import Any

from fusejit._fuse.bytecode import reads_of
from fusejit._models._reach import UnfitError

Function = Callable[..., Any]

_PREFIX = "_fusejit_"


def closure_of(function: Any) -> dict[str, Any]:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in pairs}


def plain(function: Any) -> Any:
    """The kernels package hides a function in a module, whose forward() kernelize() replaces."""
    kind: Any = type(function)
    if hasattr(kind, "kernel_layer_name") and kind.forward.__module__.startswith("kernels."):
        return closure_of(kind.forward)["func"]
    return function


def kernelized_test(function: Any) -> Callable[[], bool]:
    """What it gives tells whether kernelize() has replaced that function, for the running layer."""
    if plain(function) is function:
        return lambda: False
    usual = type(function).forward
    active = usual.__globals__.get("_ACTIVE_KERNEL_FUNCS")  # With this, each layer has its own.

    def is_kernelized() -> bool:
        own = None if active is None else (active.get() or {}).get(id(function))
        return (function.forward.__func__ if own is None else own[1]) is not usual

    return is_kernelized


def parameters_of(function: Any) -> set[str]:
    return set(inspect.signature(plain(function)).parameters)


def called_by(forward: Any) -> dict[str, Any]:
    """The functions of its own module that it names, and those that these name."""
    scope = getattr(inspect.unwrap(forward), "__globals__", {})

    def named_in(function: Any) -> dict[str, Any]:
        found = {
            name: plain(scope.get(name)) for name in inspect.unwrap(function).__code__.co_names
        }
        return {
            name: each
            for name, each in found.items()
            if isinstance(each, FunctionType)
            and getattr(inspect.unwrap(each), "__globals__", None) is scope
        }

    first = named_in(forward) if scope else {}
    return first | {name: it for each in first.values() for name, it in named_in(each).items()}


def calling(forward: Any, substitutes: dict[str, Function]) -> Function:
    """A copy that calls these, also through a helper, until someone rebinds their names."""
    scope, helpers = inspect.unwrap(forward).__globals__, called_by(forward)
    copies = {
        name: _renamed(each, substitutes)
        for name, each in helpers.items()
        if name not in substitutes and substitutes.keys() & each.__code__.co_names
    }
    for name, ours in (copies | substitutes).items():
        # A helper's replacement may keep the cache in a way of its own.
        gives_way = kernelized_test(scope[name] if name in copies else None)
        scope[_PREFIX + name] = _while_bound(scope, name, ours, gives_way)
    return _renamed(forward, copies | substitutes)


def _while_bound(
    scope: dict[str, Any], name: str, ours: Function, gives_way: Callable[[], bool]
) -> Function:
    theirs = scope[name]

    def substitute(*args: Any, **kwargs: Any) -> Any:
        is_ours = scope[name] is theirs and not gives_way()
        return (ours if is_ours else scope[name])(*args, **kwargs)

    return substitute


def _renamed(function: Any, names: Collection[str]) -> Function:
    """A copy, decorators and all, that reads these globals under other names."""
    code, cells = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise UnfitError("its forward() has a decorator that fusejit cannot see through")
        copy = CellType(_renamed(inner, names))
        cells = tuple(copy if cell.cell_contents is inner else cell for cell in cells)
        names = ()
    if clashes := reads_of(code).attributes & {*names} & reads_of(code).globals.keys():
        raise UnfitError(f"it uses {min(clashes)} both as a function and as an attribute")
    code = _renamed_code(code, names)
    made = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    functools.wraps(function)(made)
    if inner:
        made.__wrapped__ = copy.cell_contents  # type: ignore[attr-defined]
    else:
        del made.__wrapped__  # type: ignore[attr-defined]
    return made


def _renamed_code(code: CodeType, names: Collection[str]) -> CodeType:
    """A new object in any case, since torch.compile keeps what it compiles with that."""
    own = reads_of(code).globals.keys() & names
    return code.replace(
        co_names=tuple(_PREFIX + each if each in own else each for each in code.co_names),
        co_consts=tuple(
            _renamed_code(each, names) if isinstance(each, CodeType) else each
            for each in code.co_consts
        ),
    )
