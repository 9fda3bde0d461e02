"""Extensions in recordings and bundles, and what a miss says."""

import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from torch.utils import cpp_extension as torchs

import fusejit
from extension_sources import load_run, write_files
from fusejit.cpp_extension import _image, _plan, _routes, load, load_inline
from fusejit.cpp_extension._request import RefusalError
from processes import run_python

KERNEL = """
__global__ void k(float* x) { *x = 1; }  // confidential
torch::Tensor run(torch::Tensor x) {
  if (x.is_cuda()) k<<<1, 1>>>(x.data_ptr<float>());
  return x + 1;
}
"""


def forget():
    """As a new process has."""
    _routes._modules.clear()


def command(*words, code=0, **variables):
    """All that it printed. `code` is the exit code that it must give, unless that is None."""
    program = Path(fusejit._native.__file__).with_name("bin") / "fusejit"
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([program, *words], env=variables, capture_output=True, text=True)
    assert code in (None, done.returncode), done.stdout + done.stderr
    return done.stdout if "--json" in words else done.stdout + done.stderr


def shipped(source=KERNEL, **options):
    return load_run(source, "shipped", **options)


def recorded(manifest):
    return [dict(each.get("key", each)) for each in json.loads(manifest.read_text())["extensions"]]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    files = SimpleNamespace(manifest=folder / "run.json", bundle=folder / "run.fjb")
    with fusejit.record(files.manifest):
        shipped()
    command("pack", files.manifest, "-o", files.bundle)
    return files


@pytest.fixture
def deployed(tmp_path):
    """Changes the settings to those of another machine, with an empty cache and these bundles."""

    def configure(*bundles, **changes):
        forget()
        usual = {"cache_dir": tmp_path / "empty", "bundles": bundles, "compile": "off"}
        return fusejit.configure(**usual | changes)

    yield configure
    forget()


def miss(work):
    with pytest.raises(fusejit.NotCachedError) as caught:
        work()
    return str(caught.value)


def test_a_bundles_extension_loads_with_no_compiler(packed, tmp_path):
    script = f"""
import torch, fusejit
from extension_sources import load_run
module, counters = load_run({KERNEL!r}, "shipped"), fusejit.counters()
print(module.run(torch.ones(1)).item(), counters.bundle_hits, counters.compiles)
"""
    bare = {"PATH": "", "CUDA_HOME": tmp_path, "FUSEJIT_NVRTC": tmp_path / "none.so"}
    settings = {"FUSEJIT_BUNDLES": packed.bundle, "FUSEJIT_CACHE_DIR": tmp_path / "cache"}
    assert run_python("-c", script, FUSEJIT_COMPILE="off", **settings, **bare) == "2.0 1 0\n"
    assert not (tmp_path / "cache").exists()


def test_a_load_is_recorded_wherever_it_came_from(packed, deployed, tmp_path):
    assert [(each["name"], each["kind"]) for each in recorded(packed.manifest)] == [
        ("shipped", "host")
    ]
    forget()
    for origin in ("disk", "memory"):
        with fusejit.record(tmp_path / origin):
            assert shipped() is shipped()
    with deployed(packed.bundle, record=tmp_path / "bundle"):
        assert shipped() is shipped()
    for origin in ("disk", "memory", "bundle"):
        assert (tmp_path / origin).read_text() == packed.manifest.read_text()


def test_recording_an_extension_keeps_what_a_person_wrote(packed, tmp_path):
    manifest = tmp_path / "mine.json"
    op = '{"op": "rms_norm", "hidden": 64, "dtype": "bf16"}'
    manifest.write_text(f'{{"version": 1,  // Mine.\n "ops": [{op}]}}')
    with fusejit.record(manifest):
        shipped()
    assert manifest.read_text().startswith(f'{{"version": 2,  // Mine.\n "ops": [{op}]')
    assert len(fusejit.Manifest.from_file(manifest)) == 2


