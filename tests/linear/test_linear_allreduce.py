"""Two ranks as processes, each on its own GPU if there are two. Otherwise they share one."""

import copy
import ctypes
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

# Imported later, as by torch.compile, it keeps the world's group in default arguments. gloo's
# threads then outlive destroy_process_group, and can abort the process as it exits.
import torch.distributed.nn.functional
from torch import distributed

import fusejit
from fusejit import compat
from numerics import DTYPES
from processes import run_python, stand_in_folder

NCCL_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}


def on_two_ranks(body):
    def test(tmp_path):
        variables = {"STAND_IN_NCCL_FOLDER": tmp_path, "GLOO_SOCKET_IFNAME": "lo"}
        script = f"import {__name__} as m; m.join(m.{body.__name__}.body)"
        with ThreadPoolExecutor() as pool:
            ranks = [pool.submit(run_python, "-c", script, RANK=r, **variables) for r in range(2)]
        assert [rank.result() for rank in ranks] == ["done\n"] * 2

    test.body = body
    return test


def join(body):
    rank = int(os.environ["RANK"])
    store = f"file://{os.environ['STAND_IN_NCCL_FOLDER']}/store"
    distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    body(rank)
    distributed.barrier()
    distributed.destroy_process_group()
    print("done")


def use_stand_in_nccl():
    path = f"{stand_in_folder()}/libstand_in_nccl.so"
    fusejit.configure(nccl=path)
    return ctypes.CDLL(path)


class Layer:
    """A row-parallel layer. Both ranks draw all of it, and each keeps its own inputs."""

    def __init__(self, rank, rows, outputs, dtype=torch.bfloat16, device="cuda"):
        torch.manual_seed(rows)
        self.whole = [
            torch.randn(shape).to(dtype) for shape in ((rows, 72), (outputs, 72), outputs)
        ]
        self.own = slice(32) if rank == 0 else slice(32, None)
        self.x, self.weight = (each[:, self.own].to(device, copy=True) for each in self.whole[:2])
        self.bias = self.whole[2].to(device) if rank == 0 else None

    def __call__(self, communicator):
        return fusejit.linear_allreduce(self.x, self.weight, self.bias, communicator=communicator)

    def check(self, y, rounds_parts=False):
        x, weight, bias = (each.double() for each in self.whole)
        eps = torch.finfo(y.dtype).eps
        torch.testing.assert_close(
            y.cpu().double(),
            (x[:, None] * weight).sum(2) + bias,
            rtol=eps / 2,
            atol=2e-5 + 40 * eps * rounds_parts,
            equal_nan=True,
        )
        bits = [None, None]
        distributed.all_gather_object(bits, y.detach().cpu().view(torch.uint8))
        assert torch.equal(*bits)


def check_failure(communicator, y, message):
    assert y.isnan().all()
    with pytest.raises(fusejit.CommunicationError, match=message):
        communicator.check()
    with pytest.raises(fusejit.CommunicationError, match=message):
        Layer(0, 1, 8)(communicator)


def check_training(rank, device):
    communicator = fusejit.Communicator(device=device, nccl=False)
    assert (communicator.rank, communicator.size) == (rank, 2)
    layer = Layer(rank, 5, 24, torch.float32, device)
    leaves = [layer.x.requires_grad_(), layer.weight.requires_grad_()]
    for call in layer, torch.compile(layer.__call__, fullgraph=True, backend="aot_eager"):
        y = call(communicator)
        layer.check(y)
        dy = y.detach().cos()
        expected = dy @ layer.weight, dy.T @ layer.x
        torch.testing.assert_close(torch.autograd.grad(y, leaves, dy), expected)

    def used_on_one_rank(x):
        y = fusejit.linear_allreduce(x * 3, layer.weight, communicator=communicator)
        return y if rank == 0 else x

    # If the compiler dropped the unused call, the next one would meet the wrong partner.
    backend = "inductor" if device == "cuda" else "aot_eager"
    torch.compile(used_on_one_rank, fullgraph=True, backend=backend)(layer.x)
    layer.check(compat.linear_allreduce(layer.x, layer.weight, layer.bias))


@on_two_ranks
def test_training_compiling_and_compat_on_the_cpu(rank):
    check_training(rank, "cpu")


@pytest.mark.gpu
@on_two_ranks
def test_over_peer_memory(rank):
    communicator = fusejit.Communicator(nccl=False)
    assert communicator.has_peer_memory
    for dtype in DTYPES:
        for rows, outputs in (1, 4096), (16, 111), (3, 1), (40, 4096):
            layer = Layer(rank, rows, outputs, dtype)
            layer.check(layer(communicator))

    layer = Layer(rank, 4, 64)
    layer.whole[0][0] = -0.0
    layer.whole[0][1, 0], layer.whole[0][2, 70] = torch.nan, torch.inf
    layer.x.copy_(layer.whole[0][:, layer.own])
    time.sleep(0.5 * rank)  # One rank is late.
    layer.check(layer(communicator))

    layer, graph = Layer(rank, 2, 512), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.x.neg_()
        y = layer(communicator)
    for replay in range(1, 1001):
        graph.replay()
        layer.whole[0].neg_()
        if replay % 125 == 0:
            layer.check(y)
    communicator.check()
    check_training(rank, "cuda")


@pytest.mark.gpu
@on_two_ranks
def test_failures_over_peer_memory(rank):
    communicator = fusejit.Communicator(nccl=False, timeout=10)
    check_failure(communicator, Layer(rank, 3 + rank, 64)(communicator), "another shape or type")

    communicator = fusejit.Communicator(nccl=False, timeout=0.5)
    if rank == 0:
        y = Layer(rank, 3, 64)(communicator)
        check_failure(communicator, y, "rank 1 did not make its call within 500 ms")


