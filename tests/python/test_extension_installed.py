"""Headers that are installed among a toolkit's or Python's are never served stale."""

import os
import shutil
from pathlib import Path

import pytest

import fusejit
from extension_sources import write_files
from fusejit.cpp_extension import _builds, _host, _installed, load_inline
from fusejit.cpp_extension._tools import find_nvcc
from processes import run_python
from test_extension_cache import forget
from test_extension_routes import needs_nvcc


def value(header, *folders, name="installed"):
    source = f"#include <{header}>\nint f() {{ return VALUE; }}"
    return load_inline(name, source, functions="f", extra_include_paths=folders, routes="nvrtc").f()


def edit(path, text):
    """As slyly as can be: it keeps its time, and in these tests its size."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def shared(tmp_path):
    write_files(tmp_path / "my $include", {"Python.h": ""})
    return tmp_path / "my $include"


@pytest.fixture(autouse=True)
def _stamps_at_once(monkeypatch):
    """Otherwise files as new as these would be read at each load, whatever their stamps."""
    monkeypatch.setattr("fusejit.cpp_extension._survey._COARSEST_CLOCK_NS", 0)


@pytest.mark.parametrize(
    "outer",
    [
        '#include "cub/inner.h"',
        "#include <cub/../cub/inner.h>",
        "#define INNER <cub/inner.h>\n#include INNER",
    ],
    ids=["quoted", "angled", "by macro"],
)
def test_an_edit_to_a_nested_header_is_seen(outer, shared):
    write_files(shared, {"cuda_utils.h": outer, "cub/inner.h": "#define VALUE 1"})
    assert value("cuda_utils.h", shared) == 1
    edit(shared / "cub/inner.h", "#define VALUE 2")
    assert value("cuda_utils.h", shared) == 2
    forget()
    with fusejit.configure(compile="off"):
        assert value("cuda_utils.h", shared) == 2
        edit(shared / "cub/inner.h", "#define VALUE 1")
        assert value("cuda_utils.h", shared) == 1


def test_a_header_that_comes_moves_or_goes_is_seen(shared, tmp_path, monkeypatch):
    optional = "#if __has_include(<sm_1.h>)\n#include <sm_1.h>\n#else\n#define VALUE 0\n#endif"
    write_files(shared, {"settings": optional, "sm_1.h": "#define VALUE 1"})
    assert value("settings", shared) == 1
    (shared / "sm_1.h").unlink()
    assert value("settings", shared) == 0
    write_files(tmp_path, {"other/cuda_runtime.h": "", "other/sm_1.h": "#define VALUE 2"})
    monkeypatch.setenv("CPATH", str(tmp_path / "other"))
    assert value("settings", shared) == 2


def test_the_first_folder_that_has_a_header_gives_it(shared, tmp_path):
    write_files(shared, {"twice.h": "#define VALUE 1"})
    write_files(tmp_path, {"twice.h": "#define VALUE 2"})
    assert (value("twice.h", shared, tmp_path), value("twice.h", tmp_path, shared)) == (1, 2)


@pytest.mark.parametrize("is_known", [True, False])
def test_a_folder_that_the_compiler_searches_unasked_is_tracked(is_known, tmp_path, monkeypatch):
    if is_known:  # As /usr/local/include is.
        monkeypatch.setattr(_installed, "COMPILERS_FOLDERS", [tmp_path, Path("/usr/include")])
    compile_unit = _host.Host.make_object
    monkeypatch.setattr(
        _host.Host,
        "make_object",
        lambda host, command, *rest: compile_unit(host, [*command, f"-I{tmp_path}"], *rest),
    )
    for number in (1, 2):
        write_files(tmp_path, {"vector_math.h": f"#define VALUE {number}"})
        assert value("vector_math.h", name=f"unasked{is_known}") == number


def test_a_header_that_changes_during_the_build_is_not_cached(shared, monkeypatch):
    write_files(shared, {"cuda_racing.h": "#define VALUE 1"})
    survey = _builds._Build._survey_headers

    def edit_first(*arguments):
        edit(shared / "cuda_racing.h", "#define VALUE 2")
        survey(*arguments)

    monkeypatch.setattr(_builds._Build, "_survey_headers", edit_first)
    with pytest.warns(RuntimeWarning, match="changed during the build"):
        assert value("cuda_racing.h", shared) == 1
    monkeypatch.undo()
    assert value("cuda_racing.h", shared) == 2


def test_an_untouched_header_is_not_read_again(monkeypatch):
    def number():
        return load_inline("system", "#include <elf.h>\nint f() { return EM_CUDA; }", functions="f")

    number()
    forget()
    monkeypatch.setattr(_installed, "_read_digest", pytest.fail)
    with fusejit.configure(compile="off"):
        assert number().f() == 190


def test_each_edit_crosses_the_remote(shared, redis_url, tmp_path):
    remote = {"remote": redis_url, "remote_secret": "hunter2", "remote_timeout": "1m"}
    with fusejit.configure(**remote):
        for number in (1, 2):
            write_files(shared, {"cuda_fleet.h": f"#define VALUE {number}"})
            assert value("cuda_fleet.h", shared) == number
    forget()
    moved = shared.rename(tmp_path / "moved")
    with fusejit.configure(**remote, cache_dir=tmp_path / "elsewhere", compile="off"):
        for number in (2, 1):
            write_files(moved, {"cuda_fleet.h": f"#define VALUE {number}"})
            assert value("cuda_fleet.h", moved) == number
        write_files(moved, {"cuda_fleet.h": "#define VALUE 3"})
        with pytest.raises(fusejit.NotCachedError):
            value("cuda_fleet.h", moved)


def test_a_machine_with_no_compiler_needs_no_headers(shared, monkeypatch):
    write_files(shared, {"cuda_absent.h": "#define VALUE 4"})
    assert value("cuda_absent.h", shared) == 4
    forget()
    monkeypatch.setenv("PATH", "")
    assert value("cuda_absent.h") == 4


IN_TOOLKIT = r"""
__global__ void k(__half) {
#ifdef __CUDA_ARCH__
  static_assert(ON_DEVICE == 1);
#endif
}
void launch() { k<<<1, 1>>>(__half()); }
int f() { return ON_HOST; }
"""


def edit_the_toolkit(route, header):
    def append(name, line):
        for path in Path(os.environ["CUDA_HOME"]).glob(f"**/include/{name}"):
            assert not path.is_symlink()
            path.write_text(f"{path.read_text()}\n{line}\n")

    def number():
        return load_inline("conda", "int f();", IN_TOOLKIT, functions="f", routes=route).f()

    append("cuda_fp16.h", "#ifdef __CUDA_ARCH__\n#include <math_constants.h>\n#endif")
    append("cuda_fp16.h", "#ifndef ON_HOST\n#define ON_HOST 1\n#endif")
    append("math_constants.h", "#define ON_DEVICE 1")
    assert number() == 1
    append(header, "#undef ON_HOST\n#define ON_HOST 2")
    assert number() == 2
    if route == "nvrtc":  # nvcc lists what it reads for both halves at once.
        append("math_constants.h", "#undef ON_DEVICE\n#define ON_DEVICE 2")
        with pytest.raises(fusejit.CompileError, match="static assertion failed"):
            number()


@needs_nvcc
@pytest.mark.parametrize(
    ("route", "header"), [("nvrtc", "driver_types.h"), ("nvcc", "cuda_fp16.h")]
)
def test_an_edit_inside_the_toolkit_is_seen_by_each_half(route, header, tmp_path):
    """The first of these headers is precompiled."""
    nvcc = Path(find_nvcc()).resolve()

    def copy(source, target):
        """nvcc and GCC follow a link, and look for other files where it leads."""
        is_copied = source == str(nvcc) or source.endswith(".h")
        (shutil.copy if is_copied else os.symlink)(source, target)

    shutil.copytree(nvcc.parent.parent, tmp_path / "conda", copy_function=copy)
    script = f"import {__name__}; {__name__}.edit_the_toolkit({route!r}, {header!r})"
    run_python("-c", script, CUDA_HOME=tmp_path / "conda")
