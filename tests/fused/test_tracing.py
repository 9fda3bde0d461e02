"""What a trace watches and refuses, and how its graphs are stored. None of it needs a GPU."""

import json
import math
import random
import re
import subprocess
import sys
import threading
import time
from functools import cache, partial
from itertools import count
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

import fusejit
from fusejit._fuse.operations import OPERATIONS
from on_host import COMMAND

X = torch.empty(6, 40, 64, device="meta")
SCALE = 2.0
SETTINGS = {"scales": [2.0]}


def graph_of(function, *arguments):
    return "\n".join(fusejit.fuse(function).plan(*arguments or [X]).graphs)


def scaled(x):
    return x * SCALE


def test_two_spellings_share_a_graph():
    def first(x):
        return x * torch.rsqrt(1e-6 + x.pow(2).mean(-1, keepdim=True))

    def second(hidden):
        unused = hidden.sin()  # noqa: F841
        return (torch.mean(hidden * hidden, 2)[..., None] + 1e-6).rsqrt() * hidden.float()

    assert graph_of(first) == graph_of(second) == graph_of(first, X[0])


def test_a_captured_value_that_changes_is_traced_again(monkeypatch):
    class Holder:
        factor = 2.0

        @property
        def doubled(self):
            return 2 * self.factor

    own, space, holder = 2.0, SimpleNamespace(inner=SimpleNamespace(factor=2.0)), Holder()

    local, weight = threading.local(), torch.empty(64, device="meta")

    def change_own():
        nonlocal own
        own = 3.0

    def helper(x):
        return x * helper.factor

    class Made:
        def __init__(self):
            self.factor = SCALE

    helper.factor = local.factor = weight.factor = 2.0

    def with_default(x, factor=2.0):
        return x * factor

    def reloaded(x):
        return x * 2

    leaky, nested, unbound = nn.LeakyReLU(2.0), nn.LeakyReLU(2.0), nn.LeakyReLU.forward

    for function, change in [
        (lambda x: scaled(x), partial(monkeypatch.setitem, globals(), "SCALE", 3.0)),
        (lambda x: x * own, change_own),
        (
            lambda x: x * SETTINGS["scales"][0],
            partial(monkeypatch.setitem, SETTINGS, "scales", [3.0]),
        ),
        (lambda x: x * space.inner.factor, partial(setattr, space.inner, "factor", 3.0)),
        (lambda x: x * getattr(space, "absent", 2.0), partial(setattr, space, "absent", 3.0)),
        (lambda x: x * (holder.doubled / 2), partial(setattr, Holder, "factor", 3.0)),
        (helper, partial(setattr, helper, "factor", 3.0)),
        (lambda x: x * local.factor, partial(setattr, local, "factor", 3.0)),
        (lambda x: x * weight * weight.factor, partial(setattr, weight, "factor", 3.0)),
        (lambda x: x * Made().factor, partial(monkeypatch.setitem, globals(), "SCALE", 3.0)),
        (lambda x: reloaded(x), partial(setattr, reloaded, "__code__", (lambda x: x * 3).__code__)),
        (leaky, partial(setattr, leaky, "negative_slope", 3.0)),
        (lambda x: unbound(nested, x), partial(setattr, nested, "negative_slope", 3.0)),
        (with_default, partial(setattr, with_default, "__defaults__", (3.0,))),
    ]:
        monkeypatch.undo()
        fused = fusejit.fuse(function)
        assert "value=2\n" in str(fused.plan(X))
        change()
        assert "value=3\n" in str(fused.plan(X))


def test_an_attribute_that_was_none_is_watched():
    class Derived(nn.RMSNorm):
        def forward(self, x):
            return nn.RMSNorm.forward(self, x)

    for kind in nn.RMSNorm, Derived:
        assert "value=8\n" not in graph_of(kind(64, device="meta"))
        assert "value=8\n" in graph_of(kind(64, eps=8.0, device="meta"))


def test_a_stock_module_follows_its_mode():
    dropout = fusejit.fuse(nn.Dropout().eval())
    dropout.plan(X)
    with pytest.raises(fusejit.FusionError, match="random"):
        dropout.train().plan(X)


def test_a_float_is_baked_only_as_far_as_the_function_looks_at_it():
    def function(x, p, q):
        return x * (1 - p) if p > 0 else x * math.sqrt(q)

    fused = fusejit.fuse(function)
    assert str(fused.plan(X, 0.1, 1.0)) == str(fused.plan(X, 0.2, 4.0))
    assert len(fused._traces) == 1
    assert "value=2\n" in str(fused.plan(X, 0.0, 4.0))
    assert "value=3\n" in str(fused.plan(X, 0.0, 9.0))
    rooted = fusejit.fuse(lambda x, p: x * numpy.sqrt(p) if p.is_integer() else x + 5)
    for p, value in (4.0, 2), (9.0, 3), (0.5, 5):
        assert f"value={value}\n" in str(rooted.plan(X, p))


def without_autograd(x):
    y = x + 1
    with torch.no_grad():
        y[..., :1] = 0
    return y


