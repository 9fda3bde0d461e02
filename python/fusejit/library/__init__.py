"""Importing this registers the ops as `torch.ops.fusejit`.

Calls do that when they need it. Import it yourself only to load an exported program that has them.
"""

from fusejit import _native
from fusejit.library import _fused  # noqa: F401
from fusejit.library._dispatch import dispatch as _dispatch  # noqa: F401
from fusejit.library._op import Op as _Op

for _name in _native.ops:
    _Op(_name)
