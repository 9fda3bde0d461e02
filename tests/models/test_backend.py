"""torch.compile(backend="fusejit") on functions, against eager torch."""

import os

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusejit
import random_programs

SEEDS = 600 if os.environ.get("STRESS") == "long" else 60


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="fusejit", **options)


def fused():
    return dict(fusejit.compile_report().fused)


def left():
    return "\n".join(fusejit.compile_report().left)


def norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def agree(function, ours, *arguments):
    torch.testing.assert_close(ours(*arguments), function(*arguments), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("first", range(0, SEEDS, 20))
def test_random_programs_agree_with_eager(device, first):
    for seed in range(first, first + 20):
        random_programs.check(seed, device)


def test_identical_layers_compile_once_and_a_residual_joins_its_norm(device):
    def layers(x, weights):
        for weight in weights:
            x = x + norm(x, weight).cumsum(-1)
        return x

    x, *weights = (torch.randn(*shape, device=device) for shape in [(5, 37), *[(37,)] * 6])
    before = fusejit.counters().compiles
    agree(layers, compiled(layers), x, weights)
    assert fused() == {"square, mean, add, rsqrt, mul": 1, "add, square, mean, rsqrt, mul": 5}
    assert fusejit.counters().compiles - before == 2
    assert "left 6 x cumsum: it is not row-wise" in str(fusejit.compile_report())
    torch.compiler.reset()
    assert str(fusejit.compile_report()) == "nothing has been compiled"


NORMS = {
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "in fp32": lambda x: norm(x.float(), 1).type_as(x),
    "in 16 bits": lambda x: norm(x, 1),
}


def decoder(normed):
    def layers(x, weights):
        for weight in weights:
            x = x + functional.linear(normed(x), weight)
        return normed(x)

    return layers


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "name"), [(1, "in fp32"), (2, "in 16 bits"), (3, "layer_norm")])
def test_a_decoders_residual_is_not_rounded_at_every_layer(device, dtype, rows, name):
    x, layers = torch.randn(rows, 64, device=device, dtype=dtype), decoder(NORMS[name])
    # Each layer adds a quarter of x's last bit, which eager torch rounds away.
    weights = [torch.eye(64, device=device, dtype=dtype).roll(1, 0) * torch.finfo(dtype).eps / 4]
    exact = layers(x.double(), [weights[0].double()] * 32)
    ours, theirs = (each(x, weights * 32) for each in (compiled(layers), layers))
    assert ours.dtype is dtype
    assert (ours - exact).norm() < (theirs - exact).norm() / 5
    assert not left()


def test_a_residual_is_rounded_where_that_could_be_seen(device):
    def function(x, weight):
        compared, given, alone = (x * each + x.sin() for each in (3, 5, 7))
        normed = [functional.layer_norm(each, (64,)).cumsum(0) for each in (compared, given, alone)]
        largest = compared.amax(-1, keepdim=True).cumsum(1)
        return (compared == largest) * x.exp().sign(), given, alone + weight, *normed

    x, weight = torch.randn(2, 4, 64, device=device, dtype=torch.bfloat16)
    ours = compiled(function)(x, weight)
    assert ours[0].any(-1).all()
    torch.testing.assert_close(ours[1:], function(x, weight)[1:], rtol=2e-2, atol=0.1)


def test_dynamic_sizes_and_floats_compile_nothing_more(device):
    def function(x, weight, factor):
        batch, length, _ = x.shape
        y = norm(x, weight).view(batch * length, -1).tanh() * factor / length
        return y, (x.mT * 2).softmax(-1)

    ours, weight = compiled(function, dynamic=True), nn.Parameter(torch.randn(24, device=device))
    with torch.no_grad():
        agree(function, ours, torch.randn(2, 3, 24, device=device), weight, 0.5)
        before = fusejit.counters().compiles
        for batch, factor in (4, 0.25), (7, 3.0):
            agree(function, ours, torch.randn(batch, 3, 24, device=device), weight, factor)
        assert fusejit.counters().compiles == before
        agree(function, ours, torch.randn(2, 50, 24, device=device), weight, 0.5)
    assert "square, mean, add, rsqrt, mul" in fused()
    assert "softmax: the width of its rows is dynamic" in left()


