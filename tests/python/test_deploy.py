import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusejit
from processes import run_python
from sources import SCALE


def scale(width):
    return fusejit.Kernel(SCALE, "scale<T, N>").specialize(T=torch.float32, N=width)


def counts(report):
    return report.compiled, report.cached


def test_warming_compiles_once(empty_cache):
    manifest = fusejit.Manifest().add_kernel(scale(8)).add_arch("sm_90")
    manifest.add_op("rms_norm", hidden=[64, 128], dtype=torch.bfloat16, eps=1e-5, weight=True)
    same = fusejit.Manifest().add_op("rms_norm hidden=64,128 dtype=bf16 eps=1e-5")
    assert len(manifest.add(same)) == 3

    before = fusejit.counters()
    assert counts(fusejit.warm(manifest)) == (5, 0)
    assert counts(fusejit.warm(fusejit.Manifest.from_json(manifest.to_json()))) == (0, 5)
    assert fusejit.counters().compiles == before.compiles + 5
    assert fusejit.counters().compile_seconds > before.compile_seconds
    with fusejit.configure(compile="off"):
        scale(8).compile("sm_90")
        with pytest.raises(fusejit.NotCachedError, match="param N: needs 9, has 8"):
            scale(9).compile("sm_90")


def test_record_pack_and_run_from_the_bundle(empty_cache, tmp_path):
    kernel, recording, bundle = scale(8), tmp_path / "used.json", tmp_path / "used.fjb"
    kernel.compile("sm_90")
    with fusejit.record(recording):
        kernel.compile("sm_90")
    scale(9).compile("sm_90")
    assert len(json.loads(recording.read_text())["kernels"]) == 1

    assert counts(fusejit.pack(recording, bundle, archs=["sm_80", 90])) == (1, 1)
    run_python("-m", "fusejit", "pack", recording, "--arch", "80,90", "-o", tmp_path / "cli.fjb")
    assert bundle.read_bytes() == (tmp_path / "cli.fjb").read_bytes()

    hits = fusejit.counters().bundle_hits
    with fusejit.configure(compile="off", cache_size=0), fusejit.add_bundle(bundle):
        kernel.compile("sm_80")
    assert fusejit.counters().bundle_hits == hits + 1
    assert fusejit.settings()["bundles"] == []


def test_additions_to_one_bundle_at_once_all_land(empty_cache, tmp_path):
    bundle = tmp_path / "k.fjb"
    fusejit.pack(fusejit.Manifest().add_kernel(scale(8)), bundle, archs="sm_90")
    (tmp_path / "here").symlink_to(tmp_path)
    first = fusejit.Manifest.from_file(bundle).add_kernel(scale(9))
    second = fusejit.Manifest().add_kernel(scale(10)).add(fusejit.Manifest.from_file(bundle))
    with ThreadPoolExecutor() as pool:
        manifests = [first, pickle.loads(pickle.dumps(second))]
        list(pool.map(fusejit.pack, manifests, [bundle, tmp_path / "here/k.fjb"]))
    assert len(fusejit.Manifest.from_file(bundle)) == 3

    fusejit.pack(fusejit.Manifest().add_kernel(scale(8)), bundle, archs="sm_90")
    assert len(fusejit.Manifest.from_file(bundle)) == 1


def open_files(folder):
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return sum(link.startswith(str(folder)) for link in links)


def test_a_bundle_keeps_one_descriptor_while_it_is_in_force(empty_cache, tmp_path):
    for width in (8, 9):
        manifest = fusejit.Manifest().add_kernel(scale(width))
        fusejit.pack(manifest, tmp_path / f"{width}.fjb", archs="sm_90")
    with fusejit.configure(bundles=[], compile="off", cache_size=0):
        for number in range(5):
            fusejit.add_bundle(shutil.copy(tmp_path / "8.fjb", tmp_path / f"copy{number}.fjb"))
            with fusejit.configure(lock_timeout=number):
                assert open_files(tmp_path) == number + 1

        fusejit.configure(bundles=[])
        for width, other in [(8, 9), (9, 8)] * 3:
            os.replace(shutil.copy(tmp_path / f"{width}.fjb", tmp_path / "new"), tmp_path / "k.fjb")
            fusejit.add_bundle(tmp_path / "k.fjb")
            scale(width).compile("sm_90")
            with pytest.raises(fusejit.NotCachedError):
                scale(other).compile("sm_90")
            assert open_files(tmp_path) == len(fusejit.settings()["bundles"]) == 1

        (tmp_path / "k.fjb").unlink()
        with fusejit.configure(bundles=[]):
            pass
        scale(9).compile("sm_90")
    assert open_files(tmp_path) == 0


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    with fusejit.configure(cache_dir="~/cache"), fusejit.record("~/k.json"):
        scale(8).compile("sm_90")
        fusejit.pack("~/k.json", "~/k.fjb")
        with fusejit.add_bundle("~/k.fjb"):
            assert fusejit.settings()["bundles"] == [home / "k.fjb"]
    assert os.listdir(tmp_path) == ["home"]
    assert sorted(os.listdir(home)) == ["cache", "k.fjb", "k.json"]


