"""Finding and running the compilers. Nothing here starts one until it has work for it."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusejit import _native
from fusejit._errors import NoCompilerError
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._torch import torch_cuda_version

ERROR_LINE = re.compile(r"^.*\b(error|fatal)\b *:.*$", re.MULTILINE)
_LINKERS_ERROR = re.compile(
    r"(multiple definition of `.*?'|cannot find -l.*|undefined reference to .*)"
)


@dataclass(frozen=True)
class Toolkit:
    include_dirs: tuple[Path, ...]
    version: int
    """Its headers' CUDART_VERSION."""

    def __post_init__(self) -> None:
        # The extension shares torch's CUDA runtime.
        if self.version // 1000 != torch_cuda_version() // 1000:
            raise RefusalError(
                f"the CUDA headers in {self.include_dirs[0]} are of version {self.version // 1000},"
                f" and torch was built for {torch_cuda_version() // 1000 or 'no CUDA'}"
            )


def find_cxx() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not command or shutil.which(command[0]) is None:
        raise RefusalError(
            f"there is no C++ compiler {' '.join(command)!r}; install one, or set CXX"
        )
    return [os.path.abspath(shutil.which(command[0]) or ""), *command[1:]]


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for place in places:
        if found := shutil.which(place):
            return os.path.abspath(found)
    raise RefusalError(f"there is no nvcc (tried {' and '.join(places)}); set CUDA_HOME")


def toolkit_of_nvcc(nvcc: str) -> Toolkit:
    for program in (Path(nvcc), Path(nvcc).resolve()):
        root = program.parent.parent
        for include in (root / "include", *root.glob("targets/*/include")):
            if (include / "cuda_runtime_api.h").is_file():
                text = (include / "cuda_runtime_api.h").read_bytes()
                if version := re.search(rb"#define CUDART_VERSION +(\d+)", text):
                    folders = filter(Path.is_dir, (include, include / "cccl"))
                    return Toolkit(tuple(folders), int(version[1]))
    raise RefusalError(f"there are no CUDA headers beside {nvcc}")


def toolkit_of_nvrtc() -> Toolkit:
    try:
        *_, headers, include_dirs = _native.describe_nvrtc()
    except NoCompilerError as error:
        raise RefusalError(str(error).splitlines()[0]) from None
    return Toolkit(tuple(include_dirs), headers)


def toolkit_of(route: str) -> Toolkit:
    return toolkit_of_nvcc(find_nvcc()) if route == "nvcc" else toolkit_of_nvrtc()


def identify(program: str) -> str:
    status = os.stat(program)
    return f"{os.path.realpath(program)} {status.st_size} {status.st_mtime_ns}"


def identify_tools(with_cuda: bool) -> str:
    """Changes when a compiler does, or comes or goes."""
    finders: list[Callable[[], str]] = [lambda: identify(find_cxx()[0])]
    if with_cuda:
        finders += [lambda: identify(find_nvcc()), lambda: str(_native.describe_nvrtc())]
    found = []
    for find in finders:
        try:
            found.append(find())
        except (RefusalError, NoCompilerError):
            found.append("none")
    return hashlib.sha256(os.fsencode("\n".join(found))).hexdigest()[:40]


def refusal_from(log: str, otherwise: str) -> RefusalError:
    first = _LINKERS_ERROR.search(log) or ERROR_LINE.search(log)
    is_about_source = first is not None and re.search(r"\(\d+\): |:\d+: ", first[0]) is not None
    is_lasting = is_about_source and "No space left" not in log
    return RefusalError(first[0].strip() if first else otherwise, log=log, is_lasting=is_lasting)


@functools.cache
def _answer(command: tuple[str, ...], identity: str) -> str:
    """What a compiler says about itself. `identity` tells it from one that replaces it."""
    try:
        done = subprocess.run(
            command,
            cwd="/",
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise RefusalError(f"cannot start {command[0]}: {error}", is_lasting=False) from None
    log = done.stdout.decode(errors="replace")
    if done.returncode != 0:
        raise refusal_from(log, f"{command[0]} ended with status {done.returncode}")
    return log


def standard_folders(command: Sequence[str]) -> list[str]:
    """Where the compiler looks for headers unasked."""
    inherited = ascii([os.environ.get(name) for name in ("CPATH", "CPLUS_INCLUDE_PATH")])
    text = _answer(
        (*command, "-E", "-v", "-x", "c++", os.devnull), identify(command[0]) + inherited
    )
    listed = text.partition("<...> search starts here:")[2].partition("End of search list")[0]
    return re.findall(r"^ (/.*)", listed, re.MULTILINE)


def describe_cxx(command: Sequence[str]) -> tuple[str, int, int]:
    """Its maker's name for it, and its version."""
    text = _answer((*command, "--version"), identify(command[0]))
    major, minor = (re.findall(r" (\d+)\.(\d+)\.\d+", text.partition("\n")[0]) or [(1, 0)])[-1]
    name = "Clang" if "clang" in text else "GCC" if "Free Software" in text else "C++"
    return name, int(major), int(minor)
