"""Makes torch.library operators of an op in the registry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects

from fusejit import _definitions, _native
from fusejit._errors import InvalidArgumentError
from fusejit.library import _writes
from fusejit.library._dispatch import AUTOGRAD, DISPATCHER, ROUTES, Route, check_required
from fusejit.library._gradient import Gradient, as_tuple
from fusejit.library._operators import Kernel, define, library

_MAX_RANK = 8


class Op:
    """Defines `torch.ops.fusejit.<name>`, which returns new tensors.

    If the op takes `out`, there is also `<name>_out`, which has the outputs as its last arguments.
    """

    def __init__(self, name: str) -> None:
        inputs, outputs, _, takes_out, is_collective = _native.describe_op(name)
        self.name, self.native, self.count = name, _native.ops[name], len(inputs)
        self.names = [*inputs, *outputs]
        declared = [f"{kind} {each}" for each, kind in inputs.items()]
        written = [i for i, words in enumerate(declared) if "!" in words]
        schema = f"({', '.join(declared)}) -> ({', '.join('Tensor' for _ in outputs)})"
        self.operator = self.define(name, schema, written)
        may_be_none = [each for each in inputs if inputs[each] not in ("Tensor", "Tensor(a!)")]
        ROUTES[name] = Route(
            self.count,
            tuple((i, each) for i, each in enumerate(inputs) if "Tensor" not in inputs[each]),
            tuple((i, each) for i, each in enumerate(self.names) if each not in may_be_none),
            tuple((each, i in written or i >= self.count) for i, each in enumerate(self.names)),
            None if written else self.call_directly,
        )
        if written:
            self.define_update(declared, *written)
        else:
            self.gradient = Gradient(name)
            torch.library.register_autograd(
                f"fusejit::{name}",
                self.gradient.backward,
                setup_context=self.gradient.setup_context,
                lib=library,
            )
        if takes_out:
            declared += [f"Tensor({chr(ord('a') + i)}!) {each}" for i, each in enumerate(outputs)]
            schema = f"({', '.join(declared)}) -> ()"
            self.define(f"{name}_out", schema, range(self.count, len(declared)))
            _writes.functionalize_by(f"{name}_out", self.compute_and_assign)
        if is_collective:  # Or a rank that ignores the result would have its call compiled away.
            effects._register_effectful_op(self.operator, effects._EffectType.ORDERED)

    def define(self, name: str, schema: str, written: Sequence[int]) -> Any:
        kernels: dict[str, Kernel] = {"CUDA": self.on_gpu, "CPU": self.on_cpu}
        if written:  # Torch's own kernel for this key takes the result to be what was written.
            kernels["Negative"] = lambda *arguments: _call_resolved(operator, arguments, written)
        operator = define(name, schema, self.fake, **kernels)
        return operator

    def define_update(self, declared: list[str], at: int) -> None:
        update = _writes.define_within(
            self.name,
            ", ".join(declared[:at] + declared[at + 1 :]),
            "Tensor",
            lambda state, *rest: self.operator(*rest[:at], state, *rest[at:]),
            lambda state, *rest: self.fake(*rest[:at], state, *rest[at:]),
        )
        _writes.functionalize_by(self.name, lambda *its: update(its[at], *its[:at], *its[at + 1 :]))

    def compute_and_assign(self, *arguments: Any) -> None:
        outputs = self.outputs_for(arguments)
        values = as_tuple(self.operator(*arguments[: self.count]))
        for output, value in zip(outputs, values, strict=True):
            _writes.assign(output, value)

    def call_directly(self, inputs: tuple[Any, ...]) -> Any:
        """The operator's result and gradient, without the dispatcher's cost; or NotImplemented."""
        if torch._C._are_functorch_transforms_active() or torch.is_inference_mode_enabled():
            return NotImplemented
        outputs = self.native(AUTOGRAD, inputs)
        if outputs is NotImplemented:
            return NotImplemented
        return self.gradient.attach(inputs, self.result(inputs, as_tuple(outputs)))

    def fake(self, *arguments: Any) -> Any:
        return self.result(arguments, self.outputs_for(arguments))

    def on_cpu(self, *arguments: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return self.fill(arguments, _definitions.find(self.name))

    def on_gpu(self, *arguments: Any) -> Any:
        outputs = self.native(DISPATCHER, arguments)
        if outputs is NotImplemented:
            return self.fill(arguments, self.launch_folded)
        return self.result(arguments, as_tuple(outputs))

    def launch_folded(self, *inputs: Any) -> Any:
        """For tensors of more dimensions than the C++ op takes."""
        folded = (
            each.reshape(_folded(each.shape)) if torch.is_tensor(each) else each for each in inputs
        )
        outputs = self.native(DISPATCHER, tuple(folded))
        if outputs is NotImplemented:
            raise InvalidArgumentError(
                f"{self.name}: a tensor has no memory; its storage may have been freed"
            )
        return outputs

    def fill(self, arguments: Sequence[Any], compute: Callable[..., Any]) -> Any:
        outputs = self.outputs_for(arguments)
        for output, value in zip(outputs, as_tuple(compute(*arguments[: self.count])), strict=True):
            if output is not None:
                output.copy_(value.reshape(output.shape))
        return self.result(arguments, outputs)

    def outputs_for(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Checks all of the arguments, and gives the tensors to write to. It reads no data."""
        check_required(self.name, arguments)
        first = arguments[0]
        for name, each in zip(self.names, arguments, strict=False):
            if torch.is_tensor(each) and each.device != first.device:
                problem = f"is on {each.device}, but {self.names[0]} is on {first.device}"
                raise InvalidArgumentError(f"{self.name}: {name} {problem}")
            may_hide = torch.is_tensor(each) and each.dim() >= _MAX_RANK  # When it is folded.
            if may_hide and each.shape[:-1] != first.shape[:-1]:
                problem = f"has shape {[*each.shape]}; it must start with {[*first.shape[:-1]]}"
                raise InvalidArgumentError(f"{self.name}: {name} {problem}")
        examples = tuple(
            (each.dtype, _folded([*map(_example, each.shape)])) if torch.is_tensor(each) else each
            for each in arguments
        )
        plans = _native.plan_outputs(self.name, examples, first.is_cuda)
        return arguments[self.count :] or [each and _allocate(arguments, *each) for each in plans]

    def result(self, arguments: Sequence[Any], outputs: Sequence[Tensor | None]) -> Any:
        if len(arguments) > self.count:
            return None
        # An operator cannot return None, so an empty tensor stands for it.
        tensors = tuple(arguments[0].new_empty(0) if each is None else each for each in outputs)
        return tensors[0] if len(tensors) == 1 else tensors


