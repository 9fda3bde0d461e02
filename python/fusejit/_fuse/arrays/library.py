"""The little of torch that the table of operations uses, for another library's arrays."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from fusejit import _native
from fusejit._fuse.values import Refusal, dtype_of, input_of
from fusejit._runtime.arrays import Library, is_array


class Dtype(enum.Enum):
    """A floating type's value is its largest number."""

    float64 = 1.7976931348623157e308
    float32 = 3.4028234663852886e38
    bfloat16 = 3.3895313892515355e38
    float16 = 65504.0
    float8_e5m2 = 57344.0
    float8_e4m3fn = 448.0
    int8, int16, int32, int64, uint8, uint16, uint32, uint64, bool = range(9)

    @property
    def is_floating_point(self) -> Any:
        return isinstance(self.value, float)

    def __str__(self) -> str:
        return self.name


_OF_PYTHON = {float: "float64", int: "int64"}


def as_dtype(given: Any) -> Dtype:
    """Of any library's dtype, scalar type or name."""
    name = _native.usual_dtype_name(_OF_PYTHON.get(given, given))
    if name is None:
        raise Refusal(f"fused functions do not take {given}")
    return Dtype[name]


class _Extreme(NamedTuple):
    values: Any
    indices: Any


class InPlaceOfTorch:
    """Each member is like its namesake in torch. Those that take arrays run after tracing."""

    dtype, device, div = Dtype, str, operator.truediv
    return_types = SimpleNamespace(max=_Extreme._make, min=_Extreme._make)

    def __init__(self, own: Library) -> None:
        self.own, self.Tensor = own, self
        vars(self).update(Dtype.__members__)

    def get_default_dtype(self) -> Dtype:
        return Dtype.float32

    def is_grad_enabled(self) -> bool:
        return False

    def finfo(self, dtype: Dtype) -> Any:
        return SimpleNamespace(max=dtype.value)

    def promote_types(self, *dtypes: Dtype) -> Any:
        rows = [input_of(each).shaped([], 2) for each in dtypes]
        return dtype_of(_native.exprs["apply"]("maximum", *rows))

    def reshape(self, array: Any, shape: Sequence[int]) -> Any:
        return self.own.namespace.reshape(array, tuple(shape))

    def permute(self, array: Any, order: Sequence[int]) -> Any:
        return self.own.permute(array, order)

    def sum(self, array: Any) -> Any:
        return self.own.namespace.sum(array)

    def mean(self, array: Any) -> Any:
        return self.own.namespace.mean(array)

    def arithmetic(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Where integers would make the library's result fp64, it has the type that torch gives."""
        result = function(*operands)
        if _native.usual_dtype_name(result.dtype) != "float64":
            return result
        dtypes = [as_dtype(each.dtype) for each in operands if is_array(each)]
        return self.to(result, next((it for it in dtypes if it.is_floating_point), Dtype.float32))

    def to(self, array: Any, dtype: Dtype) -> Any:
        return self.own.astype(array, self.own.held_as(dtype.name))
