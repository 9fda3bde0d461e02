"""Compiler and linker flags, as torch reads them. A flag that is not understood is refused."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fusejit.cpp_extension._request import RefusalError

# The patterns stay text, since compiling them all would take a tenth of a warm load.
_SYSTEM_FOLDERS = {"-isystem", "--system-include"}
_FOLDERS = {"-I", "--include-path", *_SYSTEM_FOLDERS}
_MACROS = {"-D": "-D", "--define-macro": "-D", "-U": "-U", "--undefine-macro": "-U"}
_FOR_THE_LINKER = r"-[lL].*|--library(-path)?|-Wl,.*|-shared"

_HOST_ALLOWED = r"-(O\w*|g[\w-]*|w|W(?![pa],).*|[fm].+|std=.+|pthread|pipe|pedantic)"
# These read other files, or change the layout of what an extension shares with its runtime.
_HOST_REFUSED = (
    r"-f(plugin|profile|auto-profile|lto|no-rtti|no-exceptions|pack-struct|short-enums|abi|module"
    r"|sanitize|openacc|syntax-only|no-(pic|PIC))|-m(32|x32)|-D_GLIBCXX_DEBUG"
)

OWN_INSTANCES = ("-static-global-template-stub", "--static-global-template-stub")

_NVCC_TAKES_A_VALUE = {
    *OWN_INSTANCES,
    *_FOLDERS,
    *_MACROS,
    *"-l -L -O -std --std --optimize -Xcompiler --compiler-options -Xptxas --ptxas-options".split(),
    *"-arch --gpu-architecture -gencode --generate-code -code --gpu-code -Xcudafe -Xfatbin".split(),
    *"-ftz --ftz -prec-div --prec-div -prec-sqrt --prec-sqrt -fmad --fmad -t --threads".split(),
    *"-maxrregcount --maxrregcount -ccbin --compiler-bindir -diag-suppress --diag-suppress".split(),
    *"-default-stream --default-stream -rdc --relocatable-device-code -Werror --Werror".split(),
}
_ONLY_THE_HOSTS = r"-(f(?!orward|atbin|device|random)|m(arch|tune|avx|sse)|W(?!no-deprecated-gpu))"
_NVCC_REFUSED = (
    r"--?(include|pre-include|optf|options-file|rdc|relocatable-device-code|dc|device-c|dlto|dlink"
    r"|apply-controls|cudart|x)"
)


def split_words(flags: Sequence[str]) -> list[str]:
    """torch joins its flags into a line for the shell, so one may hold several, or none."""
    line = " ".join(flag.strip() for flag in flags)
    if re.search(r"[$`\n]", line):
        raise RefusalError(f"the flags need a shell: {line!r}")
    try:
        return shlex.split(line)
    except ValueError as error:
        raise RefusalError(f"the flags cannot be read ({error}): {line!r}") from None


def _options(words: Sequence[str], takes_a_value: set[str]) -> Iterator[tuple[str, str | None]]:
    """Each option's name and value, whether written as `-a b`, `-a=b` or `-Ab`."""
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if word in takes_a_value:
            yield word, next(rest, "")
        elif equals and name in takes_a_value:
            yield name, value
        elif word[:2] in takes_a_value and not re.match(
            r"-(lineinfo|lib|link|ltoir|time|Ofc)", word
        ):
            yield word[:2], word[2:]
        else:
            yield word, None


@dataclass
class HostFlags:
    """For the system's C++ compiler."""

    options: list[str] = field(default_factory=list)
    macros: list[str] = field(default_factory=list)
    """Each -D and -U, in order."""
    folders: list[str] = field(default_factory=list)
    system_folders: list[str] = field(default_factory=list)

    def add_folder(self, option: str, folder: str) -> None:
        (self.system_folders if option in _SYSTEM_FOLDERS else self.folders).append(folder)

    def read(self, words: Sequence[str]) -> None:
        for name, value in _options(words, {"-I", "-isystem", "-D", "-U", "-l", "-L"}):
            flag = name + (value or "")
            if re.match(_HOST_REFUSED, flag):
                raise RefusalError(f"the flag {flag} is not supported")
            if name in _FOLDERS:
                self.add_folder(name, value or "")
            elif name in _MACROS:
                self.macros.append(flag)
            elif not re.fullmatch(_FOR_THE_LINKER, name):
                if not re.fullmatch(_HOST_ALLOWED, flag):
                    raise RefusalError(f"the flag {flag} is not supported")
                if not flag.startswith("-fdiagnostics-"):  # Messages are read.
                    self.options.append(flag)


