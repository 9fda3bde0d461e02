"""Names that need torch, which are imported at their first use.

An import statement would cost each call a quarter of a microsecond. torch.compile looks these up
for real, so it does not try to trace the imports. Until something else imports torch, nothing
is being compiled and nothing needs a gradient.
"""

import sys

__all__ = ["dispatch", "is_dynamo_compiling", "needs_gradient"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torch.compiler import is_dynamo_compiling

    from fusejit._runtime.watchers import needs_gradient
    from fusejit.library._dispatch import dispatch

    def __getattr__(name: str) -> Any:
        """fused_<name> is that function of _definitions/fused.py."""
else:

    def __getattr__(name: str) -> object:
        if name in ("is_dynamo_compiling", "needs_gradient") and sys.modules.get("torch") is None:
            return lambda *_: False
        if name == "is_dynamo_compiling":
            from torch.compiler import is_dynamo_compiling as found
        elif name == "needs_gradient":
            from fusejit._runtime.watchers import needs_gradient as found
        elif name == "dispatch":
            # From the package, so that a second thread waits until every op is registered.
            from fusejit.library import _dispatch as found
        elif name.startswith("fused_"):
            from fusejit._definitions import fused
            from fusejit._fuse import fuse

            found = fuse(getattr(fused, name.removeprefix("fused_")))
        else:
            raise AttributeError(name)
        globals()[name] = found
        return found
