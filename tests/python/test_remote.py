import torch

import fusejit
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