def test_a_failure_is_raised_after_the_rest_is_built(empty_cache, tmp_path):
    manifest = fusejit.Manifest().add_kernel(fusejit.Kernel("oops", "k")).add_kernel(scale(8))
    with pytest.raises(fusejit.BuildError, match=r"(?s)1 of 2 kernels failed.*error") as caught:
        fusejit.pack(manifest, tmp_path / "k.fjb", archs="sm_90")
    assert len(pickle.loads(pickle.dumps(caught.value)).failures) == 1
    assert not (tmp_path / "k.fjb").exists()
    assert counts(fusejit.warm(fusejit.Manifest().add_kernel(scale(8)), archs="sm_90")) == (0, 1)


def test_files_that_are_not_what_they_should_be(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(fusejit.FormatError, match=r"notes\.txt"):
        fusejit.add_bundle(notes)
    with pytest.raises(fusejit.FileError, match="missing"):
        fusejit.warm(tmp_path / "missing.json")
    with pytest.raises(fusejit.InvalidArgumentError, match="is not a bundle"):
        fusejit.pack(fusejit.Manifest().add_kernel(scale(8)), notes, archs="sm_90")
    assert notes.read_text() == "mine"


def test_settings_are_read_back_and_restored(tmp_path):
    before = fusejit.settings()
    changes = {
        "cache_dir": tmp_path / "a",
        "cache_size": 2_000_000,
        "bundles": [tmp_path],
        "compile": "warn",
        "record": tmp_path / "b",
        "nvrtc": tmp_path / "c",
        "cublaslt": tmp_path / "d",
        "nccl": tmp_path / "e",
        "exact_compiler": True,
        "dependent_launch": False,
        "lock_timeout": 0.25,
        "remote": None,
        "remote_secret": None,
        "remote_read_only": True,
        "remote_expiry": 60.0,
        "remote_timeout": 0.5,
        "remote_ca_file": tmp_path / "f",
        "remote_run_unsigned_code": True,
    }
    with fusejit.configure(**changes):
        assert fusejit.settings() == changes
        fusejit.configure(cache_size="1M", record=None)
        assert fusejit.settings() == changes | {"cache_size": 2**20, "record": None}
    assert fusejit.settings() == before


def test_a_block_takes_back_only_its_own_changes():
    before = fusejit.settings()
    with fusejit.configure(compile="warn"):
        inner = fusejit.configure(lock_timeout=1)
    assert fusejit.settings() == before | {"lock_timeout": 1}
    with inner:
        pass
    assert fusejit.settings() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cachedir": "x"}, "cache_dir"),
        ({"compile": "maybe"}, "compile: .*maybe"),
        ({"cache_size": -1}, "cache_size"),
        ({"cache_size": 10}, "cache_size: 10 bytes"),
        ({"cache_size": "0.5"}, "hardly a kernel"),
        ({"cache_dir": "$HOME/x"}, "cache_dir: .*no shell"),
        ({"bundles": "one.fjb"}, "not a list of paths"),
        ({"record": 3}, "3 is not a path"),
        ({"lock_timeout": float("nan")}, "lock_timeout"),
        ({"remote": "cache:6379"}, "remote: .*redis://"),
        ({"remote_secret": ""}, "remote_secret"),
        ({"remote_expiry": "30"}, "not a length of time"),
    ],
)
def test_a_bad_setting_changes_nothing(changes, message):
    before = fusejit.settings()
    with pytest.raises(ValueError, match=message):
        fusejit.configure(exact_compiler=True, **changes)
    assert fusejit.settings() == before
