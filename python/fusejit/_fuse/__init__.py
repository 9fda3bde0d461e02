"""Traces row-wise PyTorch functions, for the fusion layer to write their kernels."""

from fusejit._fuse.function import Fused, fuse
from fusejit._runtime.graphs import Plan

__all__ = ["Fused", "Plan", "fuse"]
