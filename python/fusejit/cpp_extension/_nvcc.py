"""Compiles a source with nvcc, as far as the C++ that it hands the host's compiler.

That holds the kernels as one block of data. Without it, it is the same after a kernel is edited, so
its object file is a part of its own.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._host import Host, digest_of_code, digest_of_texts
from fusejit.cpp_extension._installed import digest_of
from fusejit.cpp_extension._parts import Part
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._tools import find_nvcc, identify

_KERNELS = re.compile(r'^asm\(\s*"\.section \.nv_fatbin.*?"\.text\\n"\);', re.MULTILINE | re.DOTALL)


def compile_with_nvcc(
    host: Host, unit: str, texts: Mapping[str, str], replacements: Mapping[str, str]
) -> bytes:
    flags, nvcc = host.plan.cuda_flags, find_nvcc()
    command = [nvcc, *host.own_macros, *host.module_macros, *_torch.CUDA_MACROS, *flags.host.macros]
    command += [*host.folders(True), "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC"]
    if not flags.values("-arch", "--gpu-architecture", "-gencode", "--generate-code"):
        command += [f"-gencode=arch=compute_{t.arch},code={t}" for t in host.plan.targets]
    if not flags.values("-std", "--std"):
        command.append(_torch.standard_flag())
    chosen = flags.values("-ccbin", "--compiler-bindir")
    if os.environ.get("CC") and not chosen:
        command += ["-ccbin", os.environ["CC"]]
    command += [*flags.for_nvcc(), "--cuda"]
    compiler = chosen[-1] if chosen else os.environ.get("CC") or "gcc"
    compiler += "/gcc" * os.path.isdir(compiler)
    name = digest_of(f"{os.getuid()} {host.plan.request.name} {unit}".encode())

    def make(files: Mapping[str, str]) -> Part:
        with _folder_of_one_name(name) as folder:
            generated, read = host.output_of(command, files, folder)
        return Part(_compile_generated(host, unit, compiler, generated.decode("latin-1")), read)

    identity = f"{digest_of_texts(texts)} {identify(nvcc)}"
    return host.cached_object(command, texts, replacements, identity, make)


@contextlib.contextmanager
def _folder_of_one_name(name: str) -> Iterator[Path | None]:
    """nvcc names a source's internal symbols after its path. None if another build has it."""
    folder = Path(tempfile.gettempdir(), f"fusejit-{name}")
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        yield None
        return
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def _compile_generated(host: Host, unit: str, compiler: str, generated: str) -> bytes:
    kernels = _KERNELS.search(generated)
    if kernels is None:
        raise RefusalError("what this nvcc generates cannot be read")
    symbol = f"fusejit_kernels_{digest_of(unit.encode())}"
    text = re.sub(r"\bfatbinData\[\d+\]", "fatbinData[]", generated.replace(kernels[0], ""))
    text = re.sub(r"\bfatbinData\b", symbol, text)
    data = kernels[0].replace('"fatbinData:', f'".globl {symbol}\\n.hidden {symbol}\\n{symbol}:')

    options = host.plan.cuda_flags.host.options
    command = [compiler, "-fPIC", _torch.standard_flag(), *options, "-w", "-c"]
    found = shutil.which(compiler)
    fields = {
        "compiler": identify(found) if found else compiler,
        "command": digest_of(ascii(command).encode()),
        "sources": digest_of_code(text, shows_lines="-g" in options),
    }

    def make() -> Part:
        folder = host.write({"host.ii": text})
        host.run([*command, "host.ii", "-o", "host.o"], folder)
        return Part((folder / "host.o").read_bytes())

    code = host.parts.get(f"({unit})", "object", fields, host.maker, make).data
    folder = host.write({"kernels.cpp": data, "host.o": code.decode("latin-1")})
    host.run([*host.cxx, "-r", "-nostdlib", "host.o", "kernels.cpp", "-o", "whole.o"], folder)
    return (folder / "whole.o").read_bytes()
