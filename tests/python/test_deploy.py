import json
import pickle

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
        "cache_size": 2048,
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
