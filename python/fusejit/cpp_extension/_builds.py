"""One attempt to build an extension: by one route, against one set of headers."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._headers import Headers, own_words
from fusejit.cpp_extension._host import Host
from fusejit.cpp_extension._image import Image
from fusejit.cpp_extension._installed import Record
from fusejit.cpp_extension._jobs import Jobs, results
from fusejit.cpp_extension._library import Library
from fusejit.cpp_extension._link import link
from fusejit.cpp_extension._plan import Plan, search_path
from fusejit.cpp_extension._probes import Probes
from fusejit.cpp_extension._request import RefusalError, check_encoding
from fusejit.cpp_extension._snapshot import File, is_torchs
from fusejit.cpp_extension._survey import Survey
from fusejit.cpp_extension._tools import Toolkit, find_nvcc, toolkit_of_nvcc, toolkit_of_nvrtc
from fusejit.cpp_extension._units import Built, SplitUnit, compile_cpp, compile_whole_cuda

_OLDEST_FOR_NVRTC = 12080
"""The first CUDA runtime that loads a cubin itself, and takes its kernels in place of nvcc's."""


class Attempt(NamedTuple):
    route: str
    headers: Headers
    may_split: bool = True
    """On the route through nvcc, whether the sources that NVRTC can compile go to that."""


def build(plan: Plan, attempt: Attempt) -> tuple[Image, str]:
    """Also gives what was read that the key does not cover, if anything."""
    try:
        with tempfile.TemporaryDirectory(prefix="fusejit-") as folder:
            jobs = Jobs(plan.request.verbose)
            try:
                return _Build(plan, attempt, Path(folder), jobs).run()
            finally:
                jobs.stop()
    except OSError as error:
        raise RefusalError(f"cannot use a scratch folder: {error}", is_lasting=False) from None


def record_refused(plan: Plan) -> Record:
    """A change to one of these may let a route of ours build what none could."""
    survey = Survey(plan.search_path("torch"))
    survey.follow(_includes_of(plan, plan.snapshot.units))
    _follow_probes(survey, plan)
    return survey.record


def _includes_of(plan: Plan, units: Iterable[str]) -> list[str]:
    """torch's headers go with its version."""
    names = {name for unit in units for name in plan.snapshot.includes_of(unit)}
    return sorted(name for name in names if not is_torchs(name))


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


def _check_own_headers_suffice(plan: Plan) -> None:
    """Refuses what would build against our headers, and then not do what it does with torch's."""
    options = [*plan.cflags.options, *plan.cuda_flags.host.options]
    if not plan.request.is_python_module or not plan.request.links_python:
        raise RefusalError("the extension is no module of this Python", about="headers")
    # Our tensors call Python, which other threads may not.
    if "-fopenmp" in options and "omp" in plan.snapshot.words:
        raise RefusalError("the extension runs threads, through OpenMP", about="headers")
    threads = (
        r"std *:: *(j?thread|async|execution)\b|pthread_create|cuda(LaunchHostFunc|StreamAddCall)"
    )
    for file in plan.snapshot.files.values():
        if {"thread", "future"} & set(file.system_includes) or re.search(threads, file.text):
            raise RefusalError(f"{file.source.name} runs code on other threads", about="headers")
    for unit in plan.snapshot.units:
        if name := _first_unknown(plan.snapshot.files[unit]):
            raise RefusalError(
                f"{plan.snapshot.files[unit].source.name} uses {name}", about="headers"
            )


def _first_unknown(file: File) -> str | None:
    """Of the names that a compiler would soon miss. Code after a condition may be dead."""
    for header in file.system_includes:
        if header == "Python.h" or header.startswith("torch/csrc/stable/"):
            return header
    code = re.sub(r"(?m)^[ \t]*#(?![ \t]*if)(.*\\\n)*.*", "", file.code)
    names = re.findall(r"(?m)^(?:STABLE_)?TORCH_LIBRARY\w*|\bpy::\w+", code.partition("#")[0])
    return next((name for name in names if name.removeprefix("py::") not in own_words()), None)


