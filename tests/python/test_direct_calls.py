"""The route that skips torch's dispatcher, without a GPU.

CPU tensors claim to be on one, and the stand-in driver takes the launches. The claims work only
through attributes, which is how a torch before 2.10 is read.
"""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fusejit
from processes import on_stand_in_driver
from sources import SCALE
from test_launch import driver, last_launch


def pretend(streams):
    """A tensor's device is now its attribute `gpu`, or else 1, with the stream in `streams`."""
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        del torch.Tensor.__dlpack_c_exchange_api__
    torch.Tensor.is_cuda = True
    torch.Tensor.get_device = lambda self: getattr(self, "gpu", 1)
    torch._C._cuda_getCurrentRawStream = streams.get


def stop_pretending():
    del torch.Tensor.is_cuda, torch.Tensor.get_device


def is_direct(node):
    """Whether this node of a graph, or one just before it, is a direct call's."""
    nodes = [node, *(each for each, _ in node.next_functions if each is not None)]
    return any(each.name().startswith("fusejit_") for each in nodes)


@on_stand_in_driver
def test_the_tensors_device_and_torchs_stream():
    streams = {0: 0, 1: 0}
    pretend(streams)
    x, weight = torch.randn(3, 2048), torch.nn.Parameter(torch.ones(2048))
    with torch.no_grad():
        assert fusejit.rms_norm(x, weight, 1e-5, weight_offset=1).shape == x.shape
    assert last_launch().startswith("device 1 stream 0 grid 3,1,1")

    streams[1] = driver().stand_in_new_stream(1)
    assert fusejit.rms_norm(x, out=x) is x
    assert last_launch().startswith(f"device 1 stream {streams[1]} ")
    assert x._version == 1
    assert not hasattr(torch.ops.fusejit, "rms_norm")

    elsewhere = torch.ones(2048)
    elsewhere.gpu = 0
    with pytest.raises(fusejit.InvalidArgumentError, match=r"device 1.*device 0"):
        fusejit.rms_norm(x, elsewhere, out=x)
    assert x._version == 1


@on_stand_in_driver
def test_a_direct_call_joins_the_graph():
    pretend({1: 0})
    x, weight = torch.randn(3, 64), torch.nn.Parameter(torch.ones(64))
    y = fusejit.rms_norm(x, weight)
    assert y.grad_fn.name() == "fusejit_rms_normBackward"
    assert torch.is_grad_enabled()
    forward = last_launch()
    assert forward.startswith("device 1 stream 0 grid ")

    y.backward(torch.ones_like(y), retain_graph=True)
    assert last_launch() != forward
    assert weight.grad.shape == weight.shape
    (gradient,) = torch.autograd.grad(y, weight, torch.ones_like(y), create_graph=True)
    with pytest.raises(fusejit.InvalidArgumentError, match="cannot be differentiated"):
        gradient.sum().backward()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(torch.ones_like(y))

    with pytest.raises(fusejit.InvalidArgumentError, match="weight"):
        fusejit.rms_norm(x[:, :32], weight)
    assert torch.is_grad_enabled()


@on_stand_in_driver
def test_every_op_has_a_gradient_without_the_dispatcher():
    from test_library import FUNCTIONS

    pretend({1: 0})
    fusejit.configure(cublaslt="/dev/null/absent.so")
    for name, function in FUNCTIONS.items():
        leaves = torch.randn(2, 5, 32, requires_grad=True), torch.randn(32, requires_grad=True)
        y = function(*leaves)
        gradients = torch.autograd.grad(y, leaves, torch.ones_like(y))
        assert [each.shape for each in gradients] == [each.shape for each in leaves], name
        assert is_direct(y.grad_fn), name


def test_a_direct_calls_gradients_are_the_operators(monkeypatch):
    """The stand-in computes nothing, so here each op's definition takes the launch's place."""
    from fusejit.library._dispatch import ROUTES
    from test_library import FUNCTIONS

    def results(function):
        leaves = [each.clone().requires_grad_() for each in inputs]
        y = function(*leaves)
        return y.grad_fn, (y, *torch.autograd.grad(y, leaves, y.detach().cos()))

    def launch(operators, caller, arguments):
        with torch.no_grad():
            return operators.on_cpu(*arguments)

    torch.manual_seed(0)
    inputs = torch.randn(2, 5, 32), torch.randn(32)
    expected = {name: results(function)[1] for name, function in FUNCTIONS.items()}
    for call in filter(None, (route.call_directly for route in ROUTES.values())):
        monkeypatch.setattr(call.__self__, "native", partial(launch, call.__self__))
    for name, function in FUNCTIONS.items():
        node, found = results(function)
        assert is_direct(node), name
        torch.testing.assert_close(found, expected[name], rtol=0, atol=0)


@on_stand_in_driver
def test_a_saved_output_is_freed_without_the_collector():
    pretend({1: 0})
    gc.disable()
    x = torch.randn(3, 64, requires_grad=True)
    outputs = [weakref.ref(each) for each in fusejit.fused_add_rms_norm(x, x + 1)]
    assert [each() for each in outputs] == [None, None]


