"""What a trace leaves for torch to finish: sums over all rows, and arithmetic on those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fusejit._fuse.axes import LEADING, OUTER, has, leaves
from fusejit._fuse.dimensions import along, regrouped
from fusejit._fuse.values import Number, Source, Value, cast, library
from fusejit._native import exprs

if TYPE_CHECKING:
    from torch import Tensor


class Later:
    """A call of torch's after the kernels. Each Value in it becomes one of their outputs."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: dict[str, Any] | None = None,
    ) -> None:
        self.function, self.arguments, self.options = function, arguments, options or {}


class Put:
    """Writes rows of an argument: `index` picks each along `dim`."""

    def __init__(self, table: Source, dim: int, index: Value, rows: Value, wraps: bool) -> None:
        self.table, self.dim, self.index, self.rows, self.wraps = table, dim, index, rows, wraps

    def by_torch(self) -> Later:
        """For calls that autograd or a tracer must see."""
        return Later(_put, (self.table, self.dim, self.index, self.rows, self.wraps))


def _put(table: Tensor, dim: int, index: Tensor, rows: Tensor, wraps: bool) -> None:
    if wraps:
        table[(slice(None),) * dim + (index,)] = rows
    else:
        table.index_copy_(dim, index, rows)


def total(name: str, x: Value) -> Later | None:
    """The sum or mean of everything, from each row's. None if there is only one row."""
    if not has(LEADING, *x.dims):
        return None
    rows = cast(x, library.float32) if x.dtype.is_floating_point else x
    if leaves(x.dims[-1]) and not has(LEADING | OUTER, x.dims[-1]):
        rows = along(lambda row: exprs[name](row, 1), len(x.dims) - 1, rows, length=1)
    result = Later(getattr(library, name), (regrouped(rows, rows.dims),))
    return Later(library.Tensor.to, (result, x.dtype)) if x.dtype.is_floating_point else result


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` of each thing in them."""
    kind = type(item)
    if kind is list or kind is tuple:
        return kind([mapped(function, each) for each in item])
    if kind is dict:
        return {key: mapped(function, each) for key, each in item.items()}
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return kind(*[mapped(function, each) for each in item])
    if isinstance(item, tuple) and kind.__module__ == "torch.return_types":
        return kind([mapped(function, each) for each in item])
    return function(item)


def leaves_of(item: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, item)
    return found


def values_in(result: Any) -> list[Value]:
    """Each once, in order."""
    found: dict[int, Value] = {}
    seen: set[int] = set()

    def visit(item: Any) -> None:
        if isinstance(item, Value):
            found[id(item)] = item
        elif isinstance(item, Later) and id(item) not in seen:
            seen.add(id(item))
            mapped(visit, (item.arguments, item.options))

    mapped(visit, result)
    return [*found.values()]


class Output:
    """Stands for a Value in a result, so that the trace itself need not be kept."""

    def __init__(self, place: int) -> None:
        self.place = place


def finished(
    result: Any, outputs: Sequence[Tensor], tensors: Sequence[Tensor], numbers: Sequence[float]
) -> Any:
    return mapped(partial(_finish, (outputs, tensors, numbers), {}), result)


def _finish(call: tuple[Any, Any, Any], known: dict[int, Any], item: Any) -> Any:
    """As a closure that calls itself, it would keep the tensors until the next collection."""
    outputs, tensors, numbers = call
    if isinstance(item, Output):
        return outputs[item.place]
    if isinstance(item, Source):
        return item.fetch(tensors)
    if isinstance(item, Number):
        return item.compute(numbers)
    if not isinstance(item, Later):
        return item
    if id(item) not in known:
        arguments, options = mapped(partial(_finish, call, known), (item.arguments, item.options))
        known[id(item)] = item.function(*arguments, **options)
    return known[id(item)]


def with_outputs(result: Any, values: Sequence[Value]) -> Any:
    places = {id(value): Output(i) for i, value in enumerate(values)}
    known: dict[int, Later] = {}

    def replace(item: Any) -> Any:
        if not isinstance(item, Later):
            return places.get(id(item), item)
        if id(item) not in known:
            known[id(item)] = Later(item.function, *mapped(replace, (item.arguments, item.options)))
        return known[id(item)]

    return mapped(replace, result)
