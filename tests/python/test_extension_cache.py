"""Extensions in the cache: what is found again, and what must not be."""

import json
import os
import subprocess
import sys

import pytest

import fusejit
from extension_sources import load_run, write_files
from fusejit.cpp_extension import _routes, load, load_inline
from fusejit.cpp_extension._request import read_source
from fusejit.cpp_extension._snapshot import Snapshot
from fusejit.cpp_extension._split.device import device_halves
from fusejit.cpp_extension._split.host import host_half
from processes import run_python

KERNEL = """
__global__ void k(float* x) { *x = 1; }
torch::Tensor run(torch::Tensor x) { k<<<1, 1>>>(x.data_ptr<float>()); return x; }
"""


def forget():
    """As a new process has."""
    _routes._modules.clear()


def entries(name):
    listed = json.loads(run_python("-m", "fusejit", "cache", "ls", "--json"))
    return [entry for entry in listed["kernels"] if entry["op"] == name]


def numbered(name, number, extra=""):
    return load_inline(name, f"{extra}\nint f() {{ return {number}; }}", functions="f")


def test_a_warm_load_starts_no_compiler():
    assert load_run(KERNEL, "warm") is load_run(KERNEL, "warm")
    script = f"""
import sys, torch
from extension_sources import load_run
started = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
import fusejit
print(load_run({KERNEL!r}, "warm").__fusejit_route__, started, fusejit.counters().compiles)
"""
    assert run_python("-c", script, FUSEJIT_COMPILE="off") == "nvrtc [] 0\n"
    [entry] = entries("warm")
    assert entry["arch"] == "sm_90"
    assert "cuda.cu" in run_python("-m", "fusejit", "cache", "show", entry["id"])


def test_an_edit_is_never_served_old_code(tmp_path):
    main = '#include <torch/extension.h>\n#include "n.h"\n'
    main += 'PYBIND11_MODULE(edited, m) { m.attr("n") = N + M; }'
    write_files(tmp_path, {"main.cpp": main, "far/n.h": "#define N 1"})

    def value(m=0):
        options = {"extra_include_paths": [tmp_path / "far"], "extra_cflags": [f"-DM={m}"]}
        return load("edited", tmp_path / "main.cpp", **options).n

    assert (value(), value(10)) == (1, 11)
    before = os.stat(tmp_path / "far/n.h")
    write_files(tmp_path, {"far/n.h": "#define N 2"})
    os.utime(tmp_path / "far/n.h", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert value() == 2
    write_files(tmp_path, {"n.h": "#define N 3"})
    assert value() == 3


def test_a_header_in_cpath_is_tracked_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("CPATH", str(tmp_path))
    for number in (1, 2):
        write_files(tmp_path, {"cuda_utils.h": f"int f() {{ return {number}; }}"})
        assert load_inline("found", "#include <cuda_utils.h>", functions="f").f() == number


def test_two_extensions_of_one_name_share_nothing():
    code = "inline int& n() { static int n = %d; return n; } int f() { return ++n(); }"
    first, second = (load_inline("same", code % n, functions="f") for n in (10, 20))
    assert [first.f(), second.f(), first.f()] == [11, 21, 12]


def test_a_damaged_extension_is_built_again():
    numbered("damaged", 5)
    [entry] = entries("damaged")
    [path] = fusejit.settings()["cache_dir"].glob(f"*/*/{entry['id']}/*.fjk")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    forget()
    with fusejit.configure(compile="off"), pytest.raises(fusejit.NotCachedError, match="damaged"):
        numbered("damaged", 5)
    assert numbered("damaged", 5).f() == 5


def test_a_small_cache_holds_no_precompiled_headers(tmp_path):
    with fusejit.configure(cache_dir=tmp_path, cache_size="50M"):
        assert numbered("small", 3).f() == 3
    assert (
        len(list(tmp_path.glob("*/*/*/*.fjk"))) == 3
    )  # The extension, its object and the runtime.


def test_processes_that_start_together_build_once():
    numbered("together", 0)
    script = """
import fusejit, test_extension_cache as tests
print(tests.numbered("together", 1).f(), fusejit.counters().compiles)"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "FUSEJIT_LOCK_TIMEOUT": "2m"}
    command = [sys.executable, "-c", script]
    started = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(3)]
    assert sorted(each.communicate()[0] for each in started) == [b"1 0\n", b"1 0\n", b"1 2\n"]


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize(
    "line",
    ['#include "{0}/same.h"\nint f{0}();', '#line {0} "a"\n__device__ void f{0}() {{}}'],
)
def test_reading_sources_takes_work_in_proportion_to_their_size(line, tmp_path):
    def work(count):
        write_files(tmp_path, {f"{n}/same.h": f"int g{n}();" for n in range(count)})
        write_files(tmp_path, {"main.cu": "\n".join(map(line.format, range(count)))})

        def read():
            snapshot = Snapshot(None)
            snapshot.add_unit(read_source(tmp_path / "main.cu"), [])
            text = snapshot.files["main.cu"].text
            host_half(text, True)
            device_halves(text, [f"f{count - 1}"], 1)

        return lines_run(read)

    work(1)  # Patterns are compiled once.
    assert work(300) < 10.5 * work(30)


@pytest.mark.parametrize("secret", [None, "hunter2"])
def test_an_extension_crosses_the_remote_only_with_a_secret(secret, redis_url, tmp_path):
    name = f"shared_{secret}"
    with fusejit.configure(remote=redis_url, remote_secret="hunter2", remote_timeout="1m"):
        numbered(name, 6)
    forget()
    elsewhere = {"cache_dir": tmp_path, "compile": "off", "remote_timeout": "1m"}
    elsewhere["remote_run_unsigned_code"] = True
    with fusejit.configure(remote=redis_url, remote_secret=secret, **elsewhere):
        if secret:
            assert numbered(name, 6).f() == 6
        else:
            with pytest.raises(fusejit.NotCachedError):
                numbered(name, 6)