def through_a_view(x):
    y = x + 1
    y.reshape(-1).add_(1)
    return y


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.cumsum(-1), "cumsum at .*not among the operations"),
        (lambda x: x @ x.mT, "matmul at .*only linear"),
        (lambda x: x if x.sum(-1) > 0 else -x, "__bool__ at .*torch.where"),
        (lambda x: x - x.mean(0), "mean at .*dimension 0"),
        (lambda x: x.softmax(1), "softmax at .*dimension 1"),
        (lambda x: x - x.mean(), "sub at .*a sum over all rows"),
        (lambda x: functional.dropout(x, 0.1), "dropout at .*random"),
        (lambda x: x.mul_(2), "mul_ at .*changes an argument"),
        (lambda x: x.double(), "double at .*fp64"),
        (lambda x: x.cpu(), "cpu at "),
        (lambda x: x.new_ones(()).flip(0), "flip at "),
        (lambda x: x + x[..., :3], "add at .*do not broadcast"),
        (lambda x: x[..., 64:].sum(-1), "__getitem__ at .*empty"),
        (lambda x: x[..., 64:], "__getitem__ at .*empty"),
        (lambda x: x.erfinv(), "erfinv at .*not among the operations"),
        (lambda x: x * torch.ones(()).mul_(2).item(), "item at .*a tensor's value"),
        (lambda x: x.scatter(-1, x.long(), 1.0), "scatter at .*up to 16"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(function, words):
    with pytest.raises(fusejit.FusionError, match=words) as raised:
        graph_of(function)
    assert f"test_tracing.py:{function.__code__.co_firstlineno}:" in str(raised.value)


def test_what_cannot_be_watched_or_repeated_is_refused():
    class Through(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x)

    table, calls = numpy.ones(3), []
    for function, words in [
        (lambda x: x * table[0], "table, a ndarray.*as an argument"),
        (lambda x: x * random.random(), "random.*as an argument"),
        (lambda x: x * time.time(), "time.*as an argument"),
        (lambda x: calls.append(1) or x + 1, "changes something that it captured"),
        (lambda x: Through.apply(x), "autograd.Function, whose own backward"),
        (through_a_view, "changed through another"),
        (lambda x: torch.as_tensor(y := x + 1).add_(1) + y, "changed through another"),
        (without_autograd, "under no_grad keeps the old gradient"),
    ]:
        with pytest.raises(fusejit.FusionError, match=words):
            graph_of(function)
    with pytest.raises(fusejit.FusionError, match=r"<lambda> at .*test_tracing.py:\d+: it reads"):
        graph_of(lambda x: x * table[0])


def test_an_autograd_function_is_refused_only_if_it_is_called():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    def function(x, training):
        return Doubled.apply(x) if training else x.sin()

    assert "sin" in graph_of(function, X, False)
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode(), pytest.raises(fusejit.FusionError, match=r"mul at .*whose own backward"):
            graph_of(function, X, True)
        with mode():
            assert "sin" in graph_of(torch.inference_mode()(lambda x: x.sin()))

    class Outer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: graph_of(function, x, False))

    assert "sin" in Outer.apply(X)


@pytest.mark.parametrize("ending", ["return", "refuse", "raise"])
def test_a_refusal_leaves_what_was_captured_as_it_was(ending):
    class Slotted:
        __slots__ = "last", "unset"

    module, slotted, seen, table, last = torch.nn.Module(), Slotted(), [1, 2], {"a": 1}, None
    module.register_buffer("running", running := torch.ones(64))
    module.steps = slotted.last = 0

    def function(x):
        global SCALE
        nonlocal last
        module.steps += 1
        module.running = module.new = slotted.last = slotted.unset = last = SCALE = y = x * 2
        Slotted.shared = function.kept = table["b"] = seen[0] = y
        seen.extend([y, y])
        del table["a"]
        return y.cumsum(0) if ending == "refuse" else [y][ending == "raise"]

    with pytest.raises(IndexError if ending == "raise" else fusejit.FusionError):
        graph_of(function)
    assert module.running is running
    assert (module.steps, slotted.last, last, SCALE) == (0, 0, None, 2.0)
    assert (seen, table, vars(function)) == ([1, 2], {"a": 1}, {})
    assert not any(map(hasattr, (module, slotted, Slotted), ("new", "unset", "shared")))


def test_no_proxy_outlives_its_trace():
    def keeps(x):
        keeps.last = x + 1
        return x * 2

    @cache
    def positions(count):
        return torch.arange(count)

    with pytest.raises(fusejit.FusionError, match="changes something that it captured"):
        graph_of(keeps)
    assert "columns" in graph_of(lambda x: x * positions(64))
    assert positions(64).sum() == 2016


def test_a_list_that_is_given_may_not_change():
    with pytest.raises(fusejit.FusionError, match="changes a list"):
        graph_of(lambda x, seen: seen.append(x * 2) or x, X, [])


