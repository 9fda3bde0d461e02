"""The three sets of headers that host code may be compiled against, from the quickest on."""

from __future__ import annotations

import functools
import re
import sysconfig
from collections.abc import Collection
from pathlib import Path

from fusejit.cpp_extension import _torch
from fusejit.cpp_extension._plan import EXTENSION
from fusejit.cpp_extension._snapshot import is_torchs

_INCLUDE = re.compile(r"^# *include <(.*)>.*$", re.MULTILINE)
_TYPES = "torch/csrc/api/include/torch/types.h"
"""Another name of torch/types.h."""


def python_headers() -> Path:
    return Path(sysconfig.get_path("include"))


def torch_headers() -> list[Path]:
    include = _torch.torch_folder() / "include"
    return [include, include / "torch/csrc/api/include", python_headers()]


class Headers:
    """torch's own, as the source includes them."""

    name = "torch's headers"
    are_torchs = True

    def folders(self) -> list[Path]:
        return torch_headers()

    def macros(self, words: Collection[str], with_cuda: bool) -> list[str]:
        """`words` are all that the extension mentions."""
        return []

    def replacements(self, includes: Collection[str], words: set[str]) -> dict[str, str]:
        """By name, the files that a unit of these includes and words reads in place of torch's."""
        return {}

    def precompiled(self, includes: Collection[str], with_cuda: bool) -> list[str]:
        """The headers that such a unit may start from."""
        return []

    def host_head(self) -> str:
        """What a host half needs of what torch declares for nvcc alone."""
        is_moved = is_torchs("torch/headeronly/core/TensorAccessor.h")
        home = "torch::headeronly" if is_moved else "at"
        return (
            f"namespace {home} {{ template <class T> struct RestrictPtrTraits"
            " { using PtrType = T* __restrict__; }; }\n"
            + f"namespace at {{ using {home}::RestrictPtrTraits; }}\n"
            * is_moved
        )

    def device_head(self) -> str:
        return "#include <fusejit/torch_on_device.h>\n"

    def on_device(self, header: str) -> list[str]:
        """What NVRTC reads for an include of torch's."""
        return []


class LightHeaders(Headers):
    """torch's own, but its umbrella headers include only what the source may name. Without the
    rest, a name is not found: no header that is left out changes what another one means."""

    name = "torch's lighter headers"

    _UMBRELLAS = """ATen/ATen.h ATen/Functions.h ATen/NativeFunctions.h ATen/Operators.h
        torch/all.h torch/extension.h torch/script.h torch/types.h""".split()
    _REGISTERS = r"TORCH_(LIBRARY\w*|FN|SELECTIVE_\w+)|RegisterOperators|Library|Dispatcher"
    _BINDS = r"py|pybind11|PYBIND11_\w+|Py[A-Z_]\w+|wrap_pybind_function"
    # Each of an umbrella's includes becomes those on its right whose pattern matches a word.
    _OPTIONAL = {  # noqa: RUF012
        r"torch/(data|jit|mps|nested|optim|serialize|xpu)\.h|torch/csrc/jit/serialization/.*": {},
        r"torch/nn\.h": {"torch/nn/functional.h": "functional"},
        r"torch/enum\.h": {"": "functional|enumtype"},
        r"torch/fft\.h": {"": "fft"},
        r"torch/special\.h": {"": "special"},
        r"torch/autograd\.h|torch/csrc/autograd/custom_function\.h": {"": "autograd"},
        r"torch/library\.h|torch/csrc/jit/runtime/custom_operator\.h": {"": _REGISTERS},
        r"torch/custom_class\.h": {"": "CustomClassHolder"},
        r"ATen/core/(ivalue|jit_type)\.h": {"": "IValue|Stack|List|Dict"},
        r"ATen/TensorIndexing\.h": {"": "indexing|index_put_|TensorIndex|index"},
        r"torch/utils\.h": {
            "ATen/core/grad_mode.h": ".*",
            "ATen/Parallel.h": r"parallel_(for|reduce)|[gs]et_\w*thread\w*",
            "ATen/record_function.h": r"RECORD_\w+",
        },
        r"torch/python\.h": {
            "torch/csrc/utils/pybind.h": _BINDS,
            "torch/csrc/Exceptions.h": _BINDS,
            "torch/csrc/autograd/python_variable.h": r"THPVariable\w*",
        },
    }
    _SELF_SUFFICIENT = re.compile(
        r"c10/|pybind11/|ATen/(core|ops|detail)/|ATen/\w+\.h|torch/(headeronly|library)"
    )
    _FACTORIES = "torch/csrc/autograd/generated/variable_factories.h"
    _COMMON = """ATen/core/Tensor.h ATen/Context.h ATen/DeviceGuard.h ATen/Dispatch.h
        ATen/TensorOperators.h ATen/TensorUtils.h""".split()

    def macros(self, words: Collection[str], with_cuda: bool) -> list[str]:
        return ["-DAT_PER_OPERATOR_HEADERS"]

    def replacements(self, includes: Collection[str], words: set[str]) -> dict[str, str]:
        if not any(map(_needs_tensors, includes)):
            return {}
        files = {name: self._trimmed(_text_of(name), words) for name in self._UMBRELLAS}
        kept = _INCLUDE.findall(
            files["torch/all.h"] + files["torch/script.h"] * ("torch/script.h" in includes)
        )
        words = words | self._operators_in({*includes, *kept})
        files = {name: self._trimmed(_text_of(name), words) for name in self._UMBRELLAS}
        return files | {_TYPES: "#include <torch/types.h>\n"}

    def _operators_in(self, headers: set[str]) -> set[str]:
        """Those that these headers call, and expect an umbrella to have declared."""
        called, seen = set(), {*self._UMBRELLAS, _TYPES, self._FACTORIES}
        while headers := set(filter(is_torchs, headers - seen)):
            seen |= headers
            text = "".join(_text_of(h) for h in headers if not self._SELF_SUFFICIENT.match(h))
            code = re.sub(r"//.*", "", text)
            called |= {word for use in re.findall(r"\b(at|torch)::(\w+)\(", code) for word in use}
            headers = set(_INCLUDE.findall(text))
        return called

    def _trimmed(self, text: str, words: set[str]) -> str:
        own = set(re.findall(r"\bat::(\w+)\(", _INCLUDE.sub("", text)))
        operators = {word.removesuffix("_symint") for word in words | own}
        operators |= {re.sub(r"_(outf?|Tensor|Scalar)?$", "", word) for word in operators}

        def choose(include: re.Match[str]) -> str:
            header = include[1]
            if operator := re.fullmatch(r"ATen/ops/(\w+?)(_native|_ops)?\.h", header):
                is_named = operator[1] in operators or operator[1].strip("_") in operators
                family = {None: "at", "_native": "native", "_ops": "_ops"}[operator[2]]
                return include[0] * (is_named and (family == "at" or family in words))
            if header == self._FACTORIES:
                return include[0] * ("torch" in words and not _factories().isdisjoint(words))
            for pattern, choices in self._OPTIONAL.items():
                if re.fullmatch(pattern, header):
                    kept = (
                        c for c, w in choices.items() if any(map(re.compile(w).fullmatch, words))
                    )
                    return "\n".join(f"#include <{each or header}>" for each in kept)
            return include[0]

        return _INCLUDE.sub(choose, text)

    def precompiled(self, includes: Collection[str], with_cuda: bool) -> list[str]:
        if not any(map(_needs_tensors, includes)):
            return []
        return [*self._COMMON, *["c10/cuda/CUDAGuard.h"] * with_cuda]


