"""The C API without a GPU: its header, its errors, and what reaches the stand-in driver."""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import threading
from ctypes import c_float, c_int32, c_void_p
from pathlib import Path

import pytest
from c_api import (
    DTYPES,
    FUNCTIONS,
    HEADER,
    INCLUDE,
    AllGather,
    Call,
    Counters,
    DType,
    Failure,
    KernelInfo,
    OpInfo,
    c,
    engine_with,
    library,
    listed,
    lone_communicator,
    new,
    read,
    sizes,
    tensor,
    type_and_shape,
    values,
)

import fusejit
from processes import on_stand_in_driver
from sources import SCALE

GRAPH = """v0 = input dtype=fp32 width=8 place=1
v1 = input dtype=fp32 width=8 place=0
v2 = multiply v0 v1
v3 = sum v2 groups=1
row v3 dtype=fp16
"""


@pytest.fixture(autouse=True)
def _has_library():
    library()


def fails(message, status="INVALID_ARGUMENT"):
    return pytest.raises(Failure, match=f"(?s)^{status}: .*{message}")


def driver():
    loaded = ctypes.CDLL("libcuda.so.1")
    loaded.stand_in_argument.restype = loaded.stand_in_new_stream.restype = c_void_p
    loaded.stand_in_summary.restype = loaded.stand_in_symbol.restype = ctypes.c_char_p
    return loaded


def scale_kernel(engine):
    source = new("source_create", SCALE, None)
    c("source_set_dtype", source, "T", DType(*DTYPES["float32"]))
    c("source_set_int", source, "N", 7)
    c("source_set_int", source, "N", 8)
    kernel = new("kernel_create", engine, source, "scale<T, N>")
    c("source_destroy", source)
    return kernel


def packed(name):
    path = Path(os.environ["FUSEJIT_CACHE_DIR"]).parent / name
    manifest = fusejit.Manifest().add_graph(GRAPH)
    fusejit.pack(manifest, path, archs="sm_90")
    return path


@pytest.mark.newer_torch
@pytest.mark.parametrize("order", ["dlpack.h fusejit/fusejit.h", "fusejit/fusejit.h dlpack.h"])
def test_the_header_is_c99_and_its_tensor_is_dlpacks(order):
    dlpack = Path(importlib.util.find_spec("torch").origin).parent / "include/ATen"
    fields = {name: name for name in "data ndim dtype shape strides byte_offset".split()}
    fields |= {f"dtype.{name}": f"dtype.{name}" for name in ("code", "bits", "lanes")}
    fields |= {name: f"device.{name}" for name in ("device_type", "device_id")}
    pairs = [("sizeof(fusejit_tensor)", "sizeof(DLTensor)")]
    for form in "offsetof({}, {})", "sizeof((({}*)0)->{})":
        pairs += [
            (form.format("fusejit_tensor", ours), form.format("DLTensor", theirs))
            for ours, theirs in fields.items()
        ]
    numbers = """DTYPE_INT Int DTYPE_UINT UInt DTYPE_FLOAT Float DTYPE_BFLOAT Bfloat DTYPE_BOOL Bool
        DTYPE_FP8_E4M3 Float8_e4m3fn DTYPE_FP8_E5M2 Float8_e5m2 DEVICE_CUDA CUDA
        DEVICE_CUDA_MANAGED CUDAManaged""".split()
    pairs += [(f"FUSEJIT_{a}", f"kDL{b}") for a, b in zip(numbers[::2], numbers[1::2], strict=True)]
    text = "".join(f"#include <{name}>\n" for name in order.split())
    for i, (ours, theirs) in enumerate(pairs):
        text += f"typedef char same{i}[(int){ours} == (int){theirs} ? 1 : -1];\n"
    command = "gcc -std=c99 -pedantic -Wall -Wextra -Wstrict-prototypes -Werror -fsyntax-only -xc -"
    done = subprocess.run(
        [*command.split(), "-I", INCLUDE, "-isystem", dlpack], input=text, text=True, check=False
    )
    assert done.returncode == 0


def test_every_declaration_is_exported():
    assert len(FUNCTIONS) == HEADER.count(");") - 1  # One is the type of all_gather.
    assert c("version").decode() == fusejit.__version__


