"""Cuts tokens into declarations. It learns where each ends and what it names, and no types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from fusejit.cpp_extension._macros import Macros
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._tokens import Tokens, is_word

_CLASS_KEYS = {"struct", "class", "union", "enum"}
# The parentheses after these are no function's parameters.
_ATTRIBUTES = {
    *"__attribute__ __attribute __declspec alignas __align__ __builtin_align__ _Pragma".split(),
    *"__launch_bounds__ __maxnreg__ __cluster_dims__ decltype __typeof__ noexcept throw".split(),
    *"requires explicit asm __asm__ sizeof".split(),
}


@dataclass(eq=False)
class Declaration:
    tokens: Tokens
    scope: tuple[str, ...]
    """The named namespaces around it."""
    start: int
    stop: int = 0
    kind: Literal["function", "variable", "type", "using", "assertion", "macro"] = "variable"
    names: set[str] = field(default_factory=set)
    """What it declares. Every operator is called "operator"."""
    template: range | None = None
    """Between the angle brackets of its `template <...>`."""
    parameters: int | None = None
    """Where a function's parameters open."""
    body: int | None = None
    """Where a function's body or its initializers start, or a class's members."""
    members: list[Declaration] = field(default_factory=list)
    is_specialization: bool = False

    def head(self) -> list[str]:
        return self.tokens.between(self.start, self.stop if self.body is None else self.body)

    def whole(self) -> list[str]:
        return self.tokens.between(self.start, self.stop)

    def name_range(self) -> range:
        """A function's name, with its qualifiers and template arguments."""
        assert self.parameters is not None
        return range(start_of_name(self.tokens, self.parameters), self.parameters)


def start_of_name(tokens: Tokens, stop: int) -> int:
    """Where the name that ends before `stop` starts, as in `a::b<c>::d<e>`."""
    at = stop - 1
    while True:
        depth = 0
        while at > 0 and (depth > 0 or tokens[at] == ">"):
            is_shift = "<" in (tokens[at - 1], tokens[at + 1])
            depth += (tokens[at] == ">") - (tokens[at] == "<" and not is_shift)
            at = min(tokens.partner.get(at, at), at) - 1
        at -= tokens[at - 1] in ("template", "~")
        if tokens[at - 1] not in ("::", "##"):
            return at
        before = tokens[at - 2]
        if before != ">" and (not is_word(before) or before in ("return", "else", "do", "void")):
            return at - 1
        at -= 2


