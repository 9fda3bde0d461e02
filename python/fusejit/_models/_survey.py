"""Finds what a function would gain from fusing, before it has met any tensor.

It records the function with guesses for the outcomes. A wrong guess can only leave a layer alone,
or patch one whose calls then run the original.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusejit import _native
from fusejit._errors import FusionError
from fusejit._fuse.bytecode import COMPARES_IDENTITY
from fusejit._fuse.watch import Watch
from fusejit._models import _kinds
from fusejit._models._children import Path, is_plain_leaf
from fusejit._models._reach import UnfitError, reason_for
from fusejit._models._recorder import Recorder
from fusejit._models._steps import Step, as_function, structure

_PLAIN_TYPES = re.compile(
    r"""(class|typing|torch|\w*Tensor|Optional|Union|None|NoneType|Any|bool|int|float|str|dtype|
    [Tt]uple|[Ll]ist|[Dd]ict|inspect|_empty|\W)*""",
    re.VERBOSE,
)
_BLANK = torch.empty((), device="meta")


class Finding(NamedTuple):
    operations: Sequence[str] | None = None
    """All of them, if they are row-wise and it calls no child."""
    regions: Sequence[Sequence[str]] = ()
    """The operations that steps would fuse."""
    hindrance: str = ""
    """Why it cannot be run as steps."""
    is_plain: bool = False
    """Whether it gives one tensor, and changes none."""


def _noted(regions: list[list[str]], steps: list[Step], names: list[str]) -> Callable[..., Any]:
    regions.append(names)
    return as_function(steps)


class Guesser(Recorder):
    """Every tensor that it has not seen is like `example`."""

    def __init__(self, watch: Watch, example: Tensor, fuse: Any = None) -> None:
        self.regions: list[list[str]] = []
        super().__init__(watch, (), fuse or partial(_noted, self.regions), operation_of)
        self.example, self.hindrance, self.is_plain = example, "", False
        self.operations: list[str] | None = []
        self.guesses: list[str] = []

    def hinder(self, reason: str) -> None:
        self.hindrance = self.hindrance or reason

    def finish(self, result: Any) -> None:
        super().finish(result)
        self.operations = None if self.links_results else self.operations
        self.is_plain = isinstance(result, Tensor) and not self.hindrance

    def operate(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name not in _kinds.PROPERTIES and self.operations is not None:
            is_row_wise = _kinds.is_row_wise(name, args, kwargs)
            self.operations = [*self.operations, name] if is_row_wise else None
        return super().operate(name, func, args, kwargs)

    def call_child(self, path: Path, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.operations = None
        return super().call_child(path, child, *args, **kwargs)

    def outcome(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        self.guesses.append(name)
        if name in _kinds.PROPERTIES:
            known = args[0] if id(args[0]) in self.watch.captured else self.example
            found = getattr(known, name)
            return structure(found(*args[1:], **kwargs) if callable(found) else found)
        kind = getattr(torch.return_types, name) if name in ("topk", "sort") else tuple
        parts = self.unpacked_count() or (2 if kind is not tuple or name in _kinds.SPLITS else 0)
        return (kind, (Tensor,) * parts) if parts else Tensor


def watch_for_steps(roots: tuple[Any, ...]) -> Watch:
    return Watch(roots, enters=is_plain_leaf)


def check_watch(watch: Watch) -> None:
    """Symbols would mislead these."""
    if used := watch.builtins & {"print", "type"}:
        raise UnfitError(f"it calls {min(used)}()")
    if COMPARES_IDENTITY in watch.habits:
        raise UnfitError("it compares objects with `is`")


@cache
def _required_count(function: Callable[..., Any], is_method: bool) -> int:
    """0 if it says that it takes objects, such as a cache."""
    parameters = [*inspect.signature(function).parameters.values()][is_method:]
    if not all(_PLAIN_TYPES.fullmatch(str(each.annotation)) for each in parameters):
        return 0
    usual = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = [each for each in usual if each.default is each.empty]
    is_tensor = [it.annotation is it.empty or "Tensor" in str(it.annotation) for it in required]
    return len(required) if all(is_tensor) else 0


_found: dict[Callable[..., Any], list[tuple[_native.Trace, Finding]]] = {}
unwatchable: dict[tuple[Any, type], Finding] = {}
"""These have no guard, so they hold for one call of patch()."""


def survey(function: Callable[..., Any], module: nn.Module | None = None) -> Finding:
    """Of a method of `module`, or else of a plain function."""
    count = _required_count(function, module is not None) if inspect.isfunction(function) else 0
    if count == 0:
        return Finding()
    if module is not None and function.__code__.co_varnames[0] != "self":
        return Finding(hindrance="its forward() has a decorator, or does not call its module self")
    roots: Any = function, (*([] if module is None else [module]), *[_BLANK] * count), {}
    for guard, finding in _found.get(function, ()):
        if guard.gather(roots):
            return finding
    if (key := (function, type(module))) in unwatchable:
        return unwatchable[key]
    try:
        watch = watch_for_steps(roots)
    except Exception as error:
        return unwatchable.setdefault(key, Finding(hindrance=reason_for(error)))
    finding = _guess(roots, watch)
    _found[function] = [(watch.guard(), finding), *_found.get(function, ())[:15]]
    return finding


def _guess(roots: tuple[Any, ...], watch: Watch) -> Finding:
    if "print" in watch.builtins:
        return Finding(hindrance="it prints")
    width = next((it.shape[-1] for it in watch.tensors if type(it) is nn.Parameter and it.ndim), 64)
    for rank in 3, 4, 2:
        example = torch.empty(*[2] * (rank - 1), width, dtype=torch.bfloat16, device="meta")
        its = Guesser(watch, example)
        try:
            its.run(roots)
        except (UnfitError, FusionError) as error:
            return Finding(regions=its.regions, hindrance=str(error))
        except Exception:  # It has met sizes that it does not take.
            continue
        try:
            check_watch(watch)
        except UnfitError as error:
            its.hinder(str(error))
        return Finding(its.operations, its.regions, its.hindrance, its.is_plain)
    return Finding()


def original_of(module: nn.Module) -> Any:
    """Its class before it was patched."""
    return vars(type(module)).get("_fusejit_original", type(module))


def operation_of(child: nn.Module) -> str | None:
    """What an activation or the like counts as, if its parent's kernel can take it in."""
    found = survey(original_of(child).forward, child) if is_plain_leaf(child) else Finding()
    if found.operations is None or not found.is_plain or _kinds.TRANSPOSES & {*found.operations}:
        return None
    if {*found.operations} <= {"dropout"}:
        return "dropout"  # Which is off, and so does nothing.
    kernels = [each for each in found.operations if not _kinds.is_free(each)]
    return kernels[0] if len(kernels) == 1 else type(child).__name__ if kernels else None
