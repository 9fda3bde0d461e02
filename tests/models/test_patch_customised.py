"""patch() on models that their users, or other libraries, have changed."""

import copy
import functools
import pickle
import sys
import textwrap
from types import MethodType

import pytest
import torch

import fusejit

pytest.importorskip("transformers")

from small_models import Watch, model_of, pair, small_config, tokens


def test_it_says_what_it_leaves():
    model = model_of(small_config("llama", hidden_act="mish"), "cpu")
    model.model.norm.forward = MethodType(lambda self, x: x, model.model.norm)
    first = model.model.layers[0].input_layernorm
    first.__class__ = type("MyRMSNorm", (type(first),), {"__module__": "mine"})
    assert str(fusejit.patch(model)).splitlines() == [
        "replaced the model: cross_entropy",
        "replaced model.layers.0.self_attn and 1 more: fused(apply_rotary_pos_emb)",
        "replaced model.layers.0.mlp and 1 more: fused(mish, mul)",
        "replaced model.layers.0.input_layernorm and 3 more: fused(pow, mean, add, rsqrt, mul)",
        "left model.norm: something else has replaced its forward()",
    ]
    wide = model_of(small_config("mamba", conv_kernel=9), "cpu")
    report = fusejit.patch(wide)
    with pytest.warns(UserWarning, match="causal_conv1d_fn runs without fusejit"):
        wide(tokens(wide, 1, 5))
    assert set(report.left.values()) == {"a call ran the original: its width is not 2 to 8"}
    with pytest.warns(UserWarning, match="replaced nothing"):
        fusejit.patch(torch.nn.Linear(2, 2))


def test_a_module_under_accelerates_hooks():
    model = model_of(small_config("llama"), "meta").model.norm
    model._old_forward, model.forward = model.forward, lambda x: model._old_forward(x)
    for change, count in (fusejit.patch, 1), (fusejit.unpatch, 0):
        change(model)
        with Watch() as watch:
            model(torch.ones(2, 64, device="meta"))
        assert watch.count == count


def test_a_module_that_once_had_accelerates_hooks_can_be_pickled():
    norm = model_of(small_config("llama"), "cpu").model.norm
    norm.forward = norm.forward
    fusejit.patch(norm)
    x = torch.randn(2, 64)
    assert torch.equal(pickle.loads(pickle.dumps(norm))(x), norm(x))


def test_global_hooks_still_see_an_activation(device):
    _, model = pair(small_config("llama"), device)
    seen = []
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(m)),
        pytest.warns(UserWarning, match="LlamaMLP runs without fusejit: its act_fn has hooks"),
    ):
        model(tokens(model, 1, 5))
    assert model.model.layers[0].mlp.act_fn in seen


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return 2 * function(*arguments, **options)

    return wrapper


