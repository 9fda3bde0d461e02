"""What installed headers hold when nvcc reads them, learnt from the host's preprocessor."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._headers import torch_headers
from fusejit.cpp_extension._host import SHAPES_HEADERS, Host, isystem, name_of
from fusejit.cpp_extension._installed import digest_of
from fusejit.cpp_extension._parts import Part
from fusejit.cpp_extension._request import RefusalError

_MARKER = re.compile(r'^# (\d+) "((?:\\.|[^"\\\n])*)"([ \d]*)\n', re.MULTILINE)
_SPACE = re.compile(r"__attribute__\(\((host|device|global|shared|constant)\)\)")
_SHAPES_CUDA = re.compile(r"__CUDA_NO_\w+|(CUB|THRUST|CCCL|AT_PARALLEL)_\w+|CUDA_NO_\w+")

Passage = tuple[str, str]
"""A file's path, and some of its text."""


def passages(preprocessed: str) -> Iterator[tuple[str, int, bool, str]]:
    """Each run of lines: its file, its first line, whether that file was just entered, its text."""
    parts = _MARKER.split(preprocessed)
    for at in range(1, len(parts), 4):
        line, name, flags, text = parts[at : at + 4]
        yield name, int(line), "1" in flags, text


def in_force(macros: Sequence[str]) -> list[str]:
    """Of some -D and -U, those that hold after the last."""
    return [macro for macro in {name_of(each): each for each in macros}.values() if macro[1] == "D"]


def shaping_macros(macros: Sequence[str]) -> list[str]:
    """Those that may change what torch's headers, the toolkit's or the C library's declare."""
    patterns = SHAPES_HEADERS, _SHAPES_CUDA
    return sorted(m for m in in_force(macros) if any(p.fullmatch(name_of(m)) for p in patterns))


def as_directives(macros: Sequence[str]) -> str:
    pairs = (macro[2:].partition("=") for macro in macros)
    return "".join(f"#define {name} {value if mark else 1}\n" for name, mark, value in pairs)


class Library:
    """For a C++ source, or for one half of a CUDA source, whose `macros` are those of nvcc."""

    def __init__(self, host: Host, is_cuda: bool, macros: Sequence[str] = ()) -> None:
        self._host = host
        flags = host.plan.cuda_flags.host if is_cuda else host.plan.cflags
        given = [*(_torch.CUDA_MACROS if is_cuda else ()), *flags.macros]
        options = [each for each in flags.options if re.match("-(m|f|std=)", each)]
        self._first = "#include <cuda_runtime.h>" * is_cuda
        early, late = host.plan.folders_for[is_cuda]
        system = [*torch_headers(), *host.toolkit_folders, *late]
        self._folders = [str(each) for each in (*early, *system, *host.standard_folders)]
        options = [_torch.standard_flag(), *(o for o in options if o != _torch.standard_flag())]
        self._command = [*host.cxx, *options, *macros, *shaping_macros(given)]
        self._paths = [*(f"-I{each}" for each in early), *isystem(system)]

    @functools.cache  # noqa: B019 - it lives no longer than a build.
    def path_of(self, header: str) -> str | None:
        return next(filter(os.path.isfile, (f"{each}/{header}" for each in self._folders)), None)

    def _preprocess(
        self, header: str, what: str, flags: list[str], digest: Callable[[str], str]
    ) -> str:
        """The caller's folders count only through the path, so that extensions share the entry."""
        command = [*self._command, *flags, "-E", "-w", "-x", "c++"]
        source = {"probe.cu": f"{self._first}\n#include <{header}>\n"}
        fields = {
            "compiler": self._host.identity,
            "command": digest_of(
                ascii([command, self._first, self._host.toolkit, self.path_of(header)]).encode()
            ),
            "holds": what,
        }

        def make() -> Part:
            try:
                data, read = self._host.output_of([*command, *self._paths], source)
            except RefusalError as refusal:
                if not refusal.is_lasting:
                    raise
                data, read = b"", [self.path_of(header) or ""]  # It is not for including alone.
            return Part(digest(data.decode("latin-1")).encode("latin-1"), read)

        part = self._host.parts.get(f"({header})", "prelude", fields, self._host.maker, make)
        return part.data.decode("latin-1")

    def macros_of(self, header: str) -> dict[str, str]:
        """By name, what follows it in its #define. Empty if the header cannot be read alone."""
        return _definitions(self._preprocess(header, "macros", ["-dM"], str))

    def text_of(
        self, header: str, what: str, is_inlined: Callable[[str, str], bool]
    ) -> list[Passage]:
        """The text of those of its files that are inlined, by their path and text, with an include
        for each other file that they enter. `what` names that rule."""

        def digest(preprocessed: str) -> str:
            start = preprocessed.find('# 2 "probe.cu" 2')
            runs = list(passages(_SPACE.sub(r"__\1__", preprocessed[start:])))
            texts: dict[str, list[str]] = {}
            for path, _, _, text in runs:
                texts.setdefault(path, []).append(text)
            inlined = {path for path, all in texts.items() if is_inlined(path, "".join(all))}
            kept, before = [], "probe.cu"
            for path, line, is_entered, text in runs:
                if path in inlined and text.strip():
                    kept.append((path, f'#line {line} "{path}"\n{text}'))
                elif is_entered and path not in inlined and before in inlined:
                    kept.append((before, f"#include <{self._name_of(path)}>\n"))
                before = path
            return json.dumps(kept)

        return [
            (path, text) for path, text in json.loads(self._preprocess(header, what, [], digest))
        ]

    def _name_of(self, path: str) -> str:
        folders = [each for each in self._folders if Path(path).is_relative_to(each)]
        return os.path.relpath(path, max(folders, key=len)) if folders else path


@functools.lru_cache(256)
def _definitions(listing: str) -> dict[str, str]:
    return dict(re.findall(r"^#define (\w+)(.*)", listing, re.MULTILINE))
