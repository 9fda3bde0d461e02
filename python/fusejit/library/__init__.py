"""Importing this registers the ops as `torch.ops.fusejit`.

Calls do that when they need it. Import it yourself only to load an exported program that has them.
"""

from fusejit.library import _conv, _gate, _linear, _norm, _rope, _scan  # noqa: F401
from fusejit.library._op import dispatch as _dispatch  # noqa: F401
