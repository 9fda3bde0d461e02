"""Compiles one source: whole, by the host's compiler or by nvcc, or split in two halves."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fusejit import _native
from fusejit.cpp_extension import _cub, _kernels, _torch
from fusejit.cpp_extension._flags import OWN_INSTANCES
from fusejit.cpp_extension._host import Host, digest_of_code, digest_of_texts
from fusejit.cpp_extension._installed import digest_of
from fusejit.cpp_extension._jobs import results
from fusejit.cpp_extension._kernels import Compiled, DeviceBinary, Kernel
from fusejit.cpp_extension._library import as_directives, shaping_macros
from fusejit.cpp_extension._nvcc import compile_with_nvcc
from fusejit.cpp_extension._parts import Part
from fusejit.cpp_extension._preprocess import Preprocessor, nvcc_macros
from fusejit.cpp_extension._request import About, RefusalError
from fusejit.cpp_extension._snapshot import is_torchs
from fusejit.cpp_extension._split.device import DeviceHalf, device_halves
from fusejit.cpp_extension._split.host import HostHalf, host_half
from fusejit.cpp_extension._split.includes import INCLUDE, complete_device_half, complete_host_half
from fusejit.cpp_extension._targets import Target

_Result = TypeVar("_Result")

_MOST_SPLIT_HERE = 60_000
"""A longer text is split in a worker, where it does not hold up the other steps' Python."""
_FEWEST_KERNELS_APART = 4


class Built(NamedTuple):
    code: bytes
    """An object file."""
    binaries: list[DeviceBinary] | None = None
    """None if the source was not split."""


@contextlib.contextmanager
def _failing_for(about: About) -> Iterator[None]:
    try:
        yield
    except RefusalError as refusal:
        if refusal.about == "all" and refusal.is_lasting:
            refusal.about = about
        raise


def _whole(host: Host, unit: str) -> tuple[dict[str, str], dict[str, str]]:
    """A unit's files, and the headers that are replaced for it."""
    snapshot = host.plan.snapshot
    texts = {name: file.text for name, file in snapshot.files_of(unit).items()}
    return texts, host.headers.replacements(snapshot.includes_of(unit), snapshot.words_of(unit))


def compile_cpp(host: Host, unit: str) -> Built:
    texts, replacements = _whole(host, unit)
    with _failing_for("unsplit source"):
        return Built(
            host.compile(unit, texts, replacements, host.plan.cflags, digest_of_texts(texts))
        )


def compile_whole_cuda(host: Host, unit: str) -> Built:
    with _failing_for("unsplit source"):
        return Built(compile_with_nvcc(host, unit, *_whole(host, unit)))


