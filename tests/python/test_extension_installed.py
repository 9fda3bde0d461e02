"""Headers that are installed among a toolkit's or Python's are never served stale."""

import os
import shutil
from pathlib import Path

import pytest

import fusejit
from extension_sources import write_files
from fusejit.cpp_extension import _attempts, _builds, _host, _installed, load_inline
from fusejit.cpp_extension._probes import Probes, lines_of
from fusejit.cpp_extension._tools import find_nvcc
from processes import run_python
from test_extension_cache import forget
from test_extension_routes import needs_nvcc


def value(header, *folders, name="installed", flags=()):
    source = f"#include <{header}>\nint f() {{ return VALUE; }}"
    options = {"extra_include_paths": folders, "extra_cflags": flags, "routes": "nvrtc"}
    return load_inline(name, source, functions="f", **options).f()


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


def test_an_installed_header_includes_from_the_callers_folders_in_their_order(shared, tmp_path):
    write_files(shared, {"cuda_lib.h": "#include <config.h>", "config.h": "#define VALUE 1"})
    assert value("cuda_lib.h", tmp_path, shared) == 1
    write_files(tmp_path, {"config.h": "#define VALUE 2"})
    assert (value("cuda_lib.h", tmp_path, shared), value("cuda_lib.h", shared, tmp_path)) == (2, 1)
    edit(tmp_path / "config.h", "#define VALUE 3")
    assert value("cuda_lib.h", tmp_path, shared) == 3


def test_a_system_folder_comes_after_the_others(tmp_path):
    write_files(tmp_path, {"a/n.h": "#define VALUE 1", "b/n.h": "#define VALUE 2"})
    assert value("n.h", flags=[f"-isystem {tmp_path}/a", f"-I{tmp_path}/b"]) == 2


def test_a_machine_with_no_compiler_heeds_the_order_of_folders(shared, tmp_path, monkeypatch):
    write_files(shared, {"cuda_order.h": "#include <order.h>", "order.h": "#define VALUE 1"})
    write_files(tmp_path, {"order.h": "#define VALUE 2"})
    assert value("cuda_order.h", tmp_path, shared) == 2
    forget()
    monkeypatch.setenv("PATH", "")
    with fusejit.configure(compile="off"), pytest.raises(fusejit.NotCachedError):
        value("cuda_order.h", shared, tmp_path)


def test_the_callers_folder_overrides_a_precompiled_header(shared):
    write_files(shared, {"numeric": "#define VALUE 5\n#include_next <numeric>"})
    assert value("cstddef", shared) == 5


@needs_nvcc
def test_kernels_that_need_the_callers_folders_go_to_nvcc(tmp_path):
    library = "#if __has_include(<tweak.h>)\n#define VALUE 2\n#else\n#define VALUE 1\n#endif"
    write_files(tmp_path, {"env/Python.h": "", "env/cuda_lib.h": library, "mine/tweak.h": ""})
    cuda = """#if __has_include(<cuda_lib.h>)
        #include <cuda_lib.h>
        __device__ int n() { static_assert(VALUE == 2); return VALUE; }
        #endif
        __global__ void k() {}
        int f() { return VALUE; }
        void launch() { k<<<1, 1>>>(); }"""
    folders = [tmp_path / "mine", tmp_path / "env"]
    module = load_inline("tweaked", "int f();", cuda, functions="f", extra_include_paths=folders)
    assert (module.f(), module.__fusejit_route__) == (2, "nvcc")
    assert "where NVRTC does not look" in module.__fusejit_reason__


@pytest.mark.parametrize("body", ["#define VALUE 1", "enum { VALUE };"])
def test_a_header_that_would_be_read_twice_despite_its_pragma_is_refused(body, shared, tmp_path):
    write_files(shared, {"cuda_lib.h": "#include <once.h>"})
    both = "#include <once.h>\n#include <cuda_lib.h>"
    write_files(tmp_path, {"once.h": f"#pragma once\n#include <cstddef>\n{body}", "both.h": both})
    os.utime(tmp_path / "once.h", (0, 0))
    with pytest.raises(fusejit.CompileError, match=r"not nvrtc: both the sources .*once\.h"):
        value("both.h", tmp_path, shared)


def asking(macros, condition):
    return f"{macros}\n#if {condition}\n#define VALUE 1\n#else\n#define VALUE 0\n#endif"


def test_a_header_that_a_macro_asks_for_is_seen_when_it_comes(shared):
    files = {
        "has.h": "#define HAS(x) __has_include(x)",
        "lib/asks.h": asking("#include <has.h>", 'HAS("opt.h")'),
    }
    write_files(shared, files)
    assert value("lib/asks.h", shared) == 0
    write_files(shared, {"lib/opt.h": ""})
    assert value("lib/asks.h", shared) == 1


@pytest.mark.parametrize(
    ("macros", "condition", "is_known"),
    [
        ("#define HAS(x) __has_include(x)", "HAS(<opt.h>)", True),
        ("#define HAS __has_include", "defined(HAS) && \\\n HAS ( <opt.h> ) // HAS(", True),
        ("#define A(...) (B(__VA_ARGS__))\n#define B(y) __has_include(y)", "A(<opt.h>)", True),
        ("#define HAS(x) __has_include(x)\n#define FOUND HAS(<opt.h>)", "FOUND", True),
        ("#define NAME OTHER\n#define OTHER <opt.h>", "__has_include(NAME)", True),
        ("#define UNUSED(x) __has_include(#x)", "__has_include_next(<opt.h>)", True),
        ("#define HAS(x) __has_include(<x.h>)", "HAS(opt)", False),
        ("#define HAS(x) __has_include(#x)\n#define FOUND HAS(opt.h)", "FOUND", False),
        ("#define HAS(x) __has_include(x)\n#define NAME(x) <x.h>", "HAS(NAME(opt))", False),
    ],
)
def test_each_way_of_asking_is_followed_or_known_to_be_unknown(macros, condition, is_known):
    probes = Probes({"lib.h": lines_of(asking(macros, condition).encode())})
    assert (probes.names, probes.unknown) == (
        ({"<opt.h>"}, set()) if is_known else (set(), {"lib.h"})
    )


def test_an_extension_that_asks_for_a_made_up_name_is_not_cached(shared):
    write_files(shared, {"made.h": asking("#define HAS(x) __has_include(<x.h>)", "HAS(opt)")})
    with pytest.warns(RuntimeWarning, match=r"not cached.*made\.h asks for"):
        assert value("made.h", shared) == 0


def test_an_installed_header_in_utf_16_is_named(shared):
    write_files(shared, {"wide.h": "#define VALUE 1\n".encode("utf-16")})
    with pytest.raises(fusejit.CompileError, match=r"wide\.h is in UTF-16 .* save it as UTF-8"):
        value("wide.h", shared)


@pytest.mark.parametrize("is_known", [True, False])
def test_a_folder_that_the_compiler_searches_unasked_is_tracked(is_known, tmp_path, monkeypatch):
    if is_known:  # As /usr/local/include is.
        monkeypatch.setattr(_installed, "COMPILERS_FOLDERS", [tmp_path, Path("/usr/include")])
    compile_unit = _host.Host.output_of
    monkeypatch.setattr(
        _host.Host,
        "output_of",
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
        return survey(*arguments)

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
    del _attempts._THROUGH_NVRTC[1:]  # The last edit would fail with torch's headers too, slowly.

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


@pytest.mark.long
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
