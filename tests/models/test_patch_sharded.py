"""Patched layers on DTensors, against the originals on the same."""

import contextlib
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytest.importorskip("transformers")

from on_host import Host
from processes import run_python, stand_in_folder
from small_models import LAYERS, layer_pair

NORMS = [name for name in LAYERS if "norm" in name]


def results(layer, inputs):
    """The output and every gradient, gathered."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    y = layer(*inputs)
    whole = y.full_tensor()
    weights = torch.arange(whole.numel(), device=whole.device).view_as(whole).sin()
    gradients = torch.autograd.grad(whole, [*inputs, *layer.parameters()], weights)
    return y.placements, [whole, *(each.full_tensor() for each in gradients)]


def compare(plain, patched, inputs, is_ours):
    placements, wanted = results(plain, inputs)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs without fusejit")
        with (
            contextlib.nullcontext()
            if is_ours
            else pytest.warns(match="needs the ranks to communicate")
        ):
            found = results(patched, inputs)
    assert found[0] == placements or inputs[0].shape[1] == 1  # torch 2.16 replicates a lone row.
    torch.testing.assert_close(found[1], wanted, rtol=1e-4, atol=2e-5)


def spread(mesh, count, length, placement):
    torch.manual_seed(length)
    wholes = torch.randn(count, 2, length, 64, device=mesh.device_type)
    if placement.is_partial():
        return [DTensor.from_local(x + dist.get_rank(), mesh, [placement]) for x in wholes]
    return [distribute_tensor(x.clone(), mesh, [placement]) for x in wholes]


def check_norms(mesh):
    # Of two ranks, one has fewer of 5 positions, and none of 1.
    layouts = [(5, Shard(1)), (1, Shard(1)), (5, Replicate()), (5, Shard(2))]
    assert NORMS
    for name in NORMS:
        *layers, count = layer_pair(name, mesh.device_type)
        plain, patched = (distribute_module(each, mesh) for each in layers)
        # transformers 5.27's gated norm reads its leading sizes, so a rank cannot run it alone.
        for length, placement in layouts[2:3] if hasattr(plain, "group_size") else layouts:
            compare(plain, patched, spread(mesh, count, length, placement), placement != Shard(2))
    plain, patched = (distribute_module(x, mesh) for x in layer_pair("norm", mesh.device_type)[:2])
    compare(plain, patched, spread(mesh, 1, 5, Partial()), is_ours=False)


def parallel_mlp(mlp, mesh, given=None):
    names = [name for name, each in mlp.named_children() if isinstance(each, torch.nn.Linear)]
    styles = [ColwiseParallel(input_layouts=given, use_local_output=False) for _ in range(2)]
    plan = dict(zip(names, [*styles, RowwiseParallel(use_local_output=False)], strict=True))
    return parallelize_module(mlp, mesh, plan)


def check_mlps(mesh):
    for name in "mlp", "lfm2 mlp":
        layers = [parallel_mlp(each, mesh) for each in layer_pair(name, mesh.device_type)[:2]]
        compare(*layers, spread(mesh, 1, 5, Replicate()), is_ours=True)


@pytest.fixture
def mesh(device, monkeypatch):
    for library in "GLOO", "NCCL":
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("check", [check_norms, check_mlps])
def test_on_one_rank_the_layers_agree_with_the_originals(mesh, check):
    check(mesh)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_layers_call_our_ops_on_their_shards(mesh, dynamic):
    torch.compiler.reset()
    (norm, mlp), graphs = (layer_pair(name, mesh.device_type) for name in ("norm", "mlp")), []
    plain, patched = (
        torch.nn.Sequential(distribute_module(norm[i], mesh), parallel_mlp(mlp[i], mesh, Shard(1)))
        for i in range(2)
    )

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=dynamic)
    compare(plain, compiled, spread(mesh, 1, 5, Shard(1)), is_ours=True)
    assert graphs[0].count("fusejit__fuse_compiled__run(") == 2


def test_on_two_ranks_the_layers_agree_with_the_originals(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "LD_LIBRARY_PATH": stand_in_folder()}
    run_python(__file__, tmp_path / "store", **variables)


def rank_main(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    os.environ["FUSEJIT_CACHE_DIR"] = f"{store}-{rank}"
    host = Host(1)
    check_norms(mesh)
    check_mlps(mesh)
    assert host.kernels
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(rank_main, (sys.argv[1],), 2, start_method="fork")
