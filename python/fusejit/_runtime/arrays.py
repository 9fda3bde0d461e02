"""What DLPack does not say of another library than torch: its stream, and how it allocates."""

from __future__ import annotations

import sys

from fusejit._errors import InvalidArgumentError
from fusejit._runtime.streams import stream_handle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

_ON_GPU = 2, 13
"""DLPack's numbers for a GPU's own memory and for managed memory."""


class Library:
    """Any that follows the array API standard. One without a `namespace` can only be read."""

    is_immutable = False

    def __init__(self, name: str, namespace: Any) -> None:
        self.name, self._namespace = name, namespace

    @property
    def namespace(self) -> Any:
        if self._namespace is None:
            raise InvalidArgumentError(
                f"this call needs a new array, and {self.name} has no __array_namespace__ to make "
                "one with; convert its arrays with cupy.from_dlpack"
            )
        return self._namespace

    def stream(self, device: int) -> int | None:
        """The one that it now works on, if it tells."""
        return None

    def beside(self, like: Any, work: Callable[..., Any], *arguments: Any) -> Any:
        """Does some of its own work on the device of `like`."""
        return work(*arguments)

    def dtype(self, name: str) -> Any:
        if not hasattr(self.namespace, name):
            raise InvalidArgumentError(f"{self.name} has no arrays of {name}")
        return getattr(self.namespace, name)

    def held_as(self, name: str) -> str:
        """The type that its arrays have in place of that one."""
        return name

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return self.namespace.empty(shape, dtype=self.dtype(dtype), device=like.device)

    def empty_like(self, model: Any) -> Any:
        """It lies in memory as the model does, if the library can see to that."""
        return self.namespace.empty_like(model)

    def filled(self, room: Any, array: Any) -> Any:
        room[...] = array
        return room

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return self.namespace.broadcast_to(array, shape)

    def astype(self, array: Any, dtype: str) -> Any:
        return self.namespace.astype(array, self.dtype(dtype))

    def permute(self, array: Any, order: Sequence[int]) -> Any:
        return self.namespace.permute_dims(array, tuple(order))


class _CuPy(Library):
    def stream(self, device: int) -> int:
        return stream_handle(self.namespace.cuda.get_current_stream(device))

    def beside(self, like: Any, work: Callable[..., Any], *arguments: Any) -> Any:
        with like.device:
            return work(*arguments)

    def dtype(self, name: str) -> Any:
        if name.startswith("float8"):
            raise InvalidArgumentError(f"cupy has no arrays of {name}")
        return self.namespace.dtype(name)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return self.beside(like, self.namespace.empty, shape, self.dtype(dtype))

    def empty_like(self, model: Any) -> Any:
        return self.beside(model, super().empty_like, model)

    def filled(self, room: Any, array: Any) -> Any:
        return self.beside(room, super().filled, room, array)

    def astype(self, array: Any, dtype: str) -> Any:
        return array.astype(self.dtype(dtype))

    def permute(self, array: Any, order: Sequence[int]) -> Any:
        return array.transpose(tuple(order))


class _Jax(Library):
    is_immutable = True
    """It does not flag its exports as read-only, but shares and caches its arrays' values."""

    def held_as(self, name: str) -> str:
        return str(sys.modules["jax"].dtypes.canonicalize_dtype(self.dtype(name)))

    def filled(self, room: Any, array: Any) -> Any:
        return room.at[...].set(array)


_by_type: dict[type, Library] = {}
_by_name: dict[str, Library] = {}


def library_of(array: Any) -> Library:
    """Arrays of one kind give the same object."""
    if type(array) not in _by_type:
        found = _new_library(array)
        _by_type[type(array)] = _by_name.setdefault(found.name, found)
    return _by_type[type(array)]


def _new_library(array: Any) -> Library:
    cupy, jax = sys.modules.get("cupy"), sys.modules.get("jax")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return _CuPy("cupy", cupy)
    if jax is not None and isinstance(array, jax.Array):
        return _Jax("jax", sys.modules.get("jax.numpy"))
    if hasattr(array, "__array_namespace__"):
        namespace = array.__array_namespace__()
        return Library(namespace.__name__, namespace)
    return Library(f"{type(array).__module__}.{type(array).__qualname__}", None)


def has_dlpack(item: object) -> bool:
    """From NumPy 2.6 on its scalars have it too, but they count as numbers."""
    scalar = getattr(sys.modules.get("numpy"), "generic", ())
    return hasattr(type(item), "__dlpack_device__") and not isinstance(item, scalar)


def is_array(item: object) -> bool:
    """Of another library than torch, on any device."""
    torch = sys.modules.get("torch")
    return has_dlpack(item) and not (torch is not None and isinstance(item, torch.Tensor))


def first_on_gpu(items: Sequence[Any]) -> Any:
    """The first such array on a GPU, or None. None too if JAX is tracing any of the items."""
    jax = sys.modules.get("jax")
    if jax is not None and any(isinstance(each, jax.core.Tracer) for each in items):
        return None
    return next((it for it in items if is_array(it) and it.__dlpack_device__()[0] in _ON_GPU), None)
