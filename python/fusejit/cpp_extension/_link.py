"""Links an extension into one library, which holds its kernels and needs nothing of fusejit."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._host import Host
from fusejit.cpp_extension._kernels import DeviceBinary
from fusejit.cpp_extension._targets import Target

_CUDA_LIBRARIES = "cudart cublas cublasLt cudnn cusparse cufft curand cusolver".split()
_WRAPPED = """cudaLaunchKernel cudaLaunchCooperativeKernel cudaLaunchKernelExC
    cudaFuncSetAttribute cudaFuncGetAttributes cudaOccupancyMaxActiveBlocksPerMultiprocessor
    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cudaOccupancyMaxActiveClusters
    cudaMemcpyToSymbol cudaMemcpyToSymbolAsync cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync
    cudaGetSymbolAddress cudaGetSymbolSize cudaFuncSetCacheConfig
    cudaFuncSetSharedMemConfig""".split()
"""The launcher stands between these and their callers."""
_SYSTEMS_OWN = re.compile(r"lib(gcc\w*|\w+_nonshared|pthread|rt|dl|util)\.a|\w*crt\w*\.o")
_ARCHS = 256
"""More than any GPU's number."""


def link(
    host: Host,
    objects: Sequence[bytes],
    shared: Sequence[Path],
    binaries: Sequence[DeviceBinary] | None,
) -> tuple[bytes, set[str]]:
    """`binaries` is None if no source was split. Also gives what the key does not cover."""
    plan, folder = host.plan, host.write({})
    inputs = [folder / f"{index}.o" for index in range(len(objects))]
    for path, data in zip(inputs, objects, strict=True):
        path.write_bytes(data)
    inputs += shared
    command: list[str | Path] = [*host.cxx, "-shared", *inputs, "-o", folder / "module.so"]
    if binaries is not None:
        (folder / "binaries.s").write_text(_table_of(binaries, folder))
        command += [folder / "binaries.s", "-Xassembler", f"-I{folder}"]
        command.append("-Wl," + ",".join(f"--wrap={name}" for name in _WRAPPED))
    if not host.headers.are_torchs:  # So that two extensions never share a symbol.
        (folder / "exports.map").write_text("{ global: PyInit_*; local: *; };\n")
        command += ["-Xlinker", f"--version-script={folder}/exports.map"]
    command += [*_libraries(host), *["-Wl,-t"] * bool(plan.ldflags)]
    base = plan.request.build_directory
    log = host.run(command, base if base and base.is_dir() else folder)
    read = re.findall(r"^\(?([^\s(][^(\n]*?\.[ao])\b(?:[()].*)?$", log, re.MULTILINE)
    untracked = {
        path
        for path in read
        if not path.startswith(f"{host.scratch}/") and not _SYSTEMS_OWN.fullmatch(Path(path).name)
    }
    return (folder / "module.so").read_bytes(), untracked


def _libraries(host: Host) -> list[str]:
    """The user's flags, torch's libraries, and then CUDA's: those that torch has loaded, if any."""
    plan, toolkit = host.plan, host.toolkit
    flags = [*plan.ldflags, f"-L{_torch.torch_folder() / 'lib'}"]
    if host.headers.are_torchs:
        names = ["c10", *["c10_cuda", "torch_cuda"] * bool(toolkit), "torch_cpu", "torch"]
        flags += [f"-l{name}" for name in [*names, *["torch_python"] * plan.request.links_python]]
    if not toolkit:
        return flags
    loaded, words = _torch.loaded_libraries(), [word.lower() for word in plan.snapshot.words]
    used = [
        name
        for name in _CUDA_LIBRARIES[1:]
        if name in loaded and any(word.startswith(name.lower()) for word in words)
    ]
    paths = {f"-l{name}": loaded[name] for name in _CUDA_LIBRARIES if name in loaded}
    flags += [f"-l{name}" for name in ("cudart", *used)]
    root = toolkit.include_dirs[0].parent
    return [*(paths.get(flag, flag) for flag in flags), f"-L{root}/lib64", f"-L{root}/lib"]


def _table_of(binaries: Sequence[DeviceBinary], folder: Path) -> str:
    """In assembly, the array of Binary that launcher.cpp declares. Writes the code beside it."""
    rows, data = [], []
    for index, binary in enumerate(binaries):
        (folder / f"fusejit{index}.bin").write_bytes(binary.code)
        devices = "".join(str(int(binary.target.runs_on(Target(str(n))))) for n in range(_ARCHS))
        names = b"".join(f"{name}\0{symbol}\0".encode() for name, symbol in binary.symbols.items())
        (folder / f"fusejit{index}.names").write_bytes(names)
        rows.append(f".quad .Lcode{index}, .Ltarget{index}, .Ldevices{index}, .Lnames{index}")
        data += [
            f'.balign 16\n.Lcode{index}: .incbin "fusejit{index}.bin"\n.byte 0',
            f'.Ltarget{index}: .asciz "{binary.target}"',
            f'.Ldevices{index}: .asciz "{devices}"',
            f'.Lnames{index}: .incbin "fusejit{index}.names"\n.byte 0',
        ]
    start = '.section .data.rel.ro, "aw"\n.globl fusejit_binaries\n.hidden fusejit_binaries'
    table = [start, ".balign 8\nfusejit_binaries:", *rows, ".quad 0, 0, 0, 0"]
    return "\n".join([*table, ".section .rodata", *data, '.section .note.GNU-stack, ""', ""])