@on_stand_in_driver
def test_tracers_and_transforms_see_the_operator():
    pretend({1: 0})
    x, weight = torch.randn(3, 64), torch.nn.Parameter(torch.ones(64))
    for pre_dispatch in False, True:
        for needs_gradient in False, True:
            trace = make_fx(lambda x: fusejit.rms_norm(x, weight), pre_dispatch=pre_dispatch)
            with torch.set_grad_enabled(needs_gradient):
                code = trace(x).code
            assert "fusejit.rms_norm" in code
            assert "set_grad_enabled" not in code
    assert torch.vmap(lambda row: row + fusejit.rms_norm(weight))(x).requires_grad
    with torch.device("cpu"):  # This mode traces nothing.
        y = fusejit.rms_norm(weight)
    assert y.grad_fn.name() == "fusejit_rms_normBackward"


@on_stand_in_driver
def test_watchers_see_a_call_that_was_direct_before():
    pretend({1: 0})
    x = torch.randn(3, 64)
    for calls in 1, 1000:  # A process's first calls ask torch through Python.
        out = torch.empty_like(x)
        for _ in range(calls):
            fusejit.rms_norm(x, out=out)
        assert out._version == calls
        for pre_dispatch in False, True:
            trace = make_fx(lambda x: fusejit.rms_norm(x), pre_dispatch=pre_dispatch)
            assert "fusejit.rms_norm" in trace(x).code
        if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
            traced = torch.jit.trace(lambda x: fusejit.rms_norm(x), x)
            assert "fusejit::rms_norm" in str(traced.graph)
        assert fusejit.rms_norm(x.clone().requires_grad_()).requires_grad
        declined = fusejit._native.ops["rms_norm"](0, (torch._neg_view(x), None, 1e-6, 0.0, False))
        assert declined is NotImplemented


@on_stand_in_driver
def test_a_tracer_sees_the_backward_pass():
    pretend({1: 0})
    x = torch.randn(3, 64, requires_grad=True)
    for pre_dispatch in False, True:
        trace = make_fx(
            lambda x: torch.autograd.grad(fusejit.rms_norm(x), x, x), pre_dispatch=pre_dispatch
        )
        assert "fusejit.rms_norm_backward" in trace(x).code


@pytest.mark.newer_torch
@on_stand_in_driver
def test_compiled_autograd_takes_a_direct_calls_node():
    x, grad = torch.randn(3, 64, requires_grad=True), torch.randn(3, 64)
    pretend({1: 0})
    y = fusejit.rms_norm(x)
    assert y.grad_fn.name() == "fusejit_rms_normBackward"
    stop_pretending()  # The backward pass reads only x, so the CPU gives its true values.

    graphs = []
    torch._dynamo.config.compiled_autograd = True
    torch.compile(
        lambda: y.backward(grad), backend=lambda graph, _: graphs.append(graph) or graph
    )()
    assert any("fusejit.rms_norm_backward" in graph.code for graph in graphs)
    torch.testing.assert_close(x.grad, torch.autograd.grad(fusejit.rms_norm(x), x, grad)[0])


@on_stand_in_driver
def test_inference_mode_gives_no_gradient_even_where_it_is_enabled():
    pretend({1: 0})
    weight = torch.nn.Parameter(torch.ones(64))
    with torch.inference_mode(), torch.enable_grad():
        assert not fusejit.rms_norm(torch.randn(3, 64), weight).requires_grad


@pytest.mark.long
@on_stand_in_driver
def test_every_op_launches_directly_and_makes_the_outputs_that_its_operator_does():
    from fusejit._native import ops
    from fusejit._ops import USER
    from test_library import OPERATORS, maker

    pretend({1: 0})
    fusejit.configure(cublaslt="/dev/null/absent.so")  # It would need the real driver.
    alone = fusejit.Communicator(
        device=1, dtypes=["fp32"], nccl=False, rank=0, size=1, all_gather=lambda mine: [mine]
    )
    for name, make_arguments in OPERATORS:
        if name.endswith("_out"):
            continue
        arguments = make_arguments(maker("cpu"))
        expected = getattr(torch.ops.fusejit, name)(*arguments)
        expected = expected if isinstance(expected, tuple) else (expected,)
        if name == "linear_allreduce":
            arguments = (*arguments[:3], alone._number, *arguments[4:])
        outputs = ops[name](USER, arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for output, model in zip(outputs, expected, strict=True):
            output = model.new_empty(0) if output is None else output
            assert (output.shape, output.dtype) == (model.shape, model.dtype), name
            assert output.stride() == model.stride(), name


@on_stand_in_driver
def test_a_launch_that_torch_would_miss_is_refused():
    pretend({1: 0})
    kernel = fusejit.Kernel(SCALE, "scale<float, 8>")

    def doubled(x):
        out = torch.empty_like(x)
        kernel.launch(out, x, 2, grid=1, block=8)
        return out

    x = torch.ones(8)
    for pre_dispatch in False, True:
        with pytest.raises(fusejit.InvalidArgumentError, match="custom_op"):
            make_fx(doubled, pre_dispatch=pre_dispatch)(x)
    with forward_ad.dual_level():
        doubled(x)
        for function in doubled, fusejit.rms_norm:
            with pytest.raises(fusejit.InvalidArgumentError, match="forward-mode"):
                function(forward_ad.make_dual(x, x))

    with FlopCounterMode(display=False):
        assert (doubled(x)._version, x._version) == (1, 0)
    operator = torch.library.custom_op(
        "tests::doubled", doubled, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    for pre_dispatch in False, True:
        assert "tests.doubled" in make_fx(lambda x: operator(x), pre_dispatch=pre_dispatch)(x).code
