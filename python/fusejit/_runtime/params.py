"""Python values as compile-time parameters."""

from __future__ import annotations

import sys

from fusejit import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class DType:
    """An element type by name, such as `DType("bf16")`, for programs without torch or NumPy."""

    def __init__(self, name: str) -> None:
        self.name = _native.dtype_name(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DType) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"DType({self.name!r})"


Param = tuple[str, bool | int | str]
"""The kind of a value, and the value. Equal pairs mean the same constant, which is why a float is
text: 0.0 equals -0.0."""


def to_param(name: str, value: Any) -> Param:
    kind = type(value)
    library = kind.__module__
    if library == "numpy" and kind.__name__ == "float32":
        return "fp32", repr(float(value))
    if library == "ctypes" and kind.__name__ == "c_float":
        return "fp32", repr(value.value)
    if library == "numpy" and getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()

    if isinstance(value, bool):
        return "bool", value
    if isinstance(value, int):
        return "int", int(value)
    if isinstance(value, float):
        return "fp64", repr(float(value))
    if isinstance(value, str):
        return "string", value
    if library == "torch" and kind.__name__ == "dtype":
        return "dtype", str(value)
    if isinstance(value, DType):
        return "dtype", value.name
    if (numpy := sys.modules.get("numpy")) and _is_numpy_type(numpy, value):
        return "dtype", numpy.dtype(value).name
    raise TypeError(
        f"the parameter {name} is a {kind.__name__}; it must be a bool, int, float, str or dtype"
    )


def _is_numpy_type(numpy: Any, value: object) -> bool:
    """A dtype, or a scalar type: NumPy's, ml_dtypes', or JAX's, which only names its dtype."""
    if isinstance(value, type):
        named = getattr(value, "dtype", None)
        return issubclass(value, numpy.generic) or isinstance(named, numpy.dtype)
    return isinstance(value, numpy.dtype)
