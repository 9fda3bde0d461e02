"""What reaches the driver when a user's kernel is launched, seen through the stand-in driver."""

import ctypes
import struct
import sys
import threading
import time
from types import SimpleNamespace

import numpy
import pytest

import fusejit
from processes import in_forked_child, on_stand_in_driver
from sources import SCALE, SLOW


class DeviceArray:
    """A NumPy array that claims through DLPack to be on a GPU."""

    def __init__(self, array, device=0):
        self.array, self.device = array, device
        self.address = array.ctypes.data

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream, **version):
        self.stream = stream
        capsule = self.array.__dlpack__(**version)
        open_capsule = ctypes.pythonapi.PyCapsule_GetPointer
        open_capsule.restype = ctypes.c_void_p
        name, offset = (b"dltensor_versioned", 40) if version else (b"dltensor", 8)
        place = open_capsule(ctypes.py_object(capsule), name) + offset
        ctypes.memmove(place, struct.pack("ii", 2, self.device), 8)
        return capsule


class OldDeviceArray(DeviceArray):
    def __dlpack__(self, *, stream):
        return super().__dlpack__(stream=stream)


class CopiedDeviceArray(DeviceArray):
    def __dlpack__(self, *, stream, **version):
        return super().__dlpack__(stream=stream, copy=True, **version)


def floats(device=0):
    return DeviceArray(numpy.zeros(8, numpy.float32), device)


def driver():
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_argument.restype = library.stand_in_new_stream.restype = ctypes.c_void_p
    library.stand_in_summary.restype = library.stand_in_waits.restype = ctypes.c_char_p
    library.stand_in_was_cooperative.restype = ctypes.c_bool
    return library


def last_launch():
    return driver().stand_in_summary().decode()


def passed(parameter, value, layout, **options):
    """Launches `k(parameter)` with `value`, and reads back what the driver got."""
    source = f"#include <cuda_fp16.h>\nstruct Pair {{ int a; float b; }};\n__global__ void k({parameter}) {{}}"  # noqa: E501
    fusejit.Kernel(source, "k").launch(value, grid=1, block=1, **options)
    data = ctypes.string_at(driver().stand_in_argument(0), struct.calcsize(layout))
    return struct.unpack(layout, data)


def refused(parameter, value, message):
    with pytest.raises(fusejit.InvalidArgumentError, match=f"argument 1.*{message}"):
        passed(parameter, value, "b")


@on_stand_in_driver
def test_numbers_take_their_parameters_type():
    assert passed("int", -(2**31), "i") == (-(2**31),)
    assert passed("int", numpy.int64(7), "i") == (7,)
    assert passed("short", True, "h") == (1,)
    assert passed("size_t", 2**64 - 1, "Q") == (2**64 - 1,)
    assert passed("long long", -(2**63), "q") == (-(2**63),)
    assert passed("bool", True, "?") == (True,)
    assert passed("bool", numpy.True_, "?") == (True,)
    assert passed("int", ctypes.c_int(-3), "i") == (-3,)
    assert passed("float", ctypes.c_float(0.5), "f") == (0.5,)
    assert passed("float", 2, "f") == (2.0,)
    assert passed("float", numpy.float32(0.5), "f") == (0.5,)
    assert passed("float", float("inf"), "f") == (float("inf"),)
    assert passed("double", 0.1, "d") == (0.1,)
    for parameter, value in [
        ("int", 2**31),
        ("int", -(2**31) - 1),
        ("unsigned", -1),
        ("size_t", 2**64),
        ("bool", 2),
        ("float", 1e39),
    ]:
        refused(parameter, value, "out of range")
    refused("int", 1.0, "float is not an integer")
    refused("float", "1", "str is not a number")
    refused("float", None, "is not a number")
    refused("long long", floats(), "only be passed to a pointer")


