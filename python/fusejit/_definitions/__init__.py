"""Each op in plain PyTorch, as a function of its name and its inputs. CPU tensors run these.

A backward op that has none is the derivative of its forward op's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from fusejit import _native
from fusejit._errors import InvalidArgumentError


@cache
def find(name: str) -> Callable[..., Any]:
    # These need torch, which `fused` does without.
    from fusejit._definitions import attention, conv, delta, linear, rows, scan, ssd

    for family in attention, conv, delta, linear, rows, scan, ssd:
        if hasattr(family, name):
            return getattr(family, name)  # type: ignore[no-any-return]
    for forward in _native.ops:
        if _native.describe_op(forward)[2] == name:
            return _derivative(forward, name)
    raise InvalidArgumentError(f"{name} takes only CUDA tensors")


def _derivative(forward: str, backward: str) -> Callable[..., Any]:
    from fusejit._definitions.common import differentiate

    inputs, outputs = _native.describe_op(forward)[:2]
    arguments, results = _native.describe_op(backward)[:2]

    def definition(*given: Any) -> tuple[Any, ...]:
        values = dict(zip(arguments, given, strict=True))
        grads = [values["dy"], *(values.get(f"d{each}") for each in [*outputs][1:])]
        found = differentiate(find(forward), [values.get(each) for each in inputs], grads)
        return tuple(found[[*inputs].index(each[1:])] for each in results)

    return definition