@pytest.mark.gpu
@on_two_ranks
def test_routes_types_and_counts_with_nccl(rank):
    nccl = use_stand_in_nccl()

    def uses_nccl(communicator, rows, outputs, dtype=torch.bfloat16):
        layer, before = Layer(rank, rows, outputs, dtype), nccl.stand_in_sums()
        y = layer(communicator)
        used = nccl.stand_in_sums() > before
        layer.check(y, rounds_parts=used)
        if used:
            assert nccl.stand_in_last_count() == rows * outputs
            assert nccl.stand_in_last_type() == NCCL_TYPES[dtype]
        return used

    both = fusejit.Communicator()
    for dtype in DTYPES:
        assert not uses_nccl(both, 16, 8192, dtype)
        assert uses_nccl(both, 16, 8193, dtype)
        assert uses_nccl(both, 17, 64, dtype)
    assert uses_nccl(fusejit.Communicator(peer_memory=rank == 0), 1, 64)
    assert not uses_nccl(fusejit.Communicator(nccl=rank == 0), 17, 64)

    def as_two_machines(mine):
        machine = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
        parts = [None, None]
        distributed.all_gather_object(parts, mine.replace(machine, b"%36d" % rank))
        return parts

    apart = fusejit.Communicator(rank=rank, size=2, all_gather=as_two_machines)
    assert (apart.has_peer_memory, apart.has_nccl) == (False, True)
    assert uses_nccl(apart, 1, 64)
    assert Layer(rank, 0, 64)(apart).shape == (0, 64)
    assert uses_nccl(apart, 2, 64)

    layer, graph = Layer(rank, 20, 64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(both)
    for _ in range(3):
        y.zero_()
        graph.replay()
        layer.check(y, rounds_parts=True)


@pytest.mark.gpu
@on_two_ranks
def test_failures_with_nccl(rank):
    nccl = use_stand_in_nccl()
    communicator = fusejit.Communicator()
    check_failure(communicator, Layer(rank, 20 + rank, 64)(communicator), "another shape or type")

    communicator = fusejit.Communicator(timeout=0.5)  # Each takes another route.
    check_failure(communicator, Layer(rank, 16 + rank, 64)(communicator), "within 500 ms")

    communicator = fusejit.Communicator(timeout=0.5)
    if rank == 0:
        check_failure(communicator, Layer(rank, 20, 64)(communicator), "within 500 ms")
    else:
        nccl.stand_in_fail_next()
        with pytest.raises(fusejit.CommunicationError, match="the stand-in refused"):
            Layer(rank, 20, 64)(communicator)
        with pytest.raises(fusejit.CommunicationError, match="NCCL reported an error"):
            communicator.check()


def test_a_communicator_needs_ranks():
    with pytest.raises(fusejit.InvalidArgumentError, match="init_process_group"):
        fusejit.Communicator()
    with pytest.raises(fusejit.InvalidArgumentError, match="all of rank, size and all_gather"):
        fusejit.Communicator(rank=0)
    alone = fusejit.Communicator(device="cpu", rank=0, size=1, all_gather=lambda mine: [mine])
    assert copy.deepcopy([alone])[0] is alone


def test_a_communicator_lets_a_destroyed_group_go(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer = Layer(0, 2, 8, torch.float32, "cpu")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group = weakref.ref(distributed.group.WORLD)
        communicator = fusejit.Communicator(device="cpu")
        torch.testing.assert_close(layer(communicator), layer.x @ layer.weight.T + layer.bias)
    finally:
        distributed.destroy_process_group()
    assert group() is None
    with pytest.raises(fusejit.CommunicationError, match="process group has been destroyed"):
        layer(communicator)


def test_what_all_gather_raises_comes_through():
    with pytest.raises(ZeroDivisionError):
        fusejit.Communicator(rank=0, size=2, all_gather=lambda mine: 1 / 0, nccl=False)
    with pytest.raises(fusejit.InvalidArgumentError, match="list of bytes"):
        fusejit.Communicator(rank=0, size=2, all_gather=lambda mine: mine, nccl=False)


@pytest.mark.gpu
@on_two_ranks
def test_memory_outlasts_its_rank_while_another_process_has_it_and_no_longer(rank):
    def next_address():
        """It moves on if memory is kept, whatever other processes on the GPU do."""
        cuda, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
        assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(6 << 20)) == 0
        assert cuda.cuMemFree_v2(address) == 0
        return address.value

    layer, addresses = Layer(rank, 4, 64), []
    for turn in range(12):
        communicator = fusejit.Communicator(nccl=False, dtypes=["bf16"], timeout=0.5)
        layer.check(layer(communicator))
        if rank == turn % 2:
            del communicator
        distributed.barrier()
        if rank != turn % 2:
            assert turn > 0 or layer(communicator).isnan().all()  # It posts to a rank that is gone.
            del communicator
        distributed.barrier()
        addresses.append(next_address())
    assert set(addresses[8:]) <= set(addresses[:8])


@pytest.mark.gpu
def test_a_communicator_may_end_during_a_capture():
    alone = {"rank": 0, "size": 1, "all_gather": lambda mine: [mine], "nccl": False}
    ending, captured = fusejit.Communicator(**alone), fusejit.Communicator(**alone)
    x, weight, graph = torch.ones(2, 8).cuda(), torch.ones(4, 8).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del ending
        y = fusejit.linear_allreduce(x, weight, communicator=captured)
    del captured
    graph.replay()
    assert y.tolist() == [[8] * 4] * 2
