"""fusejit.h through ctypes. The functions' types are read from the header."""

import ctypes
import functools
import os
import re
from ctypes import (
    POINTER,
    byref,
    c_bool,
    c_char_p,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from pathlib import Path

import pytest

import fusejit

INCLUDE = Path(__file__).parents[2] / "include"
HEADER = re.sub(r"//.*", "", (INCLUDE / "fusejit/fusejit.h").read_text())
CONSTANTS = {name: int(value) for name, value in re.findall(r"FUSEJIT_(\w+) = (\d+)", HEADER)}
FUNCTIONS = {
    name: (result, [each.strip().rsplit(" ", 1) for each in listed.split(",") if each != "void"])
    for result, name, listed in re.findall(r"(?m)^(\w[\w *]*) fusejit_(\w+)\((?s:(.*?))\);", HEADER)
}


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def named(names, kind):
    return dict.fromkeys(names.split(), kind)


DType = struct(**named("code bits", ctypes.c_uint8), lanes=ctypes.c_uint16)
Tensor = struct(
    data=c_void_p,
    **named("device_type device_id ndim", c_int32),
    dtype=DType,
    **named("shape strides", POINTER(c_int64)),
    byte_offset=c_uint64,
)
Counters = struct(
    **named("memory_hits bundle_hits disk_hits remote_hits compiles failed_compiles", c_uint64),
    **named("compile_nanoseconds load_nanoseconds", c_uint64),
)
ArgumentInfo = struct(
    name=c_char_p,
    kind=c_int32,
    **named("is_output is_written is_required", c_bool),
    default_value=c_char_p,
)
OpInfo = struct(
    **named("name summary signature graph", c_char_p),
    arguments=POINTER(ArgumentInfo),
    argument_count=c_size_t,
)
CommunicatorOptions = struct(
    device=c_int32,
    dtypes=POINTER(DType),
    dtype_count=c_size_t,
    timeout_ms=c_int64,
    **named("peer_memory nccl", c_bool),
)
KernelInfo = struct(
    **named("id symbol log", c_char_p),
    **named("registers shared_bytes local_bytes spill_bytes", c_int32),
)
LaunchConfig = struct(
    **named("grid block cluster", c_int64 * 3),
    shared_bytes=c_size_t,
    stream=c_void_p,
    **named("device cooperative", c_int32),
    dependent_launch=c_bool,
)
Value = struct(kind=c_int32, address=c_void_p, size=c_size_t)
AllGather = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_void_p, c_size_t)

BY_VALUE = {
    "void": None,
    "bool": c_bool,
    "int32_t": c_int32,
    "int64_t": c_int64,
    "size_t": c_size_t,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "const char*": c_char_p,
    "fusejit_status": c_int32,
    "fusejit_dtype": DType,
    "fusejit_launch_config": LaunchConfig,
    "fusejit_communicator_options": CommunicatorOptions,
}
DTYPES = {
    "float32": (2, 32, 1),
    "float16": (2, 16, 1),
    "bfloat16": (4, 16, 1),
    "float8_e4m3fn": (10, 8, 1),
    "int32": (0, 32, 1),
    "int64": (0, 64, 1),
    "bool": (6, 8, 1),
}


@functools.cache
def library():
    path = Path(os.environ.get("LIBFUSEJIT") or Path(fusejit.__file__).parents[2] / "libfusejit.so")
    if "LIBFUSEJIT" not in os.environ and not path.exists():
        pytest.skip("libfusejit.so is not in the package's build folder, and LIBFUSEJIT is not set")
    loaded = ctypes.CDLL(str(path))
    for name, (result, parameters) in FUNCTIONS.items():
        function = getattr(loaded, f"fusejit_{name}")
        function.restype = BY_VALUE[result]
        function.argtypes = [BY_VALUE.get(kind, c_void_p) for kind, _ in parameters]
    return loaded


class Failure(Exception):
    """Its text is the status's name and the message."""


