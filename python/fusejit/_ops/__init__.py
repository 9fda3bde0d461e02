"""The one way into every built-in op."""

from __future__ import annotations

from fusejit import _native
from fusejit._ops import lazy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

USER = 0
"""The Caller in native/ops.cpp that declines whatever torch has to see."""


def run(name: str, *arguments: object) -> Any:
    """Launches at once if it can, and otherwise goes through torch's dispatcher.

    `arguments` are the op's inputs, and then any outputs that a caller may give.
    """
    if not lazy.is_dynamo_compiling():
        result = _native.ops[name](USER, arguments)
        if result is not NotImplemented:
            return result
    return lazy.dispatch(name, arguments)
