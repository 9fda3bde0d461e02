"""The route that skips torch's dispatcher, without a GPU.

CPU tensors claim to be on one, and the stand-in driver takes the launches. The claims work only
through attributes, which is how a torch before 2.10 is read.
"""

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


@on_stand_in_driver
def test_k11_the_tensors_device_and_torchs_stream():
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

    before = fusejit.counters()
    assert fusejit.rms_norm(x, weight).grad_fn is not None
    assert fusejit.counters() == before


@on_stand_in_driver
def test_every_op_launches_directly_and_makes_the_outputs_that_its_operator_does():
    from fusejit._run import NATIVE_OPS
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
        given = (None,) * len(expected) if hasattr(torch.ops.fusejit, f"{name}_out") else ()
        if name == "linear_allreduce":
            arguments = (*arguments[:3], alone._number, *arguments[4:])
        outputs = NATIVE_OPS[name](True, arguments + given)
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
    with pytest.raises(fusejit.InvalidArgumentError, match="custom_op"):
        make_fx(doubled)(x)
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
    assert "tests.doubled" in make_fx(lambda x: operator(x))(x).code
