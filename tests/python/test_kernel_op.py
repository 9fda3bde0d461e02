"""KernelOp, and through it the device header's results."""

import copy
import math
import pickle
import re
import tempfile
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import fusejit
from numerics import DTYPES, as_fp64_leaves, assert_rounded_once
from own_kernels import (
    CONVERT,
    HEADER,
    NORM,
    UsersHost,
    exact_norm,
    norm_gradient,
    norm_op,
)
from processes import on_stand_in_driver

Invalid = fusejit.InvalidArgumentError
EPS = 1e-3


@pytest.fixture(scope="module")
def norm():
    return norm_op(backward=norm_gradient())


def inputs(device, *shape, dtype=torch.float32):
    x, weight = torch.randn(shape, device=device).to(dtype), torch.randn(shape[-1], device=device)
    return x.requires_grad_(), weight.requires_grad_()


def assert_norm(results, x, weight, eps=EPS):
    for ours, exact in zip(results, exact_norm(x, weight, eps), strict=True):
        assert_rounded_once(ours, exact, 2 * exact.abs())


def check_numerics(norm, x, weight, eps=EPS):
    results, exact = norm(x, weight, eps), as_fp64_leaves(x, weight)
    assert [each.requires_grad for each in results] == [True, False, False]
    assert_norm(results, x, weight, eps)
    dy = torch.randn_like(x)
    expected = torch.autograd.grad(exact_norm(*exact, eps)[0], exact, dy.double())
    for ours, theirs in zip(
        torch.autograd.grad(results[0], (x, weight), dy), expected, strict=True
    ):
        # Sums cancel, so fp32's share goes by the size of their terms, which are of a few units.
        assert_rounded_once(ours, theirs, theirs.abs().max() + 8)


def check_layouts(norm, device, dtype, width):
    """Every layout gives the same bits, and a launch on unaligned rows writes only those."""
    x, weight = (each.detach() for each in inputs(device, 6, width, dtype=dtype))
    x[1, width // 2] = math.nan
    expected = norm(x, weight, EPS)
    assert expected[2].isnan().tolist() == [False, True, False, False, False, False]
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for view in shifted, x.T.contiguous().T, x.repeat(1, 2)[:, :width], torch._neg_view(-x):
        results = norm(view, eps=EPS, weight=weight)
        torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)

    memory, (scale, top) = x.new_full([x.numel() + 2], 7), weight.new_empty(2, 6)
    kernel = fusejit.Kernel(NORM, "norm_rows").specialize(T=dtype, N=width, THREADS=32)
    kernel.launch(shifted, weight, EPS, memory[1:-1], scale, top, grid=2, block=(32, 3))
    assert_norm([memory[1:-1].view_as(x)[2:], scale[2:], top[2:]], x[2:], weight)
    assert memory[0] == memory[-1] == 7
    assert norm(x[:0], weight, EPS)[0].shape == (0, width)


def check_conversions(device, source, target):
    special = [math.nan, math.inf, -math.inf, -0.0, 1e-7, 65520, 1 + 2**-8, 1 + 2**-11, 3e38]
    x = torch.cat([torch.tensor(special), torch.randn(291) * 100]).to(device, source)
    kernel = fusejit.Kernel(CONVERT, "convert").specialize(T=source, U=target)
    for start, end in (0, 299), (1, 297):
        packed, single = (x.new_full([300], 7, dtype=target) for _ in range(2))
        expected, part = packed.clone(), slice(start, end)
        expected[part] = x[part].float()
        kernel.launch(x[part], packed[part], single[part], end - start, grid=2, block=32)
        for ours in packed, single:
            torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


def check_backward_functions(device, dtype, width, wrap=lambda op: op):
    x, weight = inputs(device, 2, 3, width, dtype=dtype)
    gradient = norm_gradient()

    def backward(dy, scale, weight, x):
        return gradient(x, weight, scale, dy)

    check_numerics(wrap(norm_op(backward=backward)), x, weight)
    y = wrap(norm_op(backward=lambda dy, eps: (dy, None)))(x, weight.detach(), EPS)[0]
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()


def check_refused_gradients(norm, device, dtype, width):
    x, weight = inputs(device, 2, width, dtype=dtype)
    for backward, message in [
        (None, "has no gradient"),
        (lambda dy: dy, "gave 1 values; it must give dx, dweight"),
        (lambda dy: (dy, None), "gives no dweight"),
        (lambda dy: (dy[0], dy), "dx has shape"),
    ]:
        with pytest.raises(Invalid, match=message):
            norm_op(backward=backward)(x, weight, EPS)[0].sum().backward()
    (dx,) = torch.autograd.grad(norm(x, weight, EPS)[0].sum(), x, create_graph=True)
    with pytest.raises(Invalid, match="cannot be differentiated"):
        dx.sum().backward()
    with forward_ad.dual_level(), pytest.raises(Invalid, match="forward-mode"):
        norm(forward_ad.make_dual(x, x), weight, EPS)


