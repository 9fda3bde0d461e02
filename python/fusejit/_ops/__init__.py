"""The one way into every built-in op."""

from __future__ import annotations

from fusejit import _native
from fusejit._ops import lazy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NATIVE_OPS: dict[str, _native.Op] = vars(_native.ops)
USER, AUTOGRAD, DISPATCHER = range(3)
"""Who calls one; see Caller in native/call.hpp."""


def run(name: str, *arguments: object) -> Any:
    """Launches at once if it can, and otherwise goes through torch's dispatcher.

    `arguments` are the op's inputs, and then any outputs that a caller may give.
    """
    if not lazy.is_dynamo_compiling():
        result = NATIVE_OPS[name](USER, arguments)
        if result is not NotImplemented:
            return result
    return lazy.dispatch(name, arguments)