class _Build:
    def __init__(self, plan: Plan, attempt: Attempt, folder: Path, jobs: Jobs) -> None:
        self._plan, self._attempt, self._jobs = plan, attempt, jobs
        self._snapshot = plan.snapshot
        if not attempt.headers.are_torchs:
            _check_own_headers_suffice(plan)
        self._toolkit = self._find_toolkit() if plan.request.with_cuda else None
        if self._toolkit:
            _check_system_folders(plan, self._toolkit)
        if plan.targets and attempt.may_split:
            jobs.start_worker()
        self._survey = Survey(search_path(self._toolkit, plan.folders))
        self._host = Host(plan, attempt.headers, self._toolkit, folder, jobs)

    def _find_toolkit(self) -> Toolkit:
        if self._attempt.route == "nvcc":
            return toolkit_of_nvcc(find_nvcc())
        try:
            toolkit = toolkit_of_nvrtc()
            if self._plan.targets:
                _check_version(toolkit)
        except RefusalError as refusal:
            refusal.about = "split"
            raise
        return toolkit

    def run(self) -> tuple[Image, str]:
        survey = self._survey
        if not self._host.headers.are_torchs and self._attempt.route != "nvcc":
            self._fetch_precompiled()
        survey.follow([*self._host.own_includes, *_includes_of(self._plan, self._snapshot.units)])
        _follow_probes(survey, self._plan)
        self._host.installed = survey.digest()
        try:
            return self._compile_and_link()
        except RefusalError as refusal:
            if refusal.log:
                self._look_for_cause(refusal.log)
            raise
        finally:
            self._jobs.stop()
            if survey.still_holds():
                self._host.parts.store()

    def _fetch_precompiled(self) -> None:
        """Copying them from the cache takes as long as the survey, so the two overlap."""
        files = self._snapshot.files
        for is_cuda, unit in {files[u].source.is_cuda: u for u in self._snapshot.units}.items():
            flags = self._plan.cuda_flags.host if is_cuda else self._plan.cflags
            self._jobs.start(self._host.precompiled, unit, flags)

    def _look_for_cause(self, log: str) -> None:
        """Raises for the faults in installed headers that a compiler's log would not explain."""
        for path, file in self._survey.files.items():
            if path in log:
                check_encoding(path, file.text)
        _check_read_once(self._plan, self._survey.files)

    def _compile_and_link(self) -> tuple[Image, str]:
        host, jobs, files = self._host, self._jobs, self._snapshot.files
        # Plain C++ goes first, since it is the soonest to show that the headers do not suffice.
        units = sorted(self._snapshot.units, key=lambda unit: files[unit].source.is_cuda)
        started = {unit: jobs.start(self._compile, unit) for unit in units}
        shared = (
            [jobs.start(host.launcher)] if self._plan.targets and self._attempt.may_split else []
        )
        if not host.headers.are_torchs:
            shared.append(jobs.start(host.runtime))
        results(list(started.values()))
        built = [started[unit].result() for unit in self._snapshot.units]

        binaries = None
        if shared and self._plan.targets and self._attempt.may_split:
            binaries = [binary for each in built for binary in each.binaries or ()]
            binaries.sort(key=lambda binary: self._plan.targets.index(binary.target))
        linking = jobs.start(link, host, [each.code for each in built], results(shared), binaries)
        unrecorded = self._survey_headers()
        library, unkeyed = linking.result()
        untracked = [*sorted(unkeyed), *unrecorded]
        if not self._survey.still_holds():
            untracked.append("a header that changed during the build")
        is_module = self._plan.request.is_python_module
        return Image(self._attempt.route, self._survey.record, library, is_module), ", ".join(
            untracked
        )

    def _compile(self, unit: str) -> Built:
        if not self._snapshot.files[unit].source.is_cuda:
            self._check_conditions(unit)
            return compile_cpp(self._host, unit)
        if self._attempt.route != "nvcc":
            return self._split(unit)
        if self._attempt.may_split:
            try:
                return self._split(unit)
            except RefusalError as refusal:
                if not refusal.is_lasting:
                    raise
        self._check_conditions(unit)
        return compile_whole_cuda(self._host, unit)

    def _split(self, unit: str) -> Built:
        return SplitUnit(self._host, unit, self._check_nvrtc_reads_the_same).compile()

    def _check_conditions(self, unit: str) -> None:
        """Our headers lack most of torch's macros, so a condition might go the other way."""
        files = self._snapshot.files_of(unit).values()
        tested = {name for file in files for name in file.tested} - own_words()
        tested = {
            name for name in tested if not name.startswith(("TORCH_VERSION_", "TORCH_EXTENSION"))
        }
        tested = set(filter(_torch.MACRO.fullmatch, tested))
        if self._host.headers.are_torchs or not tested:
            return
        library = Library(self._host, self._snapshot.files[unit].source.is_cuda)
        for header in filter(is_torchs, self._snapshot.includes_of(unit)):
            for name in sorted(tested & library.macros_of(header).keys()):
                raise RefusalError(f"{unit} tests torch's macro {name}", about="headers")

    def _survey_headers(self) -> list[str]:
        """Gives what cannot be recorded."""
        survey, read = self._survey, self._host.read
        survey.add(read, self._host.standard_folders)
        for path in read & survey.files.keys():
            check_encoding(path, survey.files[path].text)
        _check_read_once(self._plan, read)
        probes = _follow_probes(survey, self._plan)
        if askers := (probes.indirect | probes.unknown) & self._snapshot.files.keys():
            raise RefusalError(f"{min(askers)} reads a file without spelling out its name")
        return [f"the header that {path} asks for" for path in sorted(probes.unknown)]

    def _check_nvrtc_reads_the_same(self, includes: Collection[str]) -> None:
        """NVRTC searches only its toolkit, so no other folder may have a header for the kernels."""
        assert self._toolkit is not None
        given = tuple(f"{each}/" for folders in self._plan.folders_for[True] for each in folders)
        if not self._survey.opaque and not any(
            path.startswith(given) for path in self._survey.files
        ):
            return
        survey = Survey(search_path(self._toolkit, self._plan.folders))
        survey.follow(name for name in includes if not name.startswith("fusejit/"))
        if survey.opaque:
            problem = f"{survey.opaque[0]} reads a file without spelling out its name"
            raise RefusalError(problem, about="split")
        if self._plan.folders:
            _follow_probes(survey, self._plan)
        files, toolkit = survey.files, self._toolkit.include_dirs
        for path, file in files.items():
            if path.removesuffix(file.name) in given:
                seen = (files.get(f"{folder}/{file.name}") for folder in toolkit)
                if next(filter(None, seen), None) != file:
                    problem = f"the kernels may include {path}, where NVRTC does not look"
                    raise RefusalError(problem, about="split")


def _check_version(toolkit: Toolkit) -> None:
    if min(toolkit.version, _torch.torch_cuda_version()) < _OLDEST_FOR_NVRTC:
        raise RefusalError("CUDA is older than 12.8")
