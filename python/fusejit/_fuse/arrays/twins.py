"""Copies of a function and of what it can reach, in which the arrays and their library are ours.

`jax.numpy.exp` and `cupy.concatenate` give a proxy no say, as torch's functions do, and to patch
them would disturb other threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import getattr_static
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from fusejit._fuse.arrays.watch import ArrayWatch
from fusejit._fuse.bytecode import reads_of
from fusejit._fuse.snapshot import Place, places_in
from fusejit._fuse.watch import is_pure_package


class Twins:
    def __init__(self, watch: ArrayWatch, stand_in: Callable[[Any], Any]) -> None:
        """`stand_in` takes a captured array, or a module, function or class of a library."""
        self.watch, self.stand_in, self.names = watch, stand_in, watch.wanted()
        self.made: dict[int, tuple[Any, Any]] = {}
        self.places: list[Place] = []
        self.scopes: list[dict[str, Any]] = []

    def of(self, value: Any) -> Any:
        if id(value) not in self.made:
            twin = self.new_twin(value)
            self.made[id(value)] = value, twin
            if twin is not value and type(twin) is type(value):
                self.places += places_in(twin, self.names)
        return self.made[id(value)][1]

    def have_changed(self) -> bool:
        return any(it.new_values() or len(it.read()) != len(it.old) for it in self.places)

    def clear(self) -> None:
        self.made.clear()
        self.places.clear()
        for each in self.scopes:
            each.clear()

    def new_twin(self, value: Any) -> Any:
        kind: Any = type(value)
        if id(value) in self.watch.captured or self.watch.is_librarys(value):
            return self.stand_in(value)
        if kind is MethodType:
            return MethodType(self.of(value.__func__), self.of(value.__self__))
        if id(value) not in self.watch.seen and ~id(value) not in self.watch.seen:
            return value
        if self.watch.is_wrapper(value):
            return self.of(value.__wrapped__)
        if kind is FunctionType:
            return value if is_pure_package(value.__module__) else self.function(value)
        if kind is partial:
            return partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return tuple.__new__(kind, map(self.of, value))
        if kind is list:
            (twin := self.begin(value, [])).extend(map(self.of, value))
            return twin
        if kind is dict:
            twin = self.begin(value, {})
            twin.update([(self.of(key), self.of(each)) for key, each in value.items()])
            return twin
        if kind is ModuleType:
            is_pure = is_pure_package(value.__name__)
            return value if is_pure else self.instance(value, ModuleType(value.__name__))
        return self.instance(value, kind.__new__(kind)) if _is_only_a_dict(value) else value

    def begin(self, value: Any, twin: Any) -> Any:
        """What it holds may lead back to it."""
        self.made[id(value)] = value, twin
        return twin

    def function(self, value: FunctionType) -> FunctionType:
        scope, cells = dict(value.__globals__), [CellType() for _ in value.__closure__ or ()]
        twin = FunctionType(value.__code__, scope, value.__name__, None, tuple(cells))
        self.scopes.append(scope)
        self.instance(value, twin)
        twin.__defaults__ = self.of(value.__defaults__)
        twin.__kwdefaults__ = self.of(value.__kwdefaults__)
        for name in scope.keys() & reads_of(value.__code__).globals:
            scope[name] = self.of(scope[name])
        for cell, own in zip(cells, value.__closure__ or (), strict=True):
            if own != CellType():
                cell.cell_contents = self.of(own.cell_contents)
        return twin

    def instance(self, value: Any, twin: Any) -> Any:
        store = vars(self.begin(value, twin))
        self.scopes.append(store)
        store.update(vars(value))
        for name in self.names:
            if name in store:
                store[name] = self.of(store[name])
            elif isinstance(found := getattr_static(type(value), name, None), FunctionType):
                store[name] = MethodType(self.of(found), twin)
        return twin


def _is_only_a_dict(value: Any) -> bool:
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    has_more = getattr(kind, "__slots__", ()) or hasattr(kind, "__del__")
    return kind is SimpleNamespace or (
        is_plain and not has_more and not is_pure_package(kind.__module__)
    )
