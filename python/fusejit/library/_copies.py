"""The copies that a functionalized program writes to, and which of them Inductor may leave out.

Inductor drops each clone() that keeps its source's layout, and later turns copies of an input into
the input itself. Together those can make a user's clone the caller's memory. So clones are watched
while a program is traced, and one that is written, or is of something written, stays a copy.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from fusejit.library._operators import define

_clones: WeakSet[torch.UntypedStorage] = WeakSet()
_written: WeakSet[torch.UntypedStorage] = WeakSet()


def copy_to_write(tensor: Any) -> Any:
    """It has the tensor's strides, and no offset."""
    storage = tensor.elem.untyped_storage()
    return (_strided_copy if storage in _clones and storage not in _written else _lazy_copy)(tensor)


def mark_written(tensor: Any) -> None:
    _written.add(tensor.elem.untyped_storage())


def _allocate(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride())


def _copy(x: Tensor) -> Tensor:
    return _allocate(x).copy_(x)


def _fake_lazy_copy(x: Tensor) -> Tensor:
    # Importing Inductor takes seconds, so that waits until a program has this operator.
    from fusejit.library._inductor import leave_out_where_possible

    leave_out_where_possible(_lazy_copy)
    return _allocate(x)


_SCHEMA = "(Tensor x) -> Tensor"
_strided_copy = define("strided_copy", _SCHEMA, _allocate, CompositeExplicitAutograd=_copy)
_lazy_copy = define("lazy_copy", _SCHEMA, _fake_lazy_copy, CompositeExplicitAutograd=_copy)
"""Inductor gives x itself if nothing else needs its values."""


def _watch(mode: Any, clone: Any, types: Sequence[type], arguments: Any, options: Any) -> Any:
    source, copy = arguments[0], mode.__torch_dispatch__(clone, types, arguments, options)
    if not (_is_traced(source) and _is_traced(copy) and copy.dtype == source.dtype):
        return copy
    if source.elem.untyped_storage() in _written:
        with mode:
            return _lazy_copy(copy)
    _clones.add(copy.elem.untyped_storage())
    return copy


def _is_traced(value: object) -> bool:
    return isinstance(value, FunctionalTensor) and value.layout == torch.strided


torch.library.register_torch_dispatch("aten::clone", FunctionalTensorMode, _watch)
torch.library.register_torch_dispatch("aten::_to_copy", FunctionalTensorMode, _watch)
