"""Expands a CUDA source's own includes, conditions and macros, once for each half.

Installed headers stay as includes. In each one's place the preprocessor reads a small file with
those of its macros that the source asks about, so every condition goes as it does under nvcc.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping

from fusejit.cpp_extension import _cub, _torch
from fusejit.cpp_extension._host import Host
from fusejit.cpp_extension._jobs import results
from fusejit.cpp_extension._library import (
    Library,
    Passage,
    as_directives,
    in_force,
    passages,
    shaping_macros,
)
from fusejit.cpp_extension._probes import lines_of
from fusejit.cpp_extension._snapshot import File, is_torchs
from fusejit.cpp_extension._split.includes import INCLUDE, is_optional
from fusejit.cpp_extension._targets import Target

_WORD = re.compile(r"[A-Za-z_]\w*")
_KEYWORDS = re.compile(
    r"__(host|device|global|shared|constant|forceinline|noinline|launch_bounds|align)__|assert"
)
"""Macros of the toolkit's that the splitter, or NVRTC, must see as they are."""
_MARKS_A_FUNCTION = re.compile(r"C10_(HOST|DEVICE|HOST_DEVICE|LAUNCH_BOUNDS_\d)")
_OF_TORCH = re.compile(r"(C10|AT|CUDA_KERNEL|TORCH_(API|CUDA_\w+_API|VERSION))(_\w+)?|WARP_\w+")
_HAS_NO_EFFECT = re.compile(
    r"^#pragma +(nv_exec_check_disable|hd_warning_disable|GCC (visibility|system_header)).*", re.M
)
_DEFINITION = re.compile(r"^#define (\w+)(.*)$", re.MULTILINE)
_HEADER_ONLY = re.compile(
    r"torch/headeronly/(macros/|util/(?!HeaderOnlyArrayRef|Metaprog|Type[LT]|Exception|shim)"
    r"|core/(ScalarType|DeviceType|TensorAccessor|AccumulateType))"
    r"|c10/(macros/|util/complex|util/MathConst)"
    r"|c10/core/(ScalarType|DeviceType)\.h|ATen/(AccumulateType|OpMathType|core/TensorAccessor)\.h"
    r"|ATen/cuda/(detail/)?Philox|.*\.cuh$"
)


def nvcc_macros(host: Host, target: Target | None) -> list[str]:
    """Those that nvcc defines for the host half, or for a device half."""
    assert host.toolkit is not None
    plan, version = host.plan, host.toolkit.version
    archs = sorted({10 * each.virtual.number for each in plan.targets})
    names = ["__CUDACC__", "__NVCC__", "__CUDACC_RELAXED_CONSTEXPR__", "__CUDACC_VER_BUILD__=0"]
    names += ["__NVCC_DIAG_PRAGMA_SUPPORT__", f"__CUDA_ARCH_LIST__={','.join(map(str, archs))}"]
    for prefix in "__CUDACC_VER", "__CUDA_API_VER":
        names += [f"{prefix}_MAJOR__={version // 1000}", f"{prefix}_MINOR__={version % 1000 // 10}"]
    if target is not None:
        number = target.virtual.number
        names += [f"__CUDA_ARCH__={10 * number}", "CUDA_DOUBLE_MATH_FUNCTIONS"]
        if target.virtual.arch.endswith("a"):
            names += [f"__CUDA_ARCH_FEAT_SM{number}_ALL", f"__CUDA_ARCH_SPECIFIC__={10 * number}"]
            names += [f"__CUDA_ARCH_FAMILY_SPECIFIC__={10 * number}"]
    return [f"-D{name}" for name in (*names, *_cub.PLAIN_NAMESPACES)]