class OwnHeaders(Headers):
    """Small ones of our own, whose Tensor holds the Python tensor."""

    name = "fusejit's headers"
    are_torchs = False

    # These overload std::exp and its kin for Half, so a call means something else without them.
    _REFUSED = re.compile(r".*BFloat16-math\.h|ATen/cpu/.*|ATen/native/(?!cuda/).*|.*/inductor/.*")
    _ATOMICS = ("ATen/cuda/Atomic.cuh", "THC/THCAtomics.cuh")
    _CONTEXTS = ("ATen/cuda/CUDAContext.h", "ATen/cuda/CUDAContextLight.h")

    def folders(self) -> list[Path]:
        return []

    def macros(self, words: Collection[str], with_cuda: bool) -> list[str]:
        saturates = any("e4m3" in word for word in words) and _torch.e4m3_saturates()
        return [
            _torch.abi_macro(),
            f"-DFUSEJIT_WITH_CUDA={int(with_cuda)}",
            f"-DFUSEJIT_E4M3_SATURATES={int(saturates)}",
        ]

    def replacements(self, includes: Collection[str], words: set[str]) -> dict[str, str]:
        cublas = ["cublas_v2.h"] if any(word.lower().startswith("cublas") for word in words) else []
        files = {}
        for name in filter(is_torchs, includes):
            more = cublas if name in self._CONTEXTS else self.on_device(name)
            if not self._REFUSED.fullmatch(name):
                files[name] = "".join(f"#include <{each}>\n" for each in ["fusejit/torch.h", *more])
        return files

    def precompiled(self, includes: Collection[str], with_cuda: bool) -> list[str]:
        return ["fusejit/torch.h"] * any(map(is_torchs, includes))

    def host_head(self) -> str:
        return ""

    def device_head(self) -> str:
        return "#include <fusejit/aten/accessor.h>\n#include <fusejit/aten/narrow.h>\n"

    def on_device(self, header: str) -> list[str]:
        return ["fusejit/atomic.h"] * (header in self._ATOMICS)


OWN, LIGHT, FULL = OwnHeaders(), LightHeaders(), Headers()


@functools.cache
def own_words() -> set[str]:
    texts = (path.read_text() for path in EXTENSION.glob("include/**/*.h"))
    return {word for text in texts for word in re.findall(r"\w+", text)}


def _needs_tensors(header: str) -> bool:
    pattern = r"ATen/|torch/(?!csrc/(stable|inductor)|headeronly|version)"
    return re.match(pattern, header) is not None and is_torchs(header)


@functools.cache
def _text_of(header: str) -> str:
    paths = (folder / header for folder in torch_headers())
    return next(filter(Path.is_file, paths)).read_text(encoding="latin-1")


@functools.cache
def _factories() -> set[str]:
    """In torch, these hide those of at."""
    return set(re.findall(r"^inline at::Tensor (\w+)\(", _text_of(LightHeaders._FACTORIES), re.M))