class SiLU(torch.nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(5 * x)


CHANGES = {
    "a namesake": lambda layer, put: put(layer.mlp, "act_fn", SiLU()),
    "act.forward": lambda layer, put: put(layer.mlp.act_fn, "forward", torch.relu),
    "Act.forward": lambda layer, put: put(
        kind := type(layer.mlp.act_fn), "forward", doubled(kind.forward)
    ),
    "Mlp.forward": lambda layer, put: put(
        kind := type(layer.mlp), "forward", doubled(kind.forward)
    ),
    "norm._norm": lambda layer, put: put(
        norm := layer.input_layernorm, "_norm", doubled(norm._norm)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_a_layer_may_be_customised_before_or_after(device, change, is_patched_first, monkeypatch):
    plain, patched = (model_of(small_config("gemma", num_hidden_layers=1), device) for _ in "ab")
    prompt = tokens(plain, 1, 5)
    if is_patched_first:
        fusejit.patch(patched)
    before = patched(prompt).logits
    for model in (plain, patched) if change[0].islower() else (plain,):  # The others are classes'.
        CHANGES[change](model.model.layers[0], monkeypatch.setattr)
    if not is_patched_first:
        fusejit.patch(patched)
    wanted = plain(prompt).logits
    assert not torch.allclose(before, wanted, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(patched(prompt).logits, wanted, rtol=1e-4, atol=2e-5)


def test_a_copy_keeps_a_subclass_made_after_patching():
    norm = pair(small_config("llama"), "cpu")[1].model.norm
    norm.__class__ = type("Doubled", (type(norm),), {"forward": doubled(type(norm).forward)})
    x = torch.randn(2, 64)
    assert torch.equal(copy.deepcopy(norm)(x), norm(x))


def test_a_mixer_keeps_a_decorator(monkeypatch):
    mixer = type(model_of(small_config("mamba"), "cpu").backbone.layers[0].mixer)
    monkeypatch.setattr(mixer, "forward", doubled(mixer.forward))
    models = pair(small_config("mamba"), "cpu")
    torch.testing.assert_close(*(model(tokens(model, 1, 5)).logits for model in models))
    assert type(models[1].backbone.layers[0].mixer) is not mixer


def rewrite(monkeypatch, kind, source):
    """Gives a class the forward() of another version of transformers."""
    scope = dict(vars(sys.modules[kind.__module__]))
    convolution = "torch.conv1d(x, weight[:, None], None, 1, 2, 1, 64)[..., :5]"
    for name in "causal_conv1d_fn", "causal_conv1d_update":
        exec(f"def {name}(x, weight): return {convolution}", scope)
    exec(textwrap.dedent(source), scope)
    monkeypatch.setattr(kind, "forward", scope["forward"])


def rewrite_short_conv(monkeypatch, source):
    """Gives the layer as it is, and patched."""
    layers = [model_of(small_config("lfm2"), "cpu").model.layers[0].conv for _ in range(2)]
    rewrite(monkeypatch, type(layers[0]), source)
    assert fusejit.patch(layers[1]).replaced
    return layers


def test_a_mixer_may_call_the_convolution_through_a_helper(monkeypatch):
    source = """
        def convolve(conv, x, state):
            function = causal_conv1d_fn if state is None else causal_conv1d_update
            return function(x, conv.weight[:, 0])

        def forward(self, x):
            return convolve(self.conv, x, None)
    """
    plain, patched = rewrite_short_conv(monkeypatch, source)
    x = torch.randn(2, 64, 5)
    with Watch() as watch:
        wanted = plain(x)
        assert not watch.seen
        torch.testing.assert_close(patched(x), wanted)
    assert watch.seen == {"causal_conv1d"}


def test_a_helper_and_its_copy_compile_apart(monkeypatch):
    source = """
        def convolve(conv, x, state):
            torch._dynamo.graph_break()
            function = causal_conv1d_fn if state is None else causal_conv1d_update
            return function(x, conv.weight[:, 0])

        def forward(self, x):
            return convolve(self.conv, x + 1, None)
    """
    x, graphs = torch.randn(2, 64, 5), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for is_patched, layer in enumerate(rewrite_short_conv(monkeypatch, source)):
        torch.compile(layer, backend=backend)(x)
        assert ("fusejit.causal_conv1d" in graphs[-1]) == is_patched


@pytest.mark.parametrize("option", ["seq_idx", "cu_seqlens", "newer"])
def test_an_option_that_our_op_lacks_goes_to_the_original(option, monkeypatch):
    source = """
        def causal_conv1d_fn(x, weight, newer=None, **kwargs):
            return x + 1

        def forward(self, x, state=None, **kwargs):
            function = causal_conv1d_fn if state is None else causal_conv1d_update
            return function(x, self.conv.weight[:, 0], **kwargs)
    """
    _, patched = rewrite_short_conv(monkeypatch, source)
    x = torch.randn(2, 64, 5)
    with pytest.warns(UserWarning, match=f"causal_conv1d_fn runs without fusejit: .* {option}"):
        assert torch.equal(patched(x, **{option: 1}), x + 1)
    assert not torch.equal(patched(x, **{option: None}, unrelated=1), x + 1)
