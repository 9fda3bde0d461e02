"""The built-in ops that are fused from their definitions."""

import os
from functools import partial
from hashlib import sha256
from itertools import islice, product
from tempfile import TemporaryDirectory

import pytest
import torch
from torch.nn import functional

import fusejit
from fused_examples import compare, compiles, listed, random
from fusejit import _native
from fusejit._runtime.graphs import Program, allocate
from on_host import Host, on_host_and_gpu, pretend_cpu_is_gpu
from processes import on_stand_in_driver

LOSS_OPTIONS = (
    {},
    {"ignore_index": 0},
    {"label_smoothing": 0.1},
    {"soft_cap": 30},
    {"z_loss": 1e-4},
    {"label_smoothing": 0.1, "soft_cap": 5.0, "z_loss": 1e-4},
)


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


def calls(device, lead=(2, 3)):
    """Each op's name and parameters, and a call of that kind: a function and its tensors."""
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32

    def rows(width, dtype, lead=lead):
        return torch.ones(*lead, width, device=device, dtype=dtype)

    for dtype, other, width in (bf16, bf16, 96), (fp16, fp32, 8), (fp32, bf16, 4096):
        x, row = rows(width, dtype), {"hidden": width, "dtype": dtype}
        yield "softmax", row, fusejit.softmax, x
        yield "layer_norm", row | {"weight": False}, fusejit.layer_norm, x
        weight, own = rows(width, other, ()), row | {"weight_dtype": other}
        yield "layer_norm", own | {"bias": False}, fusejit.layer_norm, x, weight
        for used in 1, 2:
            yield (
                "layer_norm",
                own | {"residual": True, "residual_dtype": other},
                lambda x, w, b, r, used=used: fusejit.layer_norm(x, w, b, 0, residual=r)[:used],
                *(x, weight, weight.clone(), rows(width, other)),
            )
        for pairs, interleaved, its in product((1, width // 2), (False, True), (lead, lead[-1:])):
            table = rows(pairs, other, its)
            yield (
                "rope",
                {"head_dim": width, "pairs": pairs, "interleaved": interleaved}
                | {"dtype": dtype, "table_dtype": other},
                partial(fusejit.rope, cos=table, sin=table, interleaved=interleaved),
                x,
            )
        for options, reduction in product(LOSS_OPTIONS, ("none", "sum", "mean")):
            labels = torch.ones(lead, device=device, dtype=torch.int32 if options else torch.int64)
            yield (
                "cross_entropy",
                {"classes": width, "dtype": dtype, "label_dtype": labels.dtype} | options,
                partial(fusejit.cross_entropy, labels=labels, reduction=reduction, **options),
                x,
            )
        for size in {None, 8, min(16, width), width}:
            own = row | {"group_size": size} if size else row
            yield "quantize_fp8", own, partial(fusejit.quantize_fp8, group_size=size), x


def train(function, *tensors):
    outputs = listed(function(*[each.detach().requires_grad_() for each in tensors]))
    if outputs := [each for each in outputs if each.requires_grad]:
        torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])


def by_name(name, params, training):
    """quantize_fp8 has no gradient, so its one op serves in training too."""
    has_backward = training and name != "quantize_fp8"
    return fusejit.Manifest().add_op(f"{name}_backward" if has_backward else name, **params)


@on_stand_in_driver
def test_python_and_cpp_define_the_same_graphs():
    # A kernel's name is its graph's hash. Without NVRTC, warming only lists those of C++.
    pretend_cpu_is_gpu()
    launched = set()

    def launch(program, inputs, numbers, blanks):
        launched.add(f"fused_{sha256(program.text.encode()).hexdigest()[:16]}")
        return allocate(inputs[0], blanks)

    Program.launch = launch
    fusejit._native.call_traces = lambda *_: NotImplemented
    with fusejit.configure(nvrtc=os.devnull):
        for lead, training in ((1,), True), ((2, 3), False), ((1, 20, 1), True):
            for name, params, function, *tensors in calls("cpu", lead):
                launched.clear()
                train(function, *tensors) if training else function(*tensors)
                with pytest.raises(fusejit.BuildError) as raised:
                    fusejit.warm(by_name(name, params, training), archs="sm_90")
                named = {kernel.split()[0] for kernel, _ in raised.value.failures}
                assert launched
                assert launched <= named, (name, params, lead, training)


@on_stand_in_driver
def test_a_bundle_packed_by_name_serves_with_compiling_off():
    pretend_cpu_is_gpu()
    chosen = {name: rest for name, *rest in islice(calls("cpu"), 34)}
    assert len(chosen) == 5
    manifest = fusejit.Manifest()
    for name, training in product(chosen, (False, True)):
        manifest.add(by_name(name, chosen[name][0], training))
    with TemporaryDirectory() as folder:
        fusejit.pack(manifest, f"{folder}/b.fjb", archs="sm_90")
        before = compiles()
        with fusejit.configure(bundles=[f"{folder}/b.fjb"], compile="off", cache_dir=folder):
            for _, function, *tensors in chosen.values():
                function(*tensors)
                train(function, *tensors)
            with pytest.raises(fusejit.NotCachedError, match="FUSEJIT_RECORD"):
                fusejit.softmax(torch.ones(2, 7))
    assert compiles() == before
    assert fusejit.counters().bundle_hits >= 12


@on_stand_in_driver
def test_the_norms_backward_passes_without_clusters():
    host = Host(2)  # An sm_86.
    for rows, width in (3, 1), (70, 100), (5, 20000):
        dy, dsum, x, weight = (torch.randn(n, width).squeeze(0) for n in (rows, rows, rows, 1))
        wide = [each.double().requires_grad_() for each in (x, weight)]
        y = functional.rms_norm(wide[0], [width], wide[1] + 1, 0.25)
        dx, dweight = torch.autograd.grad([y, wide[0]], wide, [dy.double(), dsum.double()])
        found = _native.ops["fused_add_rms_norm_backward"](
            0, (dy, dsum, x, weight, 0.25, 0.5, 1.0, True, True)
        )
        torch.testing.assert_close([*found], [dx.float(), dx.float() / 2, dweight.float()])
    del host


@on_host_and_gpu
def test_no_layout_changes_the_bits_of_a_norms_weight_gradient(device):
    for shape in (2, 3, 5, 128), (700, 3, 64), (3, 2100, 8), (300, 4, 520):
        x, dy = (
            torch.randn(shape[::-1]).to(device).permute(*range(len(shape))[::-1]) for _ in "xy"
        )
        weight = torch.randn(shape[-1]).to(device)
        found = [
            _native.ops["rms_norm_backward"](0, (its, each, weight, 1e-6, 0.0, True))[1]
            for each, its in [(x, dy), (x.contiguous(), dy), (x.contiguous(), dy.contiguous())]
        ]
        assert all(torch.equal(each, found[0]) for each in found)
        wanted = (dy * functional.rms_norm(x, shape[-1:], eps=1e-6)).double().flatten(0, -2).sum(0)
        torch.testing.assert_close(found[0], wanted.float(), rtol=1e-4, atol=1e-3)
