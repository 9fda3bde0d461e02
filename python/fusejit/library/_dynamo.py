"""What torch.compile assumes about a program's inputs without checking, where an op depends on it.

Importing this imports Dynamo, which takes seconds. Dynamo traces the public functions, and runs
what they give to comptime() on its own records of their variables.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import ConstantVariable, NumpyNdarrayVariable
from torch.utils._pytree import tree_leaves

from fusejit._errors import InvalidArgumentError


def checked(name: str, argument: str, value: Any, is_written: bool) -> Any:
    """The value as an operator takes it."""
    if isinstance(value, torch.Tensor):
        comptime(_check_tensor)
    elif value is not None:
        comptime(_fix_option)
    return value


def _open(context: Any) -> tuple[Any, Any, str]:
    """The tracer of checked(), its record of `value`, and the words for that in an error."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    words = (context.get_local(each).as_python_constant() for each in ("name", "argument"))
    return tracer, tracer.symbolic_locals["value"].realize(), ": ".join(words)


def _fix_option(context: Any) -> None:
    """Dynamo takes a NumPy scalar for a tensor. This makes it a constant of the program."""
    tracer, value, what = _open(context)
    if not isinstance(value, NumpyNdarrayVariable):
        return
    given = value.as_proxy().node.meta.get("grapharg")
    if given is None:
        raise TypeError(
            f"{what} is worked out with NumPy inside torch.compile, which makes it a tensor; "
            "use Python's floats and math, or work it out beforehand"
        )
    _pin(given.source.base, "item")
    tracer.symbolic_locals["value"] = ConstantVariable.create(given.example.item())


def _check_tensor(context: Any) -> None:
    tracer, value, what = _open(context)
    program, node = tracer.output, value.as_proxy().node
    backend = getattr(program.compiler_fn, "__name__", None)
    if program.export or backend == "eager":
        return
    if backend == "inductor" and _is_from_negated_input(node):
        raise InvalidArgumentError(
            f"{what} comes from a lazily negated input, whose sign Inductor loses; "
            "pass z itself, and take z.conj().imag inside the compiled function"
        )
    tensor = node.meta["example_value"]
    is_written = context.get_local("is_written").as_python_constant()
    if is_written:  # The program may use its other inputs only later.
        program.add_graph_finalizer(partial(_pin_merged_inputs, what, tensor, program))
    if (is_written or backend == "inductor") and _has_absolute_offset(node):
        for each in _inputs_under(tensor, program):
            if each.example.storage_offset() != 0 and (is_written or torch.__version__ < "2.16"):
                raise InvalidArgumentError(
                    f"{what} comes from as_strided() with an offset, of an input that has its own, "
                    "and torch.compile would add the two; write x[start:].as_strided(size, stride)"
                )
            _pin(each.source, "storage_offset")


def _pin_merged_inputs(what: str, written: Any, program: Any, module: torch.fx.GraphModule) -> None:
    """Torch replaces inputs that may overlap with their base, and views at this call's offsets.

    It neither guards on those nor has them in the key of its disk cache, as it has the graph.
    """
    inputs, graph = _inputs_under(written, program), module.graph
    overlapping = compute_overlapping_tensors([each.example for each in inputs], symbolic=False)
    merged = [inputs[i] for i in sorted(overlapping)]
    nodes = [each for each in graph.nodes if any(each.meta.get("grapharg") is x for x in inputs)]
    if not merged or "fusejit_pinned" in nodes[0].meta:
        return
    bases = [each.example._base for each in merged if each.example._base is not None]
    if bases and bases[0].storage_offset() != 0:
        raise InvalidArgumentError(
            f"{what} is one of several inputs from a detached slice, which torch.compile would "
            "misplace; pass that slice, and take the views inside the compiled function"
        )
    storage, *others = (_result_of(each.source, "untyped_storage") for each in merged)
    for other in others:
        install_guard(storage.make_guard(partial(GuardBuilder.DUPLICATE_INPUT, source_b=other)))
    # The program gets the value of a symbol at each call.
    fixed = [each for each in merged if isinstance(each.fake_tensor.storage_offset(), int)]
    for each in fixed:
        _pin(each.source, "storage_offset")
    key = [each.fake_tensor.storage_offset() for each in merged]
    if not bases or isinstance(written.untyped_storage().nbytes(), int):
        _pin(storage, "nbytes")
        key.append(merged[0].example.untyped_storage().nbytes())
    with graph.inserting_before(graph.find_nodes(op="output")[0]):
        graph.call_function(torch._assert, (True, str(key)))
    # Under inference_mode, torch gets the base's size wrong if the first input has no offset.
    last = max(nodes, key=lambda each: each.meta["grapharg"].example.storage_offset())
    if last is not nodes[0]:
        nodes[0].prepend(last)
    last.meta["fusejit_pinned"] = True
    module.recompile()


def _inputs_under(tensor: Any, program: Any) -> list[Any]:
    """Those that the program has used so far, and that share the tensor's storage."""
    return [each for each in program.graphargs if _share_storage(each.fake_tensor, tensor)]


def _share_storage(*pair: Any) -> bool:
    have_one = all(torch.is_tensor(each) and torch._C._has_storage(each) for each in pair)
    return have_one and pair[0].untyped_storage() is pair[1].untyped_storage()


def _lineage(view: Any, is_alias: Callable[[Any], bool]) -> Iterator[Any]:
    """The node, the one that it is a view of, and so on. Those of split() give several views."""
    while any(map(is_alias, tree_leaves(view.meta.get("example_value")))):
        yield view
        if not view.all_input_nodes:
            return
        view = view.all_input_nodes[0]


def _is_from_negated_input(view: Any) -> bool:
    negated = _lineage(view, lambda each: torch.is_tensor(each) and each.is_neg())
    return any(each.op == "placeholder" for each in negated)


def _has_absolute_offset(view: Any) -> bool:
    return any(
        each.target in ("as_strided", torch.as_strided)
        and (each.args[3:] or [each.kwargs.get("storage_offset")])[0] is not None
        for each in _lineage(view, partial(_share_storage, view.meta["example_value"]))
    )


def _result_of(source: Any, method: str) -> Any:
    return CallFunctionNoArgsSource(AttrSource(source, method))


def _pin(source: Any, method: str) -> None:
    """Has the program compiled again when the method gives another value."""
    install_guard(_result_of(source, method).make_guard(GuardBuilder.EQUALS_MATCH))
