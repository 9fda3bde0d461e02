"""A KernelOp's signature: reading its text, and holding a call's tensors to it."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, NoReturn

import torch

from fusejit._errors import InvalidArgumentError

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DTYPES = FLOATS | {
    "fp64": torch.float64,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    **{name: getattr(torch, name) for name in "int8 int16 int32 int64 uint8 bool".split()},
}
OPTIONS = {"float": "float", "int": "SymInt", "bool": "bool"}
"""With their names in torch's schemas."""
LEADING, ROWS = "...", "rows"

_NAME = r"[A-Za-z]\w*"
_ARGUMENT = re.compile(rf"({_NAME}) ?: ?(?:like ({_NAME})|(\w+) ?(?:\[(.*)\])?)( ?= ?0)?", re.ASCII)
_SIZE = re.compile(rf"(\d+)|({_NAME})(?: ?\* ?([1-9]\d*))?", re.ASCII)

Look = tuple[Sequence[Any], torch.dtype]
"""A tensor's shape and type."""


class Argument(NamedTuple):
    name: str
    kind: str
    """A type, a variable for one, or an option's kind."""
    sizes: tuple[tuple[str, int], ...] | None = None
    """Each is a variable, or none, and its factor. An option has None."""
    has_leading: bool = False
    is_zeroed: bool = False

    def variables(self) -> list[str]:
        return [name for name, _ in self.sizes or () if name] + [ROWS, LEADING] * self.has_leading

    def shape(self, values: dict[str, Any]) -> tuple[Any, ...]:
        sizes = [values[name] * factor if name else factor for name, factor in self.sizes or ()]
        return (*(values[LEADING] if self.has_leading else ()), *sizes)

    def spelled(self) -> str:
        sizes = [f"{n} * {k}" if n and k > 1 else n or str(k) for n, k in self.sizes or ()]
        return f"[{', '.join([LEADING] * self.has_leading + sizes)}]"


class Signature:
    def __init__(self, op: str, text: str) -> None:
        self.op, self.text = op, " ".join(text.split())
        declared, _, passed = self.text.partition(";")
        inputs, _, outputs = declared.partition("->")
        self._known: dict[str, Argument] = {}
        self.inputs, self.outputs = self._read(inputs), self._read(outputs)
        self.tensors = [each for each in self.inputs if each.sizes is not None]
        self.passed = _items(passed)
        """The sizes that the kernel takes as its last arguments."""
        self.sizes = {name for each in self.tensors for name in each.variables()}
        types = {each.kind for each in self.tensors} - DTYPES.keys()
        self.constants = sorted(name for name in self.sizes | types if name[0].isupper())

        if not self.tensors or not self.outputs:
            self._refuse('it needs a tensor and an output, as in "x: T[..., N] -> y: like x"')
        for name in types & self.sizes:
            self._refuse(f"{name} is both a type and a size")
        for each in self.inputs:
            if each.is_zeroed:
                self._refuse(f"{each.name} is an input, so it cannot start as 0")
        for each in self.outputs:
            if each.sizes is None:
                self._refuse(f"the output {each.name} must be a tensor")
            for name in ({each.kind} - DTYPES.keys() - types) | ({*each.variables()} - self.sizes):
                self._refuse(f"no input gives {name}, which {each.name} needs")
        for name in {*self.passed} - (self.sizes - {LEADING}):
            self._refuse(f"{name!r} follows the semicolon, but is no size of an input")

    def _read(self, text: str) -> list[Argument]:
        return [self._read_argument(each) for each in _items(text)]

    def _read_argument(self, text: str) -> Argument:
        found = _ARGUMENT.fullmatch(text)
        if not found:
            self._refuse(f'{text!r} is not like "x: T[..., N]", "y: like x" or "eps: float"')
        name, model, kind, shape, zero = found.groups()
        if name in self._known:
            self._refuse(f"{name} is there twice")
        if model is not None:
            if model not in self._known or self._known[model].sizes is None:
                self._refuse(f"{name} is like {model}, which is no earlier tensor")
            argument = self._known[model]
        elif shape is None:
            if kind not in OPTIONS:
                self._refuse(f"{name} must be a float, an int or a bool, or have a shape")
            argument = Argument(name, kind)
        else:
            if kind not in DTYPES and not kind[0].isupper():
                self._refuse(f"{kind} must be one of {', '.join(DTYPES)}, or start with a capital")
            sizes = _items(shape)
            has_leading = sizes[:1] == [LEADING]
            read = tuple(map(self._read_size, sizes[has_leading:]))
            argument = Argument(name, kind, read, has_leading)
        self._known[name] = argument._replace(name=name, is_zeroed=bool(zero))
        return self._known[name]

    def _read_size(self, text: str) -> tuple[str, int]:
        found = _SIZE.fullmatch(text)
        if not found:
            self._refuse(f'the size {text!r} is not like "N", "N * 2" or "64"')
        return found[2] or "", int(found[1] or found[3] or 1)

    def _refuse(self, problem: str) -> NoReturn:
        raise InvalidArgumentError(f"{self.op}: in the signature {self.text!r}, {problem}")

    def match(self, looks: Sequence[Look]) -> dict[str, Any]:
        """The variables' values, from the input tensors. Sizes may be symbolic."""
        values: dict[str, Any] = {}
        for tensor, (shape, dtype) in zip(self.tensors, looks, strict=True):
            wanted = DTYPES.get(tensor.kind) or values.get(tensor.kind)
            if dtype not in ([wanted] if wanted else FLOATS.values()):
                problem = f"is {dtype}; it must be {wanted or 'float32, float16 or bfloat16'}"
                raise InvalidArgumentError(f"{self.op}: {tensor.name} {problem}")
            known = [f"{it} = {values[it]}" for it in tensor.variables() if it in values]
            if not _match_shape(tensor, tuple(shape), values):
                problem = f"has shape {[*shape]}; it must be {tensor.spelled()}"
                where = f", where {' and '.join(known)}" if known else ""
                raise InvalidArgumentError(f"{self.op}: {tensor.name} {problem}{where}")
            values[tensor.kind] = dtype
        return values

    def results(self, values: dict[str, Any]) -> list[Look]:
        return [(it.shape(values), DTYPES.get(it.kind) or values[it.kind]) for it in self.outputs]


def _match_shape(tensor: Argument, shape: tuple[Any, ...], values: dict[str, Any]) -> bool:
    sizes = tensor.sizes or ()
    leading = len(shape) - len(sizes)
    if leading < 0 or (leading > 0 and not tensor.has_leading):
        return False
    if tensor.has_leading:
        values.setdefault(LEADING, shape[:leading])
        if values.setdefault(ROWS, prod(shape[:leading])) != prod(shape[:leading]):
            return False
    for (name, factor), size in zip(sizes, shape[leading:], strict=True):
        if name:
            values.setdefault(name, size // factor)
    return shape == tensor.shape(values)


def _items(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    return [each.strip() for each in re.split(r",(?![^\[]*\])", text)] if text.strip() else []
