"""Defining the operators of torch.ops.fusejit."""

from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[..., Any]

library = torch.library.Library("fusejit", "DEF")


def define(name: str, schema: str, fake: Kernel, **kernels: Kernel) -> Kernel:
    """`kernels` are named by their dispatch keys. Returns the operator."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    library.define(name + schema, tags=tags)
    for key, kernel in kernels.items():
        library.impl(name, kernel, key)
    torch.library.register_fake(f"fusejit::{name}", fake, lib=library)
    operator: Kernel = getattr(torch.ops.fusejit, name).default
    return operator
