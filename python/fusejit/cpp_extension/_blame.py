"""Tells a user's own mistake, which torch's build would take a minute to repeat, from a gap in our
headers. Where it cannot tell, the mistake is taken to be ours."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from fusejit._errors import CompileError
from fusejit.cpp_extension._headers import own_words, python_headers
from fusejit.cpp_extension._plan import Plan
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._snapshot import is_torchs
from fusejit.cpp_extension._tools import ERROR_LINE, find_nvcc, toolkit_of_nvcc, toolkit_of_nvrtc
from fusejit.cpp_extension._torch import MACRO, torch_folder

_PLACE = re.compile(r"(?P<file>[^\s:(]+)(?:\((?P<edg>\d+)\)|:(?P<gcc>\d+)(?::\d+)?): ")
_MISSING_HEADER = re.compile(r"error: '?([^\s:']+)'?(?:: No such file| file not found)")
_PUNCTUATION = re.compile(
    r"error: (expected (an? )?[\"'][;,(){}\]]|expected (an? |primary-)?(expression|declaration)\b"
    r"|missing (closing|terminating)|unterminated|unrecognized token|stray )"
)
_UNDECLARED = re.compile(
    r"identifier \"(\w+)\" is undefined|'(\w+)' was not declared in this scope"
    r"|undeclared identifier '(\w+)'"
)
_OF_LIBRARIES = re.compile(r"fusejit|\b(at|torch|c10|caffe2|py|pybind11|std|thrust|cub|fmt) *::")


def _toolkit_headers() -> tuple[Path, ...]:
    try:
        return toolkit_of_nvrtc().include_dirs
    except RefusalError:
        return toolkit_of_nvcc(find_nvcc()).include_dirs


def _search(folders: Iterable[Path], word: str, pattern: str) -> bool:
    needle, exact = word.encode(), re.compile(pattern.encode())
    for top in folders:
        for folder, subfolders, names in os.walk(top):
            # A generated file for each operator, whose names are also in files that are read.
            subfolders[:] = [name for name in subfolders if name != "ops"]
            for name in names:
                with open(os.path.join(folder, name), "rb") as file:
                    text = file.read()
                if needle in text and exact.search(text):
                    return True
    return False


def _comes_with_torch(header: str) -> bool:
    return is_torchs(header) or (python_headers() / header).is_file()


def _could_come_with_torch(name: str, line: str, plan: Plan) -> bool:
    """Whether torch's headers, or those that they include, might declare this name."""
    opened = r"using\s+namespace\s+(::)?(at|torch|c10|py|std)"
    has_using = any(re.search(opened, file.text) for file in plan.snapshot.files.values())
    is_variable = re.fullmatch(r"[a-z]\w*(?<!_t)|[A-Z]", name) and not re.search(
        rf"\b{name}\s*([(<\w]|::|[*&]+\s*[)>,])|(^|<|const)\s*{name}\b\s*[*&>,]",
        line.replace(f"{name} <", ""),
    )
    if is_variable and not has_using:
        return False
    if (torch_folder() / f"include/ATen/ops/{name.rstrip('_')}.h").exists():
        return True
    system = [Path("/usr/include/c++"), *Path("/usr/include").glob("*/sys")]
    if _search([torch_folder() / "include", python_headers(), *system], name, rf"\b{name}\b"):
        return True
    exact = re.compile(rf"\b{name}\b".encode())
    tops = [Path("/usr/include"), *(_toolkit_headers() if plan.request.with_cuda else ())]
    texts = (path.read_bytes() for top in tops for path in top.glob("*.h*") if path.is_file())
    return any(name.encode() in text and exact.search(text) for text in texts)


def is_users(log: str, plan: Plan) -> bool:
    first = ERROR_LINE.search(log)
    place = _PLACE.match(first[0]) if first else None
    if first is None or place is None:
        return False
    if missing := _MISSING_HEADER.search(first[0]):
        return not _comes_with_torch(missing[1]) and not os.environ.get("CUDNN_HOME")
    number = int(place["edg"] or place["gcc"])
    line = plan.snapshot.quote(place["file"], number)
    if not set(filter(MACRO.fullmatch, re.findall(r"\w+", line))) <= own_words():
        return False
    if undeclared := _UNDECLARED.search(first[0]):
        name = next(filter(None, undeclared.groups()))
        return bool(line) and not _could_come_with_torch(name, line, plan)

    around = plan.snapshot.quote(place["file"], number, before=2)
    if _PUNCTUATION.search(first[0]):
        # A type or macro that we lack can look like bad syntax.
        foreign = re.findall(r"\b(?:at|torch|c10|py|pybind11|std)(?:\s*::\s*\w+)+", around)
        names = {word for each in foreign for word in re.findall(r"\w+", each)}
        names |= set(filter(MACRO.fullmatch, re.findall(r"\w+", around)))
        return bool(around) and names <= own_words()
    following = ERROR_LINE.search(log, first.end())
    report = log[: following.start() if following else len(log)]
    report = re.sub(r"^.*: In (function|lambda).*$", "", report, flags=re.MULTILINE)
    is_foreign = any(map(MACRO.fullmatch, re.findall(r"\w+", line)))
    is_unknown = re.search(
        r"not name a|not been declared|incomplete|declared void|not a (type|template)", first[0]
    )
    return bool(line) and not (is_foreign or is_unknown or _OF_LIBRARIES.search(report + line))


def is_users_symbol(refusal: RefusalError, plan: Plan) -> bool:
    undefined = re.fullmatch(r"undefined symbol: (?:\S+ )?([\w:]+)[(<].*", refusal.log)
    if undefined is None or plan.ldflags:
        return False
    return not re.match(r"(at|c10|torch|caffe2|fusejit|std)::", undefined[1])


def raise_if_users_mistake(refusal: RefusalError, plan: Plan, is_certain: bool = False) -> None:
    """`refusal` is from compiling or loading sources that were not split. It `is_certain` if they
    had all of torch's headers."""
    name = plan.request.name
    if is_users_symbol(refusal, plan):
        raise ImportError(f"{name}: {refusal.log} is declared, but defined nowhere", name=name)
    is_certain &= bool(refusal.log) and not _MISSING_HEADER.search(refusal.log)
    if is_certain or is_users(refusal.log, plan):
        raise CompileError(
            f"Error building extension '{name}':\n{_with_origins(refusal.log, plan)}"
        )


def _with_origins(log: str, plan: Plan) -> str:
    """With the user's paths in place of the snapshot's names, and the first bad line quoted."""
    first = ERROR_LINE.search(log)
    place = _PLACE.match(first[0]) if first else None
    if first and place:
        line = plan.snapshot.quote(place["file"], int(place["edg"] or place["gcc"])).strip()
        if line not in log:
            log = f"{log[: first.end()]}\n    {line}{log[first.end() :]}"

    def origin(found: re.Match[str]) -> str:
        file = plan.snapshot.files.get(found[0])
        return str(file.source.path) if file and file.source.path else found[0]

    return re.sub(r"(?:^|(?<=from ))[^\s:(]+(?=[(:])", origin, log, flags=re.MULTILINE).rstrip()
