"""What a node of Dynamo's graph does, as far as its name and its example value tell."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx import Node, map_arg

from fusejit._fuse.constants import CASTS
from fusejit._fuse.results import leaves_of
from fusejit._fuse.shaping import VIEWS

_OPERATORS = {
    **{
        getattr(operator, name): name
        for name in "add sub mul pow neg abs lt le gt ge eq ne".split()
    },
    **{
        getattr(operator, f"i{name}"): f"{name}_"
        for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
    },
    operator.truediv: "div",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor",
    operator.invert: "bitwise_not",
    operator.matmul: "matmul",
    operator.getitem: "__getitem__",
    operator.setitem: "__setitem__",
}
_KEEP_STATISTICS = ("batch_norm", "instance_norm", "fake_quant")
"""Functions with these in their names change arguments, with no sign of it."""
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensors_of(nodes: Any) -> list[Tensor]:
    """The example tensors of a node, or of all that are in some arguments."""
    return [each for each in leaves_of(_examples(nodes)) if isinstance(each, Tensor)]


def _examples(item: Any) -> Any:
    if isinstance(item, dict):
        item = [*item.values()]
    return [*map(_examples, item)] if isinstance(item, (list, tuple)) else example(item)


def storages(nodes: Any) -> set[int]:
    """Tensors whose memory cannot be told, such as sparse ones, all count as sharing one."""
    return {_identity(it.untyped_storage()) if is_plain(it) else 0 for it in tensors_of(nodes)}


def _identity(storage: Any) -> int:
    return getattr(storage, "fusejit_identity", storage._cdata)  # type: ignore[no-any-return]


def note_same_memory(node: Node, source: Node) -> None:
    """For a node whose example is a copy, where the real tensor is not."""
    if is_plain(example(node)):
        example(node).untyped_storage().fusejit_identity = storages(source).pop()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.layout is torch.strided and not tensor.is_nested


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def hints(sizes: Iterable[Any]) -> list[Any]:
    """The values that they have in this call, with no guard. None where data decides."""
    return [each if isinstance(each, (int, float)) else each.node.hint for each in sizes]


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions from the outermost in memory. Those of size 1 stay where they are."""
    strides = hints(tensor.stride())
    places = [at for at, size in enumerate(hints(tensor.shape)) if size != 1]
    moved = dict(zip(places, sorted(places, key=lambda at: -strides[at]), strict=True))
    return [moved.get(at, at) for at in range(tensor.dim())]


def name_of(node: Node) -> str:
    """As the tracer spells it. Empty unless it is one of torch's own functions or methods."""
    if "fusejit_name" not in node.meta:
        node.meta["fusejit_name"] = _name(node)
    name: str = node.meta["fusejit_name"]
    return name


def _name(node: Node) -> str:
    target: Any = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return ""
    if target is getattr or target in _OPERATORS:
        return str(node.args[1]) if target is getattr else _OPERATORS[target]
    module = getattr(target, "__module__", None) or ""
    is_torchs = module in ("torch", "torch.functional", "torch.nn.functional") or (
        module.startswith("torch._C._") and module[9:] in "_nn _linalg _special _fft"
    )
    return target.__name__ if is_torchs and not isinstance(target, type) else ""


def label(node: Node) -> str:
    return name_of(node).strip("_") or getattr(node.target, "__name__", str(node.target))


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def is_view(node: Node) -> bool:
    """Whether it only gives its first operand's memory another look, or the same."""
    if "fusejit_view" not in node.meta:
        is_named = name_of(node) in VIEWS or name_of(node) in CASTS
        own = storages(node) if is_named and name_of(node) != "dropout" else set()
        node.meta["fusejit_view"] = bool(own) and own <= storages(node.args[:1])
    return bool(node.meta["fusejit_view"])


def is_opaque(node: Node) -> bool:
    """Whether it may do anything, such as change torch's settings or streams."""
    if node.op in ("placeholder", "get_attr") or "fusejit_op" in node.meta:
        return False
    if isinstance(example(node), _NUMBERS) and not tensors_of(node.all_input_nodes):
        return False
    name, is_called_for_effect = name_of(node), example(node) is None
    return not name or (is_called_for_effect and not is_in_place(node))


def is_in_place(node: Node) -> bool:
    name = name_of(node)
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_")


def written_by(node: Node) -> set[int]:
    """The storages that it may change."""
    if "fusejit_writes" not in node.meta:
        node.meta["fusejit_writes"] = _written_by(node)
    found: set[int] = node.meta["fusejit_writes"]
    return found


def _written_by(node: Node) -> set[int]:
    name, inputs = name_of(node), node.all_input_nodes
    if not node.op.startswith("call_") or is_view(node):
        return set()
    if isinstance(node.target, OpOverload) and not node.target._schema.is_mutable:
        return set()
    if isinstance(node.target, (OpOverload, OpOverloadPacket)):
        return storages(inputs)
    if is_opaque(node):
        return storages([it for it in tensors_of(inputs) if it.is_inference() or it._version])
    renormalises = name.startswith("embedding") and argument(node, 3, "max_norm") is not None
    if renormalises or any(each in name for each in _KEEP_STATISTICS):
        return storages(inputs[1:])
    # A result that shares an operand's memory may have been made there.
    shared = storages(node) & storages(inputs)
    return shared | storages([node.args[:1] if is_in_place(node) else (), node.kwargs.get("out")])


def call(node_op: str, target: Any, args: Any, kwargs: Any) -> Any:
    if node_op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def run(node: Node, values: dict[Node, Any]) -> Any:
    return call(node.op, node.target, *map_arg((node.args, node.kwargs), values.__getitem__))