def test_an_op_describes_its_arguments():
    call = Call(engine_with(), "causal_conv1d")
    found = {
        name: (it.kind, it.is_output, it.is_required, it.default_value)
        for name, it in call.arguments.items()
    }
    assert found["x"] == (0, False, True, b"")
    assert found["bias"] == (0, False, False, b"")
    assert found["activation"] == (5, False, False, b"none")
    assert found["out"] == (0, True, True, b"")
    assert found["final_states"] == (0, True, False, b"")
    assert "return_final_states" not in found
    assert call.info.signature.startswith(b"x: dtype[batch, channels, length]\n")
    updated = Call(engine_with(), "selective_state_update").arguments["state"]
    assert (updated.is_written, updated.is_output) == (True, False)


def test_outputs_follow_from_inputs_and_options():
    def output(op, name, **arguments):
        return type_and_shape(Call(engine_with(), op, **arguments).output(name))

    x, fp8 = tensor(3, 2, 64, dtype="bfloat16"), DType(*DTYPES["float8_e4m3fn"])
    assert output("act_and_mul", "out", a=x) == ("bfloat16", [3, 2, 32])
    assert output("quantize_fp8", "out", x=x) == ("float8_e4m3fn", [3, 2, 64])
    assert output("quantize_fp8", "scales", x=x) == ("float32", [3, 2, 1])
    assert output("quantize_fp8", "scales", x=x, group_size=16) == ("float32", [3, 2, 4])
    assert output("layer_norm", "sum", x=x, residual=x, eps=0) == ("bfloat16", [3, 2, 64])
    assert output("layer_norm", "sum", x=x, residual=tensor(3, 2, 64), eps=0)[0] == "float32"
    labels = tensor(3, 2, 1, dtype="int32")
    assert output("cross_entropy", "losses", logits=x, labels=labels) == ("float32", [3, 2, 1])
    table = tensor(1, 4, 2, 8)
    rope = {"x": x, "cos": table, "sin": table}
    assert output("rms_norm_split_rope", "out", **rope)[0] == "bfloat16"
    assert output("rms_norm_split_rope", "out", **rope, out_dtype=fp8)[0] == "float8_e4m3fn"

    dot = new("op_from_graph", GRAPH)
    assert output(dot, "output0", input0=tensor(5, 1, 8), input1=tensor(3, 8))[1] == [5, 3, 1]
    with fails(r"input1 has shape \[3, 8\]"):
        output(dot, "output0", input0=tensor(5, 8), input1=tensor(3, 8))
    with fails("there is no sum without residual"):
        output("layer_norm", "sum", x=x, eps=0)
    with fails("groups of 5 do not make a row of 64"):
        output("quantize_fp8", "scales", x=x, group_size=5)
    with fails("x: it is not an output"):
        output("softmax", "x", x=x)


@pytest.mark.parametrize(
    ("malformed", "message"),
    [
        (tensor(2, 8, device_type=1), "device_type is 1"),
        (tensor(2, 8, device_id=-1), "device_id is -1"),
        (tensor(2, 8, ndim=-1), "ndim is -1"),
        (tensor(*[1] * 9), "ndim is 9"),
        (tensor(2, 8, shape=None), "shape is NULL"),
        (tensor(-2, 8), "negative size"),
        (tensor(2, 8, dtype=(2, 32, 4)), r"4 lane\(s\)"),
        (tensor(2, 8, dtype=(5, 64, 1)), "code 5"),
        (tensor(2, 8, at=1, byte_offset=2**64 - 4), "byte_offset"),
    ],
)
def test_a_malformed_tensor_is_refused_and_the_old_one_stays(malformed, message):
    call = Call(engine_with(), "rms_norm", x=tensor(4, 16))
    with fails(f"rms_norm: x: .*{message}"):
        call.set(x=malformed)
    assert type_and_shape(call.output("out")) == ("float32", [4, 16])


