"""Users' kernels, as far as compiling them."""

import copy
import ctypes
import pickle
import threading
import time

import numpy
import pytest
import torch

import fusejit
from processes import run_python
from sources import SCALE, SLOW


def kernel_that_asserts(condition):
    source = f"#include <type_traits>\n__global__ void k() {{ static_assert({condition}); }}"
    return fusejit.Kernel(source, "k")


@pytest.mark.parametrize(
    ("value", "condition"),
    [
        (torch.bfloat16, "std::is_same_v<V, __nv_bfloat16>"),
        (torch.int64, "std::is_same_v<V, long long>"),
        (numpy.float32, "std::is_same_v<V, float>"),
        (numpy.bool_, "std::is_same_v<V, bool>"),
        (numpy.dtype("uint8"), "std::is_same_v<V, unsigned char>"),
        # As JAX makes its scalar types.
        (type("int16", (), {"dtype": numpy.dtype("int16")}), "std::is_same_v<V, short>"),
        (numpy.longlong, "std::is_same_v<V, long long>"),
        (fusejit.DType("fp64"), "std::is_same_v<V, double>"),
        (True, "std::is_same_v<decltype(V), const bool> && V"),
        (-7, "std::is_same_v<decltype(V), const int> && V == -7"),
        (numpy.int64(2**40), "V == 1LL << 40"),
        (0.1, "std::is_same_v<decltype(V), const double> && V == 0.1"),
        (numpy.float32(0.1), "std::is_same_v<decltype(V), const float> && V == 0.1f"),
        (ctypes.c_float(0.1), "std::is_same_v<decltype(V), const float> && V == 0.1f"),
        ('"; int x', "sizeof(V) == 9 && V[0] == '\"'"),
    ],
)
def test_a_value_becomes_a_constant_of_its_type(value, condition):
    assert kernel_that_asserts(condition).specialize(V=value).compile("sm_90").symbol == "_Z1kv"


def test_values_that_python_calls_equal_are_different_kernels():
    kernel = kernel_that_asserts("true")
    values = [0, False, 0.0, -0.0, numpy.float32(0), "0"]
    assert len({kernel.specialize(V=value).compile("sm_90").id for value in values}) == len(values)
    assert kernel.specialize(V=0) is kernel.specialize(V=0)


def test_specializing_in_steps_gives_the_same_kernel():
    kernel = fusejit.Kernel(SCALE, "scale<T, N>")
    stepwise = kernel.specialize(N=1, T=torch.float32).specialize(N=64)
    assert stepwise.compile("sm_90") == kernel.specialize(T=numpy.float32, N=64).compile("sm_90")
    assert repr(stepwise) == "<fusejit.Kernel scale<T, N> N=64 T=fp32>"


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"N": [1]}, TypeError, "N is a list"),
        ({"N": torch.tensor(1)}, TypeError, "N is a Tensor"),
        ({"N": 2**63}, fusejit.InvalidArgumentError, "does not fit in 64 bits"),
        ({"T": torch.complex64}, fusejit.InvalidArgumentError, "complex64"),
        ({"a; b": 1}, fusejit.InvalidArgumentError, "not a C.. identifier"),
    ],
)
def test_bad_parameters(params, error, message):
    with pytest.raises(error, match=message):
        fusejit.Kernel(SCALE, "scale<T, N>").specialize(**params)