@on_stand_in_driver
def test_other_values_are_passed_as_bytes():
    assert passed("Pair", struct.pack("if", 3, 0.5), "if") == (3, 0.5)
    assert passed("Pair", numpy.array((3, 0.5), "i4,f4"), "if") == (3, 0.5)
    assert passed("int2", (ctypes.c_int * 2)(4, 5), "ii") == (4, 5)
    assert passed("__half", numpy.float16(1.5), "e") == (1.5,)
    assert passed("__half", SimpleNamespace(tobytes=lambda: b"ab"), "2s") == (b"ab",)
    refused("Pair", b"1234", "has 4 bytes, and the parameter 8")
    refused("__half", 1.5, "no bytes to copy")


@on_stand_in_driver
def test_a_pointer_to_a_vector_needs_the_vectors_alignment():
    memory = numpy.zeros(64, numpy.uint8)
    memory = memory[-memory.ctypes.data % 32 :]
    for vector, alignment in ("uint4", 16), ("uchar4", 4), ("short2", 4), ("ulonglong2", 16):
        aligned = DeviceArray(memory[alignment:])
        assert passed(f"{vector}*", aligned, "Q") == (aligned.address,)
        refused(f"{vector}*", DeviceArray(memory[alignment // 2 :]), f"multiple of {alignment} ")


@on_stand_in_driver
def test_arrays_are_checked_against_their_pointers():
    array = floats()
    for parameter in "float*", "const float* __restrict__", "void*", "float4*", "char*":
        assert passed(parameter, array, "Q") == (array.address,)
    assert array.stream == 1
    assert passed("float*", OldDeviceArray(array.array), "Q") == (array.address,)
    assert passed("float*", None, "Q") == (0,)
    assert passed("float*", 4096, "Q") == (4096,)
    assert passed("float*", ctypes.c_void_p(4096), "Q") == (4096,)
    assert passed("float*", ctypes.c_void_p(), "Q") == (0,)
    refused("const float4*", DeviceArray(array.array[2:]), "multiple of 16 bytes")
    integers = DeviceArray(numpy.zeros(2, numpy.int32))
    assert passed("unsigned*", integers, "Q") == (integers.address,)
    refused("const __half*", array, "holds fp32, not fp16")
    refused("int*", array, "holds fp32, not int32")
    refused("long long*", integers, "holds int32, not int64")
    refused("const volatile long*", integers, "holds int32, not int64")
    refused("unsigned long*", integers, "holds int32, not uint64")
    refused("unsigned*", array, "holds fp32, not uint32")
    assert passed("unsigned char*", array, "Q") == (array.address,)
    refused("float*", DeviceArray(numpy.zeros(2, numpy.complex64)), "does not hold fp32")
    refused("float*", numpy.zeros(2, numpy.float32), "not on a GPU")
    refused("float*", 1.5, "not an array, an address or None")

    sliced = DeviceArray(array.array[1::2])
    refused("float*", sliced, "not contiguous")
    assert passed("float*", sliced, "Q", strided=True) == (array.address + 4,)
    array.array.flags.writeable = False
    refused("float*", array, "read-only")
    assert passed("const float*", array, "Q") == (array.address,)


@on_stand_in_driver
def test_writes_that_would_be_lost_or_unseen_are_refused():
    copied = CopiedDeviceArray(floats().array)
    refused("float*", copied, "gave a copy")
    assert passed("const float*", copied, "Q") != (copied.address,)

    class Immutable(DeviceArray):
        pass

    sys.modules["jax"] = SimpleNamespace(Array=Immutable)
    array = Immutable(floats().array)
    refused("float*", array, "JAX's arrays are read-only")
    assert passed("const float*", array, "Q") == (array.address,)


@on_stand_in_driver
def test_a_librarys_later_work_waits_for_the_launch():
    class CuPyArray(DeviceArray):
        pass

    own, other = driver().stand_in_new_stream(0), driver().stand_in_new_stream(0)
    cuda = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=own))
    sys.modules["cupy"] = SimpleNamespace(ndarray=CuPyArray, cuda=cuda)
    known, unknown = CuPyArray(floats().array), floats()
    scale = fusejit.Kernel(SCALE, "scale<float, 8>")

    def waits(*arrays, **options):
        scale.launch(*arrays, 1, grid=1, block=1, **options)
        return driver().stand_in_waits().decode()

    assert waits(known, known) == waits(known, None, stream=own) == waits(None, None) == ""
    assert waits(known, known, stream=other) == f"{own} waits for {other}"
    assert waits(unknown, unknown) == "the host waits for 0"
    assert waits(known, unknown) == f"the host waits for {own}"
    assert unknown.stream == own
    driver().stand_in_begin_graph(ctypes.c_void_p(other))
    assert waits(unknown, unknown, stream=other) == waits(known, known, stream=other) == ""


@on_stand_in_driver
def test_cooperative_reaches_the_driver():
    for options, wanted in ({}, False), ({"cooperative": True}, True):
        passed("int", 0, "i", **options)
        assert driver().stand_in_was_cooperative() == wanted


@on_stand_in_driver
def test_geometry_devices_and_streams():
    scale = fusejit.Kernel(SCALE, "scale<float, 8>")
    scale.launch(floats(1), floats(1), 1, grid=(4, 2), block=[8, 2, 2], cluster=2, shared_bytes=64)
    assert last_launch() == "device 1 stream 0 grid 4,2,1 block 8,2,2 cluster 2,1,1 shared 64"

    stream, x = driver().stand_in_new_stream(1), floats(1)
    scale.launch(x, x, 1, grid=3, block=32, stream=stream)
    assert last_launch().startswith(f"device 1 stream {stream} grid 3,1,1")
    assert x.stream == stream

    for arguments, options, message in [
        ((x, floats(0), 1), {}, "argument 2: it is on device 0, but the launch is on device 1"),
        ((x, x, 1), {"device": "cpu"}, "must be a CUDA device"),
        ((x, x, 1), {"device": SimpleNamespace(id=1, platform="cpu")}, "must be a CUDA device"),
        ((x, x, 1), {"device": "cuda:0"}, "argument 1: it is on device 1"),
        ((floats(), None, 1), {"stream": stream}, "stream is on device 1"),
        ((x, x, 1), {"stream": "main"}, "must be a CUDA stream"),
        ((x, x), {}, r"takes 3 argument\(s\), but was given 2"),
        ((x, x, 1), {"grid": 8 / 2}, "grid is 4.0; it must be an integer"),
        ((x, x, 1), {"grid": (1, 1, 1, 1)}, "a tuple of one to three"),
        ((x, x, 1), {"block": 2048}, "the block is"),
        ((x, x, 1), {"shared_bytes": -1}, "must not be negative"),
    ]:
        with pytest.raises(fusejit.InvalidArgumentError, match=message):
            scale.launch(*arguments, **{"grid": 1, "block": 1} | options)


@on_stand_in_driver
def test_a_loaded_kernel_follows_new_settings():
    scale = fusejit.Kernel(SCALE, "scale<float, 8>")
    fusejit.preload(fusejit.Manifest().add_kernel(scale))
    scale.launch(None, None, 1, grid=1, block=1)
    with fusejit.configure(compile="off", cache_size=0), pytest.raises(fusejit.NotCachedError):
        scale.launch(None, None, 1, grid=1, block=1)
    assert scale.preload().registers > 0
    assert (fusejit.counters().compiles, fusejit.counters().memory_hits) == (1, 2)


@on_stand_in_driver
def test_a_fork_during_a_compile_neither_hangs_nor_keeps_a_lock():
    slow = fusejit.Kernel(SLOW, "slow")
    thread = threading.Thread(target=slow.compile, args=["sm_90"])
    thread.start()
    time.sleep(0.1)
    assert in_forked_child(lambda: (slow.compile("sm_80"), slow.preload())) == ""
    thread.join()
    slow.preload()
    assert "DriverError: CUDA cannot be used in a process forked" in in_forked_child(slow.preload)