def test_mistakes_in_a_call_are_named():
    engine, x, out = engine_with(), tensor(2, 8, at=1), tensor(2, 8, at=2)
    with fails("unknown op 'rms_nrom'.*rms_norm"):
        Call(engine, "rms_nrom")
    with fails("patched_rope only names kernels"):
        Call(engine, "patched_rope")
    norm = Call(engine, "layer_norm", out=out)
    with fails("unknown argument 'wieght'.*weight"):
        c("call_set_tensor", norm.handle, "wieght", x)
    with fails("weight_grad follows from whether dweight is set"):
        c("call_set_bool", Call(engine, "layer_norm_backward").handle, "weight_grad", True)
    with fails("eps is set by fusejit_call_set_float"):
        c("call_set_int", norm.handle, "eps", 1)
    for change, message in [
        ({}, "x is not set"),
        ({"x": x}, "eps is not set"),
        ({"eps": 0, "out": None}, "out is not set"),
        ({"out": out, "residual": x}, "sum is not set"),
        ({"residual": None, "sum": tensor(2, 8, at=3)}, "there is no sum without residual"),
        ({"sum": None, "x": tensor(2, 8)}, "x has shape .* but a null pointer"),
        ({"x": tensor(2, 9, at=1)}, r"out has shape \[2, 8\]; it must be \[2, 9\]"),
        ({"x": tensor(2, 8, at=2, byte_offset=4)}, "out overlaps x"),
        ({"x": tensor(2, 8, at=1, device_id=1)}, "x is on device 1"),
    ]:
        with fails(f"layer_norm: {message}"):
            norm.set(**change).run()
    with fails("unknown activation 'softplus'"):
        Call(engine, "act_and_mul", activation="softplus")
    with fails("group_size: it is 0; it must be 1 to"):
        Call(engine, "quantize_fp8", group_size=0)


def test_settings_are_checked_and_a_bad_one_changes_nothing():
    config = new("config_create")
    with fails("unknown setting 'cache_sise'.*cache_size"):
        c("config_set", config, "cache_sise", "1G")
    with fails("cache_size: 512 bytes"):
        c("config_set", config, "cache_size", "512")
    c("engine_destroy", new("engine_create", config))

    c("config_set", config, "cache_size", "0")
    c("config_set", config, "compile", "off")
    with fails("scale", "NOT_CACHED"):
        c("kernel_compile", scale_kernel(new("engine_create", config)), "sm_90", None)
    c("config_set", config, "compile", "")
    info = read(KernelInfo, "kernel_compile", scale_kernel(new("engine_create", config)), "sm_90")
    assert (b"scale" in info.symbol, len(info.id), info.registers > 0) == (True, 64, True)


