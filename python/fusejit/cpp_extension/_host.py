"""The host's compiler, at work in a scratch folder. Its methods may run at once."""

from __future__ import annotations

import functools
import itertools
import re
import shlex
import threading
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from fusejit import _native
from fusejit._runtime.settings import settings
from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._flags import HostFlags
from fusejit.cpp_extension._headers import Headers, python_headers, torch_headers
from fusejit.cpp_extension._installed import digest_of
from fusejit.cpp_extension._jobs import Jobs
from fusejit.cpp_extension._parts import Part, Parts, part_key
from fusejit.cpp_extension._plan import EXTENSION, Plan, search_path
from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._snapshot import C_HEADERS, is_standard_header
from fusejit.cpp_extension._survey import Survey, installed_includes, paths_in_rule
from fusejit.cpp_extension._tools import Toolkit, describe_cxx, find_cxx, identify, standard_folders

SHAPES_HEADERS = re.compile(
    r"NDEBUG|_GLIBCXX\w*|_\w+_SOURCE|CUDA_API_\w+|_FILE_OFFSET_BITS|Py_LIMITED_API|USE_(CUDA|ROCM)"
    r"|TORCH_(ASSERT_\w+|TARGET_VERSION|STABLE_ONLY)|STRIP_ERROR_MESSAGES|C10_\w+"
)
"""Macros that change what installed headers declare."""

_UNSPACED = re.compile(r"""^#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[^\s"']+|\S""", re.M)

_LEAST_CACHE_FOR_HEADERS = 512 << 20
"""Precompiled headers take up to 80 MB a set, and would push all else out of a small cache."""


def name_of(macro: str) -> str:
    """Of a -D or a -U."""
    return macro[2:].partition("=")[0]


def isystem(folders: Sequence[Path]) -> list[str]:
    """Naming /usr/include would put it ahead of the C++ library's own headers."""
    return [
        word for each in folders if each != Path("/usr/include") for word in ("-isystem", str(each))
    ]


def digest_of_texts(texts: Mapping[str, str]) -> str:
    return digest_of("\0".join(itertools.chain(*texts.items())).encode("latin-1"))


def digest_of_code(text: str, shows_lines: bool) -> str:
    """Of a preprocessed text. An edit elsewhere in its source moves its lines, and nothing else."""
    if not shows_lines and not re.search(r'\b(u8|[uUL])?R"', text):
        text = "\0".join(_UNSPACED.findall(re.sub(r"(?m)^#(line)? \d.*", "", text)))
    return digest_of(text.encode("latin-1"))


