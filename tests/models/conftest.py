"""On the CPU a patched layer runs the original. So a test that takes a `device` runs on a GPU, and
test_on_host.py runs it again in a process where CPU tensors take the GPU's route."""

import os
from importlib import import_module

import pytest
import torch

from fusejit import _native

IS_ON_HOST = "MODELS_ON_HOST" in os.environ


@pytest.fixture(scope="session")
def _host(_own_caches):
    from on_host import Host

    host = Host(1)
    # Only generated kernels can run there, so the other ops take their definitions.
    _native.ops.update(dict.fromkeys(_native.ops, lambda *_: NotImplemented))
    # Dynamo does not ask the tensors.
    import_module("fusejit._fuse.compiled")._has_gpu_tensor = lambda item: True
    return host


@pytest.fixture(params=["cpu"] if IS_ON_HOST else [pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if IS_ON_HOST:
        request.getfixturevalue("_host")
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


def pytest_collection_modifyitems(items):
    if IS_ON_HOST:
        items[:] = [each for each in items if "device" in each.fixturenames]