def test_a_source_gets_its_parameters_and_options(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/far.h").write_text("#define FAR 2")
    (tmp_path / "k.cu").write_text("""#include "far.h"
        #include "given.h"
        static_assert(FAR + GIVEN + FLAG == 9 && B && S[1] == 'i' && __CUDA_ARCH_FEAT_SM90_ALL);
        static_assert(F == 0.1f && sizeof F == 4 && D == 0.1 && I == 1LL << 40);
        __global__ void k() {}""")
    source = new("source_from_file", tmp_path / "k.cu")
    for kind, value in {"bool": True, "string": "hi", "float": 0.1, "double": 0.1}.items():
        c(f"source_set_{kind}", source, kind[0].upper(), value)
    c("source_set_int", source, "I", 1 << 40)
    c("source_add_include_dir", source, tmp_path / "more")
    c("source_add_header", source, "given.h", "#define GIVEN 3")
    c("source_set_arch_specific", source, True)
    with fails('"FLAG" is undefined', "COMPILE"):
        c("kernel_compile", new("kernel_create", engine_with(), source, "k"), "sm_90", None)
    c("source_add_flag", source, "-DFLAG=4")
    c("kernel_compile", new("kernel_create", engine_with(), source, "k"), "sm_90", None)


def test_each_thread_has_its_own_message():
    with fails("missing.fjb", "IO"):
        new("bundle_open", "missing.fjb")
    seen = []

    def other():
        seen.append(c("last_error"))
        with fails("bundle in memory", "FORMAT"):
            new("bundle_from_memory", b"not a bundle", 12)
        seen.append(c("last_error"))

    thread = threading.Thread(target=other)
    thread.start()
    thread.join()
    assert [bool(each) for each in seen] == [False, True]
    assert b"missing.fjb" in c("last_error")


@on_stand_in_driver
def test_a_null_pointer_is_an_error():
    engine, x = engine_with(), tensor(2, 8, at=1)
    softmax = Call(engine, "softmax", x=x, out=tensor(2, 8, at=2))
    path = packed("dot.fjb")
    gather = AllGather(lambda *_: 1)
    by_type = {
        "fusejit_config*": new("config_create"),
        "fusejit_engine*": engine,
        "fusejit_op*": new("op_from_graph", GRAPH),
        "fusejit_bundle*": new("bundle_open", path),
        "fusejit_call*": softmax.handle,
        "fusejit_source*": new("source_create", SCALE, None),
        "fusejit_kernel*": scale_kernel(engine),
        "fusejit_launch_config*": c("launch_defaults"),
        "fusejit_all_gather": gather,
        "fusejit_dtype": DType(*DTYPES["float32"]),
        "char*": "x",
    }
    special = {
        "config_set": {"name": "compile"},
        "op_find": {"name": "rope"},
        "op_from_graph": {"graph": GRAPH},
        "call_set_activation": {"call": Call(engine, "linear").handle, "name": "activation"},
        "call_set_communicator": {
            "call": Call(engine, "linear_allreduce").handle,
            "name": "communicator",
        },
    }
    may_be_null = """engine_create.config communicator_create.context communicator_create.options
        call_set_tensor.tensor call_run.stream call_run.workspace source_create.name
        kernel_compile.info kernel_preload.info""".split()
    room, tried = ctypes.create_string_buffer(1024), 0
    for name, (_, parameters) in FUNCTIONS.items():
        if name.endswith("_destroy"):
            c(name, None)
            continue
        valid = {
            key: by_type.get(kind.removeprefix("const "), room if "*" in kind else 1)
            for kind, key in parameters
        } | special.get(name, {})
        for kind, key in parameters:
            if ("*" in kind or key == "all_gather") and f"{name}.{key}" not in may_be_null:
                with fails("is NULL"):
                    c(name, *(valid | {key: None}).values())
                tried += 1
    assert tried > 90


@on_stand_in_driver
def test_an_op_launches_on_the_given_stream_and_memory():
    engine, stream = engine_with(), driver().stand_in_new_stream(1)
    x = tensor(4, 64, at=1, device_id=1, byte_offset=256, strides=sizes([128, 1]))
    norm = Call(engine, "rms_norm", x=x)
    out = norm.output("out")
    assert (out.data, out.device_id, out.strides[:2]) == (None, 1, [64, 1])
    out.data = 2 << 40
    norm.set(out=out).run(stream)
    assert driver().stand_in_summary().decode().startswith(f"device 1 stream {stream} ")
    assert b"rms_norm" in driver().stand_in_symbol()
    passed = [c_void_p.from_address(driver().stand_in_argument(i)).value for i in range(3)]
    assert {out.data, x.data + 256} <= set(passed)

    norm.run(stream)
    counters = read(Counters, "engine_counters", engine)
    assert (counters.compiles, counters.memory_hits) == (1, 1)
    c("engine_destroy", engine)
    with fails("device"):
        norm.run(driver().stand_in_new_stream(0))

    rows = {name: tensor(4096, 8, at=i + 1) for i, name in enumerate(["dy", "x", "dx"])}
    backward = Call(engine_with(), "layer_norm_backward", **rows, weight=tensor(8, at=4), eps=0)
    assert backward.workspace() == 0
    size = backward.set(dweight=backward.output("dweight")).workspace()
    backward.set(dweight=tensor(8, at=5))
    with fails(f"it must be {size} bytes"):
        backward.run(None, 6 << 40, size - 1)
    backward.run(None, 6 << 40, size)
    assert b"add_fused_sums" in driver().stand_in_symbol()


@on_stand_in_driver
def test_a_fused_function_runs_from_a_bundle_without_compiling():
    path = packed("dot.fjb")
    data = path.read_bytes()
    frozen = {"cache_size": "0", "compile": "off"}

    # Nothing has told the library of this function yet.
    name = "fused_" + hashlib.sha256(GRAPH.encode()).hexdigest()[:16]
    with fails("unknown op"):
        Call(engine_with(**frozen), name)
    engines = [engine_with(**frozen, bundles=path)]
    op = new("op_find", engines[0], name)
    assert read(OpInfo, "op_describe", op).graph.decode() == GRAPH

    for bundle in new("bundle_open", path), new("bundle_from_memory", data, len(data)):
        assert listed("bundle_list_ops", bundle) == {name: op.value}
        engines.append(engine_with(**frozen))
        c("engine_add_bundle", engines[-1], bundle)
        c("bundle_destroy", bundle)
    for engine in engines:
        c("engine_preload", engine, 0)
        loaded = read(Counters, "engine_counters", engine).bundle_hits
        inputs = {"input0": tensor(5, 8, at=1), "input1": tensor(8, at=2)}
        Call(engine, name, **inputs, output0=tensor(5, 1, dtype="float16", at=3)).run()
        assert name.encode() in driver().stand_in_symbol()
        assert read(Counters, "engine_counters", engine).bundle_hits == loaded > 0


@on_stand_in_driver
def test_a_kernel_gets_checked_arguments():
    kernel, config = scale_kernel(engine_with()), c("launch_defaults")
    config.grid[0], config.block[1], config.cluster[0], config.shared_bytes = 4, 32, 2, 64
    out, x, factor = tensor(4, 8, at=1, device_id=1, byte_offset=16), c_void_p(2 << 40), c_float(3)
    assert b"scale" in read(KernelInfo, "kernel_preload", kernel, 1).symbol
    c("kernel_launch", kernel, config, *values(out, x, factor))
    summary = b"device 1 stream 0 grid 4,1,1 block 1,32,1 cluster 2,1,1 shared 64"
    assert driver().stand_in_summary() == summary
    passed = [
        kind.from_address(driver().stand_in_argument(i)).value
        for i, kind in enumerate([c_void_p, c_void_p, c_float])
    ]
    assert passed == [out.data + 16, x.value, 3]

    for arguments, message in [
        ((out, x), r"takes 3 argument\(s\), but was given 2"),
        ((out, x, c_int32(3)), "argument 3 is an integer"),
        ((out, x, out), "argument 3 is a pointer"),
        ((tensor(8, at=1, dtype="float16"), x, factor), "argument 1: the tensor holds fp16"),
        ((tensor(8, at=1, strides=sizes([2])), x, factor), "not contiguous"),
        ((tensor(8, at=1, byte_offset=2), x, factor), "not aligned"),
        ((tensor(8), x, factor), "data is NULL"),
        ((out, tensor(8, at=2), factor), "argument 2: the tensor is on device 0"),
    ]:
        with fails(message):
            c("kernel_launch", kernel, config, *values(*arguments))
    for field, value, message in ("kind", 9, "9 is not"), ("address", 0, "NULL"), ("size", 8, "48"):
        given, count = values(out, x, factor)
        setattr(given[0], field, value)
        with fails(f"argument 1: .*{message}"):
            c("kernel_launch", kernel, config, given, count)


@on_stand_in_driver
def test_a_collective_runs_on_its_communicator():
    engine = engine_with(cublaslt="absent.so")  # The real one needs the real driver.
    given = {"x": tensor(2, 8, at=1), "weight": tensor(4, 8, at=2), "out": tensor(2, 4, at=3)}
    call = Call(engine, "linear_allreduce", **given)
    with fails("communicator is not set"):
        call.run()
    group = lone_communicator(engine)
    call.set(communicator=group)
    c("communicator_check", group)
    c("communicator_destroy", group)
    call.run()
    assert b"linear_allreduce" in driver().stand_in_symbol()

    options = c("communicator_defaults")
    options.nccl, options.dtypes, options.dtype_count = False, (DType * 1)(DTYPES["float32"]), 1
    for result, message in (7, "failed with 7"), (0, "did not give each rank's bytes"):
        gather = AllGather(lambda *_, result=result: result)
        with fails(message, "COMMUNICATION"):
            new("communicator_create", engine, 0, 1, gather, None, options)
