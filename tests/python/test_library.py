"""Every op under torch's tracers, compiler and modes."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fusejit
import fusejit.library
import op_examples
from fusejit import compat
from processes import run_python


def maker(device, requires_grad=False):
    return lambda *shape: torch.randn(shape, device=device, requires_grad=requires_grad)


def channel_last(make, batch, length, width):
    return make(batch, width, length).transpose(1, 2)


def half(tensor):
    return tensor.detach().half().requires_grad_(tensor.requires_grad)


def rope(x, weight, **options):
    angles = x[:1, :, :16].float().unflatten(2, (4, 4)).transpose(1, 2)
    return fusejit.rms_norm_split_rope(x, angles.cos(), angles.sin(), weight, **options)


def add_norm(x, weight):
    y, s = fusejit.fused_add_rms_norm(x, x.flip(0), weight, alpha=0.5)
    return y * s


def conv(x, weight):
    taps = weight[:, None].expand(32, 3).cos()
    y, states = fusejit.causal_conv1d(x.mT.contiguous(), taps, weight, return_final_states=True)
    return fusejit.causal_conv1d(
        y.mT.contiguous().mT, taps, activation="silu", initial_states=states
    )


def scan(x, weight):
    u, b = x.mT.contiguous(), x[..., :4].mT
    a_log = weight[:, None].expand(32, 4)
    options = {"delta_softplus": True, "a_is_log": True}
    _, state = fusejit.selective_scan(u, x.mT, a_log, b, b, **options, return_last_state=True)
    return fusejit.selective_scan(
        x.contiguous().mT, u, a_log, b, b, weight, u, **options, initial_state=state
    )


def linear(x, weight):
    matrix = (weight[:, None] * weight).sin().to(x.dtype) / 32
    return fusejit.linear(x, matrix, matrix[0], activation="silu", residual=x)


# The arguments of each operator, given a maker of tensors. Mixed types are chosen by hand.
OPERATORS = [
    *op_examples.OPERATORS,
    ("fused_add_rms_norm", lambda t: (half(t(4, 8)), t(4, 8), None, 1e-5, 0.5, 0.0, False, True)),
    (
        "fused_add_rms_norm_backward",
        lambda t: (half(t(4, 8)), t(4, 8), t(4, 8), t(8), 1e-5, 0.5, 0.0, True, True),
    ),
    (
        "rms_norm_split_rope",
        lambda t: (t(2, 3, 32), t(1, 4, 3, 4), t(1, 4, 3, 4), t(32), 1e-5, 1.0, torch.float32),
    ),
    ("linear", lambda t: (t(8, 20).detach().T, t(4, 8), None, None, "none", False)),
]

# Those that take the place of the writing ones when a program is functionalized.
FUNCTIONALIZED = [
    *op_examples.UPDATES_WITHIN,
    ("lazy_copy", lambda t: (t(4, 8)[1:, ::2],)),
    ("strided_copy", lambda t: (t(4, 8)[1:].T,)),
    ("assign", lambda t: (t(4, 8).T, t(8, 4))),
    ("copy_within", lambda t: (t(2, 3, 4), [12, 4, 1], [1, 3, 4], [12, 4, 1], 12, t(1, 3, 4))),
]

# Each public function, on x of [batch, length, 32] and a weight of [32].
FUNCTIONS = {
    "rms_norm": lambda x, weight: fusejit.rms_norm(x, weight, 1e-5),
    "fused_add_rms_norm": add_norm,
    "rms_norm_split_rope": rope,
    "act_and_mul": lambda x, weight: fusejit.act_and_mul(x, weight.to(x.dtype).expand_as(x)),
    "packed act_and_mul": lambda x, weight: fusejit.act_and_mul(x * weight, activation="gelu"),
    "causal_conv1d": conv,
    "selective_scan": scan,
    "linear": linear,
}

# Likewise, writing to x.
IN_PLACE = {
    "rms_norm": lambda x, weight: fusejit.rms_norm(x, weight, out=x),
    "rms_norm of a view": lambda x, weight: fusejit.rms_norm(x[:, 1:], weight, out=x[:, 1:]) * 2,
    "fused_add_rms_norm": lambda x, weight: fusejit.fused_add_rms_norm(
        x, residual := x.flip(0), weight, out=(x, residual)
    ),
    "compat.fused_add_rms_norm": lambda x, weight: compat.fused_add_rms_norm(
        x[..., :16], x[..., 16:], weight[:16], 1e-5
    ),
    "rms_norm_split_rope": lambda x, weight: rope(x, weight, out=x),
    "act_and_mul": lambda x, weight: fusejit.act_and_mul(x, out=x[..., :16]),
    "linear": lambda x, weight: fusejit.linear(x.cos(), weight.diag(), residual=x, out=x),
    "causal_conv1d_update": lambda x, weight: compat.causal_conv1d_update(
        x[:, 0].cos(), x.mT, weight[:, None].expand(32, 3), weight, "silu"
    ),
    "selective_state_update": lambda x, weight: compat.selective_state_update(
        x, u := x[..., 0].cos(), u, -x[0].exp(), b := x[:, 0].sin(), b, dt_softplus=True
    ),
}


def compiled(function, device):
    torch.compiler.reset()
    # On the CPU, Inductor would spend its time in the C++ compiler.
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def test_every_operator_has_a_case():
    registered = torch._C._dispatch_get_all_op_names()
    ours = {name.removeprefix("fusejit::") for name in registered if name.startswith("fusejit::")}
    ours = {name for name in ours if not name.startswith("kernel_")}  # Those of KernelOps.
    in_test_fuse = {"fused", "fused_backward"}
    assert ours == {name for name, _ in OPERATORS + FUNCTIONALIZED} | in_test_fuse


@pytest.mark.parametrize(
    ("name", "arguments"),
    OPERATORS + FUNCTIONALIZED,
    ids=[name for name, _ in OPERATORS + FUNCTIONALIZED],
)
def test_opcheck(device, name, arguments):
    differentiable = not name.endswith(
        ("_out", "_backward", "_update", "_within", "_copy", "assign")
    )
    operator = getattr(torch.ops.fusejit, name).default
    results = torch.library.opcheck(operator, arguments(maker(device, differentiable)))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_values_strides_and_gradients_are_eagers(device, name):
    function, make = FUNCTIONS[name], maker(device)
    fast = compiled(function, device)
    for step, (batch, length) in enumerate([(2, 5), (3, 7)]):
        inputs, results = (channel_last(make, batch, length, 32), make(32)), []
        for call in function, fast:
            leaves = [each.detach().requires_grad_() for each in inputs]
            with torch._dynamo.config.patch(error_on_recompile=step > 0):
                y = call(*leaves)
            results.append([y, *torch.autograd.grad(y, leaves, y.detach().cos())])
        torch.testing.assert_close(*results)
        assert results[0][0].stride() == results[1][0].stride()


@pytest.mark.parametrize("name", IN_PLACE)
def test_compiled_mutations_are_eagers(device, name):
    function, make = IN_PLACE[name], maker(device)
    fast = compiled(function, device)
    for batch, length in (2, 5), (3, 7):
        x, weight = channel_last(make, batch, length, 32), make(32)
        ours, eagers = x.clone(), x.clone()
        torch.testing.assert_close(fast(ours, weight), function(eagers, weight), check_stride=True)
        torch.testing.assert_close(ours, eagers, check_stride=True)
        assert not torch.equal(ours, x)


def test_eps_may_change_between_compiled_calls(device):
    fast = compiled(lambda x, eps: fusejit.rms_norm(x, eps=eps), device)
    x = maker(device)(4, 32)
    for eps in 0.5, 2.0, 8.0:
        assert torch.equal(fast(x, eps), fusejit.rms_norm(x, eps=eps))


def test_compiling_can_be_the_first_use():
    script = """
