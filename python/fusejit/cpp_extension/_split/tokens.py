"""Preprocessed C++ as tokens, and changes to its text that keep every line's number."""

from __future__ import annotations

import bisect
import itertools
import re
from typing import NamedTuple

from fusejit.cpp_extension._request import RefusalError

# `<` and `>` are always alone, so that `>>` can close two templates and `<< <` open a launch.
_TOKEN = re.compile(
    r"""(\#(?:\\\n|[^\n])*|//[^\n]*|/\*.*?\*/
    |(?:u8|[uUL])?(?:R"([^\s()\\]*)\(.*?\)\2"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')
    |\.?\d(?:[eEpP][+-]|'\w|[\w.])*
    |(?:[\w$\x80-\xff]+|\\[uU])+
    |::|->|\.\.\.|&&|[-+*/%&|^!=<>]=|\S)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_BRACKETS = {*_CLOSERS, *_CLOSERS.values()}
_OUTLIVES_ITS_CODE = re.compile(r"#(line|include|define|undef|pragma (pack|nv_diag|GCC diag))")


def is_word(text: str) -> bool:
    return text.isidentifier()


class Directive(NamedTuple):
    start: int
    text: str


class Tokens:
    """A text's code, whose brackets balance, and the directives that lie among it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.directives: list[Directive] = []
        self.starts: list[int] = []
        self._texts: list[str] = []
        parts = _TOKEN.split(text)
        del parts[2::3]  # The delimiters of raw strings.
        offsets = list(itertools.accumulate(map(len, parts)))
        for start, token in zip(offsets[::2], parts[1::2], strict=False):
            if token[0] == "#":
                self.directives.append(Directive(start, token))
            elif not token.startswith(("//", "/*")):
                self.starts.append(start)
                self._texts.append(token)
        self._lines = [each for each in self.directives if each.text.startswith("#line ")]

        self.partner: dict[int, int] = {}
        """For each of ( [ { and ) ] }, the other's index."""
        waiting: list[int] = []
        for index in [index for index, token in enumerate(self._texts) if token in _BRACKETS]:
            if self._texts[index] in _CLOSERS:
                waiting.append(index)
            elif waiting and _CLOSERS[self._texts[waiting[-1]]] == self._texts[index]:
                self.partner[index] = waiting.pop()
                self.partner[self.partner[index]] = index
            else:
                raise self.refusal(index, "has a bracket that closes none")
        if waiting:
            raise self.refusal(waiting[-1], "has a bracket that is never closed")

    def end(self, index: int) -> int:
        return self.starts[index] + len(self._texts[index])

    def place(self, index: int) -> tuple[str, int]:
        """A token's file and line."""
        count = bisect.bisect(self._lines, (self.starts[index], ""))
        start, text = self._lines[count - 1] if count else (0, '#line 2 ""')
        _, number, name = text.split(" ", 2)
        return name[1:-1], int(number) - 1 + self.text.count("\n", start, self.starts[index])

    def refusal(self, index: int, problem: str) -> RefusalError:
        return RefusalError("{}:{} {}".format(*self.place(index), problem), about="split")

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> str:
        """Empty beyond either end."""
        return self._texts[index] if 0 <= index < len(self._texts) else ""

    def between(self, start: int, stop: int) -> list[str]:
        return self._texts[start:stop]

    def after(self, index: int) -> int:
        """The index after this token, or after the brackets that it opens."""
        return (self.partner[index] if self[index] in _CLOSERS else index) + 1

    def after_angles(self, index: int) -> int:
        """The index after the `>` that closes the `<` here, or just after the `<` if none does."""
        depth, at = 0, index
        while self[at] not in ("", ";", "{", ")", "]", "}"):
            if self[at] == self[at + 1] == "<":  # A shift.
                at += 1
            else:
                depth += (self[at] == "<") - (self[at] == ">")
            at = self.after(at)
            if depth == 0:
                return at
        return index + 1

    def split_at_commas(self, start: int, stop: int) -> list[range]:
        items, at = [], start
        while at < stop:
            if self[at] == ",":
                items.append(range(start, at))
                start = at + 1
            is_template = self[at] == "<" and is_word(self[at - 1])
            at = min(self.after_angles(at), stop) if is_template else self.after(at)
        return [*items, range(start, stop)] if start < stop else items


class Edits:
    """Each takes the indices of tokens."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._changes: dict[int, tuple[int, str]] = {}
        self._insertions: dict[int, str] = {}

    def erase(self, first: int, stop: int) -> None:
        if first >= stop:
            return
        tokens, kept = self._tokens, []
        start = copied = tokens.starts[first]
        end = tokens.end(stop - 1)
        low, high = (bisect.bisect(tokens.directives, (offset, "")) for offset in (start, end))
        for offset, text in tokens.directives[low:high]:
            if _OUTLIVES_ITS_CODE.match(text):
                kept += ["\n" * tokens.text.count("\n", copied, offset), text]
                copied = offset + len(text)
        self._changes[start] = (end, "".join(kept) + "\n" * tokens.text.count("\n", copied, end))

    def cut(self, first: int, stop: int) -> str:
        """Gives the text, which must be put back elsewhere for the sake of its line breaks."""
        start, end = self._tokens.starts[first], self._tokens.end(stop - 1)
        self._changes[start] = (end, "")
        return self._tokens.text[start:end]

    def insert_before(self, index: int, text: str) -> None:
        self._insert(self._tokens.starts[index], text)

    def insert_after(self, index: int, text: str) -> None:
        self._insert(self._tokens.end(index), text)

    def _insert(self, offset: int, text: str) -> None:
        self._insertions[offset] = f"{self._insertions.get(offset, '')} {text} "

    def result(self) -> str:
        parts, copied, whole = [], 0, self._tokens.text
        for start in sorted(self._changes.keys() | self._insertions.keys()):
            if start >= copied:
                end, text = self._changes.get(start, (start, ""))
                parts += [whole[copied:start], self._insertions.get(start, ""), text]
                copied = end
        return "".join([*parts, whole[copied:]])
