"""A Watch whose tensors are any library's arrays, and which does not look inside that library."""

from __future__ import annotations

from types import MethodType, ModuleType
from typing import Any

from fusejit._fuse.watch import EQUAL, SAME, Watch, package_of
from fusejit._runtime.arrays import Library, has_dlpack

_PACKAGES = "numpy", "cupy", "cupyx", "jax", "jaxlib", "ml_dtypes"


class ArrayWatch(Watch):
    def __init__(self, roots: tuple[Any, ...], own: Library) -> None:
        self.packages = {*_PACKAGES, own.namespace.__name__.partition(".")[0]}
        super().__init__(roots)
        if "random" in self.names and any(self.is_librarys(it) for _, it in self.seen.values()):
            self.refuse("a fused function has no random numbers; pass them as an argument")

    def is_tensor(self, value: Any) -> bool:
        return has_dlpack(value)

    def is_wrapper(self, value: Any) -> bool:
        return super().is_wrapper(value) or type(value).__name__ == "PjitFunction"  # jax.jit's

    def type_to_expect(self, tensor: Any) -> type:
        return type(tensor)

    def is_librarys(self, value: Any) -> bool:
        """Whether it is one of a library's modules, or of its functions or classes."""
        if isinstance(value, ModuleType):
            place = value.__name__
        elif callable(value) and not isinstance(value, MethodType):
            place = getattr(value, "__module__", None) or type(value).__module__
        else:
            return False
        package, *rest = place.split(".")
        return package in self.packages and "random" not in rest

    def visit(self, value: Any, parent: int, read: int, key: Any, path: str) -> None:
        if self.is_librarys(value):
            self.seen[id(value)] = self.add(parent, read, key, SAME, value), value
        elif package_of(type(value)) in self.packages and "dtype" in type(value).__name__.lower():
            self.add(parent, read, key, EQUAL, value)
        else:
            super().visit(value, parent, read, key, path)

    def look_inside(self, value: Any, step: int, path: str) -> None:
        if not self.is_tensor(value):
            super().look_inside(value, step, path)
