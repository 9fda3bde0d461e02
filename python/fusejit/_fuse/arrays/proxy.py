"""What a traced function gets in place of another library's arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NoReturn

from fusejit._fuse.arrays.spellings import METHODS, table, tracer
from fusejit._fuse.memory import Holder
from fusejit._fuse.shape import Shape
from fusejit._fuse.values import Number, Refusal, Value

_OF_DEFINITIONS = frozenset(
    "to float long detach chunk unflatten view_as abs square amax clamp logsumexp".split()
)
"""torch's methods that _definitions/fused.py calls. No NumPy-like array has them."""


class ArrayProxy(Holder):
    __array_ufunc__ = None
    """So that an array's own operators leave the work to ours."""
    _as_torch = table

    def _value(self, wanted: str) -> Value:
        held: Any = self._held
        if not isinstance(held, Value):
            tracer().refuse(wanted, "only an array of rows has that while tracing")
        return held  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        return Shape(self._value("shape").dims)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def dtype(self) -> Any:
        return tracer().own_dtype(self._value("dtype").dtype)

    @property
    def T(self) -> Any:
        return table.T(self)

    @property
    def mT(self) -> Any:
        return table.mT(self)

    def is_floating_point(self) -> Any:
        return self._value("dtype").dtype.is_floating_point

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return tracer().namespace()

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(tracer().spelled, name, METHODS[name], self)
        if name in _OF_DEFINITIONS:
            return partial(getattr(table, name), self)
        if name.startswith("_"):
            raise AttributeError(name)
        return tracer().refuse(f"array.{name}")

    def __dlpack_device__(self) -> NoReturn:
        raise Refusal("it gives an array to a kernel of its own; call that outside")

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        yield from table.unbind(self)

    def __hash__(self) -> int:
        return hash(float(self._held)) if isinstance(self._held, Number) else id(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __setitem__(self, key: Any, rows: Any) -> None:
        if tracer().own.is_immutable:
            tracer().refuse("an assignment", "JAX's arrays are read-only")
        tracer().do("__setitem__", self, key, rows)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *given: tracer().do(name, *(given[::-1] if is_reflected else given))


def _in_place(name: str) -> Callable[..., Any]:
    return lambda x, other: tracer().do(name, x, other, inplace=tracer().can_change(x))


for _own, _name in {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "__floordiv__",
    "mod": "remainder", "pow": "pow", "matmul": "matmul", "and": "__and__", "or": "__or__",
    "xor": "__xor__", "lshift": "__lshift__", "rshift": "__rshift__",
}.items():  # fmt: skip
    setattr(ArrayProxy, f"__{_own}__", _operator(_name))
    setattr(ArrayProxy, f"__r{_own}__", _operator(_name, True))
    setattr(ArrayProxy, f"__i{_own}__", _in_place(_name))
for _name in "lt le gt ge eq ne neg abs".split():
    setattr(ArrayProxy, f"__{_name}__", _operator(_name))
for _name in "__getitem__ __invert__ __bool__ __float__ __int__".split():
    setattr(ArrayProxy, _name, _operator(_name))
setattr(ArrayProxy, "__pos__", _operator("clone"))  # noqa: B010
