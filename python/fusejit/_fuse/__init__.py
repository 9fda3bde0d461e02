"""Traces row-wise functions, for the fusion layer to write their kernels."""

from fusejit._fuse import performer  # noqa: F401  (It fills the table of operations.)
from fusejit._fuse.function import Fused, fuse
from fusejit._runtime.graphs import Plan

__all__ = ["Fused", "Plan", "fuse"]
