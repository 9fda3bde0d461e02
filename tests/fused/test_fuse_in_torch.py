"""Fused functions among torch's other parts: modules, operators, compile, export and graphs."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import fusejit
from fused_examples import Norm, compare, compiles, norm, random
from on_host import on_host_and_gpu


@on_host_and_gpu
def test_a_module_follows_its_state(device):
    module, x = Norm(32).to(device), random(device, 4, 32, trained=True)
    fused = fusejit.fuse(module)
    assert fused.state_dict().keys() == module.state_dict().keys()
    compare(module.reference, x, fused=fused)
    gradients = [
        torch.autograd.grad(each(x).sum(), module.weight) for each in (fused, module.reference)
    ]
    torch.testing.assert_close(*gradients)
    module.eps, module.act, module.weight = 2.0, nn.Tanh(), nn.Parameter(module.weight * 2)
    compare(module.reference, x, fused=fused)
    for again in pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused):
        assert type(again) is type(fused)
        compare(module.reference, x, fused=again)
    assert pickle.loads(pickle.dumps(norm)) is norm
    assert "torch._dynamo" not in sys.modules or device == "cuda"
    assert "triton" not in sys.modules or device == "cuda"


@on_host_and_gpu
def test_opcheck(device):
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls[operator] = args
            return operator(*args, **kwargs or {})

    x, weight = random(device, 4, 32, trained=True), random(device, 32, trained=True)
    norm(x, weight, 0.5)
    with Record():
        norm(x, weight, 0.5).sum().backward()
    forward, backward = torch.ops.fusejit.fused.default, torch.ops.fusejit.fused_backward.default
    for operator in forward, backward:
        graph, inputs, *rest = calls[operator]
        inputs = [each.detach().requires_grad_(operator is forward) for each in inputs]
        results = torch.library.opcheck(operator, (graph, inputs, *rest))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.newer_torch
@on_host_and_gpu
def test_inside_compile_and_export(device):
    module, x = fusejit.fuse(Norm(32).to(device)), random(device, 4, 32, trained=True)

    if device == "cpu":  # Dynamo does not ask the tensors.
        import_module("fusejit._fuse.compiled")._has_gpu_tensor = lambda item: True

    def outer(x, eps):
        return norm(module(x + 1), module.weight, eps).sin()

    def reference(x, eps):
        return norm.__wrapped__(module.reference(x + 1), module.weight, eps).sin()

    compiled = torch.compile(
        outer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for rows, eps in (4, 0.5), (3, 0.5), (2, 0.25):
        module.eps += 1
        hits = fusejit.counters().memory_hits + compiles()
        compare(reference, x[:rows].detach().requires_grad_(), eps, fused=compiled)
        assert fusejit.counters().memory_hits + compiles() > hits or fusejit.counters().disk_hits
    for strict in False, True:
        program = torch.export.export(
            module, (x.detach(),), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict
        )
        assert "fusejit.fused" in str(program.graph)
        compare(module.reference, random(device, 7, 32, trained=True), fused=program.module())


@pytest.mark.newer_torch
@on_host_and_gpu
def test_compiling_a_stock_module_and_an_attribute_that_gives_a_dict(device):
    def function(x):
        return {"twice": x * 2, "more": [x + 1, {"top": x.max(-1)}]}

    class Holder(nn.Module):
        def forward(self, x):
            return self.function(x)

    if device == "cpu":
        import_module("fusejit._fuse.compiled")._has_gpu_tensor = lambda item: True
    holder, stock, x = Holder(), nn.LayerNorm(8).to(device), random(device, 3, 8)
    holder.function = fusejit.fuse(function)
    for plain, fused in (function, holder), (stock, fusejit.fuse(stock)):
        before = compiles()
        compare(plain, x, fused=torch.compile(fused, fullgraph=True, backend="aot_eager"))
        assert compiles() > before or device == "cuda"


def test_cpu_tensors_run_the_function_itself():
    x = torch.randn(4, 8, dtype=torch.float64)
    assert torch.equal(fusejit.fuse(lambda x: x.cumsum(0))(x), x.cumsum(0))


@pytest.mark.gpu
def test_graphs_threads_and_autocast():
    x, weight = random("cuda", 64, 512, dtype=torch.bfloat16), random("cuda", 512)
    expected = [norm(x * i, weight) for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        fresh = fusejit.fuse(norm.__wrapped__)
        torch.testing.assert_close(
            [*pool.map(lambda i: fresh(x * i, weight), range(8))], expected, rtol=0, atol=0
        )

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(50):  # Each launch depends on the one before.
            y = (
                fusejit.softmax(norm(y, weight).bfloat16() * 4)
                if _ == 0
                else norm(y.bfloat16(), weight)
            )
    x.normal_()
    graph.replay()
    again = x
    for _ in range(50):
        again = (
            fusejit.softmax(norm(again, weight).bfloat16() * 4)
            if _ == 0
            else norm(again.bfloat16(), weight)
        )
        torch.cuda.synchronize()
    assert torch.equal(y, again)

    def mixed(x):
        f = functional
        return (
            x.exp(),
            x.pow(2),
            x.square(),
            x.sqrt(),
            1 / x,
            x.sum(-1),
            x.mean(-1),
            x.norm(dim=-1),
            x.softmax(-1),
            f.layer_norm(x, [512]),
            f.rms_norm(x, [512]),
            f.normalize(x),
            f.softplus(x),
            f.silu(x),
            x.var(-1),
            x.logsumexp(-1),
        )

    fused = fusejit.fuse(mixed)
    for enabled in True, False:
        with torch.autocast("cuda", torch.bfloat16, enabled):
            assert [each.dtype for each in fused(x)] == [each.dtype for each in mixed(x)]
