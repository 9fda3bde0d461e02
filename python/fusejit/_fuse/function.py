"""`fuse`, and the callable that it gives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, partial, reduce, update_wrapper
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from fusejit import _native
from fusejit._fuse import lazy
from fusejit._fuse.results import leaves_of
from fusejit._fuse.values import active
from fusejit._fuse.watch import Watch, of_torch
from fusejit._runtime.arrays import first_on_gpu, is_array
from fusejit._runtime.graphs import Plan

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fusejit._fuse.arrays.trace import ArrayTrace
    from fusejit._fuse.trace import Trace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Module = TypeVar("Module", bound="nn.Module")

MAX_TRACES = 64
"""Past this many, the oldest is dropped. Its kernels stay."""


_fuses_on_meta = ContextVar("fuses_on_meta", default=False)


@contextmanager
def fusing_on_meta() -> Iterator[None]:
    """For listing a model's kernels: the meta device counts as a GPU."""
    token = _fuses_on_meta.set(True)
    try:
        yield
    finally:
        _fuses_on_meta.reset(token)


def is_for_torch(arguments: Any) -> bool:
    """Whether none of the arguments' tensors is on a GPU."""
    kinds = of_torch("Tensor")
    tensors = [each for each in leaves_of(arguments) if isinstance(each, kinds)]
    return not any(each.is_cuda or (each.is_meta and _fuses_on_meta.get()) for each in tensors)