def c(name, *arguments):
    """Calls fusejit_`name`. Strings are encoded, and structs go by reference where they must."""

    def passed(value, kind):
        if isinstance(value, str | Path):
            return str(value).encode()
        return byref(value) if isinstance(value, ctypes.Structure) and "*" in kind else value

    result, parameters = FUNCTIONS[name]
    given = [passed(value, kind) for value, (kind, _) in zip(arguments, parameters, strict=True)]
    found = getattr(library(), f"fusejit_{name}")(*given)
    if result == "fusejit_status" and found != 0:
        status = next(key for key, it in CONSTANTS.items() if it == found and "ERROR" in key)
        raise Failure(f"{status.removeprefix('ERROR_')}: {c('last_error').decode()}")
    return found


def new(name, *arguments):
    handle = c_void_p()
    c(name, *arguments, byref(handle))
    return handle


def read(kind, name, *arguments):
    result = kind()
    c(name, *arguments, byref(result))
    return result


def listed(name, *arguments):
    count = read(c_size_t, name, *arguments, None, 0).value
    ops = (c_void_p * count)()
    assert read(c_size_t, name, *arguments, ops, count).value == count
    return {read(OpInfo, "op_describe", op).name.decode(): op for op in ops}


def engine_with(**settings):
    config = new("config_from_environment")
    for name, value in settings.items():
        c("config_set", config, name, value)
    engine = new("engine_create", config)
    c("config_destroy", config)
    return engine


def lone_communicator(engine):
    @AllGather
    def copy(context, mine, everyone, size):
        ctypes.memmove(everyone, mine, size)
        return 0

    options = c("communicator_defaults")
    options.nccl, options.dtypes, options.dtype_count = False, (DType * 1)(DTYPES["float32"]), 1
    return new("communicator_create", engine, 0, 1, copy, None, options)


def sizes(values):
    return (c_int64 * len(values))(*values)


def tensor(*shape, dtype="float32", at=0, **fields):
    """With a made-up address in the `at`th of some distant buffers. 0 has no memory."""
    usual = {"data": at << 40, "device_type": 2, "ndim": len(shape), "shape": sizes(shape)}
    return Tensor(dtype=DTYPES.get(dtype, dtype), **usual | fields)


def type_and_shape(its):
    code = its.dtype.code, its.dtype.bits, its.dtype.lanes
    return next(name for name in DTYPES if DTYPES[name] == code), its.shape[: its.ndim]


def values(*arguments):
    """A kernel's arguments. They must outlive the result."""
    kinds = {Tensor: "TENSOR", c_void_p: "POINTER", c_int32: "INTEGER", ctypes.c_float: "FLOAT"}
    made = [
        (CONSTANTS[f"VALUE_{kinds[type(it)]}"], ctypes.addressof(it), ctypes.sizeof(it))
        for it in arguments
    ]
    return (Value * len(made))(*made), len(made)


class Call:
    """It knows an op only from what the library says of it."""

    def __init__(self, engine, op, **arguments):
        op = new("op_find", engine, op) if isinstance(op, str) else op
        self.info = read(OpInfo, "op_describe", op)
        self.arguments = {
            each.name.decode(): each for each in self.info.arguments[: self.info.argument_count]
        }
        self.handle = new("call_create", engine, op)
        self.set(**arguments)

    def set(self, **arguments):
        setters = {it: key[9:].lower() for key, it in CONSTANTS.items() if key[:9] == "ARGUMENT_"}
        for name, value in arguments.items():
            c(f"call_set_{setters[self.arguments[name].kind]}", self.handle, name, value)
        return self

    @property
    def outputs(self):
        return [name for name, each in self.arguments.items() if each.is_output]

    def output(self, name):
        return read(Tensor, "call_describe_output", self.handle, name)

    def workspace(self):
        return read(c_size_t, "call_workspace_size", self.handle).value

    def run(self, stream=None, workspace=None, size=0):
        c("call_run", self.handle, stream, workspace, size)
