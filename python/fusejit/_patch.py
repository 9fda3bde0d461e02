"""Moving a transformers model onto fusejit."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torch.nn import Module


class PatchReport:
    """What patch() did, by the modules' names. Printing it gives a summary."""

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        """The ops that each module now calls."""
        self.left: dict[str, str] = {}
        """Why a norm, MLP or mixer, or a part of one, is as it was."""

    def __repr__(self) -> str:
        lines = []
        for title, modules in ("replaced", self.replaced), ("left", self.left):
            by_text: dict[str, list[str]] = {}
            for name, text in modules.items():
                by_text.setdefault(text, []).append(name or "the model")
            for text, (first, *others) in by_text.items():
                more = f" and {len(others)} more" if others else ""
                lines.append(f"{title} {first}{more}: {text}")
        return "\n".join(lines) or "the model has no norm, gated MLP or mixer"


def patch(model: Module) -> PatchReport:
    """Moves a transformers model's norms, gated MLPs, convolutions and scans onto fusejit.

    It changes this model alone, in place. Parameters, hooks and the state dict stay as they are.
    """
    import warnings

    from fusejit._models import patch_modules

    report = PatchReport()
    report.replaced, report.left = patch_modules(model)
    if not report.replaced:
        warnings.warn(f"fusejit.patch replaced nothing; {report}", stacklevel=2)
    return report