class Fused(Generic[Parameters, Result]):
    """A function that runs as one kernel. `fuse` makes it."""

    __wrapped__: Callable[Parameters, Result]

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        update_wrapper(self, function, updated=())
        if isinstance(function, FunctionType) and function.__code__.co_varnames[:1] == ("self",):
            self.__class__ = _FusedMethod
        self._traces: tuple[Trace, ...] = ()
        self._array_traces: tuple[ArrayTrace, ...] = ()
        self._natives: tuple[_native.Trace, ...] = ()

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if lazy.is_dynamo_compiling():
            return self._call_compiled(args, kwargs)  # type: ignore[no-any-return]
        roots = self.__wrapped__, args, kwargs
        result: Result = _native.call_traces(self._natives, roots)
        return self._call_again(roots) if result is NotImplemented else result

    def _call_again(self, roots: tuple[Any, ...]) -> Any:
        """A call that torch has a part in skips its checks, if it is like an earlier one."""
        for trace in self._traces:
            found = trace.native.gather(roots) if trace.bound else None
            compute = found and trace.bound.get(lazy.kinds_of(found[0]))  # type: ignore[arg-type]
            if found and compute and not (trace.numbers_of and trace.numbers_of(found[1]) is None):
                return trace.finish(compute(*found), *found)
        return self._call_slowly(roots[1], roots[2])

    def _call_compiled(self, args: Any, kwargs: Any) -> Any:
        from fusejit._fuse.compiled import Site, call

        return call(Site, self.__wrapped__, args, kwargs)

    def _call_slowly(self, args: Any, kwargs: Any) -> Any:
        if not active.recording:
            if (like := first_on_gpu(leaves_of((args, kwargs)))) is not None:
                return self._call_on_arrays((self.__wrapped__, args, kwargs), like)
            if not is_for_torch((args, kwargs)):
                return self._prepare((self.__wrapped__, args, kwargs))()
        return self.__wrapped__(*args, **kwargs)

    def _call_on_arrays(self, roots: tuple[Any, ...], like: Any) -> Any:
        found = self._array_trace_for(roots, like)
        if found is None:
            return roots[0](*roots[1], **roots[2])
        trace, arrays, numbers, is_new = found
        result = _native.call_traces((trace.native,), roots) if is_new else NotImplemented
        return trace.run(arrays, numbers) if result is NotImplemented else result

    def _prepare(self, roots: tuple[Any, ...]) -> Callable[[], Any]:
        """All that can be refused is done before the call that this gives."""
        found = self._traces_for(roots)
        if found is None:  # With no rows there is nothing to compute, and too little to trace by.
            return partial(roots[0], *roots[1], **roots[2])
        trace, tensors, numbers, is_new = found
        run = partial(lazy.runner_for(trace, roots, tensors), tensors, numbers)
        if (trace.products or lazy.needs_gradient(*tensors)) and (kinds := lazy.kinds_of(tensors)):
            kept = [*trace.bound.items()][-MAX_TRACES:]
            trace.bound = dict([*kept, (kinds, trace.bind(tensors))])

        def natively() -> Any:
            result = _native.call_traces((trace.native,), roots)
            return run() if result is NotImplemented else result

        return natively if is_new else run

    def _traces_for(
        self, roots: tuple[Any, ...]
    ) -> tuple[Trace, list[Tensor], list[float], bool] | None:
        for trace in self._traces:
            if (found := trace.native.gather(roots)) and trace.holds_for(
                lazy.shapes_of(found[0]), found[1]
            ):
                return trace, *found, False
        watch = Watch(roots)
        shapes = lazy.shapes_of(watch.tensors)
        if any(0 in shape for _, shape in shapes[: len(shapes) - len(watch.captured)]):
            return None
        trace = self._new_trace(roots, watch)
        self._traces = (trace, *self._traces[: MAX_TRACES - 1])
        self._list_natives()
        return trace, watch.tensors, watch.numbers, True

    def _array_trace_for(
        self, roots: tuple[Any, ...], like: Any
    ) -> tuple[ArrayTrace, list[Any], list[float], bool] | None:
        """The same for other arrays than torch's, of which `like` is one."""
        for known in self._array_traces:
            if (found := known.native.gather(roots)) and known.serves(*found):
                return known, *found, False
        if (traced := lazy.trace_arrays(roots, like)) is None:
            return None
        self._array_traces = (traced[0], *self._array_traces[: MAX_TRACES - 1])
        self._list_natives()
        return *traced, True

    def _list_natives(self) -> None:
        self._natives = tuple([each.native for each in (*self._traces, *self._array_traces)])

    def _new_trace(self, roots: tuple[Any, ...], watch: Watch) -> Trace:
        return lazy.Trace(
            roots, watch, lazy.shapes_of(watch.tensors), lazy.device_of(watch.tensors)
        )

    def plan(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Plan:
        """What a call with these arguments runs. They may be on any device, "meta" included."""
        from fusejit._fuse.legend import plan_of

        roots = self.__wrapped__, args, kwargs
        arrays = [*filter(is_array, leaves_of((args, kwargs)))]
        found = self._array_trace_for(roots, arrays[0]) if arrays else self._traces_for(roots)
        return Plan([]) if found is None else plan_of(found[0], found[0].planned(found[1]), roots)

    def __set_name__(self, owner: type, name: str) -> None:
        self.__class__ = _FusedMethod

    @property
    def __code__(self) -> Any:
        """torch.export reads a forward's."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> Any:
        """By name, if it has taken its function's."""
        name = getattr(self, "__qualname__", "")
        found = reduce(
            lambda it, part: getattr(it, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        return name if found is self else (Fused, (self.__wrapped__,))  # type: ignore[comparison-overlap]

    def __repr__(self) -> str:
        return f"fusejit.fuse({self.__wrapped__!r})"


class _FusedMethod(Fused[Parameters, Result]):
    """Only a method binds, since Dynamo fails on a descriptor among an instance's attributes."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        if lazy.is_dynamo_compiling():
            return partial(self, instance)
        return MethodType(self._as_function, instance)

    @cached_property
    def _as_function(self) -> Callable[..., Any]:
        """torch.compile asks which file a module's forward is in."""
        fused: Callable[..., Any] = self
        function = update_wrapper(lambda *args, **kwargs: fused(*args, **kwargs), self, updated=())
        vars(function)["plan"] = self.plan
        return function


@cache
def _fused_class(plain: type[nn.Module]) -> type[nn.Module]:
    forward = plain.forward if isinstance(plain.forward, Fused) else Fused(plain.forward)
    members = {
        "forward": forward,
        "plan": lambda self, *args, **kwargs: forward.plan(self, *args, **kwargs),
        "__reduce_ex__": lambda self, protocol: (_blank, (plain,), self.__getstate__()),
        "__module__": plain.__module__,
        "_is_fused": True,
    }
    return type(plain.__name__, (plain,), members)


def _blank(plain: type[nn.Module]) -> Any:
    return object.__new__(_fused_class(plain))  # type: ignore[arg-type]


@overload
def fuse(function: Module) -> Module: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[Parameters, Result]) -> Fused[Parameters, Result]: ...
def fuse(function: Any) -> Any:
    """Makes a row-wise function of tensors one kernel, and its gradient another.

    For an nn.Module it gives a twin whose forward is fused, and which shares all of its state.
    A function of CuPy's or JAX's arrays needs no torch, and gets no gradient.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function or an nn.Module, not a {type(function).__name__}")
    if isinstance(function, Fused) or hasattr(type(function), "_is_fused"):
        return function
    if not isinstance(function, of_torch("nn.Module")):
        return Fused(function)
    if "forward" in vars(function):
        raise TypeError(
            "this module has a forward of its own, set on the instance; fuse that function"
        )
    twin = _blank(type(function))
    object.__setattr__(twin, "__dict__", function.__dict__)
    return twin