class SplitUnit:
    def __init__(self, host: Host, unit: str, check_includes: Callable[[list[str]], None]) -> None:
        """`check_includes` is given the installed headers that NVRTC is about to read."""
        assert host.toolkit is not None
        self._host, self._unit, self._toolkit = host, unit, host.toolkit
        self._plan, self._jobs = host.plan, host.jobs
        self._number = zlib.crc32(unit.encode()) >> 1
        self._macros = [*_torch.CUDA_MACROS, *self._plan.cuda_flags.host.macros]
        self._check_includes = check_includes

    def compile(self) -> Built:
        with _failing_for("split"):
            self._flags = self._flags_for_nvrtc()
            # Another source may be handed this one's kernels.
            _kernels.check_calls(" ".join(self._plan.snapshot.words))
            text = Preprocessor(self._host, None).expand(self._unit)
            half = self._split(host_half, text, self._has_own_instances())
            for file in self._plan.snapshot.files_of(self._unit).values():
                if (macro := "CUDA_API_PER_THREAD_DEFAULT_STREAM") in file.macros:
                    raise RefusalError(f"{file.source.name} defines {macro}")
        by_arch = {(each.arch, each.virtual): each for each in self._plan.targets}
        code = self._jobs.start(self._compile_host, half)
        guesses = [self._jobs.start(self._guess, half, each) for each in by_arch.values()]
        kernels = _kernels.needed_kernels(code.result())
        compiled = results(
            [
                self._jobs.start(self._binaries, half, kernels, target, guess.result)
                for target, guess in zip(by_arch.values(), guesses, strict=True)
            ]
        )
        return Built(code.result(), [binary for each in compiled for binary in each])

    def _has_own_instances(self) -> bool:
        """As nvcc gives each source, from CUDA 13 on."""
        given = self._plan.cuda_flags.values(*OWN_INSTANCES)
        return given[-1] == "true" if given else self._toolkit.version >= 13000

    def _split(self, function: Callable[..., _Result], text: str, *more: object) -> _Result:
        if len(text) > _MOST_SPLIT_HERE:
            return self._jobs.call(function, text, *more)
        return function(text, *more)

    def _flags_for_nvrtc(self) -> list[str]:
        for target in self._plan.targets:
            if target.arch.endswith("f"):
                raise RefusalError(f"sm_{target.arch} is for a family of GPUs")
        flags = self._plan.cuda_flags.for_nvrtc()
        if not any(flag.startswith("--std=") for flag in flags):
            flags.append(_torch.standard_flag())
        given = [*self._macros, *(f"-D{name}" for name in _cub.PLAIN_NAMESPACES)]
        return [*flags, *self._host.own_macros, *shaping_macros(given)]

    def _compile_host(self, half: HostHalf) -> bytes:
        host = self._host
        flags = replace(self._plan.cuda_flags.host, macros=self._macros)
        flags.options = [*flags.options, "-w"]
        head = f"#define FUSEJIT_UNIT {self._number}\n{host.headers.host_head()}"
        text = complete_host_half(
            half.text,
            half.words,
            head,
            lambda name: self._parts_of(name, half.words, is_device=False),
        )
        includes = INCLUDE.findall(text)
        replacements = host.headers.replacements(includes, half.words)
        if cub := [name for name in includes if name.startswith("cub/")]:
            flags.options.append("-fpermissive")
            replacements["fusejit/as_nvcc.h"] = as_directives(nvcc_macros(host, None))
            # CUB and its kin look once at which compiler reads them.
            first = f"#include <{next(filter(_cub.is_of_cccl, includes))}>\n"
            text = text.replace(first, f"#include <fusejit/cub_on_host.h>\n{first}", 1)
            if any(name.startswith("cub/device/") for name in cub):
                replacements |= _cub.host_replacements(self._toolkit)
        identity = digest_of_code(text, shows_lines="-g" in flags.options)
        with _failing_for("host half"):
            return host.compile(self._unit, {self._unit: text}, replacements, flags, identity)

    def _parts_of(self, header: str, words: set[str], is_device: bool) -> list[str]:
        if header.startswith("cub/"):
            return _cub.parts_of(header, words, self._toolkit, is_device)
        if not is_torchs(header):
            return [header]
        own = self._host.headers.on_device(header) if is_device else [header]
        return ["cuda_fp16.h", "cuda_bf16.h", *own]  # Under nvcc, torch's headers include these.

    def _guess(self, half: HostHalf, target: Target) -> dict[str, tuple[Compiled, int]]:
        """Only the host's compiler knows which instances of a template are launched. Where their
        names say so, NVRTC need not wait for it."""
        if half.certain_kernels and "cub" not in half.words:
            with contextlib.suppress(RefusalError):  # One is overloaded, or in a dead branch.
                return self._compile_device(target, [*half.certain_kernels, *_addresses(half)])
        return {}

    def _binaries(
        self,
        half: HostHalf,
        kernels: Sequence[Kernel],
        target: Target,
        guess: Callable[[], dict[str, tuple[Compiled, int]]],
    ) -> list[DeviceBinary]:
        # A bare name compiles only if it is not overloaded, so then it names the same kernel.
        found, expressions = guess(), [kernel.name.replace(" ", "") for kernel in kernels]
        if not found.keys() >= {*expressions, *_addresses(half)}:
            expressions = [kernel.expression(half.overloaded) for kernel in kernels]
            with _failing_for("device half"):
                found = self._compile_device(target, [*expressions, *_addresses(half)])

        names = [*(k.marker for k in kernels), *(f"{self._number} {v}" for v in half.variables)]
        sizes = [*(kernel.sizes for kernel in kernels), *([] for _ in half.variables)]
        modules: dict[int, tuple[Compiled, dict[str, str]]] = {}
        for expression, name, size in zip(
            [*expressions, *_addresses(half)], names, sizes, strict=True
        ):
            compiled, index = found[expression]
            if compiled.symbols[index][1] != size:
                problem = f"host and device disagree about the parameters of {expression}"
                raise RefusalError(problem, about="split")
            modules.setdefault(id(compiled), (compiled, {}))[1][name] = compiled.symbols[index][0]
        return [
            DeviceBinary(each, compiled.ptx if each.is_ptx else compiled.cubin, symbols)
            for each in self._plan.targets
            if (each.arch, each.virtual) == (target.arch, target.virtual)
            for compiled, symbols in modules.values()
        ]

    def _compile_device(
        self, target: Target, expressions: list[str]
    ) -> dict[str, tuple[Compiled, int]]:
        """By expression, the module that has it and its place there."""
        if not expressions:
            return {}
        text = Preprocessor(self._host, target).expand(self._unit, expressions)
        halves = self._split(
            device_halves, text, expressions, self._count_of_parts(len(expressions))
        )
        modules = results([self._jobs.start(self._compile_half, each, target) for each in halves])
        return {
            expression: (compiled, index)
            for half, compiled in zip(halves, modules, strict=True)
            for index, expression in enumerate(half.expressions)
        }

    def _count_of_parts(self, kernels: int) -> int:
        """Each part reads the headers again, so there are only enough to keep the cores busy."""
        sources = sum(source.is_cuda for source in self._plan.request.sources)
        share = max(-(-2 * self._jobs.cores // sources), kernels // 32)
        return min(share, self._jobs.cores, -(-kernels // _FEWEST_KERNELS_APART))

    def _compile_half(self, half: DeviceHalf, target: Target) -> Compiled:
        head = self._host.headers.device_head()
        text = complete_device_half(
            half.text, half.words, head, lambda name: self._parts_of(name, half.words, True)
        )
        if target.virtual.arch != target.arch:
            text = (
                f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {10 * target.virtual.number}\n{text}"
            )
        self._check_includes(INCLUDE.findall(text))
        library, major, minor, *rest = _native.describe_nvrtc()
        shows_lines = "assert" in half.words or any(
            re.search("line-info|debug", f) for f in self._flags
        )
        fields = {
            "arch": f"sm_{target.arch}",
            "compiler": digest_of(ascii([major, minor, rest]).encode()),
            "command": digest_of(ascii([self._flags, half.expressions]).encode()),
            "sources": digest_of_code(text, shows_lines),
            "installed headers": self._host.installed,
        }

        def make() -> Part:
            arguments = library, self._unit, text, self._flags, target.arch, half.expressions
            if self._plan.request.verbose:
                what = f"{len(half.expressions)} kernel(s) of {self._unit}"
                print(f"NVRTC: {what} for sm_{target.arch}", flush=True)
            return Part(self._jobs.call(_kernels.compile_kernels, *arguments).encode())

        part = self._host.parts.get(
            f"({self._unit})", "cubins", fields, ("NVRTC", major, minor), make
        )
        return Compiled.decode(part.data)


def _addresses(half: HostHalf) -> list[str]:
    return [f"&{name}" for name in half.variables]