def test_settings_change_where_the_function_changes_them(device):
    def function(x, weight):
        with torch.no_grad():
            frozen = norm(x, weight)
        with torch.autocast(device, torch.bfloat16):
            y = functional.linear(norm(x, weight), weight.diag())
        return frozen, y.float().tanh() * frozen

    x, weight = (torch.randn(*it, device=device, requires_grad=True) for it in [(3, 16), (16,)])
    ours, theirs = (
        [*(ys := each(x, weight)), *torch.autograd.grad(ys[1].sum(), (x, weight))]
        for each in (compiled(function), function)
    )
    assert not ours[0].requires_grad
    torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=2e-2)
    assert sum(fused().values()) == 3


def test_an_input_that_is_overwritten_later_keeps_its_gradient(device):
    def function(x):
        h = x.cumsum(0)
        h += (h * 2).sin().cumsum(0)
        return h

    x = torch.randn(3, 16, device=device, requires_grad=True)
    grads = [torch.autograd.grad(each(x).sum(), x) for each in (compiled(function), function)]
    torch.testing.assert_close(*grads)
    assert fused() == {"mul, sin": 1}


def test_inputs_that_come_to_share_memory_are_noticed(device):
    def function(x, other):
        y = x.sin() * 2
        other.add_(1)
        return y + x

    ours, base = compiled(function), torch.randn(2, 4, 8, device=device)
    ours(base[0].clone(), base[1].clone())
    found = [each(it[0], it[0].detach()) for each, it in ((ours, base.clone()), (function, base))]
    torch.testing.assert_close(*found)
    assert "whose memory another shares" in left()


@pytest.mark.parametrize("dropout", [functional.dropout, functional.alpha_dropout])
def test_a_dropout_that_is_off_gives_its_very_input(device, dropout):
    def function(x, y):
        a = x.sin() + y
        before, same, part = a.cos() * 2, dropout(a, 0.0, True), dropout(x[:, ::2], 0.5, False)
        same.relu_()
        copy = part.contiguous()
        copy += 1
        part += 2
        return a + same, before, x * 2 + y, copy.sin() * 2, a, same

    given = torch.randn(2, 4, 8, device=device)
    ours, theirs = (each(*given.clone()) for each in (compiled(function), function))
    torch.testing.assert_close(ours, theirs)
    assert ours[-1] is ours[-2]


def test_forward_mode_and_mistakes_are_left_to_torch(device):
    x = torch.randn(3, 8, device=device)
    with forward_ad.dual_level():
        found = [it(forward_ad.make_dual(x, x), x[0]) for it in (compiled(norm), norm)]
        torch.testing.assert_close(*[forward_ad.unpack_dual(each).tangent for each in found])
    write = compiled(lambda cache, index, x: cache.index_copy_(0, index, x.sin() * 2))
    with pytest.raises((IndexError, RuntimeError), match="Number of indices"):
        write(x, torch.arange(2, device=device), x[:1].clone())


def test_a_checkpoint_keeps_no_activations(device):
    def function(x, weight):
        return checkpoint(
            lambda x: norm(x.cumsum(0), weight).cumsum(0).sin(), x, use_reentrant=False
        )

    x, weight = (torch.randn(*it, device=device, requires_grad=True) for it in [(3, 16), (16,)])
    y = compiled(function)(x, weight)
    assert y.grad_fn._raw_saved_self.unpack_hook is not None
    grads = [torch.autograd.grad(each.sum(), (x, weight)) for each in (y, function(x, weight))]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    assert len(fused()) == 1


