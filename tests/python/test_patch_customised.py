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
        "replaced model.layers.0.post_attention_layernorm and 2 more: rms_norm",
        "left model.layers.0.mlp and 1 more: fusejit has no activation MishActivation",
        "left model.layers.0.input_layernorm: fusejit does not know mine.MyRMSNorm",
        "left model.norm: something else has replaced its forward()",
    ]
    wide = fusejit.patch(model_of(small_config("mamba", conv_kernel=9), "cpu"))
    assert set(wide.left.values()) == {"the convolution's width is not 2 to 8"}
    with pytest.warns(UserWarning, match="replaced nothing"):
        fusejit.patch(torch.nn.Linear(2, 2))


def test_a_module_under_accelerates_hooks():
    model = model_of(small_config("llama"), "cpu").model.norm
    model._old_forward, model.forward = model.forward, lambda x: model._old_forward(x)
    fusejit.patch(model)
    with Watch() as watch:
        model(torch.ones(2, 64))
    assert watch.seen == {"rms_norm"}


def test_a_module_that_once_had_accelerates_hooks_can_be_pickled():
    norm = model_of(small_config("llama"), "cpu").model.norm
    norm.forward = norm.forward
    fusejit.patch(norm)
    x = torch.randn(2, 64)
    assert torch.equal(pickle.loads(pickle.dumps(norm))(x), norm(x))


def test_a_class_that_another_library_changes_later_is_left(monkeypatch):
    plain, _ = pair(small_config("llama"), "cpu")
    monkeypatch.setattr(type(plain.model.norm), "forward", lambda self, x: x)
    assert "its class's forward()" in fusejit.patch(plain).left["model.norm"]


def test_hooks_on_an_activation_still_run(recwarn):
    logits = []
    for model in pair(small_config("llama"), "cpu"):
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, x, y: y * 9)
        logits.append(model(tokens(model, 1, 5)).logits)
    torch.testing.assert_close(*logits)
    assert "has hooks or has been changed, LlamaMLP runs without" in str(recwarn.pop().message)


@pytest.mark.filterwarnings("ignore:with an activation")
def test_global_hooks_still_see_an_activation():
    _, model = pair(small_config("llama"), "cpu")
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(m)):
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
def test_a_customised_layer_is_left_and_reported(change, monkeypatch):
    model = model_of(small_config("gemma", num_hidden_layers=1), "cpu")
    CHANGES[change](model.model.layers[0], monkeypatch.setattr)
    wanted = model(tokens(model, 1, 5)).logits
    assert len(fusejit.patch(model).left) == 1
    torch.testing.assert_close(model(tokens(model, 1, 5)).logits, wanted)


@pytest.mark.filterwarnings("ignore:with an activation")
@pytest.mark.parametrize("change", ["a namesake", "act.forward", "Act.forward"])
def test_an_activation_may_change_after_patching(change, monkeypatch):
    models = pair(small_config("gemma", num_hidden_layers=1), "cpu")
    for model in models:
        CHANGES[change](model.model.layers[0], monkeypatch.setattr)
    torch.testing.assert_close(*(model(tokens(model, 1, 5)).logits for model in models))


def test_a_copy_keeps_a_subclass_made_after_patching():
    norm = pair(small_config("llama"), "cpu")[1].model.norm
    norm.__class__ = type("Doubled", (type(norm),), {"forward": doubled(type(norm).forward)})
    x = torch.randn(2, 64)
    assert torch.equal(copy.deepcopy(norm)(x), norm(x))


def test_a_mixer_keeps_a_decorator_and_is_left_with_another_forward(monkeypatch):
    mixer = type(model_of(small_config("mamba"), "cpu").backbone.layers[0].mixer)
    monkeypatch.setattr(mixer, "forward", doubled(mixer.forward))
    models = pair(small_config("mamba"), "cpu")
    torch.testing.assert_close(*(model(tokens(model, 1, 5)).logits for model in models))
    monkeypatch.setattr(mixer, "forward", lambda self, x: x)
    assert "its class's forward()" in fusejit.patch(models[0]).left["backbone.layers.0.mixer"]


def rewrite(monkeypatch, kind, source):
    """Gives a class the forward() of another version of transformers."""
    scope = dict(vars(sys.modules[kind.__module__]))
    exec(textwrap.dedent(source), scope)
    monkeypatch.setattr(kind, "forward", scope["forward"])


def test_a_norm_that_reads_more_than_ours_is_left(monkeypatch):
    model = model_of(small_config("llama"), "cpu")
    model.model.norm.groups = 2
    rewrite(monkeypatch, type(model.model.norm), "def forward(self, x): return x * self.groups")
    assert fusejit.patch(model).left["model.norm"].endswith("it also reads groups")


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


def test_a_mixer_that_has_no_convolution_to_call_is_left(monkeypatch):
    model = model_of(small_config("lfm2"), "cpu")
    source = """
        causal_conv1d_fn = causal_conv1d_update = None

        def forward(self, x):
            return (causal_conv1d_fn or causal_conv1d_update or self.conv)(x)
    """
    rewrite(monkeypatch, type(model.model.layers[0].conv), source)
    assert "cannot find" in fusejit.patch(model).left["model.layers.0.conv"]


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
    with pytest.warns(UserWarning, match=f"with {option}, causal_conv1d_fn runs without fusejit"):
        assert torch.equal(patched(x, **{option: 1}), x + 1)
    assert not torch.equal(patched(x, **{option: None}, unrelated=1), x + 1)


def test_a_mixer_that_kernelize_changed_first_is_left():
    plain, patched = pair(small_config("lfm2"), "cpu")
    for model in plain, patched:
        functions = vars(model.model.layers[0].conv).setdefault("_kernel_funcs", {})
        function = functions.setdefault("causal_conv1d_forward", torch.nn.Identity())
        function.forward = MethodType(lambda self, x: x, function)
    left = fusejit.patch(plain).left
    assert left == {"model.layers.0.conv": "kernelize() has replaced its causal_conv1d_forward"}
    assert not fusejit.patch(patched).left


@pytest.mark.filterwarnings("error:transformers puts")
def test_it_warns_if_transformers_would_undo_the_patch(tmp_path):
    model = model_of(small_config("llama"), "cpu")
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, use_kernels=False)
    assert fusejit.patch(model).replaced
    model._use_kernels = True  # As use_kernels=True leaves it, which needs another package.
    assert model.use_kernels
    with pytest.warns(UserWarning, match="use_kernels=False"):
        fusejit.patch(torch.nn.Sequential(model))