def test_a_file_with_headers_and_flags(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/a.h").write_text("constexpr int a = 1;")
    source = tmp_path / "k.cu"
    source.write_text(
        '#include "a.h"\n#include "b.h"\n__global__ void k() { static_assert(a + b + C == 6); }'
    )
    kernel = fusejit.Kernel(
        source,
        "k",
        include_dirs=[tmp_path / "include"],
        headers={"b.h": "constexpr int b = 2;"},
        flags=["-DC=3"],
    )
    assert kernel.compile("sm_80").registers > 0
    with pytest.raises(TypeError, match="flags must be a list"):
        fusejit.Kernel(source, "k", flags="-DC=3")
    with pytest.raises(OSError, match=r"missing\.cu"):
        fusejit.Kernel(tmp_path / "missing.cu", "k")


def test_mistaken_strings_get_a_hint():
    with pytest.raises(TypeError, match="for a file, pass Path"):
        fusejit.Kernel("scale.cu", "scale")
    with pytest.raises(fusejit.CompileError, match="T is a string constant"):
        fusejit.Kernel(SCALE, "scale<T, 4>").specialize(T="float").compile("sm_90")


def test_kernels_and_manifests_can_be_copied_and_pickled(tmp_path):
    (tmp_path / "scale.cu").write_text(SCALE)
    for source in SCALE, tmp_path / "scale.cu":
        kernel = fusejit.Kernel(source, "scale<T, N>", flags=["-DX"]).specialize(T=torch.float32)
        for twin in copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel)):
            assert twin.specialize(N=4).compile(90) == kernel.specialize(N=4).compile(90)
    manifest = fusejit.Manifest().add_kernel(kernel.specialize(N=4))
    assert pickle.loads(pickle.dumps(manifest)).to_json() == manifest.to_json()
    assert len(copy.copy(manifest).add_op("rms_norm hidden=8 dtype=fp32")) == len(manifest) + 1


def test_a_compile_error_carries_the_log_even_if_it_is_not_utf8(tmp_path):
    source = tmp_path / "broken.cu"
    source.write_bytes(b"__global__ void k() {\n  oops = 1;  // caf\xe9\n}")
    with pytest.raises(fusejit.CompileError, match=r'broken\.cu\(2\): error: .*"oops"') as caught:
        fusejit.Kernel(source, "k").compile("sm_90")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_other_threads_run_during_a_compile(empty_cache):
    kernel = fusejit.Kernel(SLOW, "slow")
    compiles = fusejit.counters().compiles
    thread = threading.Thread(target=kernel.compile, args=["sm_90"])
    thread.start()
    # The lock file exists only while the thread is inside the library.
    seen_inside = False
    while thread.is_alive():
        seen_inside |= any(empty_cache.rglob("*")) and fusejit.counters().compiles == compiles
        time.sleep(0.001)
    assert seen_inside
    assert fusejit.counters().compiles == compiles + 1


@pytest.mark.parametrize("lingers", [0, 3])
def test_exit_during_a_daemon_threads_compile_is_clean(tmp_path, lingers):
    script = f"""
import threading, time, fusejit
from sources import SLOW

class Linger:
    def __del__(self, sleep=time.sleep):
        sleep({lingers})

import sys; sys.linger = Linger()
threading.Thread(target=fusejit.Kernel(SLOW, "slow").compile, args=["sm_90"], daemon=True).start()
time.sleep(0.1)
print("leaving")
"""
    assert run_python("-c", script, FUSEJIT_CACHE_DIR=tmp_path) == "leaving\n"


def test_tensors_that_a_kernel_cannot_take():
    kernel = fusejit.Kernel(SCALE, "scale<float, 4>")
    with pytest.raises(fusejit.InvalidArgumentError, match=r"argument 2: .* not on a GPU"):
        kernel.launch(None, torch.zeros(4), 1.0, grid=1, block=1)
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(4, device="cuda")
        fake_view = fake.narrow(0, 1, 3)
    conjugate, freed = torch.zeros(4, dtype=torch.cfloat).conj(), torch.zeros(4)[1:]
    freed.untyped_storage().resize_(0)
    lazy = (
        conjugate,
        conjugate.imag,
        conjugate.imag.as_strided([4], [1]),
        torch._neg_view(torch.ones(4)),
    )
    for tensor in fake, fake_view, freed, torch.zeros(4).to_sparse(), *lazy:
        with pytest.raises(fusejit.InvalidArgumentError, match="values are not in memory"):
            kernel.launch(tensor, None, 1.0, grid=1, block=1)


def test_a_dtype_has_one_name_however_it_is_spelt():
    assert fusejit.DType("bfloat16") == fusejit.DType("bf16") != fusejit.DType("fp16")
    with pytest.raises(fusejit.InvalidArgumentError, match="nonsense"):
        fusejit.DType("nonsense")
