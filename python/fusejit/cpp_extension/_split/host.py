"""The host half: each kernel becomes a stub that launches it, and other device code goes."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from fusejit.cpp_extension._split.declarations import Declaration
from fusejit.cpp_extension._split.launches import qualified_name, rewrite_launches, write_stub
from fusejit.cpp_extension._split.tokens import Edits
from fusejit.cpp_extension._split.unit import ON_DEVICE, Unit, is_device_only, is_kernel

_TAKES_A_VARIABLE = re.compile(r"cuda\w*Symbol\w*")
_THRUSTS_VALUES = {"complex", "tuple", "pair"}


class HostHalf(NamedTuple):
    text: str
    words: set[str]
    certain_kernels: list[str]
    """The kernels that are launched, if their names alone say which they are. Else none."""
    overloaded: set[str]
    """The names that are not enough to take a kernel's address."""
    variables: list[str]
    """Those on the device whose addresses the host code may ask for."""


def host_half(text: str, has_own_instances: bool) -> HostHalf:
    """`has_own_instances` says that no other unit shares its instances of templated kernels."""
    return _Writer(Unit(text), has_own_instances).write()


def _loses_body(declaration: Declaration) -> bool:
    is_defined = declaration.kind == "function" and declaration.body is not None
    return is_defined and is_device_only(declaration)


def _seen(declaration: Declaration) -> list[str]:
    if _loses_body(declaration) or is_kernel(declaration):
        return declaration.head()
    if not declaration.members:
        return declaration.whole()
    return [*declaration.marks, *(text for each in declaration.members for text in _seen(each))]


def _is_only_for_this_unit(declaration: Declaration) -> bool:
    """Whether it leaves nothing in the object file, and runs nothing, unless it is mentioned."""
    marks = declaration.marks
    if declaration.is_instantiation or not marks.isdisjoint({"constructor", "destructor", "used"}):
        return False
    if declaration.template or "constexpr" in marks:
        return True
    if declaration.kind == "function":
        is_local = not marks.isdisjoint({"inline", "__inline__", "__forceinline__", "static"})
        return is_local and declaration.body is not None  # `static A a(b);` is no function.
    return declaration.kind in ("type", "using") and not _has_inline_variable(declaration)


def _has_inline_variable(declaration: Declaration) -> bool:
    is_one = "inline" in declaration.marks and declaration.body is None
    return is_one or any(map(_has_inline_variable, declaration.members))


class _Writer:
    def __init__(self, unit: Unit, has_own_instances: bool) -> None:
        self._has_own_instances = has_own_instances
        self._unit, self._tokens = unit, unit.tokens
        self._edits = Edits(unit.tokens)
        self._launched: list[str] = []

    def write(self) -> HostHalf:
        roots, others = [], []
        for each in self._unit.declarations:
            if is_device_only(each):
                if self._may_be_named(each):
                    others.append(each)
            elif each.names and _is_only_for_this_unit(each):
                others.append(each)
            else:
                roots.append(each)
        needed, words = self._unit.follow((), roots, others, _seen)

        variables = []
        for each in self._unit.declarations:
            if each not in needed:
                self._edits.erase(each.start, each.stop)
                continue
            self._keep(each)
            is_shared = "__global__" in each.marks and "static" not in each.marks
            if each.template and is_shared and self._has_own_instances:
                self._edits.insert_after(each.template.stop, "static")
            if each.kind == "variable" and is_device_only(each):
                if each.marks.isdisjoint({"static", "extern", "template"}):
                    self._edits.insert_before(each.start, "static")  # Each unit has its own.
                if any(map(_TAKES_A_VARIABLE.fullmatch, words)):
                    variables += self._enrol(each, words)
        kernels = [each for each in self._unit.declarations if each in needed and is_kernel(each)]
        text = self._edits.result()
        return HostHalf(text, words, self._certain(kernels), self._overloaded(), variables)

    def _may_be_named(self, declaration: Declaration) -> bool:
        """A device function's name can be a kernel's template argument."""
        if declaration.is_instantiation or "operator" in declaration.names:
            return False
        if declaration.kind != "function":
            return "__shared__" not in declaration.marks
        name = declaration.name_range()
        return "::" not in self._tokens.between(name.start, name.stop)

    def _keep(self, declaration: Declaration) -> None:
        tokens, marks = self._tokens, declaration.marks
        if "__managed__" in marks:
            raise tokens.refusal(declaration.start, "has a __managed__ variable")
        if "__global__" in marks and declaration.kind not in ("function", "type"):
            raise tokens.refusal(declaration.start, "has a kernel that cannot be read")
        if declaration.members:
            for member in declaration.members:
                if is_kernel(member):
                    raise tokens.refusal(member.start, "has a kernel inside a class")
                self._keep(member)
        elif declaration.body is not None and _loses_body(declaration):
            self._edits.erase(declaration.body, declaration.stop)
            self._edits.insert_before(declaration.body, ";")
        elif is_kernel(declaration):
            write_stub(declaration, "::" + qualified_name(declaration), self._edits)
        else:
            self._check_host_code(declaration)
            self._launched += rewrite_launches(
                tokens, declaration.start, declaration.stop, self._edits
            )

    def _check_host_code(self, declaration: Declaration) -> None:
        body = declaration.start if declaration.body is None else declaration.body
        is_host_function = declaration.kind == "function" and ON_DEVICE.isdisjoint(
            declaration.marks
        )
        for at, text in enumerate(self._tokens.between(body, declaration.stop), body):
            if text == "__device__" and is_host_function:
                raise self._tokens.refusal(at, "has device code inside a host function")
            if text == "thrust" and self._tokens[at + 2] not in _THRUSTS_VALUES:
                raise self._tokens.refusal(at, "uses Thrust")

    def _enrol(self, variable: Declaration, words: set[str]) -> list[str]:
        if variable.template is not None:
            raise self._tokens.refusal(variable.start, "has a template of device variables")
        names = ["::".join([*variable.scope, name]) for name in sorted(variable.names & words)]
        for name in names:
            call = f'enrol_variable(std::addressof(::{name}), FUSEJIT_UNIT, "{name}")'
            flag = f"fusejit_has_{name.rpartition('::')[2]}"
            self._edits.insert_after(
                variable.stop - 1, f"static const bool {flag} = ::fusejit::kernels::{call};"
            )
        return names

    def _certain(self, kernels: list[Declaration]) -> list[str]:
        names = []
        for kernel in kernels:
            name = qualified_name(kernel).replace(" ", "")
            if kernel.template is None:
                names.append(name)
                continue
            launched = [each for each in self._launched if each.partition("<")[0] == name]
            literal = r"(\d+|true|false|float|double|int)"
            pattern = rf"[\w:]+<{literal}(,{literal})*>"
            if not launched or not all(re.fullmatch(pattern, each) for each in launched):
                return []
            names += launched
        return sorted(set(names))

    def _overloaded(self) -> set[str]:
        counts: Counter[str] = Counter()
        for each in self._unit.declarations:
            if each.kind == "function" and each.body is not None:
                counts.update(dict.fromkeys(each.names, 2 if "..." in each.marks else 1))
        return {name for name, count in counts.items() if count > 1}
