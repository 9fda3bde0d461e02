"""Our two routes: with the sources split between NVRTC and the host's compiler, and with nvcc."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from fusejit.cpp_extension import _kernels, _torch
from fusejit.cpp_extension._blame import torch_defines
from fusejit.cpp_extension._halves import Halves, make_halves
from fusejit.cpp_extension._host import Host
from fusejit.cpp_extension._image import DeviceBinary, Image
from fusejit.cpp_extension._installed import Record
from fusejit.cpp_extension._plan import Plan, search_path
from fusejit.cpp_extension._probes import Probes
from fusejit.cpp_extension._request import RefusalError, check_encoding
from fusejit.cpp_extension._split import device_spelling
from fusejit.cpp_extension._survey import Survey, installed_includes
from fusejit.cpp_extension._tools import (
    Toolkit,
    find_cxx,
    find_nvcc,
    standard_folders,
    toolkit_of_nvcc,
    toolkit_of_nvrtc,
)

_OLDEST_FOR_NVRTC = 12080
"""The first CUDA runtime that is documented to take a driver's handle in place of a kernel."""


def build(plan: Plan, route: str) -> tuple[Image, str]:
    """Also gives what was read that the key does not cover, if anything."""
    try:
        with tempfile.TemporaryDirectory(prefix="fusejit-") as folder:
            jobs = os.environ.get("MAX_JOBS", "")
            count = int(jobs) if jobs.isdigit() and int(jobs) else len(os.sched_getaffinity(0)) + 2
            pool = ThreadPoolExecutor(count)
            try:
                return _Build(plan, route, Path(folder), pool).run()
            finally:
                pool.shutdown(cancel_futures=True)
    except OSError as error:
        raise RefusalError(f"cannot use a scratch folder: {error}", is_lasting=False) from None


def record_refused(plan: Plan) -> Record:
    """A change to one of these may let a route of ours build what none could."""
    survey = _survey_sources(plan, "torch")
    _follow_probes(survey, plan)
    return survey.record


def _survey_sources(plan: Plan, route: str) -> Survey:
    survey = Survey(plan.search_path(route))
    survey.follow(_includes_of(file.text for file in plan.snapshot.files.values()))
    return survey


def _follow_probes(survey: Survey, plan: Plan) -> Probes:
    flags = [*plan.cflags.macros, *plan.cuda_flags.host.macros]
    defines = "".join(f"#define {flag[2:].replace('=', ' ', 1)}\n" for flag in flags)
    own = {name: file.text.encode("latin-1") for name, file in plan.snapshot.files.items()}
    return survey.follow_probes({**own, "the flags": os.fsencode(defines)})


def _check_system_folders(plan: Plan, toolkit: Toolkit) -> None:
    """torch searches the toolkit first, but a snapshot is made without one."""
    paths = [file.source.path for file in plan.snapshot.files.values() if file.source.path]
    for folder in {each for folders in plan.folders_for.values() for each in folders.late}:
        for name in (path.relative_to(folder) for path in paths if path.is_relative_to(folder)):
            if any((each / name).is_file() for each in toolkit.include_dirs):
                raise RefusalError(f"both the toolkit and the system folder {folder} have {name}")


def _check_read_once(plan: Plan, installed: Iterable[str]) -> None:
    """To `#pragma once`, a header and the snapshot's copy of it are two files."""
    once = {
        os.path.realpath(file.source.path)
        for file in plan.snapshot.files.values()
        if file.source.path and re.search(r"[Pp]ragma[\s(\"]+once", file.text)
    }
    if once and (twice := once.intersection(map(os.path.realpath, installed))):
        raise RefusalError(f"both the sources and an installed header include {min(twice)}")


def _includes_of(texts: Iterable[str]) -> list[str]:
    return [name for text in texts for name in installed_includes(text.encode("latin-1"))]


def _check_sources(plan: Plan, words: set[str]) -> None:
    """Refuses what would build against our headers, and then not do what it does with torch's."""
    files = plan.snapshot.files.values()
    options = [*plan.cflags.options, *plan.cuda_flags.host.options]
    # Our tensors call Python, which other threads may not.
    if "-fopenmp" in options and "omp" in words:
        raise RefusalError("the extension runs threads, through OpenMP")
    threads = (
        r"std *:: *(j?thread|async|execution)\b|pthread_create|cuda(LaunchHostFunc|StreamAddCall)"
    )
    for file in files:
        if {"thread", "future"} & set(file.system_includes) or re.search(threads, file.text):
            raise RefusalError(f"{file.source.name} runs code on other threads")
        for name in file.tested:
            if torch_defines(name):
                raise RefusalError(f"{file.source.name} tests torch's macro {name}")


