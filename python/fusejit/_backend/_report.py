"""What the backend has done."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class CompileReport:
    """What `torch.compile(backend="fusejit")` fused, and what it left. It prints as a summary."""

    fused: Counter[str] = field(default_factory=Counter)
    """How often each list of operations became one call of ours."""
    left: Counter[str] = field(default_factory=Counter)
    """How often something was left to torch, as "what: why". Views and sizes are not listed."""

    def __str__(self) -> str:
        parts = ("fused", self.fused), ("left", self.left)
        lines = [f"{verb} {n} x {what}" for verb, its in parts for what, n in its.most_common()]
        return "\n".join(lines) or "nothing has been compiled"


report = CompileReport()


def compile_report() -> CompileReport:
    """What the backend has done since the process began, or since `torch.compiler.reset()`."""
    return CompileReport(report.fused.copy(), report.left.copy())
