"""A user's kernel as an operator of torch's."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._runtime.kernel import Kernel
from fusejit._runtime.watchers import check_no_tangents, check_option, is_unseen, needs_gradient
from fusejit.library._kernel_gradient import KernelGradient, declared
from fusejit.library._kernel_launch import Geometry, Launcher
from fusejit.library._operators import define
from fusejit.library._signature import Signature

_NAMESAKES: defaultdict[str, Iterator[int]] = defaultdict(count)


class KernelOp:
    """A `Kernel` as a function of torch tensors, which has a gradient and can be compiled.

    `signature` lists the kernel's parameters in order, inputs and then outputs, as in
    "x: T[..., N], eps: float -> y: like x". A call checks its inputs against that, specializes the
    kernel for the names that start with a capital, and returns new outputs. The kernel gets
    contiguous tensors that are aligned to 16 bytes; other inputs are copied.

    `backward` is another KernelOp, or a function. Its arguments are found by name among the inputs,
    the outputs and the outputs' gradients, such as `dy`. An op's output `dx` is the gradient of
    `x`. A function returns a gradient or None for each input tensor, in order.

    The grid has a block for each row, of `THREADS` threads, which is a constant of the kernel. For
    anything else, `launch` gets the sizes as attributes, and returns keywords of `Kernel.launch`.
    """

    operator: Callable[..., Any]
    """The operator in `torch.ops` that tracers see, for tools such as `torch.library.opcheck`."""

    def __init__(
        self,
        kernel: Kernel,
        signature: str,
        *,
        backward: Callable[..., Any] | None = None,
        launch: Geometry | None = None,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel is a {type(kernel).__name__}; it must be a fusejit.Kernel")
        for argument, value in ("backward", backward), ("launch", launch):
            if value is not None and not callable(value):
                raise TypeError(f"{argument} is a {type(value).__name__}, which cannot be called")
        self._recipe = kernel, signature, backward, launch
        self._name: str = kernel._recipe[2]
        self._signature = its = Signature(self._name, signature)
        self._inputs = tuple((each.name, each.sizes is not None) for each in its.inputs)
        self._launcher = Launcher(kernel, its, launch)
        gradient = KernelGradient(its, backward, *_names_of(backward, its))

        # torch.compile's disk cache and exported programs know the operator by this name alone.
        described = repr((kernel.__getstate__(), its.text, gradient.takes))
        words = "kernel", *re.findall(r"[A-Za-z0-9]+", self._name.partition("<")[0])
        name = "_".join([*words, sha256(described.encode()).hexdigest()[:16]])
        name += f"_{next(_NAMESAKES[name])}"
        inputs = ", ".join(declared(each, each.name) for each in its.inputs)
        schema = f"({inputs}) -> ({', '.join('Tensor' for _ in its.outputs)})"
        self.operator = define(name, schema, self._fake, CUDA=self._run, CPU=self._run)
        gradient.register(name)

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = self._run(*arguments)
            gradient.setup_context(ctx, arguments, output)
            return output

        methods = {  # Compiled autograd takes functions, but not bound methods.
            "forward": staticmethod(forward),
            "backward": staticmethod(lambda ctx, *grads: gradient.backward(ctx, *grads)),
        }
        self._function: Any = type("_".join(words), (torch.autograd.Function,), methods)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the output, or a tuple of several."""
        is_compiling = torch.compiler.is_dynamo_compiling()
        arguments = self._bind(args, kwargs, is_compiling)
        if is_compiling:
            return self.operator(*arguments)
        check_no_tangents(self._name, arguments)
        if not is_unseen([each for each in arguments if isinstance(each, Tensor)]):
            return self.operator(*arguments)
        return (self._function.apply if needs_gradient(*arguments) else self._run)(*arguments)

    def specialize(self, /, **constants: Any) -> Kernel:
        """The kernel that a call with these types and sizes runs, to compile or pack it ahead."""
        if sorted(constants) != self._signature.constants:
            wanted = ", ".join(self._signature.constants) or "nothing"
            raise InvalidArgumentError(f"{self._name}: specialize takes {wanted}")
        for name, value in constants.items():
            kind = int if name in self._signature.sizes else torch.dtype
            if not isinstance(value, kind):
                raise TypeError(f"{self._name}: {name} is {value!r}; it must be a {kind}")
        return self._launcher.specialize(constants)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> list[Any]:
        rest = [name for name, _ in self._inputs[len(args) :]]
        if len(args) > len(self._inputs) or sorted(rest) != sorted(kwargs):
            raise TypeError(f"{self._name} takes {', '.join([it[0] for it in self._inputs])}")
        arguments = [*args, *[kwargs[name] for name in rest]]
        for i, (name, is_tensor) in enumerate(self._inputs):
            if is_compiling:
                from fusejit.library._dynamo import checked

                arguments[i] = checked(self._name, name, arguments[i], False)
            if not is_tensor:
                check_option(self._name, name, arguments[i])
            elif not isinstance(arguments[i], Tensor):
                raise TypeError(f"{self._name}: {name} must be a torch tensor")
        return arguments

    def _run(self, *arguments: Any) -> Any:
        return _returned(self._launcher.run(*arguments))

    def _fake(self, *arguments: Any) -> Any:
        return _returned(self._launcher.fake(*arguments))

    def __deepcopy__(self, memo: object) -> "KernelOp":
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return self._recipe

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        KernelOp.__init__(self, *state[:2], backward=state[2], launch=state[3])

    def __repr__(self) -> str:
        return f"<fusejit.KernelOp {self._name}({self._signature.text})>"


def _names_of(backward: Any, forward: Signature) -> tuple[list[str], list[str]]:
    """Of what it takes, and of what it gives."""
    if isinstance(backward, KernelOp):
        its = backward._signature
        return [each.name for each in its.inputs], [each.name for each in its.outputs]
    takes = [] if backward is None else [*inspect.signature(backward).parameters]
    return takes, [f"d{each.name}" for each in forward.tensors]


def _returned(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
