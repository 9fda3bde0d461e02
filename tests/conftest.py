import contextlib
import os
import socket
import subprocess
import time

import pytest

import fusejit


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("FUSEJIT_")]:
        if name not in ("FUSEJIT_NVRTC", "FUSEJIT_STAND_IN"):
            del os.environ[name]
    os.environ["FUSEJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))
    os.environ.setdefault("HOST_KERNELS", str(tmp_path_factory.mktemp("host_kernels")))
    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"  # So that extensions build without a GPU.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    torch.manual_seed(0)
    return request.param


@pytest.fixture
def empty_cache(tmp_path):
    with fusejit.configure(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"


@pytest.fixture
def redis_url(tmp_path):
    """A real server on loopback, with a password."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        host, port = reserved.getsockname()
        program = os.environ.get("REDIS_SERVER", "redis-server")
        options = ["--bind", host, "--port", str(port), "--save", "", "--requirepass", "hunter2"]
        with subprocess.Popen([program, *options], cwd=tmp_path) as server:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection((host, port)):
                    break
                time.sleep(0.01)
            yield f"redis://:hunter2@{host}:{port}/0"
            server.kill()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        torch.manual_seed(0)
    elif item.get_closest_marker("long") and os.environ.get("STRESS") != "long":
        pytest.skip("./dev stress long runs it")
