"""Fused functions' values and gradients. On the host, the generated CUDA itself computes them."""

import copy
import math
import os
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
from on_host import on_host_and_gpu
from random_functions import assert_as_close_as_eager, check

SEEDS = 2000 if os.environ.get("STRESS") == "long" else 200


def random(device, *shape, dtype=torch.float32, trained=False):
    return torch.randn(shape).to(device, dtype).requires_grad_(trained)


def listed(result):
    return [result] if isinstance(result, torch.Tensor) else [*result]


def compare(function, *arguments, fused=None, **tolerances):
    """With eager PyTorch: the outputs, with and without gradients, and then the gradients."""
    fused, options = fused or fusejit.fuse(function), {"equal_nan": True, **tolerances}
    with torch.no_grad():
        torch.testing.assert_close(fused(*arguments), function(*arguments), **options)
    trained = [each for each in arguments if getattr(each, "requires_grad", False)]
    if trained:
        found = []
        for outputs in listed(fused(*arguments)), listed(function(*arguments)):
            outputs = [each for each in outputs if each.requires_grad]
            grads = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in outputs]
            found.append([*outputs, *torch.autograd.grad(outputs, trained, grads)])
        torch.testing.assert_close(found[0][-len(trained) :], found[1][-len(trained) :], **options)


def compiles():
    return fusejit.counters().compiles


@fusejit.fuse
def norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps, self.act = nn.Parameter(torch.randn(width)), 1e-3, nn.SiLU()

    def forward(self, x):
        return self.act(norm(x, self.weight, self.eps))

    def reference(self, x):
        return self.act(norm.__wrapped__(x, self.weight, self.eps))