def check_geometry_and_parameters(device):
    source = f"""{HEADER}__global__ void pairs(const bf16* x, int add, float* y, int* z, int n) {{
      const int i = blockIdx.x * THREADS + threadIdx.x;
      if (i < n) y[i] = to_float(x[2 * i]) * to_float(x[2 * i + 1]) + add, z[1] = 5;
    }}"""
    kernel, x = fusejit.Kernel(source, "pairs"), torch.randint(9, [1400], device=device).bfloat16()

    def op(signature):
        return fusejit.KernelOp(
            kernel, signature, launch=lambda it: {"grid": it.n // it.THREADS + 1}
        )

    pairs = op("x: bf16[n * 2], add: int -> y: fp32[n], z: int32[3] = 0; n")
    y, z = pairs(x, 2)
    assert torch.equal(y, x.float().view(-1, 2).prod(1) + 2)
    assert z.tolist() == [0, 5, 0]
    for signature, message in [
        ("x: bf16[n * 2], add: int -> y: fp32[n], z: int32[3]", r"gives \(x, add, y, z\)$"),
        ("add: int, x: bf16[n * 2] -> y: fp32[n], z: int32[3]; n", "add must be a number"),
        ("x: bf16[n], add: int, y: bf16[n] -> z: int32[3]; n", "y must be a pointer to const"),
        ("x: fp16[n * 2], add: int -> y: fp32[n], z: int32[3]; n", "holds fp16, not bf16"),
    ]:
        names = re.findall(r"(\w+):", signature.partition("->")[0])
        given = {"x": x.half() if "fp16" in signature else x, "y": x, "add": 2}
        with pytest.raises(Invalid, match=message):
            op(signature)(*[given[name] for name in names])


def check_bundle(norm, device, arch, dtype, width):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with fusejit.record(folder / "kernels.json"):
            check_numerics(norm, *inputs(device, 3, width, dtype=dtype))
        assert fusejit.pack(folder / "kernels.json", folder / "ours.fjb", archs=arch).cached == 2
        with (
            fusejit.configure(cache_dir=folder / "empty", compile="off"),
            fusejit.add_bundle(folder / "ours.fjb"),
        ):
            before = fusejit.counters().bundle_hits
            check_numerics(norm, *inputs(device, 5, width, dtype=dtype))
            assert fusejit.counters().bundle_hits == before + 2


@on_stand_in_driver
def test_on_the_host():
    torch.manual_seed(0)
    host, norm, dtype, width = UsersHost(), norm_op(backward=norm_gradient()), torch.float32, 516
    check_numerics(norm, *inputs("cpu", 2, 2, width))
    check_layouts(norm, "cpu", dtype, width)
    check_backward_functions("cpu", dtype, width)
    check_refused_gradients(norm, "cpu", dtype, width)
    check_bundle(norm, "cpu", "sm_90", dtype, width)
    check_geometry_and_parameters("cpu")
    check_conversions("cpu", torch.float16, torch.bfloat16)
    x, weight = inputs("cpu", 1, width)
    with pytest.raises(fusejit.DriverError):  # The kernel's assertion fails.
        norm_op(launch=lambda sizes: {"block": 32})(x, weight, EPS)
    del host


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("x: T[..., N]", "needs a tensor and an output"),
        ("x T[N] -> y: like x", "is not like"),
        ("x: T[N, ...] -> y: like x", "the size '...' is not"),
        ("x: half[..., N] -> y: like x", "half must be one of fp32"),
        ("x: T[..., T] -> y: like x", "both a type and a size"),
        ("x: T[..., N], s: str -> y: like x", "s must be a float"),
        ("x: T[..., N] = 0 -> y: like x", "cannot start as 0"),
        ("x: T[..., N] -> x: like x", "there twice"),
        ("x: T[..., N] -> y: like z", "no earlier tensor"),
        ("x: T[..., N] -> y: float", "must be a tensor"),
        ("x: T[..., N] -> y: T[M]", "no input gives M"),
        ("x: T[..., N] -> y: U[N]", "no input gives U"),
        ("x: T[..., N] -> y: like x; n", "no size of an input"),
        ("x: T[N] -> y: like x", "must give the grid"),
        ("x: T[..., FIXED] -> y: like x", "specialized for FIXED"),
        ("x: T[..., N] -> z: like x", "backward takes dy, which must be just one of x, z, dz"),
    ],
)
def test_a_mistake_in_the_signature_is_explained(signature, message):
    kernel = fusejit.Kernel(NORM, "norm_rows").specialize(FIXED=1)
    with pytest.raises(Invalid, match=message):
        fusejit.KernelOp(kernel, signature, backward=lambda dy: dy)


