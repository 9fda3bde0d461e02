"""Reading and copying transformers' functions."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn

from fusejit._models._layers import UnfitError

Function = Callable[..., Any]


def _plain(function: Any) -> Any:
    """The kernels package hides a function in a module, whose forward() kernelize() replaces."""
    if isinstance(function, nn.Module):
        return inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return function


def parameters_of(function: Any) -> set[str]:
    return set(inspect.signature(_plain(function)).parameters)


def helpers_of(function: Any) -> dict[str, Any]:
    """The functions of its own module that it calls, but for those that a decorator wraps."""
    scope = function.__globals__
    found = {name: _plain(scope.get(name)) for name in function.__code__.co_names}
    return {name: f for name, f in found.items() if getattr(f, "__globals__", None) is scope}


def with_globals(function: Any, changes: dict[str, Function]) -> Function:
    """A copy of a function, decorators and all, that sees these global names changed."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise UnfitError("its forward() has a decorator that fusejit cannot see through")
        copy = CellType(with_globals(inner, changes))
        cells = tuple(copy if cell.cell_contents is inner else cell for cell in cells)
    else:
        # Given a module's name, torch.compile would look the others up in that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | changes
    code = function.__code__.replace()  # torch.compile keeps what it compiles with the code object.
    made = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return functools.wraps(function)(made)