def test_python_packs_the_same_bytes_and_a_bundle_packs_again_from_itself(packed, tmp_path):
    assert fusejit.pack(packed.manifest, tmp_path / "python.fjb").cached == 1
    with fusejit.configure(cache_dir=tmp_path / "empty"):
        fusejit.pack(packed.bundle, tmp_path / "again.fjb")
    own = shutil.copy(packed.bundle, tmp_path / "own.fjb")
    command("pack", own, "-o", own, FUSEJIT_CACHE_SIZE=0)
    for name in ("python.fjb", "again.fjb", "own.fjb"):
        assert (tmp_path / name).read_bytes() == packed.bundle.read_bytes()


def test_a_bundle_that_was_only_found_supplies_no_host_code(packed, deployed, tmp_path):
    folder = packed.bundle.parent
    with deployed(folder):
        assert f"in {packed.bundle}\n  That bundle was only found in a folder" in miss(shipped)
        with pytest.raises(fusejit.BuildError, match="only found in a folder"):
            fusejit.pack(packed.manifest, tmp_path / "laundered.fjb")
        with pytest.raises(fusejit.BuildError, match="only found in a folder"):
            fusejit.warm(packed.manifest)
        with fusejit.add_bundle(packed.bundle):
            assert shipped().__fusejit_route__ == "nvrtc"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("variables", "options", "line"),
    [
        ({"CC": "clang"}, {}, "CC: needs clang, has "),
        ({"CXX": "clang++"}, {}, "CXX: needs clang++, has "),
        ({"TORCH_CUDA_ARCH_LIST": "8.0"}, {}, "GPUs'): needs sm_80, has sm_90"),
        ({}, {"extra_cflags": ["-DN=1"]}, "flags: needs -DN=1, has (none)"),
        ({}, {"source": KERNEL + " "}, "source cuda.cu: needs "),
        ({}, {"routes": "nvrtc"}, "routes: needs nvrtc, has nvrtc "),
        ({"torch_version": "9.9"}, {}, "torch: needs 9.9, has 2."),
        ({"python_tag": "cpython-399"}, {}, "python: needs cpython-399, has cpython-3"),
    ],
)
def test_an_extensions_miss_names_what_differs(
    variables, options, line, packed, deployed, monkeypatch
):
    for name, value in variables.items():
        if name.isupper():
            monkeypatch.setenv(name, value)
        else:
            monkeypatch.setattr(_plan, name, lambda value=value: value)
    with deployed(packed.bundle):
        _, nearest, difference, cure = miss(lambda: shipped(**options)).splitlines()
    assert nearest.endswith(f"in {packed.bundle}, which differs in:")
    assert line in difference
    assert f"fusejit pack {packed.bundle} recorded.json" in cure


