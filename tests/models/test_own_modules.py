"""patch() on modules that no library has heard of."""

import copy
import functools
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusejit
from fused_examples import compare, random

pytest.importorskip("transformers")

from small_models import Watch

pytestmark = pytest.mark.filterwarnings("error:.*runs without fusejit")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down, self.scale = nn.Linear(16, 48), nn.Linear(24, 16), 1.0
        self.act, self.drop = nn.SiLU(), nn.Dropout(0.5)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(self.drop(self.act(gate * self.scale)) * up)


class Block(nn.Module):
    """As in a diffusion transformer."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16, elementwise_affine=False)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(16, 48))
        self.mixers = nn.ModuleList([nn.Linear(16, 16) for _ in range(4)])

    def forward(self, x, condition):
        shift, scale, gate = self.modulation(condition)[:, None].chunk(3, dim=-1)
        for mixer in self.mixers:
            x = x + gate * mixer(self.norm(x) * (1 + scale) + shift)
        return x


def layer(forward, **members):
    made = type("Layer", (nn.Module,), {"forward": forward})()
    for name, each in members.items():
        setattr(made, name, each)
    return made


def both(module, device):
    plain = module.to(device).eval()
    patched = copy.deepcopy(plain)
    return plain, patched, fusejit.patch(patched)


def launches(module, *inputs):
    with torch.no_grad(), Watch() as watch:
        module(*inputs)
    return watch.count


def test_a_gate_is_one_kernel_and_follows_its_settings(device):
    plain, patched, report = both(Gate(), device)
    assert report.replaced == {"": "fused(mul, silu)"}
    x = random(device, 2, 5, 16, trained=True)
    for change in [
        lambda it: None,
        lambda it: setattr(it, "scale", 3.0),
        lambda it: setattr(it, "act", nn.Softplus(2.0)),
        lambda it: setattr(it.act, "beta", 5.0),
        lambda it: setattr(it, "down", nn.Tanh()),
    ]:
        change(plain), change(patched)
        compare(plain, x, fused=patched)
        assert launches(patched, x) == 1


def test_dropout_draws_what_it_did(device):
    results, x = [], random(device, 2, 5, 16)
    for each in both(Gate(), device)[:2]:
        each(x)
        torch.manual_seed(1)
        results.append([each.train()(x), each.eval()(x), torch.rand(1, device=device)])
    torch.testing.assert_close(*results)


def test_modulation_between_children(device):
    plain, patched, _ = both(Block(), device)
    for length in 5, 1, 9:
        inputs = random(device, 2, length, 16, trained=True), random(device, 2, 16, trained=True)
        compare(plain, *inputs, fused=patched, rtol=1e-4, atol=1e-4)
        assert launches(patched, *inputs) == 4  # The last scaled sum is left to torch.


def test_each_childs_hooks_run_once_and_in_order(device):
    seen, x = [], random(device, 2, 16)
    plain, patched, report = both(Gate(), device)
    for name in "both", "down":
        getattr(patched, name).register_forward_hook(lambda *_, name=name: seen.append(name))
    patched(x), patched(x)
    assert seen == ["both", "down"] * 2
    for each in plain, patched:
        hook = each.act.register_forward_hook(lambda _, x, y: y * 9)
    with pytest.warns(UserWarning, match="Gate runs without fusejit: its act has hooks"):
        torch.testing.assert_close(patched(x), plain(x))
    assert report.left == {"": "a call ran the original: its act has hooks"}
    hook.remove()
    assert launches(patched, x) == 1


def test_a_child_may_write_to_its_argument(device):
    def forward(self, x):
        h = self.first(x)
        before = h.sin() * h
        return self.second(h).tanh() * before + h

    plain, patched, _ = both(layer(forward, first=nn.Linear(8, 8), second=nn.ReLU(True)), device)
    x = random(device, 3, 8)
    with torch.no_grad():
        torch.testing.assert_close(patched(x), plain(x))


def test_it_may_look_at_what_a_child_gives(device):
    def forward(self, x):
        y = self.child(x)
        y = y[0] if isinstance(y, tuple) else y
        y = y.tanh() * y if y.dtype == torch.float32 else y.sigmoid() * y
        return y.view(x.shape[0] * x.shape[1], -1)

    plain, patched, _ = both(layer(forward, child=nn.Linear(8, 8)), device)
    for hook in lambda _, x, y: y, lambda _, x, y: (y, None), lambda _, x, y: y.bfloat16():
        for length in 3, 4:
            x = random(device, 2, length, 8)
            with plain.child.register_forward_hook(hook), patched.child.register_forward_hook(hook):
                torch.testing.assert_close(patched(x), plain(x))
                assert launches(patched, x) == 1


def test_a_refusal_halfway_calls_no_child_twice(device):
    def forward(self, x):
        y = self.child(x)
        if y.dtype == torch.float16:
            self.last = y.amax().item()
        return y.tanh() * y

    plain, patched, report = both(layer(forward, child=nn.Linear(8, 8)), device)
    calls, x = [], random(device, 3, 8)
    for each in plain, patched:
        each.child.register_forward_hook(lambda _, x, y: calls.append(1) or y.half())
    with pytest.warns(UserWarning, match="it uses item"):
        torch.testing.assert_close(patched(x), plain(x))
    assert (len(calls), patched.last) == (2, plain.last)
    assert "it uses item" in report.left[""]


def counts(self, x):
    self.count += 1
    return self.child(x).tanh() * x


def keeps(self, x):
    self.kept = self.child(x).tanh() * x
    return self.kept


def has_no_gradient(self, x):
    with torch.no_grad():
        gate = self.child(x).tanh() * x
    return gate.exp() * x


def prints(self, x):
    print("called")
    return self.child(x).tanh() * x


def seeds(self, x):
    torch.manual_seed(5)
    return self.child(x).tanh() * x


def lends_a_list(self, x):
    return self.child(x, []).tanh() * x


def reads_a_childs_state(self, x):
    return self.child(x).tanh() * x, self.child.in_features


def reads_a_cached_property(self, x):
    return self.child(x).tanh() * self.total


@pytest.mark.filterwarnings("ignore:fusejit.patch replaced nothing")
@pytest.mark.parametrize(
    "forward",
    [
        counts,
        keeps,
        has_no_gradient,
        prints,
        seeds,
        lends_a_list,
        reads_a_childs_state,
        reads_a_cached_property,
    ],
)
def test_what_steps_cannot_repeat_is_left_as_it_was(forward, capsys):
    module = layer(forward, child=nn.Linear(8, 8), count=0)
    type(module).total = functools.cached_property(lambda self: self.count + 1)
    type(module).total.__set_name__(type(module), "total")
    before, state = dict(vars(module)), torch.get_rng_state()
    report = fusejit.patch(module)
    assert (report.replaced, [*report.left]) == ({}, [""])
    assert (vars(module), capsys.readouterr().out) == (before, "")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_childs_hook_may_change_what_the_layer_reads(device):
    module = layer(
        lambda self, x: self.child(x).tanh() * self.scale, child=nn.Linear(8, 8), scale=1
    )
    plain, patched, _ = both(module, device)
    x = random(device, 3, 8)
    patched(x)
    for each in plain, patched:
        each.child.register_forward_hook(lambda *_, it=each: setattr(it, "scale", it.scale + 1))
    for _ in range(2):
        with pytest.warns(UserWarning, match="changes something that it reads"):
            torch.testing.assert_close(patched(x), plain(x))


@pytest.mark.parametrize("members", [{}, {"child": nn.Linear(8, 8)}])
def test_autograd_sees_one_result_being_made_from_another(device, members):
    def forward(self, x):
        h = (self.child(x) if members else x).sigmoid() * x
        return h, h.tanh() * h

    x, found = random(device, 3, 8, trained=True), []
    for each in both(layer(forward, **members), device)[:2]:
        h, y = each(x)
        found.append(torch.autograd.grad(y.sum(), h))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "make", [lambda: nn.LayerNorm(8), lambda: layer(lambda self, x: x.sin() * x)]
)
def test_results_lie_in_memory_as_they_did(device, make):
    plain, patched, _ = both(make(), device)
    for order in (0, 2, 1, 3), (2, 0, 1, 3), (0, 3, 1, 2):
        x = random(device, 8, 8, 8, 8, trained=True).permute(order)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is not the innermost")
            compare(plain, x, fused=patched)
            assert patched(x).stride() == plain(x).stride()
            assert launches(patched, x) == (order[3] == 3 or isinstance(plain, nn.LayerNorm))


def test_a_width_that_is_a_length_is_not_baked_in(device):
    def attend(self, x):
        scores = self.child(x) @ x.mT
        return (scores * 0.5).tanh().softmax(-1) @ x

    with pytest.warns(UserWarning, match="replaced nothing"):
        both(layer(attend, child=nn.Linear(8, 8)), device)
    plain, patched, _ = both(layer(lambda self, x: x.sin() * x + 1), device)
    before = fusejit.counters().compiles
    with pytest.warns(UserWarning, match="the width of its rows keeps changing"):  # noqa: PT031
        for x in [random(device, 2, 3, length) for length in range(20, 30)]:
            torch.testing.assert_close(patched(x), plain(x))
    assert fusejit.counters().compiles <= before + 4


def test_a_setting_that_keeps_changing_stops_compiling():
    module = layer(lambda self, x: x.sin() * self.scale, scale=0.5)
    fusejit.patch(module)
    with pytest.warns(UserWarning, match="over 16 values"), Watch() as watch:  # noqa: PT031
        for module.scale in range(2, 30):
            module(torch.empty(2, 8, device="meta"))
    assert watch.count == 16


def test_threads_share_a_layer(device):
    plain, patched, _ = both(Gate(), device)
    inputs, results = [random(device, 2, i + 1, 16) for i in range(4)], {}
    patched(inputs[0])
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: patched(inputs[i])}))
        for i in range(4 if device == "cuda" else 1)  # The host runs one kernel at a time.
    ]
    [each.start() for each in threads], [each.join() for each in threads]
    for i in range(len(threads)):
        torch.testing.assert_close(results[i], plain(inputs[i]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inside_compile_it_stays_fused_and_follows_its_settings(device, dynamic):
    torch.compiler.reset()
    plain, patched, _ = both(nn.Sequential(nn.LayerNorm(16), Gate()), device)
    compiled, x = torch.compile(patched, backend="aot_eager", fullgraph=True, dynamic=dynamic), None
    for scale, length in (1.0, 5), (1.0, 7), (3.0, 7):
        plain[1].scale = patched[1].scale = scale
        plain[0].eps = patched[0].eps = scale
        x = random(device, 2, length, 16, trained=True)
        compare(plain, x, fused=compiled)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    assert [each.name for each in profile.events()].count("fusejit::fused") >= 2


def test_unpatch_restores_the_classes():
    model = nn.Sequential(nn.LayerNorm(16), Gate(), nn.Linear(16, 4))
    before = [type(each) for each in model.modules()]
    assert [*fusejit.patch(model).replaced] == ["0", "1"]
    fusejit.unpatch(model)
    assert [type(each) for each in model.modules()] == before
    assert launches(model.to("meta"), torch.empty(2, 16, device="meta")) == 0
    with pytest.raises(TypeError, match="unpatch takes a torch"):
        fusejit.unpatch(functional.relu)


with_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it has no TorchScript")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.jit.script(nn.LayerNorm(16)), marks=with_jit),
        pytest.param(lambda: torch.jit.trace(Gate().eval(), torch.ones(2, 16)), marks=with_jit),
        lambda: torch.compile(Gate(), backend="eager"),
        lambda: torch.fx.symbolic_trace(Gate()),
        lambda: nn.LazyLinear(16),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        lambda: nn.utils.parametrize.register_parametrization(nn.LayerNorm(16), "bias", nn.Tanh()),
    ],
)
def test_torchs_unusual_modules_may_be_among_its_layers(device, make):
    def forward(self, x):
        return self.child(self.norm(x)).tanh() * x

    model = layer(forward, child=make(), norm=nn.LayerNorm(16)).eval()
    assert "norm" in fusejit.patch(model).replaced
    x = random(device, 2, 16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs without fusejit")
        patched = model.to(device)(x)
    fusejit.unpatch(model)
    torch.testing.assert_close(patched, model(x))
