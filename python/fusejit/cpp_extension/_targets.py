"""The GPU architectures that an extension is built for, chosen as torch chooses them."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from fusejit import _native
from fusejit._errors import DriverError, InvalidArgumentError
from fusejit.cpp_extension._flags import CudaFlags
from fusejit.cpp_extension._request import RefusalError

_NAMED = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
}


class Target(NamedTuple):
    arch: str
    """As in "90" or "90a"."""
    is_ptx: bool = False
    written_for: str = ""
    """The older architecture whose `__CUDA_ARCH__` the source sees, if -gencode names one."""

    def __str__(self) -> str:
        return ("compute_" if self.is_ptx else "sm_") + self.arch

    @staticmethod
    def parse(name: str) -> Target:
        found = re.fullmatch(r"(sm|compute)_(\d{2,3}[af]?)", name)
        if found is None:
            raise RefusalError(f"the architecture {name!r} is not known")
        return Target(found[2], found[1] == "compute")

    @property
    def number(self) -> int:
        return int(self.arch.rstrip("af"))

    @property
    def virtual(self) -> Target:
        return Target(self.written_for or self.arch, is_ptx=True)

    def runs_on(self, device: Target) -> bool:
        if self.arch.endswith("a"):
            return self.number == device.number
        if self.is_ptx and not self.arch.endswith("f"):
            return self.number <= device.number
        # A family's code, even as PTX, reaches the same GPUs as a plain cubin.
        return _native.cubin_runs_on(self.number, device.number)


def visible_devices() -> list[Target]:
    return [Target.parse(name) for name in _native.device_archs()]


def _of_visible_devices() -> list[Target]:
    advice = "to build without one, set TORCH_CUDA_ARCH_LIST, as in TORCH_CUDA_ARCH_LIST=9.0"
    try:
        devices = visible_devices()
    except DriverError as error:
        raise DriverError(
            f"an extension is built for the visible GPUs; {advice}: {error}"
        ) from None
    if not devices:
        raise InvalidArgumentError(f"no GPU is visible; {advice}")
    return devices


def _of_flags(flags: CudaFlags) -> list[Target]:
    targets = []
    if flags.values("-code", "--gpu-code"):
        raise RefusalError("the flag -code is not supported; -gencode is")
    for name in flags.values("-arch", "--gpu-architecture")[-1:]:
        if name == "native":
            targets += _of_visible_devices()
        else:
            targets += [Target.parse(name), Target(Target.parse(name).arch, is_ptx=True)]
    for value in flags.values("-gencode", "--generate-code"):
        virtual, *codes = map(Target.parse, re.findall(r"[a-z]+_\w+", value) or [value])
        older = [code for code in codes if code.arch != virtual.arch]
        if not codes or any(code.is_ptx or not virtual.runs_on(code) for code in older):
            raise RefusalError(f"-gencode {value} asks for code that its source cannot give")
        targets += [c._replace(written_for=virtual.arch) if c in older else c for c in codes]
    return targets


def _of_list(text: str) -> list[Target]:
    targets = []
    for word in re.sub(r"[A-Z][a-z]+", lambda name: _NAMED.get(name[0], name[0]), text).split(";"):
        found = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", word)
        if found is None:
            raise RefusalError(f"{word!r} in TORCH_CUDA_ARCH_LIST is not known")
        targets.append(Target(found[1] + found[2]))
        if found[3]:
            targets.append(Target(found[1] + found[2], is_ptx=True))
    return targets


def choose_targets(flags: CudaFlags) -> list[Target]:
    """Best first. This starts CUDA only where torch would."""
    listed = ";".join(os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split())
    targets = _of_flags(flags)
    if not targets and any("arch" in word for word in flags.for_nvcc()):
        raise RefusalError("a flag that holds 'arch' makes torch use nvcc's default architecture")
    if not targets:
        targets = _of_visible_devices() if listed in ("", "native") else _of_list(listed)
    return sorted(
        set(targets), key=lambda target: (target.is_ptx, -target.number, -len(target.arch), target)
    )
