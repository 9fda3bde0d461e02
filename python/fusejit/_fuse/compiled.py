"""A fused function inside torch.compile. Importing this imports Dynamo.

Dynamo does not trace the function. It traces the steps of its Watch, which gives it the guards and
the captured tensors, and then puts one call of `_run` in its graph.
"""

from collections.abc import Callable
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable

import fusejit.library  # noqa: F401
from fusejit._errors import FusionError
from fusejit._fuse import watch as steps
from fusejit._fuse.results import mapped
from fusejit._fuse.shards import runner_for
from fusejit._fuse.trace import Trace, device_of, shapes_of
from fusejit._fuse.watch import Watch


class Site:
    """One call in one compiled program."""

    def __init__(self, roots: tuple[Any, ...], watch: Watch | None = None) -> None:
        watch = watch or Watch(roots)
        self.steps = tuple(map(tuple, watch.steps))
        self.untraced: Any = roots, watch
        """Dropped once it is traced, since it holds the caller's objects."""

    def trace(self, tensors: list[Tensor], numbers: list[float]) -> None:
        roots, watch = self.untraced
        watch.numbers = numbers
        trace = Trace(roots, watch, shapes_of(tensors), device_of(tensors))
        self.runner, self.untraced = runner_for(trace, roots, tensors), None

    def run(self, tensors: list[Tensor], numbers: list[float]) -> Any:
        if self.untraced is not None:
            self.trace(tensors, numbers)
        result = self.runner(tensors, numbers)
        self.nesting = mapped(lambda _: None, result)
        return _without_dicts(result)


def _without_dicts(item: Any) -> Any:
    """A call in Dynamo's graph cannot give one."""
    if type(item) not in (dict, tuple, list):
        return item
    return tuple(map(_without_dicts, item.values() if type(item) is dict else item))


def _nested_like(model: Any, item: Any) -> Any:
    if type(model) is dict:
        return {key: _nested_like(model[key], item[i]) for i, key in enumerate(model)}
    if type(model) in (tuple, list):
        return type(model)([_nested_like(each, item[i]) for i, each in enumerate(model)])
    return item


SITES = SimpleNamespace()
_NUMBERS = count()


def call(
    kind: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    roots = function, args, kwargs
    name = add_site(kind, roots)
    if not name:
        return function(*args, **kwargs)
    result = _run(name, *gather(name, roots))
    return _nested_like(getattr(SITES, name).nesting, result)


def add_site(kind: Any, roots: tuple[Any, ...]) -> str:
    """Makes `kind(roots)` while compiling, and gives its name among SITES if it is not None."""
    name = ""
    if _has_gpu_tensor(roots[1:]):
        comptime(_add_site)
    return name


def gather(name: str, roots: tuple[Any, ...]) -> tuple[list[Tensor], list[float]]:
    values: list[Any] = []
    tensors, numbers = [], []
    for parent, read, key, expect, expected, length in getattr(SITES, name).steps:
        value = _read(roots if read == steps.ROOT else values, parent, read, key)
        if not _holds(value, expect, expected, length, values):
            raise FusionError(
                f"a fused function captures {key}, which the compiled code changes; "
                "pass it as an argument"
            )
        values.append(value)
        if expect == steps.TENSOR:
            tensors.append(value)
            if length >= 0 and [each is value for each in tensors].index(True) != length:
                raise FusionError("two arguments of a fused function have become one tensor")
        elif expect == steps.NUMBER:
            numbers.append(float.fromhex(value.hex()))  # This makes Dynamo take it as a constant.
    return tensors, numbers


def _has_gpu_tensor(item: Any) -> bool:
    if isinstance(item, (tuple, list, dict)):
        return any(map(_has_gpu_tensor, item.values() if isinstance(item, dict) else item))
    return isinstance(item, Tensor) and item.is_cuda


def _read(values: Any, parent: int, read: int, key: Any) -> Any:
    if read == steps.CONSTANT:
        return key
    if read == steps.ATTRIBUTE:
        return getattr(values[parent], key, NotImplemented)
    if read == steps.ITEM:
        return values[parent].get(key, NotImplemented)
    return (
        values[parent]
        if read == steps.ROOT
        else values[parent][key]
        if read == steps.INDEX
        else values[parent]()
    )


def _holds(value: Any, expect: int, expected: Any, length: int, values: list[Any]) -> bool:
    if expect == steps.TYPE:
        # Dynamo takes a module's OrderedDicts for plain ones.
        is_same = isinstance(value, dict) if issubclass(expected, dict) else type(value) is expected
        return is_same and (length < 0 or len(value) == length)
    if expect == steps.EQUAL:
        return value == expected  # type: ignore[no-any-return]  # Dynamo may not take bool() of it.
    if expect in (steps.SAME, steps.ALIAS, steps.ABSENT):
        return value is (
            expected
            if expect == steps.SAME
            else values[length]
            if expect == steps.ALIAS
            else NotImplemented
        )
    return True


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run(name: str, tensors: list[Tensor], numbers: list[float]) -> Any:
    return getattr(SITES, name).run(tensors, numbers)


def _add_site(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    kind, roots = (_real(tracer.symbolic_locals[each], tracer) for each in ("kind", "roots"))
    if (site := kind(roots)) is not None:
        setattr(SITES, name := f"site_{next(_NUMBERS)}", site)
        tracer.symbolic_locals["name"] = ConstantVariable.create(name)


def _real(variable: Any, tracer: Any) -> Any:
    """What one of Dynamo's records stands for. A tensor gives its fake."""
    variable = variable.realize()
    kind = variable.python_type()
    if issubclass(kind, Tensor):
        return variable.as_proxy().node.meta["example_value"]
    if hasattr(variable, "evaluate_expr"):
        return variable.evaluate_expr(tracer.output)
    if kind is dict:
        return {
            key.vt.as_python_constant(): _real(each, tracer) for key, each in variable.items.items()
        }
    if kind in (tuple, list):
        return kind([_real(each, tracer) for each in variable.items])
    for name in "obj", "im_self":  # A method's, in older and in newer versions.
        if hasattr(variable, name) and hasattr(variable, "fn"):
            return variable.fn.__get__(_real(getattr(variable, name), tracer))
    return variable.value if hasattr(variable, "value") else variable.as_python_constant()
