"""What a caller asks to have built, and the ways in which a route can decline."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fusejit._errors import CompileError, FileError

About = Literal["split", "device half", "host half", "unsplit source", "headers", "all"]
"""What failed, which tells the other ways to build that are worth trying."""


NO_REFUSAL = "it is the fastest route allowed"


class RefusalError(Exception):
    """A route cannot build the extension. The message is one line that says why."""

    def __init__(
        self, reason: str, *, log: str = "", is_lasting: bool = True, about: About = "all"
    ) -> None:
        super().__init__(reason)
        self.log = log
        """All that a compiler said."""
        self.is_lasting = is_lasting
        """Whether the same tools would always refuse, which a full disk does not mean."""
        self.about = about


class Refusals(dict[str, RefusalError]):
    """The last of each route."""

    def explain(self, chosen: str = "") -> str:
        routes_by_reason: dict[str, list[str]] = {}
        for route, refusal in self.items():
            if route != chosen:
                routes_by_reason.setdefault(str(refusal), []).append(route)
        reasons = [f"not {' or '.join(r)}: {why}" for why, r in routes_by_reason.items()]
        if chosen in self:
            reasons.append(f"with torch's headers, and not ours: {self[chosen]}")
        return "; ".join(reasons) or NO_REFUSAL


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    """One character for each byte, so that a source in any encoding passes through unchanged."""
    path: Path | None = None

    @property
    def is_cuda(self) -> bool:
        return self.name.endswith(".cu")


@dataclass(frozen=True)
class Request:
    name: str
    sources: list[Source]
    cflags: Sequence[str]
    """Here and below, the words that a compiler gets."""
    cuda_cflags: Sequence[str]
    ldflags: Sequence[str]
    include_paths: list[Path]
    build_directory: Path | None
    with_cuda: bool
    verbose: bool
    is_python_module: bool = True
    links_python: bool = True
    """False if it keeps to Python's limited API, and so uses none of torch's bindings."""


def _as_source_text(data: bytes) -> str:
    return re.sub(r"\r\n?", "\n", data.removeprefix(b"\xef\xbb\xbf").decode("latin-1"))


def readable(text: str) -> str:
    """A source's text, for a message."""
    return text.encode("latin-1").decode(errors="replace")


def check_encoding(path: str | Path, data: bytes) -> None:
    """Without a mark, UTF-16 and UTF-32 still have zeros beside a newline or the first letter."""
    has_mark = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    if has_mark or 0 in data[:4] or (0 in data and re.search(rb"\0\n\0", data)):
        raise CompileError(f"{path} is in UTF-16 or UTF-32; save it as UTF-8")


def read_source(path: str | os.PathLike[str]) -> Source:
    whole = Path(os.path.abspath(path))
    data = whole.read_bytes()
    check_encoding(whole, data)
    return Source(whole.name, _as_source_text(data), whole)


def read_sources(paths: Iterable[str | os.PathLike[str]]) -> list[Source]:
    try:
        return [read_source(path) for path in paths]
    except OSError as error:
        raise FileError(f"cannot read {error.filename}: {error.strerror}") from None


def inline_source(name: str, head: str, label: str, parts: Sequence[str], tail: str = "") -> Source:
    """Joins load_inline's strings, so that a compiler counts lines from the start of each."""
    text = head
    for index, part in enumerate(parts):
        text += f'#line 1 "{label}{f"[{index}]" if len(parts) > 1 else ""}"\n{part}\n'
    return Source(name, _as_source_text((text + tail).encode(errors="surrogateescape")))


def binding_code(functions: Mapping[str, str], with_torch_errors: bool) -> str:
    lines = ['#line 1 "functions"', "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {"]
    for name, doc in functions.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w:<>, ]+", name):
            raise RefusalError(f"{name!r} in `functions` is not a function's name")
        callee = f"torch::wrap_pybind_function({name})" if with_torch_errors else name
        quoted = re.sub(r'[\0-\x1f"\\]', lambda found: f"\\{ord(found[0]):03o}", str(doc))
        lines.append(f'm.def("{name}", {callee}, "{quoted}");')
    return "\n".join([*lines, "}", ""])
