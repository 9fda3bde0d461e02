"""Small stand-ins for CuPy, JAX and another library. Their arrays are NumPy's, and claim through
DLPack to be on a GPU."""

import ctypes
import struct
import sys
import weakref
from functools import partial, wraps
from types import ModuleType, SimpleNamespace

import numpy

state = SimpleNamespace(device=0, streams={}, made=[], exports=[])
"""CuPy's current device and streams; all that `empty` made, weakly; and each export's stream."""


def without_torch(body):
    @wraps(body)
    def run():
        assert "torch" not in sys.modules
        sys.modules["torch"] = None  # Importing it now fails.
        body()

    return run


class Device:
    def __init__(self, number):
        self.id = number

    def __enter__(self):
        self.before, state.device = state.device, self.id

    def __exit__(self, *_):
        state.device = self.before


class OnGpu(numpy.ndarray):
    number, is_bf16 = 0, False

    def __array_finalize__(self, origin):
        vars(self).update(getattr(origin, "__dict__", {}))

    @property
    def device(self):
        return Device(self.number)

    def __dlpack_device__(self):
        return (1, 0) if self.number is None else (2, self.number)

    def __dlpack__(self, *, stream, max_version):
        state.exports.append(stream)
        capsule = numpy.asarray(self).__dlpack__(max_version=max_version)
        open_capsule = ctypes.pythonapi.PyCapsule_GetPointer
        open_capsule.restype = ctypes.c_void_p
        tensor = open_capsule(ctypes.py_object(capsule), b"dltensor_versioned") + 32
        ctypes.memmove(tensor + 8, struct.pack("ii", 2, self.number), 8)
        if self.is_bf16:
            ctypes.memmove(tensor + 20, b"\4", 1)
        self.change_strides(ctypes.c_void_p.from_address(tensor + 32).value)
        return capsule

    def change_strides(self, address):
        pass

    @classmethod
    def of(cls, values, dtype="float32", device=0):
        array = numpy.array(values, "uint16" if dtype == "bfloat16" else dtype).view(cls)
        array.number, array.is_bf16 = device, dtype == "bfloat16"
        return array

    @classmethod
    def empty(cls, shape, dtype, device=None):
        array = cls.of(numpy.zeros(shape), dtype, state.device if device is None else device.id)
        state.made.append(weakref.ref(array))
        return array


class CuPyArray(OnGpu):
    def change_strides(self, address):
        """As CuPy does, it divides them as unsigned."""
        strides = [each % 2**64 // self.itemsize for each in self.strides]
        if address:
            ctypes.memmove(address, struct.pack(f"{self.ndim}Q", *strides), 8 * self.ndim)


class JaxArray(OnGpu):
    @classmethod
    def empty(cls, shape, dtype, **options):
        return super().empty(shape, jax.dtypes.canonicalize_dtype(dtype), **options)


class OtherArray(OnGpu):
    def __array_namespace__(self):
        return other


class BareArray:
    """It has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def _namespace(name, kind, **more):
    module = ModuleType(name)
    vars(module).update({key: it for key, it in vars(numpy).items() if not key.startswith("_")})
    vars(module).update(
        empty=kind.empty, broadcast_to=partial(numpy.broadcast_to, subok=True), **more
    )
    return module


def _current_stream(device):
    return SimpleNamespace(ptr=state.streams.get(device, 0))


cupy = _namespace(
    "cupy",
    CuPyArray,
    ndarray=CuPyArray,
    dtype=lambda name: name if name == "bfloat16" else numpy.dtype(name),
    cuda=SimpleNamespace(get_current_stream=_current_stream),
)
jnp, other = _namespace("jax.numpy", JaxArray), _namespace("other", OtherArray)
jax = SimpleNamespace(
    Array=JaxArray,
    core=SimpleNamespace(Tracer=type("Tracer", (), {})),
    dtypes=SimpleNamespace(canonicalize_dtype=lambda it: numpy.dtype(it).name.replace("64", "32")),
)


def install():
    sys.modules.update({"cupy": cupy, "jax": jax, "jax.numpy": jnp})
