"""The calls that need torch. torch.compile traces this."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusejit import _native
from fusejit._errors import InvalidArgumentError
from fusejit._runtime.watchers import check_no_tangents, check_option, needs_gradient

USER, AUTOGRAD, DISPATCHER = range(3)
"""Who calls a native op; see Caller in native/ops.cpp."""


class Route(NamedTuple):
    inputs: int
    options: tuple[tuple[int, str], ...]
    """The places and names of the inputs that are not tensors."""
    required: tuple[tuple[int, str], ...]
    """Those of the tensors that an operator must be given, with the outputs of `<name>_out`."""
    arguments: tuple[tuple[str, bool], ...]
    """The name of each input and output, and whether it is written."""
    call_directly: Callable[[tuple[Any, ...]], Any] | None
    """None for an op that changes an input, and so has no gradient."""


ROUTES: dict[str, Route] = {}


def call(name: str, *arguments: object) -> Any:
    """For backward passes, which may be traced too."""
    is_traced = torch.compiler.is_dynamo_compiling()
    result = NotImplemented if is_traced else _native.ops[name](USER, arguments)
    return dispatch(name, arguments) if result is NotImplemented else result


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """`arguments` are the op's inputs, and then any outputs that a caller may give."""
    route, is_eager = ROUTES[name], not torch.compiler.is_dynamo_compiling()
    if is_eager:
        check_no_tangents(name, arguments)
    else:
        from fusejit.library._dynamo import checked

        pairs = zip(arguments, route.arguments)  # noqa: B905
        arguments = tuple([checked(name, its[0], value, its[1]) for value, its in pairs])
    inputs, given = arguments[: route.inputs], arguments[route.inputs :]
    allocates = len(given) == 0 or given[0] is None
    if is_eager and allocates and route.call_directly is not None and needs_gradient(*inputs):
        result = route.call_directly(inputs)
        if result is not NotImplemented:
            return result
    check_required(name, inputs)  # A direct call declines what these refuse.
    for index, option in route.options:
        check_option(name, option, inputs[index])
    if route.call_directly is None and needs_gradient(*inputs):
        raise InvalidArgumentError(
            f"{name}: an argument needs a gradient, and this op has none; use torch.no_grad()"
        )
    if allocates:
        return _operator(name, is_eager)(*inputs)
    if len(given) > 1 and given[0] is given[1]:
        raise InvalidArgumentError(f"{name}: the outputs overlap in memory")
    if needs_gradient(*arguments):
        raise InvalidArgumentError(
            f"{name}: an argument needs a gradient, which writing into a given tensor "
            "does not give; leave the output to the op, or use torch.no_grad()"
        )
    _operator(name + "_out", is_eager)(*arguments)
    return given[0] if len(given) == 1 else given


def check_required(name: str, arguments: Sequence[Any]) -> None:
    """Torch lets None through for any tensor."""
    for index, tensor in ROUTES[name].required:
        if index < len(arguments) and arguments[index] is None:
            raise InvalidArgumentError(f"{name}: {tensor} is None; it must be a tensor")


def _operator(name: str, is_eager: bool) -> Any:
    """torch.compile's disk cache knows our rules and gradients only by the name in the graph.

    It may hold wrong code under `<name>.default`, which 0.1.0 traced.
    """
    overloads = getattr(torch.ops.fusejit, name)
    return overloads.default if is_eager else overloads
