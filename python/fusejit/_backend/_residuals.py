"""While a model decodes, its residual stream goes from region to region in fp32.

Every layer would round it again, which makes much of a 16-bit model's error. On a few rows the
wider tensor costs no time.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import handle_torch_function, has_torch_function

from fusejit._backend import _rules
from fusejit._backend._nodes import example, name_of
from fusejit._fuse import tracer
from fusejit._fuse.constants import CASTS
from fusejit._fuse.operations import OPERATIONS
from fusejit._fuse.values import cast

_NORMS = {"layer_norm", "rms_norm"}
_ARITHMETIC = _NORMS | set("add sub mul div pow square mean var".split())


def is_residual(node: Node) -> bool:
    """Whether it is a 16-bit sum that is normalised, and goes into nothing but arithmetic.

    Another use could tell that it was not rounded, as `x == x.amax()` would.
    """
    value = example(node)
    if name_of(node) not in ("add", "sub") or value.dtype not in (torch.float16, torch.bfloat16):
        return False
    if not _rules.has_few_rows(value) or _rules.is_trained([node]):
        return False
    is_normed = any(name_of(it) in _NORMS or _rules.leads_to_reduction(it) for it in node.users)
    return is_normed and all(_is_arithmetic(each, node) for each in node.users)


def _is_arithmetic(user: Node, operand: Node) -> bool:
    if _rules.obstacle(user) is not None:
        return False
    if name_of(user) in CASTS:
        if user.args and user.args[0] is not operand:  # It gives only its type.
            return True
        is_float = example(user).is_floating_point()
        return is_float and all(_is_arithmetic(each, user) for each in user.users)
    return name_of(user) in _ARITHMETIC and "rounding_mode" not in user.kwargs


def unrounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In a trace, x takes that type and keeps its value."""
    if has_torch_function((x,)):
        return handle_torch_function(unrounded, (x,), x, dtype)  # type: ignore[no-any-return]
    return x.to(dtype)


OPERATIONS[tracer.name_of(unrounded)] = partial(cast, rounds=False)
