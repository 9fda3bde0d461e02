"""Runs a user's kernel on the tensors of its signature, and gives new outputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._runtime.kernel import Kernel
from fusejit.library._signature import DTYPES, LEADING, ROWS, Look, Signature

Geometry = Callable[[SimpleNamespace], Mapping[str, Any]]

_ALIGNMENT = 16
_KEYWORDS = {"grid", "block", "shared_bytes", "cluster", "dependent_launch", "cooperative"}


class _Plan(NamedTuple):
    results: list[Look]
    kernel: Kernel | None
    """None if there is nothing to write."""
    passed: list[int]
    keywords: dict[str, Any]


class Launcher:
    def __init__(self, kernel: Kernel, signature: Signature, geometry: Geometry | None) -> None:
        self.kernel, self.signature, self.geometry = kernel, signature, geometry
        self.name = signature.op
        self.is_tensor = [each.sizes is not None for each in signature.inputs]
        self.plan = lru_cache(1024)(self._plan)
        for name in kernel._params.keys() & signature.constants:
            raise InvalidArgumentError(
                f"{self.name}: the kernel is specialized for {name}, which the signature sets at "
                "each call; to fix it, write its value in the signature"
            )
        if "THREADS" in signature.constants:
            raise InvalidArgumentError(f"{self.name}: THREADS is the block's size; rename yours")
        if kernel._params.get("THREADS", ("int",))[0] != "int":
            raise InvalidArgumentError(f"{self.name}: THREADS must be an integer")
        if geometry is None and ROWS not in signature.sizes:
            raise InvalidArgumentError(
                f"{self.name}: no input has `...` or `rows`, so `launch` must give the grid"
            )

    def specialize(self, values: Mapping[str, Any]) -> Kernel:
        constants = {name: values[name] for name in self.signature.constants}
        return self.kernel.specialize(**constants, THREADS=self._threads(constants))

    def _threads(self, constants: Mapping[str, Any]) -> int:
        """About 64 bytes of the first tensor's row for each, if its width is compiled in."""
        if "THREADS" in self.kernel._params:
            return int(self.kernel._params["THREADS"][1])
        first = self.signature.tensors[0]
        if not first.sizes or first.sizes[-1][0] not in ("", *constants):
            return 256
        (name, factor), dtype = first.sizes[-1], DTYPES.get(first.kind) or constants[first.kind]
        row_bytes: int = constants.get(name, 1) * factor * dtype.itemsize
        return 32 * min(max(-(-row_bytes // (32 * 64)), 1), 16)

    def fake(self, *arguments: Any) -> list[Tensor]:
        tensors = self._tensors(arguments)
        values = self.signature.match([(each.shape, each.dtype) for each in tensors])
        results = self.signature.results(values)
        return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in results]

    def run(self, *arguments: Any) -> list[Tensor]:
        tensors = self._tensors(arguments)
        first = tensors[0]
        plan = self.plan(first.get_device(), *[(each.shape, each.dtype) for each in tensors])
        outputs = [
            (first.new_zeros if output.is_zeroed else first.new_empty)(shape, dtype=dtype)
            for output, (shape, dtype) in zip(self.signature.outputs, plan.results, strict=True)
        ]
        if plan.kernel is not None:
            inputs = [_dense(each) if isinstance(each, Tensor) else each for each in arguments]
            plan.kernel.launch(*inputs, *outputs, *plan.passed, **plan.keywords)
        return outputs

    def _tensors(self, arguments: Sequence[Any]) -> list[Tensor]:
        tensors = [it for it, wanted in zip(arguments, self.is_tensor, strict=True) if wanted]
        for argument, tensor in zip(self.signature.tensors, tensors, strict=True):
            if not (tensor.is_cuda or tensor.is_meta):
                problem = f"is on {tensor.device}; a kernel needs it on an NVIDIA GPU"
            elif tensor.device != tensors[0].device:
                first = self.signature.tensors[0].name
                problem = f"is on {tensor.device}, but {first} is on {tensors[0].device}"
            elif tensor.layout != torch.strided or tensor.is_nested:
                problem = "is sparse or nested; it must be dense"
            else:
                continue
            raise InvalidArgumentError(f"{self.name}: {argument.name} {problem}")
        return tensors

    def _plan(self, device: int, *looks: Look) -> _Plan:
        signature = self.signature
        values = signature.match(looks)
        results = signature.results(values)
        if all(0 in shape for shape, _ in results):
            return _Plan(results, None, [], {})
        kernel = self.specialize(values)
        self._check_parameters(kernel._native.parameters(device))
        threads = kernel._params["THREADS"][1]
        keywords = {"grid": values.get(ROWS), "block": threads, "dependent_launch": True}
        if self.geometry is not None:
            names = {*signature.sizes, *signature.constants} - {LEADING}
            sizes = SimpleNamespace(**{name: values[name] for name in names}, THREADS=threads)
            given = self.geometry(sizes)
            if not isinstance(given, Mapping) or not given.keys() <= _KEYWORDS:
                raise InvalidArgumentError(
                    f"{self.name}: launch gave {given!r}; it must give a dict with some of "
                    + ", ".join(sorted(_KEYWORDS))
                )
            keywords |= given
        return _Plan(results, kernel, [values[name] for name in signature.passed], keywords)

    def _check_parameters(self, types: Sequence[str]) -> None:
        """Torch is told that inputs do not change. This also catches most mistakes of order."""
        signature, read, written = self.signature, "a pointer to const", "a pointer to non-const"
        wanted = [(it.name, "a number" if it.sizes is None else read) for it in signature.inputs]
        wanted += [(each.name, written) for each in signature.outputs]
        wanted += [(name, "a number") for name in signature.passed]
        both = f"the kernel takes ({', '.join(types)}), and its signature gives "
        both += f"({', '.join(name for name, _ in wanted)})"
        if len(types) != len(wanted):
            raise InvalidArgumentError(f"{self.name}: {both}")
        for (name, kind), spelled in zip(wanted, types, strict=True):
            is_const = spelled.removesuffix("*").removesuffix(" volatile").endswith(" const")
            if kind != ("a number" if spelled[-1] != "*" else read if is_const else written):
                raise InvalidArgumentError(f"{self.name}: {both}; {name} must be {kind}")


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
