"""What kernels and their launches become in the host half."""

from __future__ import annotations

from fusejit.cpp_extension._split.declarations import Declaration, start_of_name
from fusejit.cpp_extension._split.tokens import Edits, Tokens, is_word

_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__", "struct"}
_TYPE_WORDS = {*"void bool char short int long signed unsigned float double auto".split()}


def launches_in(tokens: Tokens, start: int, stop: int) -> list[int]:
    """Where each `<<<` is."""
    angles = [at for at, text in enumerate(tokens.between(start, stop), start) if text == "<"]
    return [
        at
        for at in angles
        if tokens[at + 1] == tokens[at + 2] == "<" != tokens[at - 1] != "operator"
    ]


def rewrite_launches(tokens: Tokens, start: int, stop: int, edits: Edits) -> list[str]:
    """Turns `k<<<a, b>>>(x)` into `configure(a, b) ? void() : k(x)`, and gives each `k`."""
    callees = []
    for at in launches_in(tokens, start, stop):
        close = at + 3
        while tokens.between(close, close + 4) != [">", ">", ">", "("]:
            if tokens[close] in ("", ";", ")", "]", "}"):
                raise tokens.refusal(at, "has a <<< with no >>>(")
            close = tokens.after(close)
        callee = _start_of_callee(tokens, at)
        edits.erase(at, at + 3)
        edits.erase(close, close + 3)
        configuration = edits.cut(at + 3, close)
        edits.insert_before(callee, f"::fusejit::kernels::configure({configuration}) ? void() :")
        callees.append("".join(tokens.between(callee, at)))
    return callees


def _start_of_callee(tokens: Tokens, stop: int) -> int:
    at = stop
    while tokens[at - 1] in ("]", ")"):
        at = tokens.partner[at - 1]
        is_call = is_word(tokens[at - 1]) and tokens[at - 1] not in ("return", "else", "do")
        if tokens[at] == "(" and not is_call and tokens[at - 1] != ">":
            return at
    at = start_of_name(tokens, at)
    return _start_of_callee(tokens, at - 1) if tokens[at - 1] in (".", "->") else at


def qualified_name(kernel: Declaration) -> str:
    name = kernel.name_range()
    return "::".join([*kernel.scope, " ".join(kernel.tokens.between(name.start, name.stop))])


def write_stub(kernel: Declaration, name: str, edits: Edits) -> None:
    """Gives a kernel a body that launches it. Its own address says which kernel it is."""
    tokens = kernel.tokens
    assert kernel.parameters is not None
    assert kernel.body is not None
    inside = range(kernel.parameters + 1, tokens.partner[kernel.parameters])
    is_void = tokens.between(inside.start, inside.stop) == ["void"]
    arguments = "" if is_void else ", ".join(_name_parameters(tokens, inside, edits))
    if kernel.template is not None and not name.endswith(">"):
        name += f"<{', '.join(_name_parameters(tokens, kernel.template, edits))}>"
    address = f"static_cast<decltype(::fusejit::kernels::signature({arguments}))>({name})"
    edits.erase(kernel.body + 1, kernel.stop - 1)
    edits.insert_after(
        kernel.body, f"::fusejit::kernels::launch<FUSEJIT_UNIT, {address}>({arguments});"
    )


def _name_parameters(tokens: Tokens, inside: range, edits: Edits) -> list[str]:
    """Each parameter's name, with `...` after a pack's. One without a name is given one."""
    names = []
    for item in tokens.split_at_commas(inside.start, inside.stop):
        outer: list[int] = []
        at = item.start
        while at < item.stop and tokens[at] not in ("=", "["):
            if tokens[at] == "__attribute__":
                at = tokens.after(at + 1)
                continue
            if tokens[at] == "(" and tokens[at + 1] == "*":  # As in `float (*f)(float)`.
                outer += range(at, tokens.partner[at])
                break
            outer.append(at)
            at = tokens.after_angles(at) if tokens[at] == "<" else tokens.after(at)
        words = [tokens[index] for index in outer if tokens[index] not in _QUALIFIERS]
        is_named = len(words) > 1 and is_word(words[-1]) and words[-2] != "::"
        if is_named and words[-1] not in (*_TYPE_WORDS, "class", "typename"):
            name = words[-1]
        else:
            name = f"fusejit_{item.start}"
            edits.insert_before(at, name)
        names.append(name + ("..." if "..." in words else ""))
    return names
