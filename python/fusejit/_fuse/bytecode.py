"""The names that a piece of code can read."""

from __future__ import annotations

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

COMPARES_IDENTITY, PASSES_SELF, HAS_HANDLER = "is", "self", "try"
"""Habits: `a is b` of two variables; any use of `self` but for an attribute; `try` or `with`."""

_ATTRIBUTE_READS = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"


class Reads(NamedTuple):
    globals: dict[str, None]
    imports: dict[str, None]
    attributes: set[str]
    strings: set[str]
    """Those that getattr could be given, and the attributes that it sets."""
    habits: set[str]


@lru_cache(1024)
def reads_of(code: CodeType) -> Reads:
    its = Reads({}, {}, set(), set(), set())
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for each, following in pairwise(instructions):
        name, value = each.opname, each.argval
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            its.globals[value] = None
        elif name in ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"):
            its.habits.add(HAS_HANDLER)
        elif name == "IMPORT_NAME":
            its.imports[value] = None
        elif name in _ATTRIBUTE_READS:
            its.attributes.add(value)
        elif name == "STORE_ATTR":
            its.attributes.add(value)
            its.strings.add(value)
        elif "LOAD_FAST" in name or name == "LOAD_DEREF":
            *others, last = value if isinstance(value, tuple) else [value]
            if "self" in others or (last == "self" and following.opname not in _ATTRIBUTE_READS):
                its.habits.add(PASSES_SELF)
        if following.opname == "IS_OP" and name != "LOAD_CONST":
            its.habits.add(COMPARES_IDENTITY)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for own_names, inner in zip(its, reads_of(constant), strict=True):
                own_names.update(inner)  # type: ignore[attr-defined]
        else:
            texts = constant if isinstance(constant, tuple) else [constant]
            its.strings.update(each for each in texts if isinstance(each, str))
    return its


def unpacked_count(frame: FrameType) -> int | None:
    """How many names the frame assigns the result of its present call to, as in `a, b = f()`."""
    return _unpackings(frame.f_code).get(frame.f_lasti)


@lru_cache(1024)
def _unpackings(code: CodeType) -> dict[int, int]:
    return {
        offset: following.argval
        for each, following in pairwise(dis.get_instructions(code))
        if following.opname == "UNPACK_SEQUENCE" and each.opname.startswith("CALL")
        for offset in range(each.offset, following.offset)
    }
