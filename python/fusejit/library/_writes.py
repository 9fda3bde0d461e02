"""Writing to an argument in a program that torch functionalizes, as torch.compile does.

Torch's own rule for such an operator rebuilds the view from its offset in a storage, which goes
wrong with dynamic shapes, with inputs that have an offset, and where Inductor drops a copy. Its
rules for copy_() and index_put_() on a view are right, but Inductor then copies all of the view or
of its base. So here an operator is given the whole base, and the view's place relative to it.
Inductor runs that on the caller's memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from fusejit.library._copies import copy_to_write, mark_written
from fusejit.library._operators import Kernel, define, library


class _Place(NamedTuple):
    """Where a view lies in a base that has these strides."""

    base_strides: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, view: Tensor, base: Tensor) -> "_Place":
        """In a traced base that has no offset."""
        base_strides, shape, strides = (
            [_restated(each) for each in numbers]
            for numbers in (base.stride(), view.shape, view.stride())
        )
        return cls(base_strides, shape, strides, _restated(view.storage_offset()))

    def suits(self, base: Tensor) -> bool:
        if base.stride() == tuple(self.base_strides):
            return True
        dimensions = zip(base.shape, base.stride(), self.base_strides, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in dimensions)

    def view_of(self, base: Tensor) -> Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def functionalize_by(name: str, rule: Kernel) -> None:
    """`rule` takes the operator's arguments, and does its work with other operators."""

    def apply(mode: Any, _: object, types: Sequence[type], arguments: Any, __: object) -> Any:
        if not set(types) <= {Tensor, FakeTensor, FunctionalTensor}:
            return NotImplemented  # Subclasses go first.
        with mode:
            return rule(*arguments)

    torch.library.register_torch_dispatch(
        f"fusejit::{name}", FunctionalTensorMode, apply, lib=library
    )


def define_within(name: str, inputs: str, returns: str, write: Kernel, fake: Kernel) -> Kernel:
    """Defines `<name>_within`, which does `write(view, *inputs)` at a place in a base.

    Returns what rules call in place of `write`.
    """

    def kernel(base: Tensor, *arguments: Any) -> Any:
        place, rest = _Place(*arguments[:4]), arguments[4:]
        if place.suits(base):
            return write(place.view_of(base), *rest)
        # Inductor may pad a tensor that the program itself made.
        unpadded = base.new_empty_strided(base.shape, place.base_strides).copy_(base)
        result = write(place.view_of(unpadded), *rest)
        base.copy_(unpadded)
        return result

    operator = define(
        f"{name}_within",
        "(Tensor(a!) base, SymInt[] base_strides, SymInt[] shape, SymInt[] strides, SymInt offset, "
        f"{inputs}) -> {returns}",
        lambda base, *arguments: fake(base.new_empty(_Place(*arguments[:4]).shape), *arguments[4:]),
        CompositeExplicitAutograd=kernel,
    )

    def traced(view: Any, *rest: Any) -> Any:
        base, copy, place = _locate(view)
        result = operator(copy, *place, *rest)
        base.copy_(copy)  # Inductor drops this. Other backends need it to keep the base's offset.
        mark_written(base)
        return result

    return traced


def _locate(view: Any) -> tuple[Any, Any, _Place]:
    """The view's base, or failing that the view; a copy of that; and the view's place there."""
    base = get_base(view)
    if base is not None and base.dtype == view.dtype and not base.is_neg():
        copy, old = copy_to_write(base), base.from_functional()
        # Torch takes the view anew from whatever is the base's value.
        _set_value(base, copy.from_functional())
        found = view.from_functional()
        _set_value(base, old)
        if found.untyped_storage() is copy.from_functional().untyped_storage():
            return base, copy, _Place.of(found, copy)
    copy = copy_to_write(view)
    return view, copy, _Place.of(copy, copy)


def _restated(number: Any) -> Any:
    """A size, stride or offset that the program works out from its symbols, not from a tensor.

    Inductor takes a symbolic storage_offset() for 0. And a read of the copy's strides would move
    the copy ahead of the base's other readers, so that it could not be left out.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if isinstance(number, int):
        return number
    formula, shapes = number.node.expr, number.node.shape_env
    if mode := get_proxy_mode():
        # A size that depends on data gets a new symbol in each trace, which is then renamed to the
        # first. The tracer knows where it comes from only by the new name.
        sources = mode.tracer.sympy_expr_tracker
        sources |= {
            first: sources[new]
            for new, first in shapes.unbacked_renamings.items()
            if new in sources
        }
    symbols = {each: shapes.create_symintnode(each, hint=None) for each in formula.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, symbols, formula)


def _set_value(tensor: Any, value: Tensor) -> None:
    tensor.replace_(value)
    tensor.commit_update()
    tensor.sync()


def _copy(view: Tensor, value: Tensor) -> None:
    view.copy_(value)


_copy_within = define_within("copy", "Tensor value", "()", _copy, lambda *_: None)


def assign(target: Tensor, value: Tensor) -> None:
    """copy_() for rules, which leaves the rest of the target's base alone."""
    offset = target.storage_offset()
    is_view = get_base(target) is not None or not isinstance(offset, int) or offset != 0
    # Inductor can leave out a plain copy, but views of the result then forget the target's layout.
    (_copy_within if is_view or not target.is_contiguous() else _copy)(target, value)


assign_operator = define(
    "assign",
    "(Tensor(a!) target, Tensor value) -> ()",
    lambda *_: None,
    CompositeExplicitAutograd=_copy,
    Negative=_copy,
)
"""The same for Python code that torch.compile traces."""
functionalize_by("assign", assign)
