"""A preprocessed source as declarations, and which of them a half needs.

A half is the whole text with the other declarations erased, so every line keeps its number. Needs
are followed by name, with no types, so a half gets every overload. One that it should not have, or
lacks, fails to compile.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from fusejit.cpp_extension._split.declarations import Declaration, Parser
from fusejit.cpp_extension._split.tokens import Tokens

ON_DEVICE = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
_CALLED_UNSEEN = {"operator", "swap", "begin", "end", "get"}


def is_kernel(declaration: Declaration) -> bool:
    is_defined = declaration.kind == "function" and declaration.body is not None
    return is_defined and "__global__" in declaration.marks


def is_for_device(declaration: Declaration) -> bool:
    """nvcc, as torch runs it, lets kernels call what is constexpr."""
    return not declaration.marks.isdisjoint({*ON_DEVICE, "constexpr", "consteval"})


def is_device_only(declaration: Declaration) -> bool:
    is_shared = not declaration.marks.isdisjoint({"__host__", "__global__", "constexpr"})
    return not declaration.marks.isdisjoint(ON_DEVICE) and not is_shared


class Unit:
    def __init__(self, text: str) -> None:
        self.tokens = Tokens(text)
        parser = Parser(self.tokens)
        self.declarations = list(parser.declarations(0, len(self.tokens)))
        self.namespaces = parser.namespaces
        self._primaries = {
            name for each in self.declarations if not each.specialized for name in each.names
        }
        self._classes = {
            name
            for each in self.declarations
            if each.is_class and not each.specialized
            for name in each.names
        }
        self._macros: dict[str, list[str]] = {}
        for _, directive in self.tokens.directives:
            if directive.startswith("#define "):
                name, *body = re.findall(r"\w+", directive)[1:]
                self._macros[name] = body

    def is_installed(self, declaration: Declaration) -> bool:
        """The user's files have the snapshot's short names."""
        return self.tokens.place(declaration.start)[0].startswith("/")

    def specializes_anothers(self, declaration: Declaration) -> bool:
        """As one of std::numeric_limits does, which takes effect without being mentioned."""
        return bool(declaration.specialized) and self._primaries.isdisjoint(declaration.names)

    def follow(
        self,
        words: Iterable[str],
        roots: list[Declaration],
        others: list[Declaration],
        seen: Callable[[Declaration], Iterable[str]],
    ) -> tuple[set[Declaration], set[str]]:
        """The roots and those others that they or the words lead to, and all that they mention.
        `seen` gives the tokens of a declaration that the half keeps."""
        by_name: defaultdict[str, list[Declaration]] = defaultdict(list)
        for each in others:
            is_unseen = self.specializes_anothers(each) and (
                "numeric_limits" in each.names or not self.is_installed(each)
            )
            for name in ["operator"] if is_unseen else each.names:
                by_name[name].append(each)
        needed: set[Declaration] = set()
        named: dict[Declaration, list[set[str]]] = {}
        known: set[str] = set()
        fresh = {*words, *_CALLED_UNSEEN}
        while fresh or roots:
            needed.update(roots)
            fresh = fresh.union(*map(seen, roots)) - known
            known |= fresh
            for each in (each for word in fresh for each in by_name.pop(word, ())):
                if each not in needed and each not in named:
                    named[each] = self._conditions(each)
            roots = [each for each, ways in named.items() if any(way <= known for way in ways)]
            for each in roots:
                del named[each]
            fresh = {word for macro in fresh & self._macros.keys() for word in self._macros[macro]}
        return needed - self._left_dangling(needed), known

    def _left_dangling(self, needed: set[Declaration]) -> set[Declaration]:
        """The using-declarations of what the unit declares, but the half does not have. What a unit
        adds to std only overloads what is there."""
        dangling, has = set(), dict[tuple[str, str], bool]()
        for each in self.declarations:
            if each.kind == "using" and each.names and "," not in each.marks:
                *_, space, name = ["", *"".join(each.whole()[1:-1]).split("::")]
                if space != "std" and not has.get((space, name), True):
                    dangling.add(each)
            for name in each.spellings() if each.scope else ():
                key = each.scope[-1], name
                has[key] = has.get(key, False) or (each in needed and each not in dangling)
        return dangling

    def _conditions(self, declaration: Declaration) -> list[set[str]]:
        """Sets of classes, one of which must be needed for a name to mean this declaration. They
        keep an overload or a specialization from bringing a class that nothing else mentions."""

        def classes_in(span: range) -> set[str]:
            return self._classes.intersection(self.tokens.between(span.start, span.stop))

        if declaration.specialized:
            is_pruned = self.is_installed(declaration) or self.specializes_anothers(declaration)
            return [classes_in(declaration.specialized) if is_pruned else set()]
        if declaration.kind != "function":
            return [set()]
        assert declaration.parameters is not None
        name = declaration.name_range()
        is_qualified = "::" in self.tokens.between(name.start, name.stop)
        if is_qualified and (owners := classes_in(range(name.start, name.start + 1))):
            return [owners]
        stop = self.tokens.partner[declaration.parameters]
        taken = classes_in(range(name.start, stop))
        if self.is_installed(declaration):
            return [
                classes_in(range(declaration.start, stop))
                if "operator" in declaration.names
                else taken
            ]
        is_unseen = declaration.names <= _CALLED_UNSEEN
        return [{each} for each in taken] if taken and is_unseen else [set()]