class Preprocessor:
    """For the host half, or with a target for a device half."""

    def __init__(self, host: Host, target: Target | None) -> None:
        self._host, self._is_device = host, target is not None
        flags = host.plan.cuda_flags
        self._given = [*_torch.CUDA_MACROS, *flags.host.macros]
        macros = nvcc_macros(host, target)
        self._library = Library(host, True, macros)
        self._command = [*host.cxx, _torch.standard_flag(), *flags.host.options, *macros]
        self._command += [*host.module_macros[:2], *flags.implied_macros(), *self._given]

    def expand(self, unit: str, kernels: Collection[str] = ()) -> str:
        """`kernels` are those that a device half must have."""
        snapshot = self._host.plan.snapshot
        files = snapshot.files_of(unit)
        headers = sorted({"cuda_runtime.h", *snapshot.includes_of(unit)})
        present = [name for name in headers if self._library.path_of(name)]
        definitions = self._definitions_by_header(files.values(), present)
        texts = {name: file.text for name, file in files.items()}
        for name in headers:
            if name in present or is_optional(name, snapshot.words_of(unit)):
                mark = f"#pragma fusejit_include <{name}>\n"
                texts[f"installed/{name}"] = mark + definitions.get(name, "")
        folder = self._host.write(texts)
        command = [*self._command, "-E", "-dD", "-w", "-nostdinc", "-Iinstalled", "-x", "c++"]
        command += ["-include", "installed/cuda_runtime.h", unit, "-o", "out.ii"]
        self._host.run(command, folder)
        text = _own_text((folder / "out.ii").read_bytes().decode("latin-1"))
        if self._is_device:
            # As flags, they would reach the headers that stand in for the library's.
            given = [m for m in in_force(self._given) if m not in shaping_macros(self._given)]
            text = os.fsencode(as_directives(given)).decode("latin-1") + text
        text = _without_needless_macros(text)
        return _HAS_NO_EFFECT.sub("", self._with_inlined_headers(text, kernels))

    def _definitions_by_header(self, files: Collection[File], headers: list[str]) -> dict[str, str]:
        tested, valued, if_literal = self._asked_about(files)
        if not (tested or valued or if_literal):
            return {}
        jobs = self._host.jobs
        tables = results([jobs.start(self._library.macros_of, name) for name in headers])
        chosen = {}
        for header, table in zip(headers, tables, strict=True):
            literal = {name for name in if_literal if re.fullmatch(r" \d\w*", table.get(name, ""))}
            whole = _reach(valued | literal, table)
            macros = {name: f" {name}" for name in sorted(tested & table.keys())}
            macros |= {name: table[name] for name in sorted(whole & table.keys())}
            guarded = (
                f"#ifndef {name}\n#define {name}{rest}\n#endif\n" for name, rest in macros.items()
            )
            unread = f"#error {header} cannot be read alone, so its macros are not known\n"
            chosen[header] = "".join(guarded) if table else unread
        return chosen

    def _asked_about(self, files: Collection[File]) -> tuple[set[str], set[str], set[str]]:
        """The names that conditions test, those whose values count, and those whose values count
        if they are plain numbers, since a macro may quote or paste them."""
        whole = "\n".join(file.text for file in files)
        lines = lines_of(whole.encode("latin-1"))
        own: dict[str, str] = {}
        flags = (macro[2:].partition("=")[::2] for macro in self._given)
        for name, body in [*flags, *((line.macro, line.body) for line in lines if line.macro)]:
            own[name] = f"{own.get(name, '')} {body}"
        conditions = " ".join(line.body for line in lines if not line.macro)
        compared = re.sub(r"defined[ (]*\w+|__has_include *\(.*?\)", "", conditions)
        valued = _reach(_WORD.findall(compared), own)
        tested = valued | {name for file in files for name in file.tested}
        are_torchs = self._host.headers.are_torchs
        expanded = _OF_TORCH if self._is_device and are_torchs else _MARKS_A_FUNCTION
        valued |= set(filter(expanded.fullmatch, set(_WORD.findall(whole))))
        pastes = any("#" in line.body for line in lines if line.macro)
        arguments = set(re.findall(r"[(,]\s*([A-Z]\w*_\w+)\s*(?=[,)])", whole) if pastes else ())
        known = {"__CUDA_ARCH__", "__CUDACC__", "__cplusplus", "TORCH_EXTENSION_NAME", "defined"}
        return tested - known, valued - known, arguments - own.keys() - known

    def _with_inlined_headers(self, text: str, kernels: Collection[str]) -> str:
        """Device code in installed headers is split with the source's."""
        seen: set[str] = set()
        rule, is_inlined = (
            ("device code", _is_for_kernels) if self._is_device else ("CUDA", _is_cuda_header)
        )

        def unseen(found: list[Passage]) -> str:
            new = [text for path, text in found if path not in seen]
            seen.update(path for path, _ in found)
            return "".join(new)

        def inline(include: re.Match[str]) -> str:
            name = include[1]
            if self._is_device and name == "thrust/complex.h":
                return unseen(self._library.text_of(name, rule, is_inlined))
            if not (self._host.headers.are_torchs and is_torchs(name)):
                return include[0]
            if self._is_device:
                return f"{include[0]}\n{unseen(self._library.text_of(name, rule, is_inlined))}"
            if _is_cuda_name(name):
                return unseen(self._library.text_of(name, rule, is_inlined))
            return include[0]

        text = INCLUDE.sub(inline, text)
        if any(kernel.startswith("cub::") for kernel in kernels):
            for name in _cub.device_wide_headers(
                self._host.plan.snapshot.words, self._library.path_of
            ):
                text += unseen(self._library.text_of(name, "kernels", _cub.is_device_wide))
        return text


