"""Runs a script, unedited, with torch's ways to build an extension replaced by ours."""

from __future__ import annotations

import os
import runpy
import sys

from fusejit import cpp_extension

_USAGE = """usage: python -m fusejit.cpp_extension SCRIPT [ARGUMENT]...
       python -m fusejit.cpp_extension -m MODULE [ARGUMENT]..."""


def _replace_torchs_functions() -> None:
    from torch.utils import cpp_extension as theirs

    ours = {name: getattr(cpp_extension, name) for name in [*cpp_extension.__all__, "_jit_compile"]}
    for name, replacement in ours.items():
        cpp_extension._originals.setdefault(name, getattr(theirs, name))
        setattr(theirs, name, replacement)


def _main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\n{__doc__}")
        return 0
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[1:] if is_module else arguments
    if not sys.argv or sys.argv[0].startswith("-"):
        print(_USAGE, file=sys.stderr)
        return 2
    if not is_module and not os.path.exists(sys.argv[0]):
        print(f"fusejit: there is no script {sys.argv[0]}", file=sys.stderr)
        return 2

    _replace_torchs_functions()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