class Host:
    def __init__(
        self, plan: Plan, headers: Headers, toolkit: Toolkit | None, scratch: Path, jobs: Jobs
    ) -> None:
        self.plan, self.headers, self.toolkit, self.jobs = plan, headers, toolkit, jobs
        self.parts = Parts()
        self.cxx = find_cxx()
        self.maker = describe_cxx(self.cxx)
        self.identity = shlex.join([identify(self.cxx[0]), *self.cxx[1:]])
        self.standard_folders = standard_folders(self.cxx)
        self.scratch = scratch
        self._folders = itertools.count()
        self._shared: dict[str, Path] = {}
        self._locks: dict[str, threading.Lock] = {}
        self.read: set[str] = set()
        """The installed headers that the compilers have listed."""
        self.installed = ""
        """A digest of all those that the sources may include."""

        self.own_includes = [*_standard_includes(), *(["cuda_runtime.h"] if toolkit else [])]
        """Those that the precompiled headers and the runtime start from."""
        self._own_survey = Survey(search_path(toolkit))
        self._own_survey.follow(self.own_includes)
        self._is_overridden = bool(plan.folders) and self._overrides_own_includes()
        self.toolkit_folders = list(toolkit.include_dirs if toolkit else ())
        self._own_folders = isystem(
            [EXTENSION / "include", *headers.folders(), *self.toolkit_folders]
        )
        self.own_macros = headers.macros(plan.snapshot.words, toolkit is not None)
        self.module_macros = [
            f"-DTORCH_EXTENSION_NAME={plan.request.name}",
            "-DTORCH_API_INCLUDE_EXTENSION_H",
            *([] if headers.are_torchs else _torch.version_macros()),
        ]

    def _overrides_own_includes(self) -> bool:
        """Whether the caller's folders have other versions of the headers that are precompiled."""
        survey = Survey(search_path(self.toolkit, self.plan.folders))
        survey.follow(self.own_includes)
        return survey.digest() != self._own_survey.digest()

    def folders(self, is_cuda: bool) -> list[str]:
        """The snapshot needs none of the caller's, but an installed header may."""
        early, late = self.plan.folders_for[is_cuda]
        return [
            *(f"-I{folder}" for folder in early),
            "-isystem",
            "replaced",
            *self._own_folders,
            *isystem(late),
        ]

    def write(self, texts: Mapping[str, str], folder: Path | None = None) -> Path:
        """To a new folder, if none is given."""
        folder = folder or self.scratch / str(next(self._folders))
        folder.mkdir(exist_ok=True)
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode("latin-1"))
        return folder

    def run(self, command: Sequence[str | Path], folder: Path) -> str:
        return self.jobs.run(command, folder, self.scratch)

    def output_of(
        self, command: Sequence[str], texts: Mapping[str, str], folder: Path | None = None
    ) -> Part:
        """What a compiler makes of the first of these files."""
        folder = self.write(texts, folder)
        self.run([*command, "-MD", "-MF", "out.d", next(iter(texts)), "-o", "out.o"], folder)
        ours = tuple(f"{each}/" for each in (EXTENSION, self.scratch, folder, *torch_headers()))
        listed = paths_in_rule((folder / "out.d").read_bytes())
        return Part((folder / "out.o").read_bytes(), [p for p in listed if not p.startswith(ours)])

    def cached_object(
        self,
        command: Sequence[str],
        texts: Mapping[str, str],
        replacements: Mapping[str, str],
        identity: str,
        make: Callable[[Mapping[str, str]], Part],
    ) -> bytes:
        """`identity` covers the texts, and any compiler but the host's. `make` gets every file."""
        files = {**texts, **{f"replaced/{name}": text for name, text in replacements.items()}}
        fields = {
            "compiler": self.identity,
            "command": digest_of(ascii(command).encode()),
            "sources": identity,
            "replaced headers": digest_of_texts(replacements),
            "installed headers": self.installed,
        }
        name = f"({next(iter(texts))})"
        part = self.parts.get(name, "object", fields, self.maker, lambda: make(files))
        self.read.update(part.read)
        return part.data

    def compile(
        self,
        unit: str,
        texts: Mapping[str, str],
        replacements: Mapping[str, str],
        flags: HostFlags,
        identity: str,
    ) -> bytes:
        command = [*self.cxx, *self._options(flags), *self.module_macros, *flags.macros]
        command += [*self.folders(self.plan.snapshot.files[unit].source.is_cuda), "-x", "c++"]
        command += ["-idirafter", str(EXTENSION / "include/fusejit/missing")]

        def make(files: Mapping[str, str]) -> Part:
            return self.output_of([*command, *self.precompiled(unit, flags), "-c"], files)

        return self.cached_object(command, texts, replacements, identity, make)

    def _options(self, flags: HostFlags) -> list[str]:
        return ["-fPIC", _torch.standard_flag(), *flags.options, *self.own_macros]

    def precompiled(self, unit: str, flags: HostFlags) -> list[str]:
        """The options that start a unit from precompiled headers, if it can."""
        snapshot = self.plan.snapshot
        files = snapshot.files_of(unit).values()
        wanted = self.headers.precompiled(snapshot.includes_of(unit), self.toolkit is not None)
        is_shaped = any(SHAPES_HEADERS.fullmatch(name) for f in files for name in f.macros)
        has_room = settings()["cache_size"] >= _LEAST_CACHE_FOR_HEADERS
        is_usual = not is_shaped and not self._is_overridden and self.maker[0] == "GCC"
        if not (wanted and has_room and is_usual):
            return []
        shaping = [m for m in flags.macros if SHAPES_HEADERS.fullmatch(name_of(m))]
        options = [*_affecting(self._options(flags)), *shaping]
        return ["-include", str(self._precompile(wanted, options))]

    def _precompile(self, headers: Collection[str], flags: Sequence[str]) -> Path:
        text = "".join(f"#include <{each}>\n" for each in headers)
        command = [*self.cxx, *flags, *self._own_folders, "-x", "c++-header", "prelude.h"]
        return (
            self._shared_file("(headers)", command, {"prelude.h": text}, "prelude.h.gch")
            / "prelude.h"
        )

    def runtime(self) -> Path:
        """What our own headers declare."""
        if not (python_headers() / "Python.h").is_file():
            raise RefusalError(f"there is no Python.h in {python_headers()}", is_lasting=False)
        parts = sorted(path.name for path in (EXTENSION / "runtime").glob("*.cpp"))
        parts = [part for part in parts if self.toolkit or part != "cuda.cpp"]
        text = "".join(f'#include "{part}"\n' for part in ["python.h", *parts])
        flags = [*self.own_macros, *_torch.binding_macros(), *isystem([python_headers()])]
        return self._shared_object("(runtime)", [*flags, "-iquote", f"{EXTENSION}/runtime"], text)

    def launcher(self) -> Path:
        """What host halves call."""
        text = '#include "launcher.cpp"\n'
        return self._shared_object("(launcher)", ["-iquote", str(EXTENSION)], text)

    def _shared_object(self, name: str, flags: Sequence[str], text: str) -> Path:
        command = [*self.cxx, "-O2", "-fPIC", "-fvisibility=hidden", _torch.standard_flag(), *flags]
        command += [*isystem([EXTENSION / "include", *self.toolkit_folders]), "-c", "shared.cpp"]
        return self._shared_file(name, command, {"shared.cpp": text}, "shared.o") / "shared.o"

    def _shared_file(
        self, name: str, command: Sequence[str], texts: Mapping[str, str], output: str
    ) -> Path:
        """Makes a file that extensions share, or copies it from the cache. Gives its folder."""
        paths = (f"{EXTENSION}", *map(str, self.toolkit_folders))
        fields = {
            "compiler": self.identity,
            "flags": shlex.join(word for word in command[1:] if not word.startswith(paths)),
            "sources": digest_of_texts(texts),
            "cuda": str(self.toolkit.version if self.toolkit else None),
            "installed headers": self._own_survey.digest(),
        }
        key = part_key(name, "prelude", fields)
        is_compressed = output.endswith(".gch") and self.headers.are_torchs  # They take 200 MB.
        with self._locks.setdefault(ascii(key), threading.Lock()):
            if ascii(key) not in self._shared:
                folder, artifact = self.write(texts), _native.Artifact(key, "", False)
                try:
                    if is_compressed and (stored := artifact.found()):
                        (folder / output).write_bytes(zlib.decompress(stored))
                    elif not artifact.copy_to(folder / output):
                        self.run([*command, "-o", output], folder)
                        if self._own_survey.still_holds():
                            data = (folder / output).read_bytes()
                            artifact.store(
                                zlib.compress(data, 1) if is_compressed else data, *self.maker, []
                            )
                finally:
                    artifact.end_turn()
                self._shared[ascii(key)] = folder
        return self._shared[ascii(key)]


def _affecting(options: Sequence[str]) -> list[str]:
    """Those that a precompiled header depends on. One serves every level of optimization."""
    ignored = r"-(W|w$|pedantic|pipe|fpermissive|O[0-3]?$|std=)"
    levels = [each for each in options if each.startswith("-O")]
    is_optimized = bool(levels) and re.fullmatch("-O[1-3]?", levels[-1]) is not None
    standard = [each for each in options if each.startswith("-std=")][-1]
    kept = [each for each in dict.fromkeys(options) if not re.match(ignored, each)]
    return [standard, *kept, *["-O2"] * is_optimized]


@functools.cache
def _standard_includes() -> set[str]:
    texts = (path.read_bytes() for path in EXTENSION.glob("include/**/*.h"))
    names = {name for text in texts for name in installed_includes(text)}
    return {*filter(is_standard_header, names), *(f"{name}.h" for name in C_HEADERS)}
