"""Splits a CUDA source in two: host code for the C++ compiler, and device code for NVRTC.

Each half is the whole text with the other's declarations erased, so every directive stays and every
line keeps its number. What cannot be told apart stays in both, where a mistake fails to compile.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from fusejit.cpp_extension._declarations import Declaration, Parser
from fusejit.cpp_extension._launches import (
    opens_launch,
    qualified_name,
    rewrite_launches,
    write_stub,
)
from fusejit.cpp_extension._macros import Macros, body_of
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._tokens import Directive, Edits, Tokens, lex

_ON_DEVICE = {"__global__", "__device__", "__constant__", "__shared__"}
_TYPE_WORDS = {"struct", "class", "union", "enum", "using", "typedef", "constexpr", "namespace"}
_HOST_NAMESPACES = {"py", "pybind11", "chrono", "literals", "cuda", "nn", "autograd"}
_LOOP_PRAGMAS = {"unroll", "nounroll", "omp", "ivdep"}

NVCC_MACROS = {"__CUDACC__", "__NVCC__", "__CUDACC_VER_MAJOR__", "__CUDACC_VER_MINOR__"}
"""Renamed, so that the user's code sees them in both halves and the toolkit's headers do not."""


def device_spelling(word: str) -> str:
    """Where NVRTC means something else by a word than nvcc does, the device half has another."""
    return f"fusejit_{word}" if word == "CUDART_VERSION" else word


@dataclass
class Half:
    edits: dict[str, Edits]
    words: set[str] = field(default_factory=set)
    """All that its code mentions."""
    extra: dict[str, str] = field(default_factory=dict)
    """Headers made for it."""

    def texts(self) -> dict[str, str]:
        return {name: edits.result() for name, edits in self.edits.items()} | self.extra


class Split:
    def __init__(
        self, unit: int, files: dict[str, str], defines: Iterable[str], wanted: Iterable[str]
    ) -> None:
        """`defines` are the flags' macros, as `#define` lines. `wanted` are names that the device
        half needs although it does not mention them, as it may not a kernel's template argument."""
        self.host = Half({name: Edits(text) for name, text in files.items()})
        self.device = Half({name: Edits(text) for name, text in files.items()}, set(wanted))
        self._unit = unit
        self._launched: list[str] = []
        lexed = {name: lex(name, text) for name, text in files.items()}
        self.directives = {name: directives for name, (_, directives) in lexed.items()}
        every = [each for directives in self.directives.values() for each in directives]
        self.macros = Macros([*lex("the flags", "\n".join(defines))[1], *every])

        self._declarations: list[Declaration] = []
        for name, (tokens, directives) in lexed.items():
            found = list(Parser(tokens, self.macros).declarations(0, len(tokens)))
            self._declarations += found
            self._edit_directives(tokens, directives, found, files)
            for token in [*tokens.tokens, *(t for each in directives for t in each.tokens)]:
                if token.text in NVCC_MACROS:
                    for half in (self.host, self.device):
                        half.edits[name].replace(token, "FUSEJIT" + token.text)
                elif (spelling := device_spelling(token.text)) != token.text:
                    self.device.edits[name].replace(token, spelling)
        for declaration in self._declarations:
            self._check(declaration)
        self._write_device_half()
        self._write_host_half()

    def certain_kernels(self) -> list[str]:
        """The kernels that are launched, if their names alone say which they are. Else none."""
        names = []
        for kernel in filter(self._is_kernel, self._declarations):
            name = qualified_name(kernel).replace(" ", "")
            if kernel.template is None:
                names.append(name)
                continue
            launched = [each for each in self._launched if each.partition("<")[0] == name]
            literal = r"(\d+|true|false|float|double|int)"
            if not all(re.fullmatch(rf"[\w:]+<{literal}(,{literal})*>", each) for each in launched):
                return []
            names += launched
        return sorted(set(names))

    # What a declaration is.

    def _marks(self, declaration: Declaration) -> set[str]:
        is_class = declaration.kind != "function" and declaration.body is not None
        if is_class:  # What its members are does not count.
            assert declaration.body is not None
            tail = declaration.tokens.between(
                declaration.tokens.after(declaration.body), declaration.stop
            )
            return self.macros.reach([*declaration.head(), *tail])
        return self.macros.reach(declaration.head())

    def _is_kernel(self, declaration: Declaration) -> bool:
        is_defined = declaration.kind == "function" and declaration.body is not None
        return is_defined and "__global__" in self._marks(declaration)

    def _is_device_only(self, declaration: Declaration) -> bool:
        marks = self._marks(declaration)
        is_shared = {"__host__", "__global__", "constexpr"} & marks
        return bool(_ON_DEVICE & marks) and not is_shared

    def _check(self, declaration: Declaration, is_member: bool = False) -> None:
        where, marks = declaration.tokens.name, self._marks(declaration)
        words = self.macros.reach(declaration.whole())
        if "__managed__" in words:
            raise RefusalError(f"{where} has a __managed__ variable")
        if "__global__" in marks and (is_member or (declaration.kind == "macro" and "{" in marks)):
            raise RefusalError(f"{where} has a kernel inside a {'class' if is_member else 'macro'}")
        if "__global__" in marks and declaration.kind not in ("function", "macro", "type"):
            raise RefusalError(f"{where} has a kernel whose declaration cannot be read")
        if declaration.kind == "function" and _ON_DEVICE.isdisjoint(marks):
            if not _ON_DEVICE.isdisjoint(words):
                raise RefusalError(f"{where} has device code inside a host function")
        elif declaration.kind == "function":
            within = range(declaration.start, declaration.stop)
            if any(opens_launch(declaration.tokens, at) for at in within):
                raise RefusalError(f"{where} launches a kernel from device code")
        for member in declaration.members:
            self._check(member, is_member=True)

    def _needed(self, half: Half, roots: list[Declaration], others: list[Declaration]) -> set[int]:
        """The roots, and those others whose names they lead to, by id. Notes the half's words."""
        needed: set[int] = set()
        while roots:
            for root in roots:
                needed.add(id(root))
                half.words |= self.macros.reach(self._seen_by(half, root))
            names = half.words | {"operator"}
            roots = [each for each in others if id(each) not in needed and each.names & names]
        return needed

    def _seen_by(self, half: Half, declaration: Declaration) -> list[str]:
        if self._loses_body(half, declaration) or (
            half is self.host and self._is_kernel(declaration)
        ):
            return declaration.head()
        if not declaration.members:
            return declaration.whole()
        tokens, members = declaration.tokens, declaration.members
        outside = tokens.between(declaration.start, members[0].start)
        outside += tokens.between(members[-1].stop, declaration.stop)
        return [*outside, *(text for each in members for text in self._seen_by(half, each))]

    def _loses_body(self, half: Half, declaration: Declaration) -> bool:
        if declaration.kind != "function" or declaration.body is None:
            return False
        if half is self.host:
            return self._is_device_only(declaration)
        return self._marks(declaration).isdisjoint({*_ON_DEVICE, "constexpr", "consteval"})

    def _specializes_anothers(self, declaration: Declaration) -> bool:
        """As one of std::numeric_limits does, which takes effect without being mentioned."""
        return declaration.is_specialization and not any(
            each.names & declaration.names and not each.is_specialization
            for each in self._declarations
        )

    # The two halves.

    def _write_device_half(self) -> None:
        roots, others = [], []
        for each in self._declarations:
            marks = self._marks(each)
            if _ON_DEVICE & marks or self._specializes_anothers(each):
                roots.append(each)
            elif each.kind == "macro":
                if not _makes_host_function(self.macros.reach(each.head()[:1])):
                    roots.append(each)
            elif each.kind == "using" and not each.names:
                if _HOST_NAMESPACES.isdisjoint(marks) or each.whole()[2] == "cuda":
                    roots.append(each)
            elif each.kind in ("type", "using") or _is_constant(each, marks):
                others.append(each)
        self._write(self.device, self._needed(self.device, roots, others))

    def _write_host_half(self) -> None:
        roots, others = [], []
        for each in self._declarations:
            marks = self._marks(each)
            if self._is_device_only(each):
                # A device function's name can be a kernel's template argument.
                is_free = each.kind == "function" and "operator" not in each.names
                if is_free and "::" not in each.tokens.between(*_ends(each.name_range())):
                    others.append(each)
            elif not each.names or "__global__" in marks or self._specializes_anothers(each):
                roots.append(each)
            elif each.kind in ("type", "using") or _is_only_for_this_unit(marks):
                others.append(each)
            else:
                roots.append(each)
        self._write(self.host, self._needed(self.host, roots, others))

    def _write(self, half: Half, needed: set[int]) -> None:
        for declaration in self._declarations:
            if id(declaration) in needed:
                self._keep(half, declaration)
            else:
                self._erase(half, declaration, declaration.start)

    def _keep(self, half: Half, declaration: Declaration) -> None:
        tokens = declaration.tokens
        edits = half.edits[tokens.name]
        if declaration.members:
            for member in declaration.members:
                self._keep(half, member)
        elif declaration.body is not None and self._loses_body(half, declaration):
            self._erase(half, declaration, declaration.body)
            edits.insert(tokens.tokens[declaration.body].start, ";")
        elif half is self.host and self._is_kernel(declaration):
            assert declaration.body is not None
            write_stub(declaration, self._unit, edits)
            self._erase_loop_pragmas(half, declaration)
        elif half is self.host:
            within = range(declaration.start, declaration.stop)
            self._launched += rewrite_launches(tokens, within, edits)

    def _erase(self, half: Half, declaration: Declaration, start: int) -> None:
        half.edits[declaration.tokens.name].erase(
            declaration.tokens.tokens[start : declaration.stop]
        )
        self._erase_loop_pragmas(half, declaration)

    def _erase_loop_pragmas(self, half: Half, declaration: Declaration) -> None:
        name = declaration.tokens.name
        for directive in _held_by(declaration, self.directives[name]):
            if directive.kind == "pragma" and _LOOP_PRAGMAS & set(directive.operands[:2]):
                half.edits[name].erase(directive.tokens)

    def _edit_directives(
        self,
        tokens: Tokens,
        directives: list[Directive],
        declarations: list[Declaration],
        files: dict[str, str],
    ) -> None:
        includes = []
        for directive in directives:
            if directive.kind == "define":
                body = body_of(directive)
                if "<<<" in "".join(token.text for token in body):
                    inner = Tokens(tokens.name, body)
                    edits = self.host.edits[tokens.name]
                    self._launched += rewrite_launches(inner, range(len(inner)), edits)
            elif directive.kind == "include" and "".join(directive.operands).strip('"') in files:
                includes.append(directive)
        # Each file is read as if it stood alone, outside every bracket.
        if any(_held_by(each, includes) for each in declarations) or any(
            _between(tokens, a, b, includes) and not tokens[a - 1].startswith('"')
            for a, b in tokens.partner.items()
        ):
            raise RefusalError(f"{tokens.name} includes a header in a namespace or a body")