@dataclass
class CudaFlags:
    """For nvcc."""

    host: HostFlags = field(default_factory=HostFlags)
    """What nvcc would pass on to the host's compiler, and the macros and folders of both."""
    options: list[tuple[str, str | None]] = field(default_factory=list)
    """All but the macros and folders, as they were given."""

    def read(self, words: Sequence[str]) -> None:
        forwards = any(word.lstrip("-").startswith("forward-unknown") for word in words)
        for name, value in _options(words, _NVCC_TAKES_A_VALUE):
            if forwards and value is None and re.match(_ONLY_THE_HOSTS, name):
                name, value = "-Xcompiler", name
            if re.fullmatch(_NVCC_REFUSED, name.partition("=")[0]) or not name.startswith("-"):
                raise RefusalError(f"the nvcc flag {name} is not supported")
            if name in _FOLDERS:
                for folder in (value or "").split(","):
                    self.host.add_folder(name, folder)
            elif name in _MACROS:
                if re.search(r"[\\\"]", value or "") and "," in (value or ""):
                    raise RefusalError(f"nvcc has its own way to read {name}{value}")
                self.host.read([_MACROS[name] + part for part in (value or "").split(",")])
            elif name not in ("-l", "-L"):
                self.options.append((name, value))
                self._pass_on(name, value or "")

    def _pass_on(self, name: str, value: str) -> None:
        if name in ("-Xcompiler", "--compiler-options"):
            self.host.read(value.replace(",", " ").split())
        elif name in ("-O", "--optimize"):
            self.host.options.append(f"-O{value}")
        elif name in ("-std", "--std"):
            self.host.options.append(f"-std={value}")
        elif name in ("-g", "--debug"):
            self.host.options.append("-g")

    def values(self, *names: str) -> list[str]:
        return [value or "" for name, value in self.options if name in names]

    def implied_macros(self) -> list[str]:
        """Those that nvcc defines for these options."""
        names = {name.lstrip("-").removeprefix("expt-") for name, _ in self.options}
        implied = {"extended-lambda": "EXTENDED_LAMBDA", "G": "DEBUG", "device-debug": "DEBUG"}
        return [f"-D__CUDACC_{implied[name]}__" for name in sorted(names & implied.keys())]

    def for_nvcc(self) -> list[str]:
        return [word for option in self.options for word in option if word is not None]

    def for_nvrtc(self) -> list[str]:
        flags = []
        for name, value in self.options:
            plain = name.lstrip("-")
            if plain in _NVRTC_SPELLINGS:
                flags.append(_NVRTC_SPELLINGS[plain] + ("" if value is None else f"={value}"))
            elif plain in ("Xptxas", "ptxas-options"):
                parts = (value or "").replace(",", " ").split()
                flags += [f"--ptxas-options={p}" for p in parts if p not in ("-v", "--verbose")]
            elif not re.fullmatch(
                _LEAVES_KERNELS_ALONE, plain if value is None else f"{plain}={value}"
            ):
                raise RefusalError(f"NVRTC has nothing like the flag {name} {value or ''}".rstrip())
        return flags


_NVRTC_SPELLINGS = {
    **{
        name: f"--{name}"
        for name in "use_fast_math ftz prec-div prec-sqrt fmad maxrregcount std restrict"
        " extra-device-vectorization generate-line-info device-debug".split()
    },
    "lineinfo": "--generate-line-info",
    "G": "--device-debug",
}
_LEAVES_KERNELS_ALONE = (
    r"(O|optimize|arch|gpu-architecture|gencode|generate-code|t|threads|diag-suppress|Xfatbin)=.*"
    r"|(Xcompiler|compiler-options)=(?!.*-[DU]|.*-f(un)?signed-char).*|Xcudafe=--diag_suppress.*"
    r"|static-global-template-stub=.*"
    r"|default-stream=(legacy|null)|(expt-)?(relaxed-constexpr|extended-lambda)|g|debug|m64|w"
    r"|disable-warnings|Wno-[\w-]+|allow-unsupported-compiler|forward-unknown-(opts|to-host-compiler)|res-usage|resource-usage"
)
