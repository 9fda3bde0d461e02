"""The device half: the kernels that the host half launches, and what they need."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from fusejit.cpp_extension._split.declarations import Declaration
from fusejit.cpp_extension._split.launches import launches_in
from fusejit.cpp_extension._split.tokens import Edits, is_word
from fusejit.cpp_extension._split.unit import ON_DEVICE, Unit, is_for_device

_INSTALLED_NAMESPACES = set("at c10 torch std cub nvcuda wmma cooperative_groups thrust".split())
_RARE_LIMITS = {"has_denorm", "has_denorm_loss", "round_style", "tinyness_before", "traps"}
"""torch gives its types those of float, which NVRTC's numeric_limits lacks."""
_FIXED = {"const", "constexpr", "__shared__"}


class DeviceHalf(NamedTuple):
    text: str
    words: set[str]
    expressions: list[str]


def device_halves(text: str, expressions: Sequence[str], most: int) -> list[DeviceHalf]:
    """Shares the expressions among halves that compile apart, if their kernels share no state."""
    unit = Unit(text)
    whole = _Writer(unit, expressions)
    if most == 1 or whole.has_state():
        return [whole.write()]
    size = -(-len(expressions) // most)
    starts = range(0, len(expressions), size)
    return [_Writer(unit, expressions[at : at + size]).write() for at in starts]


def _is_constant(declaration: Declaration) -> bool:
    if declaration.parameters is not None and declaration.body is None:  # As in `const int n(3);`.
        before = declaration.tokens.between(declaration.start, declaration.parameters)
        if "const" in before and {"&", "*"}.isdisjoint(before):
            return True
    is_fixed = "const" in declaration.marks or declaration.body is not None
    return declaration.kind == "variable" and is_fixed


def _replacement(member: Declaration, owner: Declaration) -> str | None:
    """What stands for a member that only the host may call, whose types the device half may lack.
    None for any other. Those that decide the class's layout, or how it is passed, stay declared."""
    tokens, head = member.tokens, member.head()
    if "numeric_limits" in owner.names and not member.names.isdisjoint(_RARE_LIMITS):
        return ""
    if member.kind != "function" or is_for_device(member) or _is_constant(member):
        return None
    if head[-2:] in (["default", ";"], ["delete", ";"]):
        return None
    assert member.parameters is not None
    name = tokens[member.parameters - 1]
    taken = tokens.between(member.parameters + 1, tokens.partner[member.parameters])
    is_own = name in owner.names and "operator" not in member.names
    is_copy = not owner.names.isdisjoint(taken) and (is_own or name == "=")
    is_virtual = not member.marks.isdisjoint({"virtual", "override"})
    is_in_a_type = not is_own and not member.names.isdisjoint(owner.unevaluated)
    if is_virtual or is_copy or is_in_a_type or (is_own and taken in ([], ["void"])):
        return " ".join(word for word in head if word != "__host__").removesuffix(";") + ";"
    return f"{name}(::fusejit_host_only<{member.start - owner.start}>);" if is_own else ""


def _seen(declaration: Declaration) -> list[str]:
    if not declaration.members:
        return declaration.whole()
    seen = list(declaration.marks)
    for member in declaration.members:
        replacement = _replacement(member, declaration)
        seen += _seen(member) if replacement is None else replacement.split()
    return seen


class _Writer:
    def __init__(self, unit: Unit, expressions: Sequence[str]) -> None:
        self._unit, self._tokens, self._expressions = unit, unit.tokens, list(expressions)
        roots, others = [], []
        for each in unit.declarations:
            if each.kind == "using" and not each.names:
                if self._opens_known_namespace(each):
                    roots.append(each)
            elif each.kind == "macro":
                if not ON_DEVICE.isdisjoint(each.marks) and each.tokens[each.stop - 1] != "}":
                    roots.append(each)
            elif each.is_instantiation or self._is_hosts_specialization(each):
                continue
            elif each.kind in ("type", "using") or is_for_device(each) or _is_constant(each):
                others.append(each)
        wanted = re.findall(r"\w+", " ".join(expressions))
        self._needed, self._words = unit.follow(wanted, roots, others, _seen)

    def _opens_known_namespace(self, using: Declaration) -> bool:
        path = using.whole()[2:-1]
        aliases = (each for each in self._unit.declarations if each.whole()[:1] == ["namespace"])
        known = _INSTALLED_NAMESPACES.union(self._unit.namespaces, *(a.names for a in aliases))
        return path[-1] in known or path[0] == "cuda"

    def _is_hosts_specialization(self, declaration: Declaration) -> bool:
        """As one of std::hash is, whose template NVRTC does not have."""
        functions = [each for each in declaration.members if each.kind == "function"]
        is_hosts = bool(functions) and not any(map(is_for_device, functions))
        return is_hosts and self._unit.specializes_anothers(declaration)

    def has_state(self) -> bool:
        """Whether there is a variable, or a function's address, that kernels may hand on."""
        for each in self._needed:
            is_variable = each.kind == "variable" and not ON_DEVICE.isdisjoint(each.marks)
            if is_variable and _FIXED.isdisjoint(each.marks):
                return True
            text = " ".join(each.whole())
            local_static = r"[;{}] static (?![^;={(]*\b(const|constexpr|__shared__)\b)[^;={(]*[;={]"
            if re.search(rf"\bvirtual\b|\( \* (\w+ )?\) \(|{local_static}", text):
                return True
        return any(expression.startswith("&") for expression in self._expressions)

    def write(self) -> DeviceHalf:
        edits = Edits(self._tokens)
        for each in self._unit.declarations:
            if each in self._needed:
                self._keep(each, edits)
            else:
                edits.erase(each.start, each.stop)
        return DeviceHalf(edits.result(), self._words, self._expressions)

    def _keep(self, declaration: Declaration, edits: Edits) -> None:
        if "__managed__" in declaration.marks:
            raise self._tokens.refusal(declaration.start, "has a __managed__ variable")
        if "__host__" in declaration.marks and "__device__" not in declaration.marks:
            at = declaration.start + declaration.head().index("__host__")
            edits.erase(at, at + 1)  # It is constexpr, or defaulted.
        for member in declaration.members:
            if (replacement := _replacement(member, declaration)) is None:
                self._keep(member, edits)
            else:
                edits.erase(member.start, member.stop)
                edits.insert_before(member.start, replacement)
        if declaration.kind == "function":
            for at in launches_in(self._tokens, declaration.start, declaration.stop):
                raise self._tokens.refusal(at, "launches a kernel from device code")
            self._name_constants_by_class(declaration, edits)

    def _name_constants_by_class(self, function: Declaration, edits: Edits) -> None:
        """To nvcc, but not to NVRTC, `reference.member` is a constant if the member is one."""
        tokens, is_constant = self._tokens, False
        for at in range(function.body or function.stop, function.stop):
            is_constant = tokens[at] == "constexpr" or (is_constant and tokens[at] not in ";{")
            is_object = is_word(tokens[at - 1]) and tokens[at - 2] not in (".", "->", "::")
            if is_constant and is_object and tokens[at] == "." and tokens[at + 1] in self._statics:
                edits.erase(at - 1, at + 1)
                edits.insert_before(at - 1, f"::std::decay_t<decltype({tokens[at - 1]})>::")

    @functools.cached_property
    def _statics(self) -> set[str]:
        """The names that only static data members have."""
        members = [member for each in self._needed for member in each.members]
        static = [m for m in members if m.kind == "variable" and "static" in m.marks]
        others = set(members).difference(static)
        return {n for m in static for n in m.names} - {n for m in others for n in m.names}