class Parser:
    def __init__(self, tokens: Tokens, macros: Macros) -> None:
        self._tokens = tokens
        self._macros = macros

    def declarations(
        self, at: int, stop: int, scope: tuple[str, ...] = ()
    ) -> Iterator[Declaration]:
        tokens = self._tokens
        while at < stop:
            if tokens[at] == ";":
                at += 1
            elif tokens[at] in ("public", "protected", "private") and tokens[at + 1] == ":":
                at += 2
            elif (brace := self._opening_of_scope(at)) is not None:
                words = tokens.between(at, brace)
                inner = [word for word in words[1:] if is_word(word) and word != "namespace"]
                yield from self.declarations(brace + 1, tokens.partner[brace], (*scope, *inner))
                at = tokens.after(brace)
            else:
                declaration = Declaration(tokens, scope, at)
                at = declaration.stop = self._read(declaration, stop)
                yield declaration

    def _opening_of_scope(self, at: int) -> int | None:
        tokens = self._tokens
        if tokens[at] == "extern" and tokens[at + 1].startswith('"'):
            return at + 2 if tokens[at + 2] == "{" else None
        at += tokens[at] == "inline"
        if tokens[at] != "namespace":
            return None
        while is_word(tokens[at]) or tokens[at] == "::":
            at += 1
        return at if tokens[at] == "{" else None

    def _read(self, found: Declaration, stop: int) -> int:
        """Fills in a declaration, and gives its end."""
        tokens, at = self._tokens, found.start
        if tokens[at] in self._macros or tokens[at] == "_Pragma":
            end = tokens.after(at + 1) if tokens[at + 1] == "(" else at + 1
            is_whole = tokens[at] == "_Pragma" or self._macros.is_whole_declaration(tokens[at])
            if is_whole or tokens[end] == ";":
                found.kind = "macro"
                return end

        while tokens[at] == "template" and tokens[at + 1] == "<":
            found.template = range(at + 2, self._after_arguments(at + 1) - 1)
            at = found.template.stop + 1
        if tokens[at] in ("using", "namespace", "static_assert", "concept"):
            return self._read_simple(found, at, stop)

        class_key = None
        is_initialized = is_typedef = has_variable = False
        while at < stop and tokens[at] != ";":
            text, following = tokens[at], tokens.after(at)
            if text == "operator":
                found.names = {"operator"}
                following = at + 3 if tokens[at + 1] == "(" else at + 1
                while following < stop and tokens[following] not in ("(", ";"):
                    following = tokens.after(following)
            elif text == "typedef":
                is_typedef = True
            elif text in _CLASS_KEYS and class_key is None and found.parameters is None:
                class_key = at
            elif text == "=":
                is_initialized = True
                while following < stop and tokens[following] not in (",", ";"):
                    following = tokens.after(following)
            elif text == "<" and is_word(tokens[at - 1]):
                following = self._after_arguments(at)
                if found.template is not None and tokens[following] in ("=", "{", ":", ";"):
                    found.names.add(tokens[at - 1])
                    found.is_specialization = found.parameters is None
            elif text == "(" and tokens[at + 1] in ("*", "&") and tokens[following] in ("(", "["):
                found.names |= set(filter(is_word, tokens.between(at, following)))
                following, has_variable = tokens.after(following), True
            elif text == "(" and not is_initialized and not self._is_attribute(at, class_key):
                found.parameters = at
            elif text in ("{", ":", "try") and found.parameters is not None and not is_initialized:
                return self._read_function(found, at)
            elif text == "{" and class_key is not None and found.body is None:
                self._read_class(found, class_key, at)
            elif is_word(text) and tokens[following] in ("=", ",", ";", "[", "{"):
                found.names.add(text)
                is_tag = class_key is not None and found.body is None and tokens[following] in "{,"
                has_variable |= not is_tag and tokens[at - 1] not in _CLASS_KEYS
            at = following

        if found.parameters is not None and found.body is None:
            self._name_function(found)
        if is_typedef or (class_key is not None and found.kind != "function" and not has_variable):
            found.kind = "type"
        return min(at + 1, stop)

    def _after_arguments(self, at: int) -> int:
        """Only types could tell a comparison, as in `X<N < 8>`, from a template's brackets."""
        following = self._tokens.after_angles(at)
        if self._tokens[following - 1] != ">":
            where = f"{self._tokens[at - 1]} in {self._tokens.name}"
            raise RefusalError(f"the angle brackets after {where} cannot be matched")
        return following

    def _is_attribute(self, at: int, class_key: int | None) -> bool:
        before, after = self._tokens[at - 1], self._tokens[self._tokens.after(at)]
        is_macro = before in self._macros and class_key is not None and is_word(after)
        return before in _ATTRIBUTES or is_macro

    def _read_simple(self, found: Declaration, at: int, stop: int) -> int:
        tokens, end = self._tokens, at
        while end < stop and tokens[end] != ";":
            end = tokens.after(end)
        if tokens[at] == "static_assert":
            found.kind = "assertion"
        elif tokens[at + 2] == "=":
            found.kind, found.names = "type", {tokens[at + 1]}
        else:
            found.kind = "using"
            if tokens[at + 1] != "namespace":
                found.names = {tokens[i - 1] for i in range(at, end + 1) if tokens[i] in (",", ";")}
        return min(end + 1, stop)

    def _name_function(self, found: Declaration) -> None:
        found.kind = "function"
        if "operator" not in found.names:
            name = found.name_range()
            found.names = set(filter(is_word, self._tokens.between(name.start, name.stop)))

    def _read_function(self, found: Declaration, at: int) -> int:
        tokens = self._tokens
        self._name_function(found)
        found.body = at
        # Among a constructor's initializers, a brace after a name is not yet the body.
        while tokens[at] and (
            tokens[at] != "{"
            or (at > found.body and tokens[at - 1] not in (")", "}", "...", "try"))
        ):
            at = tokens.after(at)
        at = tokens.after(at)
        while tokens[at] == "catch":
            at = tokens.after(tokens.after(at + 1))
        return min(at, len(tokens))

    def _read_class(self, found: Declaration, key: int, brace: int) -> None:
        tokens = self._tokens
        found.body = brace
        found.names |= {
            tokens[at]
            for at in range(key + 1, brace)
            if is_word(tokens[at]) and tokens[at + 1] in (":", "final")
        }
        if tokens[key] == "enum":
            inside = range(brace + 1, tokens.partner[brace])
            found.names |= {tokens[at] for at in inside if tokens[at - 1] in ("{", ",")}
        else:
            found.members = list(self.declarations(brace + 1, tokens.partner[brace], found.scope))
