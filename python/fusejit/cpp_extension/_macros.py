"""A unit's own macros. They are never expanded: it is enough to know what words each may bring."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._tokens import Directive, Token, is_word

_TORCHS = {
    "C10_HOST": {"__host__"},
    "C10_DEVICE": {"__device__"},
    "C10_HOST_DEVICE": {"__host__", "__device__"},
}


def body_of(define: Directive) -> list[Token]:
    name, *rest = define.tokens[2:] or define.tokens[1:]
    if rest and rest[0].text == "(" and rest[0].start == name.end:
        closers = [index for index, token in enumerate(rest) if token.text == ")"]
        return rest[closers[0] + 1 :] if closers else []
    return rest


class Macros:
    def __init__(self, directives: Iterable[Directive]) -> None:
        self._bodies: defaultdict[str, set[str]] = defaultdict(set)
        conditions = []
        for directive in directives:
            if directive.kind == "define" and directive.operands:
                name, body = directive.operands[0], [token.text for token in body_of(directive)]
                if body.count("{") != body.count("}"):
                    raise RefusalError(f"the braces of the macro {name} do not balance")
                parameters = directive.operands[1 : len(directive.operands) - len(body)]
                self._bodies[name] |= set(body) - {each for each in parameters if is_word(each)}
            elif directive.kind.startswith(("if", "elif")):
                conditions += _without_header_names(directive.operands)
        self.tested = set(filter(is_word, self.reach(conditions))) - {"defined", "true", "false"}
        """What conditions depend on."""

    def __contains__(self, name: str) -> bool:
        return name in self._bodies

    def reach(self, texts: Iterable[str]) -> set[str]:
        """These tokens, and all that the macros among them may become."""
        found = pending = set(texts)
        while pending:
            brought = [self._bodies.get(text) or _TORCHS.get(text, ()) for text in pending]
            pending = set().union(*brought) - found
            found = found | pending
        return found

    def is_whole_declaration(self, name: str) -> bool:
        return name in self and not self.reach([name]).isdisjoint({";", "{"})


def _without_header_names(operands: list[str]) -> list[str]:
    kept, is_name = [], False
    for text in operands:
        is_name = text == "__has_include" or (is_name and text != ")")
        if not is_name:
            kept.append(text)
    return kept
