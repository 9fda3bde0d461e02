"""A patched model under the wrappers that it is trained with."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

pytest.importorskip("transformers")

from small_models import pair, small_config, tokens


@pytest.fixture(params=["llama", "mamba", "mamba2"])
def models(request, device):
    with torch.backends.cudnn.flags(allow_tf32=False):
        yield [model.train() for model in pair(small_config(request.param), device)]


@pytest.fixture
def _one_rank(monkeypatch):
    for library in "GLOO", "NCCL":
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def gradients_of_two_steps(model, prompt):
    for _ in range(2):
        model(prompt, labels=prompt, use_cache=False).loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [each.to_local() if isinstance(each, DTensor) else each for each in gradients]


def check_gradients(plain, wrapped):
    prompt = tokens(plain, 2, 9)
    results = [gradients_of_two_steps(model, prompt) for model in (wrapped, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(models, reentrant):
    plain, patched = models
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_gradients(plain, patched)


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_checkpoint_sees_nothing_of_compiling_ahead(device, is_selective, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    options = {"use_reentrant": False}
    if is_selective:
        kept = [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
        options["context_fn"] = lambda: create_selective_checkpoint_contexts(kept)
    config = small_config("mamba", hidden_size=88 + 16 * is_selective)  # Not traced before.
    plain, patched = (model.train() for model in pair(config, device))
    patched.gradient_checkpointing_enable(options)
    check_gradients(plain, patched)


def test_activations_kept_on_the_cpu(models):
    with torch.autograd.graph.save_on_cpu():
        check_gradients(*models)


@pytest.mark.usefixtures("_one_rank")
def test_distributed_data_parallel(models):
    plain, patched = models
    check_gradients(plain, torch.nn.parallel.DistributedDataParallel(patched))


@pytest.mark.usefixtures("_one_rank")
def test_fully_shard(models, device):
    """It frees each layer's parameters after the forward pass, and gathers them again."""
    plain, patched = models
    mesh = init_device_mesh(device, (1,))
    for module in *patched.base_model.layers, patched:
        fsdp.fully_shard(module, mesh=mesh)
    check_gradients(plain, patched)
