"""What holds for every op in the registry, and for every activation."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import fusejit
import fusejit.library
from fusejit import _definitions, _native
from fusejit._definitions.common import ACTIVATIONS, SLOPES
from fusejit._ops import run
from numerics import assert_rounded_once
from op_examples import OPS, arguments_of
from processes import on_stand_in_driver
from test_direct_calls import pretend
from test_library import maker

DIFFERENTIABLE = [name for name in OPS if not name.endswith(("_backward", "_update"))]


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def in_fp64_on_cpu(arguments):
    return [
        each.detach().to("cpu", torch.float64 if each.is_floating_point() else None, copy=True)
        if torch.is_tensor(each)
        else each
        for each in arguments
    ]


def assert_none_is_refused(name, arguments):
    for i, (key, kind) in enumerate(_native.describe_op(name)[0].items()):
        if kind not in ("Tensor", "Tensor(a!)"):
            continue
        for call in partial(run, name), getattr(torch.ops.fusejit, name):
            with pytest.raises(fusejit.InvalidArgumentError, match=f"{name}: {key} is None"):
                call(*arguments[:i], None, *arguments[i + 1 :])


@pytest.mark.parametrize("name", OPS)
def test_an_op_computes_its_definition(device, name):
    for which in 0, 15, -1:
        arguments = arguments_of(name, which, maker(device))
        exact = in_fp64_on_cpu(arguments_of(name, which, maker("cpu")))
        for i, each in enumerate(in_fp64_on_cpu(arguments)):
            exact[i] = each if torch.is_tensor(each) else exact[i]
        found = as_tuple(getattr(torch.ops.fusejit, name)(*arguments))
        wanted = as_tuple(_definitions.find(name)(*exact))
        pairs = [*zip(found, wanted, strict=True), *zip(arguments, exact, strict=True)]
        assert found[0].numel() > 0
        for ours, theirs in pairs:
            if torch.is_tensor(ours) and ours.numel() > 0:
                torch.testing.assert_close(
                    ours.cpu().double(), theirs.double(), rtol=1e-4, atol=1e-5
                )


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_ops_gradients_are_its_finite_differences(name):
    torch.manual_seed(0)
    for which in 0, -1:
        arguments = in_fp64_on_cpu(arguments_of(name, which, maker("cpu")))
        for each in arguments:
            if torch.is_tensor(each) and each.is_floating_point():
                each.requires_grad_()

        def outputs(*inputs):  # The last of three is the scan's checkpoints, which have none.
            return tuple(
                each
                for each in as_tuple(getattr(torch.ops.fusejit, name)(*inputs))[:2]
                if each.numel()
            )

        assert torch.autograd.gradcheck(outputs, arguments, fast_mode=True)


@pytest.mark.parametrize("name", OPS)
def test_fake_outputs_follow_symbolic_sizes(name):
    operator = getattr(torch.ops.fusejit, name).default
    arguments = arguments_of(name, -1, maker("cpu"))
    places = [i for i, each in enumerate(arguments) if torch.is_tensor(each)]

    def call(*tensors):
        given = dict(enumerate(arguments)) | dict(zip(places, tensors, strict=True))
        return as_tuple(operator(*given.values()))

    graph = make_fx(call, tracing_mode="symbolic")(*(arguments[i] for i in places)).graph
    (results,) = graph.find_nodes(op="output")[0].args
    for node, real in zip(results, call(*(arguments[i] for i in places)), strict=True):
        fake = node.meta["val"]
        assert [size if isinstance(size, int) else size.node.hint for size in fake.shape] == [
            *real.shape
        ]
        assert real.numel() == 0 or not isinstance(fake.shape[0], int)


@pytest.mark.parametrize("name", OPS)
def test_none_for_a_required_tensor_is_refused_by_name(device, name):
    for mode in nullcontext(), FakeTensorMode():
        arguments = arguments_of(name, -1, maker(device))
        if isinstance(mode, FakeTensorMode):
            arguments = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
        with mode:
            assert_none_is_refused(name, arguments)


@on_stand_in_driver
def test_none_for_a_required_tensor_is_refused_on_the_direct_route():
    calls = [
        (name, arguments_of(name, -1, maker("cpu", grad))) for name in OPS for grad in (False, True)
    ]
    pretend({1: 0})
    for name, arguments in calls:
        assert_none_is_refused(name, arguments)


def test_a_batch_that_depends_on_the_data_can_be_exported():
    class Picked(torch.nn.Module):
        def forward(self, x, weight):
            rows = x[x[:, 0] > 0]
            y, _ = fusejit.fused_add_rms_norm(rows, rows)
            return fusejit.act_and_mul(fusejit.linear(y, weight))

    weight = torch.randn(6, 8)
    program = torch.export.export(Picked(), (torch.randn(5, 8), weight)).module()
    x = torch.arange(-16.0, 24.0).view(5, 8)
    assert torch.equal(program(x, weight), Picked()(x, weight))


def test_the_released_schemas_stay():
    released = json.loads((Path(__file__).parent / "released_schemas.json").read_text())
    assert {
        name: str(getattr(torch.ops.fusejit, name).default._schema) for name in released
    } == released


@pytest.mark.parametrize("name", _native.activations)
def test_an_activations_slope_is_its_derivative(name):
    x = torch.linspace(-30, 30, 1000, dtype=torch.float64, requires_grad=True)
    (derivative,) = torch.autograd.grad(ACTIVATIONS[name](x).sum(), x)
    torch.testing.assert_close(SLOPES[name](x), derivative, rtol=1e-9, atol=1e-12)
    far = torch.tensor([-3e38, -1e20, 1e20, 3e38])
    for formula in SLOPES[name], ACTIVATIONS[name]:  # Only a result beyond fp32 may overflow.
        assert not formula(far).isnan().any()
        assert formula(far.double()).isfinite().all()
        assert torch.equal(formula(far).isfinite(), formula(far.double()).float().isfinite())


@pytest.mark.parametrize("name", _native.activations)
def test_dynamo_traces_an_activations_formulas(name):
    x = torch.randn(8)
    for formula in ACTIVATIONS[name], SLOPES[name]:
        traced = torch.compile(lambda x, f=formula: f(x) + 0, backend="eager", fullgraph=True)
        torch.compiler.reset()
        assert torch.equal(traced(x), formula(x))


@pytest.mark.parametrize("name", _native.activations)
def test_every_activation_compiles(name):
    manifest = fusejit.Manifest().add_op("linear", dtype="bf16", activation=name)
    assert name in manifest.to_json()
    if name in OPS["act_and_mul"]["params"][2]["choices"]:
        manifest = fusejit.Manifest().add_op(
            "act_and_mul_backward", width=8, dtype="bf16", activation=name
        )
    report = fusejit.warm(manifest, archs="sm_90")
    assert report.compiled + report.cached >= 2


@pytest.mark.parametrize("name", _native.activations)
def test_every_activation_computes_its_formula(device, name):
    x = torch.linspace(-9, 9, 16, device=device)[:, None]
    found = fusejit.linear(x, torch.ones(1, 1, device=device), activation=name)
    assert_rounded_once(found, ACTIVATIONS[name](x.double()), scale=x.abs() + 1)