import fusejit, torch
x = torch.randn(4, 32)
fast = torch.compile(lambda x: fusejit.rms_norm(x), fullgraph=True, backend="aot_eager")
y = fast(x)
torch._dynamo.config.error_on_recompile = True
print(torch.equal(y, fusejit.rms_norm(x)), torch.equal(y, fast(x)))
"""
    assert run_python("-c", script) == "True True\n"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_autocast_changes_nothing(device, name):
    x, weight = maker(device)(2, 5, 32).bfloat16().requires_grad_(), maker(device, True)(32)
    results = []
    for enabled in True, False:
        with torch.autocast(device, torch.bfloat16, enabled):
            y = FUNCTIONS[name](x, weight)
            results.append([y, *torch.autograd.grad(y.square().sum(), [x, weight])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_tracers_that_use_real_tensors_see_the_op(device, tracer):
    if tracer == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    make, function = maker(device), FUNCTIONS["rms_norm"]
    example, fresh = (make(2, 32), make(32)), (make(2, 32), make(32))
    is_fx = tracer == "make_fx"
    traced = make_fx(function)(*example) if is_fx else torch.jit.trace(function, example)
    assert torch.equal(traced(*fresh), function(*fresh))


def test_forward_mode_raises_rather_than_give_zeros(device):
    x = maker(device)(4, 32)
    with pytest.raises(fusejit.InvalidArgumentError, match="forward-mode"):
        torch.func.jvp(fusejit.rms_norm, (x,), (x,))


def test_threads_that_race_to_the_first_call_all_get_our_gradient():
    script = """
import time, torch, fusejit
from concurrent.futures import ThreadPoolExecutor

def step(turn):
    time.sleep(turn / 1000)
    return type(fusejit.rms_norm(torch.ones(8, requires_grad=True)).grad_fn).__name__

print(*set(ThreadPoolExecutor(24).map(step, range(24))))
"""
    (name,) = run_python("-c", script).split()
    assert "fusejit" in name


def test_vmap(device):
    x, weights = maker(device)(3, 4, 32), maker(device)(3, 32)
    expected = torch.stack([fusejit.rms_norm(*pair) for pair in zip(x, weights, strict=True)])
    assert torch.equal(torch.vmap(fusejit.rms_norm)(x, weights), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_saved_and_loaded(device, strict):
    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(maker(device)(32))

        def forward(self, x):
            return fusejit.rms_norm(fusejit.rms_norm(x), self.weight)

    norm, x, file = Norm(), maker(device)(4, 32), io.BytesIO()
    torch.export.save(torch.export.export(norm, (x,), strict=strict), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x + 1), norm(x + 1))


def test_fake_and_meta_tensors_launch_nothing():
    before = fusejit.counters()
    with FakeTensorMode():
        fake = torch.empty(4, 32, device="cuda", dtype=torch.bfloat16)
        inside = fusejit.rms_norm(fake)
    for y in inside, fusejit.rms_norm(fake):
        assert (y.shape, y.dtype, y.device) == (fake.shape, fake.dtype, fake.device)
    assert fusejit.rms_norm(torch.empty(4, 32, device="meta")).is_meta
    assert fusejit.counters() == before


def test_a_subclass_is_kept(device):
    class Tagged(torch.Tensor):
        pass

    x = maker(device)(4, 32)
    y = fusejit.rms_norm(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert torch.equal(y, fusejit.rms_norm(x))