def test_a_function_sees_its_arguments_as_they_are():
    def function(a, b):
        return a * (getattr(b, "scale", 2.0) + (a is b) + 10 * isinstance(b, torch.nn.Parameter))

    fused, marked = fusejit.fuse(function), X.clone()
    marked.scale = 5.0
    for other, value in (X.clone(), 2), (X, 3), (marked, 5), (torch.nn.Parameter(X, False), 12):
        assert f"value={value}\n" in str(fused.plan(X, other))


def test_hooks_on_children_are_watched_and_a_modules_own_are_left_alone():
    module = torch.nn.Sequential(torch.nn.LayerNorm(64, device="meta"), torch.nn.GELU())
    fused = fusejit.fuse(module)
    module.register_forward_hook(lambda *_: time.time())
    assert "sin" not in str(fused.plan(X))
    with torch.nn.modules.module.register_module_forward_hook(lambda module, x, y: y.sin()):
        assert "sin" in str(fused.plan(X))
    module[1].register_full_backward_hook(lambda *_: None)
    with pytest.raises(fusejit.FusionError, match="hook"):
        fused.plan(X)


def test_a_function_past_the_limit_is_refused():
    def chain(x, steps):
        for _ in range(steps):
            x = x.sin()
        return x

    assert graph_of(chain, X, 1000).count("sin") == 1000
    for steps in 1100, 3000, 10**9:
        with pytest.raises(fusejit.FusionError, match=r"limit|split it"):
            graph_of(chain, X, steps)


def test_tracing_takes_steps_in_proportion_to_the_graph():
    def chain(x, weight, steps):
        for _ in range(steps):  # Each value is used twice, and each step makes new dimensions.
            x = torch.cat(x.chunk(2, -1)[::-1], -1) * weight + x.sin()
        return x

    def lines_run(steps):
        lines, before = count(), sys.gettrace()

        def note(*_):
            next(lines)
            return note

        sys.settrace(note)
        try:
            graph_of(chain, X, torch.empty(64, device="meta", requires_grad=True), steps)
        finally:
            sys.settrace(before)
        return next(lines)

    _, few, more, most = map(lines_run, (1, 10, 40, 160))
    assert most - more < 4.05 * (more - few)


def test_every_operation_has_a_name_of_torchs():
    spaces = torch, torch.Tensor, functional, torch._C._nn, torch._C._special, torch._C._linalg
    unknown = [
        name
        for name in OPERATIONS
        if not any(hasattr(it, name) or hasattr(it, name + "_") for it in spaces)
    ]
    assert unknown == []


def test_the_command_packs_a_graph_and_then_nothing_compiles(tmp_path, empty_cache):
    weight = torch.empty(64, device="meta", requires_grad=True)
    plan = fusejit.fuse(lambda x, w: x.softmax(-1) * w).plan(X, weight)
    assert len(plan.graphs) == 2
    text = plan.manifest().to_json()
    assert json.loads(text)["version"] == 2
    assert fusejit.Manifest.from_json(text).to_json() == text
    (tmp_path / "m.json").write_text(text)
    subprocess.run(
        [COMMAND, "pack", "m.json", "--arch", "80,90", "-o", "b.fjb"], cwd=tmp_path, check=True
    )
    with fusejit.configure(bundles=[tmp_path / "b.fjb"], compile="off"):
        for arch in "sm_80", "sm_90":
            assert [(each.spill_bytes, each.log) for each in plan.compile(arch)] == [(0, "")] * 3
    assert "reduce_row" in plan.sources("sm_90")[0]


def legend(function, *arguments, **named):
    lines = str(fusejit.fuse(function).plan(*arguments, **named)).splitlines()
    return [re.sub("fused_[0-9a-f]+: ", "", it[2:]) for it in lines if it.startswith("#")]


def test_a_plan_says_what_its_graphs_take_and_give():
    bias = torch.empty(64, device="meta")

    def mixed(unused, pair, a, *, b):
        y = pair[1] * (1 - a) + bias * -((a * b) ** 2) + b
        return pair[0], {"y": y}, (y * y).sum()

    assert legend(mixed, X, [X, X], 0.5, b=2.0) == [
        "a forward pass",
        "input0 = pair[1]",
        "input1 = bias",
        "number0 = b",
        "number1 = 1 - a",
        "number2 = -((a * b) ** 2)",
        "output0 = result[1]['y']",
        "output1 = each row's part of a sum in result[2]",
    ]
    assert legend(lambda x: x[1:].sin(), X.clone().requires_grad_()) == [
        "a forward pass that also saves statistics",
        f"input0 = x, with 1:{len(X)}:1 of dimension 0",
        "output0 = result",
        "its backward pass",
    ]
    assert legend(torch.add, X, X)[1:3] == ["input0 = args[0]", "input1 = args[1]"]


def test_a_graph_may_be_saved_with_a_byte_order_mark():
    (graph,) = fusejit.fuse(torch.sin).plan(X).graphs
    saved, clean = fusejit.Manifest(), fusejit.Manifest()
    saved.add_graph("\ufeff" + graph.replace("\n", "\r\n"))
    clean.add_graph(graph)
    assert saved.to_json() == clean.to_json()
