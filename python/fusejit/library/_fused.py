"""The operators and the autograd node of fused functions. An operator takes its graph as text, so
an exported program needs nothing else."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._runtime.graphs import Backward, Blanks, Flags, Program, allocate
from fusejit._runtime.watchers import check_no_tangents, is_unseen, needs_gradient
from fusejit.library._operators import Kernel, define, library


def _define(name: str, last: str, prepare: Any) -> Kernel:
    """`prepare` gives the program to run, and its blanks."""

    def fake(graph: str, inputs: Any, rows: Any, numbers: Any, other: Any) -> list[Tensor]:
        return allocate(inputs[0], prepare(Program.of(graph), rows, other)[1])

    def kernel(graph: str, inputs: Any, rows: Any, numbers: Any, other: Any) -> Any:
        program, blanks = prepare(Program.of(graph), rows, other)
        return program.launch(inputs, numbers, blanks)

    schema = f"(str graph, Tensor[] inputs, SymInt[] rows, float[] numbers, {last}) -> Tensor[]"
    return define(name, schema, fake, CUDA=kernel, CPU=kernel)  # On the CPU it gives an error.


def _prepare_forward(program: Program, rows: Sequence[Any], saves: bool) -> tuple[Program, Blanks]:
    chosen = program.saving if saves else program
    return chosen, chosen.blanks(rows)


_forward = _define("fused", "bool saves", _prepare_forward)
_backward = _define(
    "fused_backward", "SymInt[] summed", lambda its, rows, summed: (its, its.blanks(rows, summed))
)


class Node:
    """All of a call's place in autograd's graph that the inputs' shapes and flags decide."""

    def __init__(self, program: Program, rows: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        self.program, self.rows, self.count = program, rows, len(program.outputs)
        self.shapes = [each.shape for each in inputs]
        self.wanted = tuple([each.requires_grad for each in inputs])
        self.backward = program.backward(self.wanted)
        self.passes: dict[Flags, tuple[Backward, list[Any], Blanks] | None] = {}
        """By which outputs have a gradient: the program, its `summed` and its blanks."""

    @cached_property
    def blanks(self) -> Blanks:
        return self.program.saving.blanks(self.rows)

    def save(
        self,
        ctx: Any,
        numbers: Sequence[float],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """Keeps only the inputs that the backward pass reads, unless it runs the forward again."""
        ctx.call = self, numbers
        kept: Sequence[int] = self.backward.inputs if self.backward else ()
        if len(outputs) < len(self.blanks):
            kept = range(len(inputs))
        own = [each if at in kept else None for at, each in enumerate(inputs)]
        ctx.save_for_backward(*own, *outputs[self.count :])
        ctx.set_materialize_grads(False)
        if untrained := self.program.untrained_outputs(self.wanted):
            ctx.mark_non_differentiable(*[outputs[at] for at in untrained])

    def plan_pass(self, given: Flags) -> tuple[Backward, list[Any], Blanks] | None:
        backward, rows = self.program.backward(self.wanted, given), self.rows
        if backward is None:
            return None
        summed: list[Any] = []
        for at, (_, _, is_sum) in zip(backward.of, backward.program.outputs, strict=True):
            if is_sum and at in self.program.tables:
                summed += rows
            elif is_sum:
                summed += [*[1] * len(rows), *self.shapes[at][:-1]][len(self.shapes[at]) - 1 :]
        return backward, summed, backward.program.blanks(rows, summed)

    def gradients(
        self, saved: Sequence[Any], numbers: Sequence[float], grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        program, shapes, grads = self.program, self.shapes, grads[: self.count]
        inputs, statistics = saved[: len(shapes)], saved[len(shapes) :]
        found: list[Tensor | None] = [None] * len(shapes)
        if (given := tuple([each is not None for each in grads])) not in self.passes:
            self.passes[given] = self.plan_pass(given)
        if (planned := self.passes[given]) is None:
            return found
        backward, summed, blanks = planned
        if self.count + len(statistics) < len(self.blanks):  # It was exported without gradients.
            detached = [each.detach() for each in inputs]
            statistics = _forward(program.text, detached, self.rows, numbers, True)[self.count :]

        known: list[Any] = [*inputs, *grads, *statistics]
        own = [known[at] for at in backward.inputs] or [it for it in grads if it is not None]
        numbers = [numbers[at] for at in backward.numbers]
        if not needs_gradient(*own) and is_unseen(own):
            results = backward.program.launch(own, numbers, blanks)
        else:
            results = _backward(backward.program.text, own, self.rows, numbers, summed)
        for at, result in zip(backward.of, results, strict=True):
            if at in program.tables:
                index = statistics[program.tables.index(at) - len(program.tables)].squeeze(-1)
                sums = result.new_zeros(shapes[at], dtype=torch.float32)
                sums.index_put_((index,), result.float(), accumulate=True)
                found[at] = sums.to(result.dtype)
            else:
                found[at] = result if result.dim() == len(shapes[at]) else result.view(shapes[at])
        return found


def call(
    program: Program,
    inputs: list[Tensor],
    rows: list[Any],
    numbers: list[float],
    nodes: dict[Flags, Node],
) -> Sequence[Tensor]:
    """`nodes` is kept between calls with the same shapes."""
    check_no_tangents("a fused function", inputs)
    outputs: Sequence[Tensor]
    wanted = tuple([each.requires_grad for each in inputs])
    saves = torch.is_grad_enabled() and True in wanted and program.backward(wanted) is not None
    if not is_unseen(inputs):
        outputs = _forward(program.text, inputs, rows, numbers, saves)[: len(program.outputs)]
    elif saves:
        node = nodes.get(wanted) or nodes.setdefault(wanted, Node(program, rows, inputs))
        outputs = _Direct.apply((node, numbers), *inputs)  # type: ignore[no-untyped-call]
    else:
        outputs = program.launch(inputs, numbers, program.blanks(rows))
    return outputs


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    node: Node = ctx.call[0]
    return node.gradients(ctx.saved_tensors, ctx.call[1], grads)


class _Direct(torch.autograd.Function):
    """The same as the operator, without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Node, list[float]], *inputs: Tensor) -> Any:
        node, numbers = call
        outputs = node.program.saving.launch(inputs, numbers, node.blanks)
        node.save(ctx, numbers, inputs, outputs)
        return tuple(outputs[: node.count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *_gradients(ctx, grads)


def _setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    graph, tensors, rows, numbers, _ = inputs
    Node(Program.of(graph), rows, tensors).save(ctx, numbers, tensors, output)


def _refuse(*_: Any) -> None:
    raise InvalidArgumentError("a fused function's backward pass cannot be differentiated")


torch.library.register_autograd(
    "fusejit::fused",
    lambda ctx, grads: (
        None,
        _gradients(ctx, grads),
        [] if not ctx.call[0].rows else None,
        [] if not ctx.call[1] else None,
        None,
    ),
    setup_context=_setup_context,
    lib=library,
)
torch.library.register_autograd("fusejit::fused_backward", _refuse, lib=library)
