"""The operators and the autograd node of fused functions. An operator takes its graph as text, so
an exported program needs nothing else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit._errors import InvalidArgumentError
from fusejit._runtime.graphs import Program, is_unseen
from fusejit._runtime.watchers import check_no_tangents, needs_gradient
from fusejit.library._operators import Kernel, define, library


def _chosen(graph: str, saves: bool) -> Program:
    return Program.of(graph).saving if saves else Program.of(graph)


def _define(name: str, last: str, fake: Kernel, kernel: Kernel) -> Kernel:
    schema = f"(str graph, Tensor[] inputs, SymInt[] rows, float[] numbers, {last}) -> Tensor[]"
    return define(name, schema, fake, CUDA=kernel, CPU=kernel)  # On the CPU it gives an error.


_forward = _define(
    "fused",
    "bool saves",
    lambda graph, inputs, rows, numbers, saves: _chosen(graph, saves).allocate(inputs[0], rows),
    lambda graph, inputs, rows, numbers, saves: _chosen(graph, saves).launch(inputs, rows, numbers),
)
_backward = _define(
    "fused_backward",
    "SymInt[] summed",
    lambda graph, inputs, rows, numbers, summed: Program.of(graph).allocate(
        inputs[0], rows, summed
    ),
    lambda graph, inputs, rows, numbers, summed: Program.of(graph).launch(
        inputs, rows, numbers, summed
    ),
)


def call(
    program: Program, inputs: list[Tensor], rows: list[Any], numbers: list[float]
) -> Sequence[Tensor]:
    check_no_tangents("a fused function", inputs)
    outputs: Sequence[Tensor]
    wanted = tuple([each.requires_grad for each in inputs])
    saves = torch.is_grad_enabled() and True in wanted and program.backward(wanted) is not None
    if not is_unseen(inputs):
        outputs = _forward(program.text, inputs, rows, numbers, saves)
    elif saves:
        outputs = _Direct.apply(program, rows, numbers, *inputs)  # type: ignore[no-untyped-call]
    else:
        outputs = program.launch(inputs, rows, numbers)
    return outputs


def _save(
    ctx: Any,
    program: Program,
    rows: Sequence[Any],
    numbers: Sequence[float],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    """Keeps only the inputs that the backward pass reads, unless it must run the forward again."""
    ctx.wanted = tuple([each.requires_grad for each in inputs])
    ctx.call = program, rows, numbers, [each.shape for each in inputs]
    backward = program.backward(ctx.wanted)
    kept = backward.inputs if backward else ()
    if len(outputs) < len(program.saving.outputs):
        kept = range(len(inputs))  # type: ignore[assignment]
    own = [each if at in kept else None for at, each in enumerate(inputs)]
    ctx.save_for_backward(*own, *outputs[len(program.outputs) :])
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[outputs[at] for at in program.untrained_outputs(ctx.wanted)])


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    program, rows, numbers, shapes = ctx.call
    count, saved = len(program.outputs), ctx.saved_tensors
    inputs, statistics, grads = [*saved[: len(shapes)]], saved[len(shapes) :], grads[:count]
    found: list[Tensor | None] = [None] * len(shapes)
    backward = program.backward(ctx.wanted, tuple([each is not None for each in grads]))
    if backward is None:
        return found
    if count + len(statistics) < len(program.saving.outputs):  # It was exported without gradients.
        statistics = _forward(
            program.text, [each.detach() for each in inputs], rows, numbers, True
        )[count:]

    known = [*inputs, *grads, *statistics]
    summed: list[Any] = []
    for at, (_, _, is_sum) in zip(backward.of, backward.program.outputs, strict=True):
        if is_sum:
            summed += (
                rows
                if at in program.tables
                else [*[1] * len(rows), *shapes[at][:-1]][len(shapes[at]) - 1 :]
            )
    own = (
        [known[at] for at in backward.inputs] or [each for each in grads if each is not None],
        rows,
        [numbers[at] for at in backward.numbers],
        summed,
    )
    is_direct = not needs_gradient(*own[0]) and is_unseen(own[0])
    results = backward.program.launch(*own) if is_direct else _backward(backward.program.text, *own)
    for at, result in zip(backward.of, results, strict=True):
        if at in program.tables:
            index = statistics[program.tables.index(at) - len(program.tables)].squeeze(-1)
            sums = result.new_zeros(shapes[at], dtype=torch.float32)
            found[at] = sums.index_put_((index,), result.float(), accumulate=True).to(result.dtype)
        else:
            found[at] = result if result.dim() == len(shapes[at]) else result.reshape(shapes[at])
    return found


class _Direct(torch.autograd.Function):
    """The same as the operator, without the dispatcher's cost."""

    @staticmethod
    def forward(
        ctx: Any, program: Program, rows: list[int], numbers: list[float], *inputs: Tensor
    ) -> Any:
        outputs = program.saving.launch(inputs, rows, numbers)
        _save(ctx, program, rows, numbers, inputs, outputs)
        return tuple(outputs[: len(program.outputs)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, None, *_gradients(ctx, grads)


def _setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    graph, tensors, rows, numbers, _ = inputs
    _save(ctx, Program.of(graph), rows, numbers, tensors, output)


def _refuse(*_: Any) -> None:
    raise InvalidArgumentError("a fused function's backward pass cannot be differentiated")


torch.library.register_autograd(
    "fusejit::fused",
    lambda ctx, grads: (
        None,
        _gradients(ctx, grads),
        [] if not ctx.call[1] else None,
        [] if not ctx.call[2] else None,
        None,
    ),
    setup_context=_setup_context,
    lib=library,
)
torch.library.register_autograd("fusejit::fused_backward", _refuse, lib=library)