def test_a_miss_looks_in_the_cache_too(packed, deployed, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    with deployed():
        assert "No bundle has an extension of that name" in miss(shipped)
        fusejit.warm(packed.bundle)
        assert "in the cache, which differs in:\n    CC: needs clang" in miss(shipped)


def test_a_bundles_build_that_does_not_load_says_why(packed, deployed, monkeypatch):
    def refuse(*_):
        raise RefusalError("version GLIBC_9.9 not found")

    monkeypatch.setattr(_image.Image, "open", refuse)
    with deployed(packed.bundle):
        assert "does not load: version GLIBC_9.9 not found" in miss(shipped)


def test_a_bundle_serves_the_build_that_was_recorded_after_a_header_changed(
    deployed, tmp_path, monkeypatch
):
    def value():
        source = "#include <lib.h>\nint f() { return VALUE; }"
        options = {"extra_include_paths": [tmp_path / "env"], "functions": "f"}
        return load_inline("chained", source, **options).f()

    def install(number):
        write_files(tmp_path / "env", {"Python.h": "", "lib.h": f"#define VALUE {number}"})

    old, new, both = (tmp_path / f"{name}.fjb" for name in ("old", "new", "both"))
    for number, bundle in enumerate((old, new)):
        install(number)
        with fusejit.record(bundle.with_suffix(".json")):
            assert value() == number
        fusejit.pack(bundle.with_suffix(".json"), bundle)
    command("bundle", "merge", old, new, "-o", both)
    for number in (0, 1):
        install(number)
        with deployed(both):
            assert value() == number

    install(2)
    with deployed(new):
        assert miss(value).endswith("The installed headers that differ: lib.h")
    with (
        deployed(new, cache_dir=os.environ["FUSEJIT_CACHE_DIR"], compile="on"),
        pytest.warns(RuntimeWarning, match=r"(?s)built anew.*headers that differ: lib\.h"),
    ):
        assert value() == 2

    shutil.rmtree(tmp_path / "env")
    monkeypatch.setenv("PATH", "")
    with deployed(new):
        assert value() == 1


def test_building_anew_warns_only_if_a_bundle_was_meant_to_serve(packed, monkeypatch):
    def stop(*_):
        raise InterruptedError

    def warnings_before_building(bundle, work):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with fusejit.configure(bundles=[bundle], cache_size=0), pytest.raises(InterruptedError):
                work()
        return "".join(str(each.message) for each in caught)

    forget()
    monkeypatch.setattr(_routes.Loader, "_build", stop)
    folder = packed.bundle.parent
    assert "only found in a folder" in warnings_before_building(folder, shipped)
    assert warnings_before_building(packed.bundle, lambda: load_run(KERNEL, "other")) == ""
    monkeypatch.setenv("CC", "clang")
    assert "CC: needs clang" in warnings_before_building(packed.bundle, shipped)
    assert warnings_before_building(folder, shipped) == ""


def test_no_source_or_path_of_an_extension_is_recorded_or_packed(tmp_path, monkeypatch):
    folder = tmp_path / "confidential"
    main = '#include <torch/extension.h>\n#include "n.h"  // confidential\n'
    main += 'PYBIND11_MODULE(hidden, m) { TORCH_CHECK(N); m.attr("n") = N; }'
    write_files(folder, {"main.cpp": main, "include/n.h": "#define N 4  // confidential"})
    monkeypatch.setenv("CC", str(folder / "cc"))
    options = {"extra_ldflags": [f"-L{folder}"], "extra_include_paths": [folder / "include"]}
    with fusejit.record(tmp_path / "run.json"):
        assert load("hidden", folder / "main.cpp", build_directory=folder, **options).n == 4
    fusejit.pack(tmp_path / "run.json", tmp_path / "run.fjb")
    for name in ("run.json", "run.fjb"):
        assert b"link flags" in (tmp_path / name).read_bytes()
        assert b"confidential" not in (tmp_path / name).read_bytes()

    options["extra_ldflags"] = [f"-L{folder}2"]
    with fusejit.configure(compile="off"):
        text = miss(lambda: load("hidden", folder / "main.cpp", build_directory=folder, **options))
    assert "link flags: needs -LPATH:" in text


def test_what_is_left_to_torch_is_recorded_and_not_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(torchs, "load_inline", lambda **_: ModuleType("declined"))
    cpp = "namespace at {}\nint x = at::Confidential;"
    for origin in ("fresh", "remembered"):
        with (
            fusejit.record(tmp_path / origin),
            pytest.warns(RuntimeWarning, match="Confidential"),
        ):
            load_inline("declined", cpp, no_implicit_headers=True, routes="nvrtc,torch")
        assert "Confidential" not in (tmp_path / origin).read_text()
        text = command("pack", tmp_path / origin, "-o", tmp_path / "run.fjb", code=1)
        assert "FAILED extension declined: it was left to torch" in text

    # As if a machine with other tools had built and recorded it.
    listed = json.loads(command("cache", "ls", "--op", "declined", "--json"))["kernels"]
    key = json.loads(command("cache", "show", listed[0]["id"], "--json"))["key"]
    manifest = json.dumps({"version": 2, "extensions": [{"key": list(key.items())}]})
    with pytest.raises(fusejit.BuildError, match="left to torch"):
        fusejit.pack(fusejit.Manifest.from_json(manifest), tmp_path / "run.fjb")
    assert not (tmp_path / "run.fjb").exists()


def test_what_cannot_be_cached_is_recorded_and_not_packed(tmp_path):
    header = "#define HAS(x) __has_include(<x.h>)\n#if HAS(opt)\n#endif"
    write_files(tmp_path, {"Python.h": "", "made.h": header})
    with fusejit.record(tmp_path / "run.json"), pytest.warns(RuntimeWarning, match="not cached"):
        load_inline("loose", "#include <made.h>", functions=[], extra_include_paths=[tmp_path])
    with pytest.raises(fusejit.BuildError, match=r"extension loose: .*no key can cover"):
        fusejit.pack(tmp_path / "run.json", tmp_path / "run.fjb")


def test_a_manifest_cannot_name_an_intermediate_entry():
    key = [["name", "(headers)"], ["kind", "prelude"]]
    with pytest.raises(fusejit.InvalidArgumentError, match='the kind "host"'):
        fusejit.Manifest.from_json(json.dumps({"version": 2, "extensions": [{"key": key}]}))
    with pytest.raises(fusejit.InvalidArgumentError, match='needs "version": 2'):
        fusejit.Manifest.from_json(json.dumps({"version": 1, "extensions": [{"key": key}]}))


def test_warm_and_pack_take_an_extension_only_from_a_store(packed, deployed, tmp_path):
    empty = {"FUSEJIT_CACHE_DIR": tmp_path / "empty"}
    for words in (["pack", "-o", tmp_path / "no.fjb"], ["warm"], ["warm", "--check"]):
        text = command(*words, packed.manifest, code=1, **empty)
        assert "extension shipped (" in text
        assert "in no cache and no named bundle" in text
    assert "1 cached, 0 missing" in command(
        "warm", "--check", packed.manifest, packed.bundle, **empty
    )
    assert list(tmp_path.iterdir()) == []

    assert "cannot be stored" in command("warm", packed.bundle, code=1, FUSEJIT_CACHE_SIZE=0)
    assert "1 already cached" in command("warm", packed.bundle, **empty)
    with deployed():
        assert shipped().__fusejit_route__ == "nvrtc"


def test_an_extension_is_warmed_into_the_remote_and_packed_from_it(packed, redis_url, tmp_path):
    with fusejit.configure(remote=redis_url, remote_secret="hunter2", remote_timeout="1m"):
        assert fusejit.warm(packed.manifest).published == 1
        with fusejit.configure(cache_size=0):
            fusejit.pack(packed.manifest, tmp_path / "fetched.fjb")
    assert (tmp_path / "fetched.fjb").read_bytes() == packed.bundle.read_bytes()


def test_every_command_says_that_a_bundle_holds_host_code(packed, tmp_path):
    host_code = "the host code of 1 extension (shipped)"
    kernels, both = tmp_path / "kernels.fjb", tmp_path / "both.fjb"
    op = ["--op", "rms_norm hidden=64 dtype=bf16", "--arch", "sm_90"]
    assert "host code" not in command("pack", *op, "-o", kernels)
    merged = command("bundle", "merge", kernels, packed.bundle, "-o", both)
    assert merged.startswith(f"wrote {both}: 2 kernels and {host_code}")
    assert len(merged.splitlines()) == 1
    assert host_code in command("pack", both, "-o", both, FUSEJIT_CACHE_SIZE=0)
    assert host_code in command("bundle", "verify", both)
    assert host_code in command("bundle", "ls", both, "--op", "rms_norm")
    listed = json.loads(command("bundle", "ls", both, "--json"))
    assert listed["extensions"] == ["shipped"]
    assert sorted(each["kind"] for each in listed["kernels"]) == ["host", "op", "op"]
    assert "2 cubins and 1 extension" in command("bundle", "extract", both, "-o", tmp_path / "out")
    [archive] = (tmp_path / "out").glob("*.shipped.*.zip")
    assert _image.Image.decode(archive.read_bytes()).route == "nvrtc"

    doctor = command("doctor", code=None, FUSEJIT_BUNDLES=tmp_path)
    assert f"2 kernels for sm_90 and {host_code}" in doctor
    assert f"{both} was only found in a folder" in doctor


@pytest.mark.filterwarnings("ignore:.*left to torch")
@pytest.mark.parametrize("options", [{"routes": "torch"}, {"with_sycl": True}])
def test_what_goes_to_torch_without_a_key_is_recorded_too(options, tmp_path, monkeypatch):
    monkeypatch.setattr(torchs, "load_inline", lambda **_: ModuleType("keyless"))
    with fusejit.record(tmp_path / "run.json"):
        load_inline("keyless", "", **options)
    with pytest.raises(fusejit.BuildError, match="extension keyless: it was left to torch"):
        fusejit.pack(tmp_path / "run.json", tmp_path / "run.fjb")
