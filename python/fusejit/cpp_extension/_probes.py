"""Finds the headers that conditions ask for through macros, as in `#if HAS(<x.h>)`.

No compiler lists a header that it looked for and did not find. Which branch is taken is not known
here, so every definition of a macro counts.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

_BUILT_IN = ("__has_include", "__has_include_next")
_COMMENT = re.compile(rb'("(?:\\.|[^"\\\n])*")|/\*.*?\*/|//[^\n]*', re.DOTALL)
_DIRECTIVE = re.compile(rb"\n[ \t]*#[ \t]*(?:if|elif|define[ \t]+(\w+)(\([^)\n]*\))?)(?!\w)(.*)")
_OPERAND = re.compile(r'\s*\(\s*(<[^>]*>|"[^"]*"|\w+)\s*\)')


class Line(NamedTuple):
    """A definition, or else a condition."""

    macro: str
    parameters: str
    body: str


def lines_of(text: bytes) -> list[Line]:
    plain = _COMMENT.sub(lambda found: found[1] or b" ", re.sub(rb"\\\r?\n", b"", text))
    found = _DIRECTIVE.findall(b"\n" + plain)
    return [Line(*(os.fsdecode(part).strip() for part in parts)) for parts in found]


def _note(line: Line, macros: set[str], path: str, files: set[str]) -> None:
    """What a definition does is its macro's doing, and what a condition does is its file's."""
    if line.macro:
        macros.add(line.macro)
    else:
        files.add(path)


class Probes:
    """Of the lines of some files, by their paths."""

    def __init__(self, files: Mapping[str, list[Line]]) -> None:
        self.names: set[str] = set()
        """With their brackets or quotes."""
        self.askers: set[str] = set()
        """The files that have a condition which asks."""
        self.indirect: set[str] = set()
        """The files that pass a name to a macro which asks."""
        self.unknown: set[str] = set()
        """The files that ask for a name which macros put together."""
        self._definitions: dict[str, list[Line]] = {}
        for lines in files.values():
            for line in lines:
                self._definitions.setdefault(line.macro, []).append(line)

        # The macros that ask, those of them that are given the name, and those that make it up.
        self._asking, self._given, self._vague = set(_BUILT_IN), set(_BUILT_IN), set[str]()
        known = None
        while known != (known := (len(self._asking), len(self._given), len(self._vague))):
            uses = re.compile(rf"(?:{'|'.join(self._asking)})\b")
            for path, lines in files.items():
                for line in lines:
                    if uses.search(line.body):
                        self._read(path, line)

    def _read(self, path: str, line: Line) -> None:
        parameters = {*re.findall(r"\w+", line.parameters), "__VA_ARGS__"}
        for use in re.finditer(r"\w+", line.body):
            if use[0] not in self._asking or re.search(r"defined[ (]*$", line.body[: use.start()]):
                continue
            _note(line, self._asking, path, self.askers)
            is_vague = use[0] in self._vague
            if use[0] in self._given:
                operand = _OPERAND.match(line.body, use.end())
                if operand and use[0] not in _BUILT_IN:
                    self.indirect.add(path)
                is_alias = line.macro and line.body == use[0]
                if is_alias or (operand and operand[1] in parameters):
                    self._given.add(line.macro)
                else:
                    names = list(self._expand(operand[1], parameters)) if operand else [None]
                    self.names.update(filter(None, names))
                    is_vague |= None in names
            if is_vague:
                _note(line, self._vague, path, self.unknown)

    def _expand(self, operand: str, open_names: Iterable[str]) -> Iterator[str | None]:
        """None stands for a name that cannot be told."""
        if re.fullmatch(r'".*"', operand):
            yield operand
        elif re.fullmatch(r"<.*>", operand):
            words = re.findall(r"\w+", operand)
            is_made = any(
                w in open_names or (w.isupper() and w in self._definitions) for w in words
            )
            yield None if is_made else operand
        elif operand.isidentifier() and operand not in open_names:
            for line in self._definitions.get(operand, ()):
                yield from self._expand(line.body, {*open_names, operand})
        elif operand:
            yield None
