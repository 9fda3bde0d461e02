"""Turns a short description of an op into torch.library operators."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._ops import AUTOGRAD, DISPATCHER, NATIVE_OPS
from fusejit._runtime.watchers import check_no_tangents, check_option, needs_gradient
from fusejit.library import _writes
from fusejit.library._gradient import Gradient, as_tuple
from fusejit.library._operators import Kernel, define, library

_MAX_RANK = 8
_STORAGE_TYPES = (torch.float32, torch.float16, torch.bfloat16)

_input_counts: dict[str, int] = {}
_options: dict[str, tuple[tuple[int, str], ...]] = {}
"""The places and names of the inputs that are not tensors."""
_arguments: dict[str, tuple[tuple[str, bool], ...]] = {}
"""The name of each input and output, and whether it is written."""
_mutating: set[str] = set()
_direct_calls: dict[str, Callable[[tuple[Any, ...]], Any]] = {}


class Op:
    """Each subclass becomes `torch.ops.fusejit.<name>`, which returns new tensors.

    If it takes `out`, it also becomes `<name>_out`, which has the outputs as its last arguments.
    On a GPU both call the function of that name in native/.
    """

    name: ClassVar[str]
    inputs: ClassVar[str]
    """In torch's schema language. An op that changes an input has no gradient."""
    index_inputs: ClassVar[Sequence[str]] = ()
    """Those that are int32."""
    outputs: ClassVar[Sequence[str]]
    takes_out: ClassVar[bool] = False

    allocate: Callable[..., Sequence[Tensor | None]]
    """Checks the inputs and makes the outputs, or None for those not wanted. It reads no data."""
    reference: Callable[..., Sequence[Tensor | None]]
    """The outputs' values in plain PyTorch. CPU tensors get this."""

    def save(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Sequence[Any]:
        """The tensors and other values that backward() needs."""
        return inputs

    def backward(
        self, saved: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """The gradients of the first inputs. Those that are not `needed` are ignored.

        Of several outputs, those that went unused have None in `grads`.
        """
        raise InvalidArgumentError(f"fusejit's {self.name} cannot be differentiated")

    def require(self, condition: bool, problem: Callable[[], str]) -> None:
        if not condition:
            raise InvalidArgumentError(f"{self.name}: {problem()}")

    def require_shape(self, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
        if tensor is not None:
            self.require(
                tuple(tensor.shape) == tuple(shape),
                lambda: f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}",
            )

    def require_rank(self, name: str, tensor: Tensor, ranks: Sequence[int], wanted: str) -> None:
        self.require(
            tensor.dim() in ranks,
            lambda: f"{name} has shape {list(tensor.shape)}; it must be {wanted}",
        )

    def require_like(
        self, name: str, tensor: Tensor | None, model: Tensor, shape: Sequence[int] | None = None
    ) -> None:
        """It has the model's type, and its shape unless another is given."""
        if tensor is not None:
            self.require_shape(name, tensor, model.shape if shape is None else shape)
            self.require(
                tensor.dtype == model.dtype,
                lambda: f"{name} is {tensor.dtype}; it must be {model.dtype}",
            )

    def __init_subclass__(cls) -> None:
        _Operators(cls()).register()


class _Operators:
    """An Op's kernels, as the dispatcher calls them: with the inputs, then any given outputs."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.native = NATIVE_OPS[op.name]
        self.gradient = Gradient(op)
        self.inputs = op.inputs.split(", ")
        self.names = [words.split()[-1] for words in self.inputs]
        self.no_outputs = (None,) * len(op.outputs) if op.takes_out else ()

    def register(self) -> None:
        op = self.op
        _input_counts[op.name] = len(self.names)
        _options[op.name] = tuple(
            (i, self.names[i]) for i, words in enumerate(self.inputs) if "Tensor" not in words
        )
        _arguments[op.name] = (
            *((name, "!" in words) for name, words in zip(self.names, self.inputs, strict=True)),
            *((name, True) for name in op.outputs),
        )
        schema = f"({op.inputs}) -> ({', '.join('Tensor' for _ in op.outputs)})"
        if "!" in op.inputs:
            self.register_update(schema)
            return
        self.operator = self.define(op.name, schema)
        torch.library.register_autograd(
            f"fusejit::{op.name}",
            self.gradient.backward,
            setup_context=self.gradient.setup_context,
            lib=library,
        )
        _direct_calls[op.name] = self.call_directly
        if op.takes_out:
            self.register_out()

    def register_update(self, schema: str) -> None:
        name = self.op.name
        _mutating.add(name)
        (at,) = (i for i, words in enumerate(self.inputs) if "!" in words)
        operator = self.define(name, schema, written=[at])
        update = _writes.define_within(
            name,
            ", ".join(self.inputs[:at] + self.inputs[at + 1 :]),
            "Tensor",
            lambda state, *rest: operator(*rest[:at], state, *rest[at:]),
            lambda state, *rest: self.fake(*rest[:at], state, *rest[at:]),
        )
        _writes.functionalize_by(name, lambda *its: update(its[at], *its[:at], *its[at + 1 :]))

    def register_out(self) -> None:
        op, count = self.op, len(self.names)
        outputs = [f"Tensor({chr(ord('a') + i)}!) {name}" for i, name in enumerate(op.outputs)]
        schema = f"({op.inputs}, {', '.join(outputs)}) -> ()"
        self.define(f"{op.name}_out", schema, written=range(count, count + len(outputs)))
        _writes.functionalize_by(f"{op.name}_out", self.compute_and_assign)

    def define(self, name: str, schema: str, written: Sequence[int] = ()) -> Kernel:
        kernels: dict[str, Kernel] = {"CUDA": self.on_gpu, "CPU": self.on_cpu}
        if written:  # Torch's own kernel for this key takes the result to be what was written.
            kernels["Negative"] = lambda *arguments: _call_resolved(operator, arguments, written)
        operator = define(name, schema, self.fake, **kernels)
        return operator

    def compute_and_assign(self, *arguments: Any) -> None:
        outputs = self.outputs_for(arguments)
        values = as_tuple(self.operator(*arguments[: len(self.names)]))
        for output, value in zip(outputs, values, strict=True):
            assert output is not None
            _writes.assign(output, value)

    def call_directly(self, inputs: tuple[Any, ...]) -> Any:
        """The operator's result and gradient, without the dispatcher's cost; or NotImplemented."""
        if torch._C._are_functorch_transforms_active() or torch.is_inference_mode_enabled():
            return NotImplemented
        outputs = self.native(AUTOGRAD, inputs + self.no_outputs)
        if outputs is NotImplemented:
            return NotImplemented
        return self.gradient.attach(inputs, self.result(inputs, as_tuple(outputs)))

    def fake(self, *arguments: Any) -> Any:
        return self.result(arguments, self.outputs_for(arguments))

    def on_cpu(self, *arguments: Any) -> Any:
        return self.fill(arguments, self.op.reference)

    def on_gpu(self, *arguments: Any) -> Any:
        has_outputs = len(arguments) > len(self.names)
        outputs = self.native(DISPATCHER, arguments if has_outputs else arguments + self.no_outputs)
        if outputs is NotImplemented:
            return self.fill(arguments, self.launch_on_copies)
        return self.result(arguments, as_tuple(outputs))

    def launch_on_copies(self, *inputs: Any) -> Sequence[Tensor | None]:
        """For tensors of more dimensions than the C++ op takes."""
        folded = tuple(
            value.flatten(0, -_MAX_RANK)
            if isinstance(value, Tensor) and value.dim() > _MAX_RANK
            else value
            for value in inputs
        )
        outputs = self.native(DISPATCHER, folded + self.no_outputs)
        self.op.require(
            outputs is not NotImplemented,
            lambda: "a tensor has no memory; its storage may have been freed",
        )
        return as_tuple(outputs)

    def fill(
        self, arguments: Sequence[Any], compute: Callable[..., Sequence[Tensor | None]]
    ) -> Any:
        outputs = self.outputs_for(arguments)
        for output, value in zip(outputs, compute(*arguments[: len(self.names)]), strict=True):
            if output is not None and value is not None:
                output.copy_(value.reshape(output.shape))
        return self.result(arguments, outputs)

    def outputs_for(self, arguments: Sequence[Any]) -> Sequence[Tensor | None]:
        """Checks all of the arguments, and gives the tensors to write to."""
        inputs, given = arguments[: len(self.names)], arguments[len(self.names) :]
        for name, value in zip([*self.names, *self.op.outputs], arguments, strict=False):
            if isinstance(value, Tensor):
                self.check_device(name, value, arguments[0])
        for name, value in zip(self.names, inputs, strict=True):
            if isinstance(value, Tensor):
                self.check_type(name, value)
        outputs = self.op.allocate(*inputs)
        for name, tensor, model in zip(self.op.outputs, given, outputs, strict=False):
            if model is not None:
                self.op.require_like(name, tensor, model)
        return given or outputs

    def check_device(self, name: str, tensor: Tensor, first: Tensor) -> None:
        self.op.require(
            tensor.device == first.device,
            lambda: f"{name} is on {tensor.device}, but {self.names[0]} is on {first.device}",
        )

    def check_type(self, name: str, tensor: Tensor) -> None:
        if name in self.op.index_inputs:
            self.op.require(
                tensor.dtype == torch.int32, lambda: f"{name} is {tensor.dtype}; it must be int32"
            )
            return
        self.op.require(
            tensor.dtype in _STORAGE_TYPES
            or (tensor.dtype == torch.float64 and not tensor.is_cuda),
            lambda: f"{name} is {tensor.dtype}; it must be fp32, fp16 or bf16",
        )

    def result(self, arguments: Sequence[Any], outputs: Sequence[Tensor | None]) -> Any:
        if len(arguments) > len(self.names):
            return None
        # An operator cannot return None, so an empty tensor stands for it.
        tensors = tuple(arguments[0].new_empty(0) if each is None else each for each in outputs)
        return tensors[0] if len(tensors) == 1 else tensors


def _call_resolved(operator: Kernel, arguments: Sequence[Any], written: Sequence[int]) -> Any:
    """Calls it with copies of the views that are lazily negated."""
    resolved = [value.resolve_neg() if isinstance(value, Tensor) else value for value in arguments]
    result = operator(*resolved)
    for index in written:
        if resolved[index] is not arguments[index]:
            arguments[index].copy_(resolved[index])
    return result


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """Makes the calls that need torch, with the arguments of run(). torch.compile traces this."""
    is_eager = not torch.compiler.is_dynamo_compiling()
    if is_eager:
        check_no_tangents(name, arguments)
    else:
        arguments = _checked_for_dynamo(name, arguments)
    inputs, given = arguments[: _input_counts[name]], arguments[_input_counts[name] :]
    allocates = len(given) == 0 or given[0] is None
    if is_eager and allocates and name in _direct_calls and needs_gradient(*inputs):
        result = _direct_calls[name](inputs)
        if result is not NotImplemented:
            return result
    for index, option in _options[name]:  # A direct call declines these too.
        check_option(name, option, inputs[index])
    if name in _mutating and needs_gradient(*inputs):
        raise InvalidArgumentError(
            f"{name}: an argument needs a gradient, and this op has none; use torch.no_grad()"
        )
    if allocates:
        return _operator(name, is_eager)(*inputs)
    if len(given) > 1 and given[0] is given[1]:
        raise InvalidArgumentError(f"{name}: the outputs overlap in memory")
    if needs_gradient(*arguments):
        raise InvalidArgumentError(
            f"{name}: an argument needs a gradient, which writing into a given tensor "
            "does not give; leave the output to the op, or use torch.no_grad()"
        )
    _operator(name + "_out", is_eager)(*arguments)
    return given[0] if len(given) == 1 else given


def _checked_for_dynamo(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    from fusejit.library._dynamo import checked

    pairs = zip(arguments, _arguments[name])  # noqa: B905
    return tuple([checked(name, its[0], value, its[1]) for value, its in pairs])


def _operator(name: str, is_eager: bool) -> Any:
    """torch.compile's disk cache knows our rules and gradients only by the name in the graph.

    It may hold wrong code under `<name>.default`, which 0.1.0 traced.
    """
    overloads = getattr(torch.ops.fusejit, name)
    return overloads.default if is_eager else overloads


def widened(tensor: Tensor) -> Tensor:
    """In the type that references compute in: fp32, or fp64 if it is that already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def sequence_like(tensor: Tensor) -> Tensor:
    """A new tensor whose dimensions lie in the same order in memory."""
    return torch.empty_like(tensor)