@on_host_and_gpu
def test_random_functions_agree_with_fp64(device):
    for seed in range(SEEDS // 2):
        check(seed, device)


@on_host_and_gpu
def test_more_random_functions_agree_with_fp64(device):
    for seed in range(SEEDS // 2, SEEDS):
        check(seed, device)


@on_host_and_gpu
def test_one_trace_and_one_kernel_serve_every_batch_and_float(device):
    weight, x = random(device, 2048), random(device, 3, 7, 2048)
    whole = norm(x, weight, 0.5)
    before, traces = compiles(), len(norm._traces)
    for part in x[:1, :1], x[1:, ::2], x[:0]:
        compare(norm.__wrapped__, part, weight, 0.25, fused=norm)
    assert len(norm._traces) == traces
    assert torch.equal(norm(x[1, 2:3], weight, 0.5), whole[1, 2:3])
    assert compiles() == before
    unaligned = random(device, 3, 7, 2049)[..., 1:].copy_(x)
    assert torch.equal(norm(unaligned, weight, 0.5), whole)

    def by_heads(x, scale):
        batch, length, _ = x.shape
        return (x.view(batch * length, 4, -1).softmax(-1) * (1 - scale)).view(batch, length, -1)

    fused = fusejit.fuse(by_heads)
    compare(by_heads, x, 0.999, fused=fused, rtol=1e-5, atol=0)
    before = compiles()
    compare(by_heads, x[:1, :1], 0.9, fused=fused)
    assert compiles() == before


@on_host_and_gpu
def test_infinities_and_nans_are_eagers(device):
    for width in 8, 2048, 40000:
        x = random(device, 6, width)
        x[0], x[1, 3], x[2, 5], x[3, : width - 1], x[4] = (
            -math.inf,
            math.nan,
            math.inf,
            -math.inf,
            1e30,
        )
        compare(lambda x: (x.softmax(-1), x.logsumexp(-1), x.amax(-1), x.argmax(-1)), x)
    x = torch.tensor(
        [[0.0, 0.0, 0.0, 0.0], [1.0, 1.0, -1.0, 0.0]], device=device, requires_grad=True
    )
    compare(
        lambda x: (x.norm(dim=-1), x.std(-1), x.amax(-1), x.max(-1).values, x.min(-1).values), x
    )
    compare(lambda x: x.clamp(0, 1) + x.relu() + x.abs() + x.maximum(-x) + functional.relu6(x), x)


@on_host_and_gpu
def test_types_promote_and_round_as_in_torch(device):
    x, i = (
        random(device, 3, 40) * 300,
        torch.randint(-99, 99, (3, 40), device=device, dtype=torch.int8),
    )
    x[0, :4] = torch.tensor([math.nan, math.inf, 465.0, 1e-3])

    def casts(x):
        small = [x.to(torch.float8_e4m3fn), (x * 99).to(torch.float8_e5m2), x.half(), x.bfloat16()]
        return *[each.float() for each in small], *[each.view_as(x) for each in small[2:]]

    def integers(x, i):
        return (
            i * i,
            i // 7,
            i % -5,
            (i > 0) & (x < 0),
            ~i << 1,
            i.sum(-1),
            i.amin(-1),
            i / 4,
            x.half() + i,
        )

    compare(casts, x, rtol=0, atol=0)
    compare(integers, x, i)
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        codes = torch.arange(256, device=device, dtype=torch.uint8).view(dtype)
        compare(lambda x: x.float(), codes, rtol=0, atol=0)
    compare(lambda x, i: (x.round() + x.sign(), i.byte() > -1), x[1:].requires_grad_(), i)
    assert not fusejit.fuse(lambda x: (x * 2, x.detach() + 1))(x.requires_grad_())[1].requires_grad
    # An output is used as it is rounded.
    a, b = random(device, 2, 3, 64, dtype=torch.bfloat16)
    compare(lambda a, b: (h := a + b, h.float() * 2), a, b, rtol=0, atol=0)


@on_host_and_gpu
def test_leading_dimensions_move_by_strides(device):
    def attention_inputs(qkv, cos, weight):
        q, k, _ = qkv.unflatten(-1, (-1, 16)).split([4, 2, 2], -2)
        q, k = (functional.rms_norm(each, [16], weight, 1e-5).transpose(1, 2) for each in (q, k))
        return q * cos[:, None], k * cos[:, None]

    def in_place(x, scale):
        y = torch.empty_like(x)
        y[..., 0::2], y[..., 1::2] = x[..., 1::2], -x[..., 0::2]
        y[..., :4] *= scale
        low, high = y[..., :8], y[..., 8:]
        low *= 3
        high += low
        loss = y.mean() + scale.square().sum()
        loss.div_(4)
        return y.add_(1), loss

    trained = {"trained": True}
    compare(
        attention_inputs,
        random(device, 2, 5, 128, **trained),
        random(device, 2, 5, 16, **trained),
        random(device, 16, **trained),
        atol=1e-4,
        rtol=1e-4,
    )
    compare(
        lambda q, k, c: (q * c, k * c, c * 2),
        *[random(device, 3, h, 8, **trained) for h in (4, 2, 1)],
    )
    compare(
        lambda x, y: x[:, :-1] * y.transpose(0, 1),
        random(device, 2, 6, 8, **trained),
        random(device, 5, 2, 8, **trained),
    )
    compare(
        lambda y, w: (y * w[..., None]).sum(1),
        random(device, 7, 3, 32, **trained),
        random(device, 7, 3, **trained),
    )
    compare(lambda x: x[:, None] * x[None, :], random(device, 20, **trained))
    compare(in_place, random(device, 3, 16, **trained), random(device, **trained))


@on_host_and_gpu
def test_sums_over_many_rows_and_over_none(device):
    def modulated(x, scale, weight, gain):
        return functional.layer_norm(x, [64], weight) * scale[:, None] * gain[..., None]

    for batch, length in (2, 700), (3, 0), (0, 2):
        shapes = (batch, length, 64), (batch, 64), (64,), (length,)
        arguments = [random(device, *each, trained=True) for each in shapes]
        fused = fusejit.fuse(modulated)
        fused(*[random(device, *each) for each in ((2, 2, 64), (2, 64), (64,), (2,))])
        compare(modulated, *arguments, fused=fused, atol=1e-3, rtol=1e-4)


@on_host_and_gpu
def test_rows_are_read_and_written_at_an_index(device):
    def write(cache, heads, slots, x, table):
        cache[slots] = x * table[slots - 3]
        heads.index_copy_(2, slots, x.view(1, 2, 2, -1).transpose(1, 2))

    slots, x, table = (
        torch.tensor([4, 1], device=device),
        random(device, 2, 32),
        random(device, 6, 32),
    )
    caches = [[random(device, 6, 32), random(device, 1, 2, 6, 16)]]
    caches += [copy.deepcopy(caches[0]) for _ in range(2)]
    write(*caches[0], slots, x, table)
    fusejit.fuse(write)(*caches[1], slots, x, table)
    fusejit.fuse(write)(*caches[2], slots, x.requires_grad_(), table)
    torch.testing.assert_close(caches[1:], caches[:1] * 2)
    assert caches[1][0]._version > 1
    assert caches[2][0].requires_grad
    ids = torch.tensor([[0, 5, 5], [2, 0, 5]], device=device)
    compare(
        lambda table, ids: functional.embedding(ids, table, 2).softmax(-1),
        table.requires_grad_(),
        ids,
    )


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
def test_the_built_in_ops(device):
    from fusejit._definitions import fused as defined

    x, residual = (random(device, 2, 3, 96, dtype=torch.bfloat16, trained=True) for _ in range(2))
    weight, cos, sin = random(device, 96, trained=True), *random(device, 2, 3, 16)
    loose = {"atol": 3e-2, "rtol": 2e-2}
    compare(
        lambda x, w, r: defined.layer_norm(x, w, w, 1e-5, r),
        x,
        weight,
        residual,
        fused=lambda x, w, r: fusejit.layer_norm(x, w, w, residual=r),
        **loose,
    )
    compare(lambda x: x.softmax(-1), x, fused=fusejit.softmax, **loose)
    for interleaved in False, True:
        y = fusejit.rope(x.detach().float(), cos, sin, interleaved=interleaved)
        order = torch.arange(32) if interleaved else torch.arange(32).view(2, 16).T.flatten()
        pairs = [
            torch.view_as_complex(it[..., order].float().unflatten(-1, (16, 2)))
            for it in (x.detach(), y)
        ]
        torch.testing.assert_close(pairs[1], pairs[0] * torch.complex(cos, sin))
        assert torch.equal(y[..., 32:], x[..., 32:].float())

    labels = torch.tensor([[0, -100, 95], [7, 7, -100]], device=device)

    def loss(x):
        z = 5 * (x.float() / 5).tanh()
        extra = (1e-2 * z.logsumexp(-1).square())[labels >= 0].mean()
        return functional.cross_entropy(z.view(6, 96), labels.view(6), label_smoothing=0.1) + extra

    compare(
        loss,
        x,
        fused=lambda x: fusejit.cross_entropy(
            x, labels, label_smoothing=0.1, soft_cap=5.0, z_loss=1e-2
        ),
        **loose,
    )
    compare(functional.cross_entropy, x[0].detach().float().requires_grad_(), labels[0])
    for size in None, 32:
        values, scales = fusejit.quantize_fp8(x, size)
        restored = values.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
        torch.testing.assert_close(restored.flatten(-2), x.detach().float(), rtol=2**-4, atol=1e-4)
        assert values.float().abs().amax(-1).eq(448).all()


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


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x = torch.empty(2**19 + 4, 4096, device="cuda", dtype=torch.bfloat16)[-(2**19 + 3) :].normal_()
    weight = random("cuda", 4096, dtype=torch.bfloat16)
    tail = x[-3:].clone()
    ours = norm(x, weight)[-3:]
    assert torch.equal(ours, norm(tail, weight))
    assert_as_close_as_eager(
        ours, norm.__wrapped__(tail, weight), norm.__wrapped__(tail.double(), weight.double())
    )
    picked = fusejit.fuse(lambda table, at: table[at] + 0)(x, torch.tensor([-1], device="cuda"))
    assert torch.equal(picked, tail[-1:])


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_side_assertion():
    from processes import run_python

    program = """if True:
        import torch, fusejit
        try:
            fusejit.cross_entropy(torch.randn(2, 8).cuda(), torch.tensor([1, 8]).cuda()).item()
        except RuntimeError as error:
            print(error)"""
    assert "device-side assert" in run_python("-c", program)