def _respelled(macro: str) -> str:
    return re.sub(r"\w+", lambda word: device_spelling(word[0]), macro)


class _Build:
    def __init__(self, plan: Plan, route: str, folder: Path, pool: ThreadPoolExecutor) -> None:
        self._plan, self._route, self._folder, self._pool = plan, route, folder, pool
        self._snapshot = plan.snapshot
        texts = [file.text for file in plan.snapshot.files.values()]
        # An include alone is no use of a library.
        words = set(re.findall(r"\w+", re.sub(r"#\s*include\s*<.*>", "", "\n".join(texts))))
        _check_sources(plan, words)
        self._toolkit = self._find_toolkit() if plan.request.with_cuda else None
        if self._toolkit:
            _check_system_folders(plan, self._toolkit)
        self._survey = Survey(search_path(self._toolkit, plan.folders))
        self._texts_for_nvrtc: set[str] = set()
        self._other_texts: set[str] = set()
        self._host = Host(plan, folder, self._toolkit, words)

    def _find_toolkit(self) -> Toolkit:
        if self._route == "nvcc":
            return toolkit_of_nvcc(find_nvcc())
        toolkit = toolkit_of_nvrtc()
        if (
            self._plan.targets
            and min(toolkit.version, _torch.torch_cuda_version()) < _OLDEST_FOR_NVRTC
        ):
            raise RefusalError("CUDA is older than 12.8")
        return toolkit

    def _write(self, subfolder: str, texts: dict[str, str]) -> Path:
        folder = self._folder / subfolder
        folder.mkdir()
        for name, text in texts.items():
            (folder / name).write_bytes(text.encode("latin-1"))
        return folder

    def run(self) -> tuple[Image, str]:
        try:
            return self._compile_and_link()
        except RefusalError as refusal:
            if refusal.log:
                self._look_for_cause(refusal.log)
            raise

    def _look_for_cause(self, log: str) -> None:
        """Raises for the faults in installed headers that a compiler's log would not explain."""
        survey = _survey_sources(self._plan, self._route)
        for path, file in survey.files.items():
            if path in log:
                check_encoding(path, file.text)
        _check_read_once(self._plan, survey.files)

    def _compile_and_link(self) -> tuple[Image, str]:
        files, is_split = self._snapshot.files, self._route == "nvrtc"
        self._nvrtc_flags = self._flags_for_nvrtc() if is_split else []
        runtime = self._pool.submit(self._host.runtime)
        plain = self._write("plain", {name: file.text for name, file in files.items()})
        objects: list[Future[Path]] = []
        binaries: list[Future[list[DeviceBinary]]] = []
        for index, unit in enumerate(self._snapshot.units):
            if not (is_split and files[unit].source.is_cuda):
                self._other_texts.update(f.text for f in self._snapshot.files_of(unit).values())
            if not files[unit].source.is_cuda:
                objects.append(self._pool.submit(self._compile_cpp, plain, unit))
            elif is_split:
                objects.append(self._start_halves(index, binaries))
            else:
                objects.append(self._pool.submit(self._compile_with_nvcc, plain, unit))

        standard = self._pool.submit(standard_folders, find_cxx())
        library = self._host.link([each.result() for each in (*objects, runtime)], is_split)
        found = [binary for each in binaries for binary in each.result()]
        found.sort(key=lambda binary: self._plan.targets.index(binary.target))
        untracked = [*sorted(self._host.untracked), *self._survey_headers(standard.result())]
        if not self._survey.still_holds():
            untracked.append("a header that changed during the build")
        return Image(self._route, self._survey.record, library, found), ", ".join(untracked)

    def _survey_headers(self, standard: list[str]) -> list[str]:
        """Gives what cannot be recorded."""
        survey = self._survey
        survey.follow(_includes_of(self._texts_for_nvrtc))
        if survey.opaque:
            raise RefusalError(f"{survey.opaque[0]} reads a file without spelling out its name")
        if self._texts_for_nvrtc and self._plan.folders:
            _follow_probes(survey, self._plan)
            self._check_toolkit_suffices()
        survey.follow([*self._host.own_includes, *_includes_of(self._other_texts)])
        survey.add(self._host.read, standard)
        for path in self._host.read & survey.files.keys():
            check_encoding(path, survey.files[path].text)
        _check_read_once(self._plan, self._host.read)
        probes = _follow_probes(survey, self._plan)
        if askers := (probes.indirect | probes.unknown) & self._snapshot.files.keys():
            raise RefusalError(f"{min(askers)} reads a file without spelling out its name")
        return [f"the header that {path} asks for" for path in sorted(probes.unknown)]

    def _check_toolkit_suffices(self) -> None:
        """NVRTC searches no other folder, so none may have a header of its own for the kernels."""
        assert self._toolkit is not None
        files, toolkit = self._survey.files, self._toolkit.include_dirs
        given = {f"{each}/" for folders in self._plan.folders_for[True] for each in folders}
        for path, file in files.items():
            if path.removesuffix(file.name) in given:
                seen = (files.get(f"{folder}/{file.name}") for folder in toolkit)
                if next(filter(None, seen), None) != file:
                    raise RefusalError(f"the kernels may include {path}, where NVRTC does not look")

    def _compile_cpp(self, folder: Path, unit: str) -> Path:
        files = self._snapshot.files_of(unit).values()
        needs_torch = any(name.startswith("fusejit/") for f in files for name in f.system_includes)
        try:
            return self._host.compile(folder, unit, self._plan.cflags, needs_torch)
        except RefusalError as refusal:
            refusal.is_about_plain_cpp = True
            raise

    def _cuda_macros(self) -> list[str]:
        return [*_torch.CUDA_MACROS, *self._plan.cuda_flags.host.macros]

    def _compile_with_nvcc(self, folder: Path, unit: str) -> Path:
        flags, host = self._plan.cuda_flags, self._host
        command = [find_nvcc(), *host.own_macros, *host.module_macros, *self._cuda_macros()]
        command += [*host.folders(unit), "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC"]
        if not flags.values("-arch", "--gpu-architecture", "-gencode", "--generate-code"):
            command += [f"-gencode=arch=compute_{t.arch},code={t}" for t in self._plan.targets]
        if not flags.values("-std", "--std"):
            command.append(_torch.standard_flag())
        if os.environ.get("CC") and not flags.values("-ccbin", "--compiler-bindir"):
            command += ["-ccbin", os.environ["CC"]]
        return host.make_object([*command, *flags.for_nvcc()], folder, unit)

    def _flags_for_nvrtc(self) -> list[str]:
        """Called before any compiler starts, since it may refuse."""
        flags = self._plan.cuda_flags.for_nvrtc()
        if not any(flag.startswith("--std=") for flag in flags):
            flags.append(_torch.standard_flag())
        macros: dict[str, str] = {}
        for macro in [*self._host.own_macros, *self._host.module_macros, *self._cuda_macros()]:
            macros[macro[2:].partition("=")[0]] = _respelled(macro)
        return [*flags, *(macro for macro in macros.values() if macro.startswith("-D"))]

    def _start_halves(self, index: int, binaries: list[Future[list[DeviceBinary]]]) -> Future[Path]:
        assert self._toolkit is not None
        flags = replace(self._plan.cuda_flags.host, macros=self._cuda_macros())
        split = functools.partial(make_halves, index, self._snapshot, flags.macros, self._toolkit)
        halves = split(())
        self._other_texts.update(halves.host.values())
        folder, unit = self._write(f"host{index}", halves.host), self._snapshot.units[index]
        host_object = self._pool.submit(self._host.compile, folder, unit, flags, True)
        for arch in dict.fromkeys(target.arch for target in self._plan.targets):
            binaries.append(
                self._pool.submit(self._compile_device, halves, split, arch, host_object)
            )
        return host_object

    def _compile_device(
        self,
        halves: Halves,
        split: Callable[[Iterable[str]], Halves],
        arch: str,
        host: Future[Path],
    ) -> list[DeviceBinary]:
        """Only the host's compiler knows which instances of a template are launched. Where their
        names say so, NVRTC need not wait for it."""
        compiled, device = None, halves.device
        if halves.certain_kernels:
            with contextlib.suppress(RefusalError):  # One is overloaded, or in a dead branch.
                compiled = _kernels.compile_kernels(
                    device, self._nvrtc_flags, arch, halves.certain_kernels
                )
        kernels = _kernels.needed_kernels(host.result())
        if not kernels:
            return []
        if compiled is None or not _kernels.covers(compiled, kernels):
            expressions = [kernel.expression for kernel in kernels]
            device = split(re.findall(r"\w+", " ".join(expressions))).device
            compiled = _kernels.compile_kernels(device, self._nvrtc_flags, arch, expressions)
        self._texts_for_nvrtc.update(device.values())
        targets = [target for target in self._plan.targets if target.arch == arch]
        return [_kernels.binary_of(compiled, kernels, target) for target in targets]