def test_running_statistics_and_custom_operators_are_torchs(device):
    @torch.library.custom_op("backend_tests::softmax", mutates_args=["x"])
    def doubling(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x, mean, variance):
        before = (mean * 2).sin(), (x * 2).sin()
        y = functional.batch_norm(x, mean, variance, training=True)
        torch.ops.backend_tests.softmax(x)
        return *before, y, x, mean

    given = torch.randn(4, 8, device=device), *torch.ones(2, 8, device=device)
    found = [each(*[it.clone() for it in given]) for each in (compiled(function), function)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@torch.no_grad()
def test_the_next_call_uses_a_weight_that_has_changed(device, mode):
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 24), nn.GELU()).to(device)
    ours, x = compiled(model, mode=mode), torch.randn(2, 32, device=device)
    changes = [
        lambda: model[1].weight.mul_(2),
        lambda: model.load_state_dict({k: -v for k, v in model.state_dict().items()}),
        lambda: setattr(model[1].weight, "data", model[1].weight.flip(0)),
        lambda: model.load_state_dict(
            {k: v + 1 for k, v in model.state_dict().items()}, assign=True
        ),
    ]
    kept = [(ours(x), model(x))]
    for change in changes:
        change()
        kept += [(ours(x * i), model(x * i)) for i in (1, -1, 2)]
    torch.testing.assert_close(*zip(*kept, strict=True), rtol=1e-4, atol=1e-5)
    assert [*fused()] == ["layer_norm, linear, gelu"]


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_is_replayed_and_follows_weights_under_autocast():
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 24), nn.Dropout()).cuda()
    ours, x = compiled(model, mode="reduce-overhead"), torch.randn(2, 32, device="cuda")
    for turn in range(4):
        model[1].weight.neg_()
        with torch.autocast("cuda"), torch.profiler.profile() as profile:
            found = [(torch.manual_seed(turn), each(x))[1] for each in (ours, model)]
        torch.testing.assert_close(*found, rtol=1e-2, atol=1e-2)
        assert any("cudaGraphLaunch" in each.name for each in profile.events()) == (turn > 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_goes_only_if_it_says_the_same_at_every_call(device, dtype):
    def attend(q, k, given):
        k = k.repeat_interleave(2, 1)
        places = torch.arange(20, device=q.device)
        causal, overwritten = places[:, None] >= places, places[:, None] >= places
        overwritten[:, 1:] &= given[:, 1:]
        masks = causal, (places >= 0)[:, None], causal.T, causal[:1], overwritten, causal & given
        masks = [each.expand(20, 20) for each in (*masks, given.all(1)[:, None] | causal[:, :1])]
        return [functional.scaled_dot_product_attention(q, k, k, each).cumsum(0) for each in masks]

    q, k = (torch.randn(2, heads, 20, 16, device=device, dtype=dtype) for heads in (4, 2))
    ours = compiled(attend)
    for given in torch.ones(20, 20, device=device) > 0, torch.eye(20, device=device) > 0:
        with torch.profiler.profile(record_shapes=True) as profile:
            found = ours(q, k, given)
        torch.testing.assert_close(found, attend(q, k, given), rtol=3e-2, atol=3e-2)
    calls = [it for it in profile.events() if it.name == "aten::scaled_dot_product_attention"]
    assert [bool(each.input_shapes[3]) for each in calls] == [False] * 2 + [True] * 5


def test_a_loss_is_fused_with_its_cast_whatever_views_its_labels_are(device):
    def loss(logits, labels):
        return functional.cross_entropy(logits.float().view(-1, 24), labels[:, 1:].view(-1))

    logits = torch.randn(1, 20, 24, device=device, dtype=torch.bfloat16, requires_grad=True)
    agree(loss, compiled(loss), logits, torch.randint(24, (1, 21), device=device))
    assert fused() == {"float, cross_entropy": 1}


def test_a_convolution_of_patches_is_a_product(device):
    model = nn.Conv2d(3, 8, (9, 8), (9, 8)).to(device, torch.bfloat16)
    x = torch.randn(2, 3, 20, 25, device=device, dtype=torch.bfloat16, requires_grad=True)
    ours, theirs = compiled(model)(x), model(x)
    assert "Convolution" not in ours.grad_fn.name()
    assert ours.stride() == theirs.stride()
    found = [[y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])] for y in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=2e-2, atol=2e-2)


def test_it_is_found_by_name_and_leaves_the_cpu_to_torch():
    x = torch.randn(3, 8)
    agree(norm, compiled(norm), x, x[0])
    assert "rsqrt: its tensors are not all on one GPU" in left()
    with pytest.raises(Exception, match='no mode but "reduce-overhead"'):
        compiled(lambda x: x + 1, mode="max-autotune")(x)