def _makes_host_function(words: set[str]) -> bool:
    """Whether a macro of these words defines or instantiates one."""
    is_instance = "template" in words and "=" not in words
    return "(" in words and ("{" in words or is_instance) and _TYPE_WORDS.isdisjoint(words)


def _is_constant(declaration: Declaration, marks: set[str]) -> bool:
    if declaration.parameters is not None and declaration.body is None:  # As in `const int n(3);`.
        before = declaration.tokens.between(declaration.start, declaration.parameters)
        if "const" in before and {"&", "*"}.isdisjoint(before):
            return True
    is_fixed = "const" in marks or declaration.body is not None
    return bool({"constexpr", "consteval"} & marks) or (declaration.kind == "variable" and is_fixed)


def _is_only_for_this_unit(marks: set[str]) -> bool:
    is_local = bool({"inline", "__forceinline__", "static", "template"} & marks)
    return "constexpr" in marks or ("__device__" in marks and is_local)


def _ends(span: range) -> tuple[int, int]:
    return span.start, span.stop


def _held_by(declaration: Declaration, directives: list[Directive]) -> list[Directive]:
    return _between(declaration.tokens, declaration.start, declaration.stop - 1, directives)


def _between(tokens: Tokens, first: int, last: int, directives: list[Directive]) -> list[Directive]:
    """Those of a file's directives, in order, that lie between two of its tokens."""
    start, stop = (
        bisect.bisect(directives, tokens.tokens[at].start, key=lambda each: each.tokens[0].start)
        for at in (first, last)
    )
    return directives[start:stop]