def test_a_backward_op_must_give_some_gradient():
    kernel = fusejit.Kernel(NORM, "norm_rows")
    misnamed = fusejit.KernelOp(kernel, "dy: T[..., N] -> gx: like dy")
    with pytest.raises(Invalid, match="must give an input's gradient, such as dx"):
        fusejit.KernelOp(kernel, "x: T[..., N] -> y: like x", backward=misnamed)


def test_a_mistake_in_a_call_is_explained(norm):
    x, weight = inputs("meta", 4, 8)
    for arguments, error, message in [
        ((*inputs("cpu", 4, 8), EPS), Invalid, "x is on cpu; a kernel needs it on an NVIDIA GPU"),
        ((x, weight[:7], EPS), Invalid, r"weight has shape \[7\]; it must be \[N\], where N = 8"),
        ((x, x, EPS), Invalid, r"weight has shape \[4, 8\]"),
        ((x.double(), weight, EPS), Invalid, "x is torch.float64; it must be float32, float16"),
        ((x, weight.half(), EPS), Invalid, "weight is torch.float16; it must be torch.float32"),
        ((x, None, EPS), TypeError, "weight must be a torch tensor"),
        ((x, weight, torch.tensor(EPS)), TypeError, "eps is a tensor"),
        ((x, weight), TypeError, "takes x, weight, eps"),
    ]:
        with pytest.raises(error, match=message):
            norm(*arguments)
    with pytest.raises(Invalid, match=r"dy has shape \[2, 2, 8\]"):
        norm_gradient()(x, weight, x[:, 0], x.view(2, 2, 8))


def test_it_can_be_copied_and_pickled_and_gives_its_kernels(norm):
    assert copy.deepcopy(norm) is norm
    again = pickle.loads(pickle.dumps(norm))
    assert again(*inputs("meta", 4, 8), EPS)[0].requires_grad
    assert "N=4096 T=bf16 THREADS=128" in repr(again.specialize(T=torch.bfloat16, N=4096))


def test_one_whole_graph_serves_any_number_of_rows(norm):
    graphs = []
    compiled = torch.compile(
        lambda x, weight: norm(x, weight, eps=EPS),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for rows in 3, 5:
        y, scale, _ = compiled(*inputs("meta", rows, 8))
        assert (y.shape, y.requires_grad, scale.shape) == ((rows, 8), True, (rows,))
    assert len(graphs) == 1
    assert norm.operator in [node.target for node in graphs[0].graph.nodes]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 33, 1002, 4096, 8200, 20001])
def test_results_and_gradients_match_fp64(norm, dtype, width):
    check_numerics(norm, *inputs("cuda", 3, 5, width, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [33, 4096])
def test_any_layout_will_do(norm, dtype, width):
    check_layouts(norm, "cuda", dtype, width)


@pytest.mark.gpu
@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_conversions_round_as_torchs_do(source, target):
    check_conversions("cuda", source, target)


@pytest.mark.gpu
def test_other_backward_passes_and_grids(norm):
    check_backward_functions("cuda", torch.bfloat16, 33)
    check_refused_gradients(norm, "cuda", torch.bfloat16, 33)
    check_geometry_and_parameters("cuda")


@pytest.mark.gpu
def test_a_recording_makes_a_bundle_that_serves_both_passes(norm):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    check_bundle(norm, "cuda", arch, torch.bfloat16, 33)


def check_opcheck(norm, device):
    x, weight = inputs(device, 6, 33, dtype=torch.bfloat16)
    for view in x, x.detach().T.contiguous().T.requires_grad_():
        assert set(torch.library.opcheck(norm.operator, (view, weight, EPS)).values()) == {
            "SUCCESS"
        }


@pytest.mark.gpu
def test_opcheck(norm):
    check_opcheck(norm, "cuda")


def check_compiled(norm, device, backend, dynamic):
    def compiled(op):
        return torch.compile(
            lambda x, weight, eps: op(x * 1, weight, eps),
            backend=backend,
            fullgraph=True,
            dynamic=dynamic,
        )

    torch.compiler.reset()
    for rows, width, eps in (3, 33, EPS), (5, 33, 0.5), (5, 4096, 0.25):
        check_numerics(compiled(norm), *inputs(device, rows, width, dtype=torch.bfloat16), eps)
    check_backward_functions(device, torch.bfloat16, 33, compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "fusejit"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_programs_match_fp64(norm, backend, dynamic):
    check_compiled(norm, "cuda", backend, dynamic)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_chain_of_dependent_launches(norm):
    x, weight = (each.detach() for each in inputs("cuda", 512, 4096, dtype=torch.bfloat16))
    gradient = norm_gradient()

    def chain(x, between):
        for _ in range(4):
            y, scale, _ = norm(x, weight, EPS)
            between()
            x = gradient(x, weight, scale, y)[0]
            between()
        return x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(x, lambda: None)
    x.normal_()
    graph.replay()
    expected = chain(x, torch.cuda.synchronize)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
