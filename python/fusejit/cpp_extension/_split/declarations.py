"""Cuts tokens into declarations. It learns where each ends and what it names, and no types."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from fusejit.cpp_extension._split.tokens import Tokens, is_word

_CLASS_KEYS = {"struct", "class", "union", "enum"}
# The parentheses after these are no function's parameters.
_ATTRIBUTES = {
    *"__attribute__ __attribute __declspec alignas __align__ __builtin_align__ _Pragma".split(),
    *"__launch_bounds__ __maxnreg__ __cluster_dims__ decltype __typeof__ noexcept throw".split(),
    *"requires explicit asm __asm__ sizeof".split(),
}
_INSTALLED_MACRO = re.compile(r"(C10|TORCH|AT|STABLE_TORCH|PYBIND11|CUB|THRUST)_[A-Z0-9_]+")
"""Those of installed headers are not expanded, and may stand for whole declarations."""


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
    specialized: range | None = None
    """The arguments after its name, if it is a specialization of a class or a variable."""
    is_class: bool = False

    def head(self) -> list[str]:
        return self.tokens.between(self.start, self.stop if self.body is None else self.body)

    @functools.cached_property
    def marks(self) -> set[str]:
        """The words that say what it is. Those of a class's members do not count."""
        if self.kind == "function" or self.body is None:
            return set(self.head())
        return {*self.head(), *self.tokens.between(self.tokens.after(self.body), self.stop)}

    @functools.cached_property
    def unevaluated(self) -> set[str]:
        """The words inside its uses of decltype."""
        uses = (at for at, text in enumerate(self.whole(), self.start) if text == "decltype")
        return {word for at in uses for word in self.tokens.between(at, self.tokens.after(at + 1))}

    @property
    def is_instantiation(self) -> bool:
        return self.template is None and "template" in self.head()[:2]

    def whole(self) -> list[str]:
        return self.tokens.between(self.start, self.stop)

    def spellings(self) -> set[str]:
        """Its names as another declaration writes them."""
        if self.kind == "function" and "operator" in self.names:
            name = self.name_range()
            return {"".join(self.tokens.between(name.start, name.stop))}
        return self.names

    def name_range(self) -> range:
        """A function's name, with its qualifiers and template arguments."""
        assert self.parameters is not None
        before = self.tokens.between(self.start, self.parameters)
        stop = (
            self.start + before.index("operator") + 1 if "operator" in before else self.parameters
        )
        return range(start_of_name(self.tokens, stop), self.parameters)


def _is_literal(text: str) -> bool:
    return text[:1].isdigit() or text[:1] in ("'", '"', "-") or text in ("true", "false", "nullptr")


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
        if tokens[at - 1] != "::":
            return at
        before = tokens[at - 2]
        if before != ">" and (not is_word(before) or before in ("return", "else", "do", "void")):
            return at - 1
        at -= 2


class Parser:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.namespaces: set[str] = set()
        """The names of those that it has passed through."""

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
                words = itertools.takewhile(
                    lambda w: w not in _ATTRIBUTES, tokens.between(at, brace)
                )
                inner = [
                    w for w in words if is_word(w) and w not in ("extern", "inline", "namespace")
                ]
                self.namespaces.update(inner)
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
        while is_word(tokens[at]) or tokens[at] in ("::", "("):
            at = tokens.after(at)
        return at if tokens[at] == "{" else None

    def _read(self, found: Declaration, stop: int) -> int:
        """Fills in a declaration, and gives its end."""
        tokens, at = self._tokens, found.start
        if _INSTALLED_MACRO.fullmatch(tokens[at]) and tokens[at + 1] == "(":
            end = tokens.after(at + 1)
            found.kind = "macro"
            return tokens.after(end) if tokens[end] == "{" else end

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
            elif text == ":" and class_key is not None and found.parameters is None:
                while following < stop and tokens[following] not in ("{", ";"):  # Its bases.
                    following = tokens.after(following)
            elif text == "=":
                is_initialized = True
                while following < stop and tokens[following] not in (",", ";"):
                    following = tokens.after(following)
            elif text == "<" and is_word(tokens[at - 1]):
                following = self._after_arguments(at)
                if found.template is not None and tokens[following] in ("=", "{", ":", ";"):
                    found.names.add(tokens[at - 1])
                    if found.parameters is None:
                        found.specialized = range(at, following)
            elif text == "(" and tokens[at + 1] in ("*", "&") and tokens[following] in ("(", "["):
                found.names |= set(filter(is_word, tokens.between(at, following)))
                following, has_variable = tokens.after(following), True
            elif (
                text == "("
                and _is_literal(tokens[at + 1])
                and tokens[following] in (",", ";")
                and found.parameters is None
                and tokens[at - 1] not in _ATTRIBUTES
            ):
                found.names.add(tokens[at - 1])  # As in `int n(3);`.
                has_variable = True
            elif text == "(" and not is_initialized and tokens[at - 1] not in _ATTRIBUTES:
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
        found.is_class = found.kind == "type" and class_key is not None and not is_typedef
        return min(at + 1, stop)

    def _after_arguments(self, at: int) -> int:
        """Only types could tell a comparison, as in `X<N < 8>`, from a template's brackets."""
        following = self._tokens.after_angles(at)
        if self._tokens[following - 1] != ">":
            raise self._tokens.refusal(at, "has angle brackets that cannot be matched")
        return following

    def _read_simple(self, found: Declaration, at: int, stop: int) -> int:
        tokens, end = self._tokens, at
        while end < stop and tokens[end] != ";":
            end = tokens.after(end)
        if tokens[at] == "static_assert":
            found.kind = "assertion"
        elif tokens[at + 2] == "=" or (tokens[at + 2] in ("[", "__attribute__")):
            found.kind, found.names = "type", {tokens[at + 1]}
        else:
            found.kind = "using"
            if "operator" in tokens.between(at, end):
                found.names = {"operator"}
            elif tokens[at + 1] != "namespace":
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
