"""Moving a model onto fusejit."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torch.nn import Module


class PatchReport:
    """What patch() did, by the modules' names. Printing it gives a summary."""

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        """The ops that each module now calls, and the operations that it fuses."""
        self.left: dict[str, str] = {}
        """Why a module that would gain, or a part of one, is as it was. A call that runs the
        original adds its reason."""

    def __repr__(self) -> str:
        lines = []
        for title, modules in ("replaced", self.replaced), ("left", self.left):
            by_text: dict[str, list[str]] = {}
            for name, text in modules.items():
                by_text.setdefault(text, []).append(name or "the model")
            for text, (first, *others) in by_text.items():
                more = f" and {len(others)} more" if others else ""
                lines.append(f"{title} {first}{more}: {text}")
        return "\n".join(lines) or "it found no layer that it can fuse with a gain"


def patch(model: Module, *, logits: bool = True) -> PatchReport:
    """Fuses the row-wise work of a model's layers, and moves its convolutions, scans and loss onto
    fusejit's ops.

    It changes this model alone, in place. Parameters, hooks and the state dict stay as they are.
    Without `logits`, a causal language model that is given labels returns none, and never holds
    them all.
    """
    import warnings

    from fusejit._models import patch_modules

    report = PatchReport()
    patch_modules(model, logits, report.replaced, report.left)
    if not report.replaced:
        warnings.warn(f"fusejit.patch replaced nothing; {report}", stacklevel=2)
    return report


def unpatch(model: Module) -> None:
    """Undoes patch()."""
    from fusejit._models import unpatch_modules

    unpatch_modules(model)


def kernel_mapping() -> dict[str, Any]:
    """fusejit's layers, for `use_kernel_mapping` and `register_kernel_mapping` of `kernels`."""
    from fusejit._models._provider import mapping

    return mapping()