def _name_in_torch(path: str) -> str | None:
    include = f"{_torch.torch_folder()}/include/"
    return path.removeprefix(include) if path.startswith(include) else None


def _is_cuda_header(path: str, text: str) -> bool:
    return _is_cuda_name(_name_in_torch(path) or "")


def _is_cuda_name(name: str) -> bool:
    return name.endswith(".cuh") or name.startswith("torch/headeronly/cuda/")


def _is_for_kernels(path: str, text: str) -> bool:
    if (name := _name_in_torch(path)) is None:
        return re.search(r"/thrust/(detail/)?complex[./]", path) is not None
    return _HEADER_ONLY.match(name) is not None or "__device__" in text


def _reach(names: Iterable[str], macros: Mapping[str, str]) -> set[str]:
    """These names, and all that the macros among them may become."""
    found = pending = set(names)
    while pending:
        brought = _WORD.findall(" ".join(macros.get(name, "") for name in pending))
        pending = {name for name in set(brought) - found if not _KEYWORDS.fullmatch(name)}
        found = found | pending
    return found


def _own_text(preprocessed: str) -> str:
    parts = []
    for name, line, _, text in passages(preprocessed):
        name = name.removeprefix("./")
        if name.startswith("installed/"):
            parts += [f"#include {each}\n" for each in re.findall(r"fusejit_include (<.*>)", text)]
        elif not name.startswith("<") and text.strip():
            parts.append(f'#line {line} "{name}"\n{text}')
    return "".join(parts)


def _without_needless_macros(text: str) -> str:
    """Each has been expanded. It still counts if a header that follows may test it, or if its name
    is left in a pragma or is passed to an installed macro. One that names itself would be expanded
    twice."""
    bodies: dict[str, str] = {}
    for name, body in _DEFINITION.findall(text):
        bodies[name] = f"{bodies.get(name, '')} {body}"
    if not bodies:
        return text
    left = _reach(bodies.keys() & _WORD.findall(re.sub(r"(?m)^#(?!pragma).*", "", text)), bodies)
    last_include = text.rfind("\n#include <")

    def choose(found: re.Match[str]) -> str:
        is_needed = found.start() < last_include or found[1] in left
        return found[0] if is_needed and found[1] not in _WORD.findall(found[2]) else ""

    return _DEFINITION.sub(choose, text)