def _folded(shape: Sequence[int]) -> list[int]:
    return [*shape] if len(shape) <= _MAX_RANK else _folded([shape[0] * shape[1], *shape[2:]])


def _example(size: Any) -> int:
    """A value that a symbolic size can have. It adds no guard, since each real call is checked."""
    if isinstance(size, int):
        return size
    formula, hint = size.node.expr, size.node.hint
    return int(formula.subs(dict.fromkeys(formula.free_symbols, 2)) if hint is None else hint)


def _allocate(
    inputs: Sequence[Any], dtype: Any, model: int, end: int, sizes: Any, same_layout: bool
) -> Any:
    if same_layout:
        return torch.empty_like(inputs[model])
    rows = inputs[model].shape[: max(inputs[model].dim() - end, 0)]
    others = [(inputs[i].shape[axis] + plus + per - 1) // per for i, axis, plus, per in sizes]
    return inputs[model].new_empty([*rows, *others], dtype=dtype)


def _call_resolved(operator: Kernel, arguments: Sequence[Any], written: Sequence[int]) -> Any:
    """Calls it with copies of the views that are lazily negated."""
    resolved = [value.resolve_neg() if isinstance(value, Tensor) else value for value in arguments]
    result = operator(*resolved)
    for index in written:
        if resolved[index] is not arguments[index]:
            arguments[index].copy_(resolved[index])
    return result
