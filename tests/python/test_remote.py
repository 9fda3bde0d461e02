import os
import subprocess
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.utils import cpp_extension as torchs

import fusejit
from fusejit.cpp_extension import load_inline
from processes import run_python
from sources import SCALE


def test_a_second_machine_fetches_what_the_first_compiled(redis_url, tmp_path):
    kernel = fusejit.Kernel(SCALE, "scale<T, N>").specialize(T=torch.float32, N=8)
    with fusejit.configure(remote=redis_url, remote_secret="hunter2", remote_timeout="1m"):
        with fusejit.configure(cache_dir=tmp_path / "first"):
            report = fusejit.warm(fusejit.Manifest().add_kernel(kernel), archs="sm_90")
        assert (report.compiled, report.published, report.unpublished) == (1, 1, 0)
        hits = fusejit.counters().remote_hits
        with fusejit.configure(cache_dir=tmp_path / "second", compile="off"):
            kernel.compile("sm_90")
        assert fusejit.counters().remote_hits == hits + 1


def test_settings_hide_the_password_and_the_secret(redis_url):
    with fusejit.configure(remote=redis_url, remote_secret="hunter2"):
        settings = fusejit.settings()
    assert "hunter2" in redis_url
    assert "hunter2" not in repr(settings)
    assert str(settings["remote"]) == redis_url.replace(":hunter2@", "")
    with fusejit.configure(**settings):
        assert fusejit.settings() == settings


def test_a_remote_without_a_secret_is_refused(redis_url):
    with pytest.raises(ValueError, match="has no secret"), fusejit.configure(remote=redis_url):
        pass
    assert fusejit.settings()["remote"] is None


def test_the_secret_may_be_given_in_code_for_a_remote_in_the_environment(redis_url):
    script = """
import fusejit
kernel = fusejit.Kernel("__global__ void in_code() {}", "in_code")
def attempt():
    try:
        print(fusejit.warm(fusejit.Manifest().add_kernel(kernel), archs="sm_90").published)
    except fusejit.InvalidArgumentError as error:
        print(str(error).partition(".")[0])
attempt()
with fusejit.configure(remote_secret="hunter2"):
    attempt()
attempt()"""
    lines = run_python("-c", script, FUSEJIT_REMOTE=redis_url, FUSEJIT_REMOTE_TIMEOUT="1m")
    assert lines.splitlines() == ["the remote has no secret", "1", "the remote has no secret"]


def test_what_is_unsigned_is_compiled_again_for_a_bundle(redis_url, tmp_path):
    manifest = fusejit.Manifest().add_kernel(fusejit.Kernel("__global__ void k() {}", "k"))
    with fusejit.configure(remote=redis_url, remote_run_unsigned_code=True, remote_timeout="1m"):
        for machine, compiled in [("first", 1), ("second", 0)]:
            with fusejit.configure(cache_dir=tmp_path / machine):
                assert fusejit.warm(manifest, archs="sm_90").compiled == compiled
        with fusejit.configure(cache_dir=tmp_path / "second"):
            assert fusejit.pack(manifest, tmp_path / "k.fjb", archs="sm_90").compiled == 1


def test_changing_settings_piles_up_no_socket_and_no_mapping(redis_url, empty_cache):
    def usage():
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count(" rw-s ")

    kernel = fusejit.Kernel("__global__ void k() {}", "k")
    with fusejit.configure(remote=redis_url, remote_secret="hunter2", remote_timeout="1m"):
        kernel.compile("sm_90")
        before, hits = usage(), fusejit.counters().remote_hits
        for _ in range(50):
            with fusejit.configure(cache_size=0):
                kernel.compile("sm_90")
        assert (usage(), fusejit.counters().remote_hits) == (before, hits + 50)


def test_tls_uses_the_openssl_that_python_does():
    script = """
import socket, sys, fusejit
def loaded():
    return {line.split()[-1] for line in open("/proc/self/maps") if "/libssl.so.3" in line}
assert not loaded()
with socket.socket() as closed:
    closed.bind(("127.0.0.1", 0))
    fusejit.configure(remote="rediss://%s:%d" % closed.getsockname(), remote_secret="hunter2")
    assert "_ssl" in sys.modules
    fusejit.Kernel("__global__ void k() {}", "k").compile("sm_90")
import ssl
ssl.create_default_context()
print(len(loaded()))"""
    assert run_python("-c", script, FUSEJIT_CACHE_SIZE=0) == "1\n"


@pytest.mark.newer_torch
def test_no_text_of_an_extension_is_published(redis_url, monkeypatch):
    monkeypatch.setattr(torchs, "load_inline", lambda **arguments: ModuleType("quoted"))
    source = "__managed__ int confidential; int f() { return confidential; }"
    with (
        fusejit.configure(remote=redis_url, remote_secret="hunter2", remote_timeout="1m"),
        pytest.warns(RuntimeWarning, match="cuda_sources:1 has a __managed__ variable"),
    ):
        load_inline(
            "quoted", "", source, extra_cflags=["-DBODY=confidential"], routes="nvrtc,torch"
        )
    script = "return redis.call('HVALS', redis.call('KEYS', '*:kernel:*')[1])"
    url = redis_url.replace("//:", "//default:")
    record = subprocess.check_output(["redis-cli", "-u", url, "EVAL", script, "0"])
    assert b"about.json" in record
    assert b"confidential" not in record
    assert b"__managed__" not in record
