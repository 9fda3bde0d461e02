"""Runs a function on ArrayProxies, with its library's functions replaced by their spellings."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from fusejit._errors import FusionError, InvalidArgumentError
from fusejit._fuse.arrays.library import Dtype, InPlaceOfTorch, as_dtype
from fusejit._fuse.arrays.proxy import ArrayProxy
from fusejit._fuse.arrays.spellings import FUNCTIONS, MODULES
from fusejit._fuse.arrays.twins import Twins
from fusejit._fuse.arrays.watch import ArrayWatch
from fusejit._fuse.memory import Memory
from fusejit._fuse.performer import ON_THE_HOST, UNKNOWN, Performer, Shapes, refused, users_line
from fusejit._fuse.results import Later, leaves_of, mapped
from fusejit._fuse.shaping import VIEWS
from fusejit._fuse.snapshot import CHANGES_CAPTURED
from fusejit._fuse.values import Number, Recording, Refusal, Value, cast
from fusejit._runtime.arrays import Library

_ABOUT_TYPES = "dtype", "finfo", "iinfo", "issubdtype", "isdtype"
"""These run as they are."""


class ArrayTracer(Performer):
    views = VIEWS | {"flip"}
    watch: ArrayWatch

    def __init__(self, watch: ArrayWatch, shapes: Shapes, own: Library) -> None:
        self.own, self.library = own, InPlaceOfTorch(own)
        super().__init__(watch, shapes, Recording(watch.numbers, self.library))
        self.spelling = ""
        """The library's name for the operation in hand."""
        modules = [(sys.modules.get(name), rows) for name, rows in MODULES.items()]
        self.spellings = {
            id(vars(module)[name]): (name, row)
            for module, rows in [(own.namespace, FUNCTIONS), *modules[::-1]]
            for name, row in rows.items()
            if module is not None and name in vars(module)
        }

    def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.recording.tracer, self.twins = self, Twins(self.watch, self.stand_in)
        try:
            return super().run(function, args, kwargs)
        finally:  # These cycles would keep the caller's arrays until the next collection.
            self.recording.tracer = None
            self.twins.clear()
            del self.twins

    def is_tensor(self, item: Any) -> bool:
        return self.watch.is_tensor(item)

    def as_proxy(self, held: Any, memory: Memory | None = None) -> Any:
        return (
            ArrayProxy()._hold(held, memory) if isinstance(held, (Value, Number, Later)) else held
        )

    def argument(self, place: int) -> Any:
        if self.shapes[place][0] is None:
            self.refuse(
                "an array", f"fused functions do not take {self.watch.tensors[place].dtype}"
            )
        return super().argument(place)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        twin, args, kwargs = mapped(self.twins.of, (function, args, kwargs))
        if not isinstance(twin, type) and isinstance(type(twin).__call__, FunctionType):
            twin = partial(self.twins.of(type(twin).__call__), twin)
        if self.watch.captured.keys() - self.captured.keys():
            self.watch.refuse(
                "it reaches an array in a way that cannot be traced; pass it as an argument"
            )
        self.recording.place = getattr(function, "__name__", "the function")
        try:
            result = super().call(twin, args, kwargs)
        except TypeError as error:
            if ArrayProxy.__name__ not in str(error):
                raise
            raise refused(
                f"what follows {self.recording.place}",
                "a function of the library was reached in a way that cannot be traced, such as by "
                "an import within the function; take it from x.__array_namespace__()",
            ) from error
        if self.twins.have_changed():
            raise FusionError(CHANGES_CAPTURED)
        self.recording.settings.clear()  # Those that stand for torch's never change.
        return result

    def returned(self, item: Any) -> Any:
        return self._as_held(super().returned(item))

    def _as_held(self, result: Any) -> Any:
        """The library allocates what the kernels write, also for a sum over all rows."""
        if isinstance(result, Later) and self.own.held_as("int64") != "int64":
            given = mapped(self._as_held, (result.arguments, result.options))
            return Later(result.function, *given)
        if not isinstance(result, Value) or result.dtype.name not in ("int64", "uint64"):
            return result
        self.recording.settings.add(held_as := partial(self.own.held_as, result.dtype.name))
        return result if held_as() == result.dtype.name else cast(result, Dtype[held_as()])

    def stand_in(self, value: Any) -> Any:
        if self.is_tensor(value):
            return self.proxy_of(value)
        if isinstance(value, ModuleType):
            return _Module(value, self.twins)
        name = getattr(value, "__name__", type(value).__name__)
        if name in _ABOUT_TYPES or _is_scalar_type(value):
            return value
        return _Function(self, value, *self.spellings.get(id(value), (name, None)))

    def namespace(self) -> Any:
        return self.twins.of(self.own.namespace)

    def own_dtype(self, dtype: Dtype) -> Any:
        for array, (its, _) in zip(self.watch.tensors, self.shapes, strict=True):
            if its is dtype:
                return array.dtype
        return self.own.dtype(dtype.name)

    def can_change(self, x: ArrayProxy) -> bool:
        """Otherwise `x += y` gives a new value, as it does for JAX and for floats."""
        return not self.own.is_immutable and not isinstance(x._held, Number)

    def refuse(self, name: str, why: object = UNKNOWN) -> NoReturn:
        raise refused(f"{name} at {users_line()}", str(why).replace("torch.", "")) from None

    def spelled(self, name: str, row: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self.spelling = self.spelling, self.spelling or name
        try:
            return row(*args, **kwargs)
        except FusionError:
            raise
        except InvalidArgumentError as error:
            self.refuse(self.spelling, error)
        except (TypeError, IndexError) as error:
            self.refuse(self.spelling, f"it does not take these arguments ({error})")
        finally:
            self.spelling = outer

    def do(self, name: str, /, *operands: Any, **options: Any) -> Any:
        """One of the table's operations."""
        self.recording.place = f"{self.spelling or name} at {users_line()}"
        given = [as_dtype(it) if name == "to" and at else it for at, it in enumerate(operands)]
        return self.spelled(name, self.perform, None, name, given, options)

    def later(self, func: Any, name: str, operands: Any, options: Any, in_place: bool) -> Later:
        if name == "to":
            return Later(self.library.to, operands)
        if name in ("sqrt", "exp", "log"):
            return Later(self.library.arithmetic, (getattr(self.own.namespace, name), *operands))
        if name not in ON_THE_HOST:
            raise Refusal("a sum over all rows can only meet arithmetic, sqrt, exp, log and astype")
        return Later(self.library.arithmetic, (ON_THE_HOST[name], *operands))


def _is_scalar_type(value: Any) -> bool:
    """JAX's only name their dtypes."""
    numpy = sys.modules.get("numpy")
    return (
        numpy is not None
        and isinstance(value, type)
        and (issubclass(value, numpy.generic) or isinstance(vars(value).get("dtype"), numpy.dtype))
    )


class _Module:
    def __init__(self, module: ModuleType, twins: Twins) -> None:
        self._module, self._twins = module, twins

    def __getattr__(self, name: str) -> Any:
        return self._twins.of(getattr(self._module, name))


class _Function:
    """It stands for a class too, such as that of the arrays."""

    def __init__(self, tracer: ArrayTracer, real: Any, name: str, row: Any) -> None:
        self._tracer, self._real, self._name, self._row = tracer, real, name, row

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_traced = any(map(self._tracer.is_tensor, leaves_of((args, kwargs))))
        if self._row is None:
            self._tracer.refuse(self._name)
        numpys: Any = getattr(sys.modules.get("numpy"), self._name, None)
        if not is_traced and numpys is self._real:
            return self._real(*args, **kwargs)  # As for numpy.sqrt(2 / numpy.pi).
        return self._tracer.spelled(self._name, self._row, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._tracer.refuse(f"{self._name}.{name}")

    def __instancecheck__(self, item: Any) -> bool:
        if isinstance(item, ArrayProxy) and not isinstance(item._held, Number):
            item = self._tracer.watch.tensors[0]
        return isinstance(item, self._real)
