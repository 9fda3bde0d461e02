"""C++ source as tokens, before preprocessing. Every branch of an #if is read."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from fusejit.cpp_extension._request import RefusalError

# `<` and `>` are always alone, so that `>>` can close two templates and `<< <` open a launch.
_TOKEN = re.compile(
    r"""(?P<space>[ \t\f\v]+|\\[ \t]*\n|//(?:\\[ \t]*\n|[^\n])*|/\*.*?\*/)
    |(?P<newline>\n)
    |(?:u8|[uUL])?(?:R"(?P<fence>[^\s()\\]*)\(.*?\)(?P=fence)"
                    |"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')
    |\.?\d(?:[eEpP][+-]|'\w|[\w.])*
    |[\w$\x80-\xff]+
    |::|->|\.\.\.|\#\#|&&|[-+*/%&|^!=<>]=|.""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def is_word(text: str) -> bool:
    return text.isidentifier()


@dataclass
class Directive:
    tokens: list[Token]
    """From the `#` on."""

    @property
    def kind(self) -> str:
        return self.tokens[1].text if len(self.tokens) > 1 else ""

    @property
    def operands(self) -> list[str]:
        return [token.text for token in self.tokens[2:]]


class Tokens:
    """A run of tokens with balanced brackets."""

    def __init__(self, name: str, tokens: list[Token]) -> None:
        self.name = name
        self.tokens = tokens
        self._texts = [token.text for token in tokens]
        self.partner: dict[int, int] = {}
        """For each of ( [ { and ) ] }, the other's index."""
        waiting: list[int] = []
        for index, text in enumerate(self._texts):
            if text in _CLOSERS:
                waiting.append(index)
            elif text in (")", "]", "}"):
                if not waiting or _CLOSERS[self._texts[waiting[-1]]] != text:
                    raise RefusalError(f"the brackets of {name} do not balance")
                self.partner[index] = waiting.pop()
                self.partner[self.partner[index]] = index
        if waiting:
            raise RefusalError(f"the brackets of {name} do not balance")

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


@dataclass
class _Branch:
    depth: int
    """Of brackets, where it starts."""
    is_dead: bool
    is_certain: bool


def lex(name: str, text: str) -> tuple[Tokens, list[Directive]]:
    """The code's tokens, without those under `#if 0`, and the directives."""
    if re.search(r"\w\\\n\w", text):
        raise RefusalError(f"{name} breaks a word across lines")
    code: list[Token] = []
    directives: list[Directive] = []
    branches: list[_Branch] = []
    line: list[Token] = []
    depth = 0
    for found in _TOKEN.finditer(text + "\n"):
        if found.lastgroup == "space":
            continue
        if found.lastgroup != "newline":
            line.append(Token(found[0], found.start()))
            continue
        if line and line[0].text == "#":
            directives.append(Directive(line))
            _follow(name, directives[-1], branches, depth)
        elif not any(branch.is_dead for branch in branches):
            code += line
            depth += sum((each.text in _CLOSERS) - (each.text in (")", "]", "}")) for each in line)
        line = []
    return Tokens(name, code), directives


def _follow(name: str, directive: Directive, branches: list[_Branch], depth: int) -> None:
    if directive.kind.startswith("if"):
        words = [directive.kind, *(word for word in directive.operands if word not in "()")]
        is_certain = words in (["ifdef", "__cplusplus"], ["if", "defined", "__cplusplus"])
        branches.append(_Branch(depth, words == ["if", "0"], is_certain))
    elif directive.kind.startswith(("el", "endif")) and branches:
        ended = branches.pop()
        if ended.depth != depth and not ended.is_certain:
            raise RefusalError(f"brackets in {name} do not balance within a branch of an #if")
        if directive.kind != "endif":
            branches.append(_Branch(depth, ended.is_certain, ended.is_certain))


class Edits:
    """Changes to a text that keep every line's number."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._changes: dict[int, tuple[int, str]] = {}
        self._insertions: dict[int, str] = {}

    def replace(self, token: Token, text: str) -> None:
        self._changes[token.start] = (token.end, text)

    def erase(self, tokens: list[Token]) -> None:
        for token in tokens:
            self.replace(token, re.sub(r"[^\n]", " ", token.text))

    def cut(self, start: int, end: int) -> str:
        """Gives the text, which must be put back elsewhere for the sake of its line breaks."""
        self._changes[start] = (end, "")
        return self._text[start:end]

    def insert(self, offset: int, text: str) -> None:
        self._insertions[offset] = self._insertions.get(offset, "") + text

    def result(self) -> str:
        parts, copied = [], 0
        for start in sorted(self._changes.keys() | self._insertions.keys()):
            if start >= copied:
                end, text = self._changes.get(start, (start, ""))
                parts += [self._text[copied:start], self._insertions.get(start, ""), text]
                copied = end
        return "".join([*parts, self._text[copied:]])
