"""A patched model on tensors of mixed types and of other kinds, against the original."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_map_only

transformers = pytest.importorskip("transformers")

from small_models import FAMILIES, LAYERS, Watch, layer_pair, pair, small_config, tokens  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*runs without fusejit")

fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16
WITH_STATES = ["mamba", "falcon_mamba", "mamba2", "jamba", "lfm2"]


def assert_near(ours, theirs, share=0.02):
    """The same type, and apart by no more than a few of bf16's roundings."""
    # ssd's state is fp32, as mamba_ssm's is. transformers 5.27's own may be narrower.
    assert ours.dtype == theirs.dtype or (ours.dim(), ours.dtype) == (4, fp32)
    assert (ours.float() - theirs.float()).norm() <= share * theirs.float().norm()


def cache_in(result):
    return {k: v for k, v in result.items() if isinstance(v, transformers.Cache)}


def states_in(cache):
    (cache,) = cache.values()
    kinds = itertools.product(cache.layers, ["conv_states", "recurrent_states"])
    states = [getattr(layer, kind, {0: None})[0] for layer, kind in kinds]
    return [each for each in states if each is not None]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("casts_prompt", [False, True])
@torch.no_grad()
def test_autocast_may_be_switched_after_the_prompt(device, family, casts_prompt):
    results = []
    for model in pair(small_config(family), device):
        prompt, *steps = tokens(model, 2, 8).split([5, 1, 1, 1], 1)
        with torch.autocast(device, bf16, enabled=casts_prompt):
            cache = cache_in(model(prompt, use_cache=True))
        states = states_in(cache)
        with torch.autocast(device, bf16, enabled=not casts_prompt):
            logits = torch.cat([model(step, use_cache=True, **cache).logits for step in steps])
        results.append([logits, *states])  # As they were before the steps: so changed in place.
    assert (len(results[0]) > 1) == (family in WITH_STATES)
    for theirs, ours in zip(*results, strict=True):
        assert_near(ours, theirs, 0.04)


@torch.no_grad()
def test_a_compiled_step_updates_a_state_of_another_type(device):
    torch.compiler.reset()
    results = []
    for is_patched, model in enumerate(pair(small_config("mamba2", num_hidden_layers=1), device)):
        with torch.autocast(device, bf16):
            cache = cache_in(model(tokens(model, 2, 5), use_cache=True))
        step = torch.compile(model, backend="aot_eager", fullgraph=True) if is_patched else model
        results.append(states_in(cache))
        assert results[-1]
        results[-1].append(step(tokens(model, 2, 1), use_cache=True, **cache).logits)
    for theirs, ours in zip(*results, strict=True):
        assert_near(ours, theirs, 0.04)


@pytest.mark.parametrize("family", ["mamba", "mamba2", "lfm2"])
@pytest.mark.parametrize(("dtype", "saved"), [(bf16, fp16), (bf16, fp32), (fp16, bf16)])
@torch.no_grad()
def test_a_cache_may_hold_states_of_any_type(device, family, dtype, saved):
    results = []
    for model in pair(small_config(family), device, dtype):
        prompt, *steps = tokens(model, 2, 7).split([5, 1, 1], 1)
        cache = cache_in(model(prompt, use_cache=True))
        for state in (states := states_in(cache)):
            state.data = state.to(saved)
        assert states
        logits = torch.cat([model(step, use_cache=True, **cache).logits for step in steps])
        results.append([logits, *states])
    for theirs, ours in zip(*results, strict=True):
        assert_near(ours, theirs, 0.04)


@pytest.mark.parametrize(
    ("family", "part"),
    [("mamba", "conv1d.bias"), ("mamba2", "conv1d.weight"), ("jamba", "b_layernorm.weight")],
)
@torch.no_grad()
def test_under_autocast_one_parameter_may_have_another_type(device, family, part):
    results = []
    for model in pair(small_config(family), device, bf16):
        for name, parameter in model.named_parameters():
            if name.endswith(part):
                parameter.data = parameter.float()
        prompt, step = tokens(model, 2, 6).split([5, 1], 1)
        with torch.autocast(device, bf16):
            cache = cache_in(model(prompt, use_cache=True))
            results.append(model(step, use_cache=True, **cache).logits)
    assert_near(results[1], results[0], 0.04)


@pytest.mark.parametrize("name", [name for name in LAYERS if "norm" in name])
@pytest.mark.parametrize("weight_dtype", [bf16, fp16, fp32])
@pytest.mark.parametrize("dtype", [bf16, fp16])
@torch.no_grad()
def test_a_norm_rounds_where_the_original_does(device, name, weight_dtype, dtype):
    """fp32's last bit tips one rounding in thousands. A rounding left out changes one in four."""
    plain, patched, count = layer_pair(name, device)
    inputs = torch.randn(count, 128, 64, device=device).to(dtype).unbind()
    theirs, ours = (layer.to(weight_dtype)(*inputs) for layer in (plain, patched))
    assert ours.dtype == theirs.dtype
    assert (ours != theirs).float().mean() < 0.005


def test_mamba2s_gated_norm_rounds_alike_without_a_gate(device):
    plain, patched, _ = layer_pair("gated norm", device)
    x = torch.randn(128, 64, device=device).to(bf16)
    assert (plain.to(bf16)(x) != patched.to(bf16)(x)).float().mean() < 0.005


def test_mamba2s_gated_norm_has_its_gradients_in_bf16(device):
    *layers, _ = layer_pair("gated norm", device)
    x, gate, dy = torch.randn(3, 9, 64, device=device).to(bf16).unbind()
    inputs = x.requires_grad_(), gate.requires_grad_()
    found = [
        torch.autograd.grad(each.to(bf16)(*inputs), [*inputs, each.weight], dy) for each in layers
    ]
    for theirs, ours in zip(*found, strict=True):
        assert_near(ours, theirs)


class Halved(torch.Tensor):
    """Stores twice its value, as a quantized tensor stores a multiple, and knows only aten."""

    def __new__(cls, value):
        made = cls._make_wrapper_subclass(cls, value.shape, dtype=value.dtype, device=value.device)
        made.stored = 2 * value.contiguous()
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        assert operator.namespace == "aten"
        arguments = tree_map_only(cls, lambda each: each.stored / 2, arguments)
        return tree_map_only(torch.Tensor, cls, operator(*arguments, **options or {}))

    __torch_function__ = torch._C._disabled_torch_function_impl


def jagged(x):
    return torch.nested.nested_tensor([x[0], x[1, :3]], layout=torch.jagged)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("reason", "make", "read"),
    [
        ("a Halved", Halved, lambda y: y.stored),
        ("torch.float64", torch.Tensor.double, lambda y: y),
    ],
)
@torch.no_grad()
def test_other_tensors_go_to_the_original_with_a_warning(device, name, reason, make, read):
    plain, patched, count = layer_pair(name, device)
    inputs = [make(each) for each in torch.randn(count, 2, 5, 64, device=device)]
    with pytest.warns(UserWarning, match=f"runs without fusejit: it was given {reason}"):
        ours = patched.to(inputs[0].dtype)(*inputs)
    assert torch.equal(read(ours), read(plain.to(inputs[0].dtype)(*inputs)))


@pytest.mark.parametrize("name", ["norm", "mlp"])
def test_a_nested_tensor_goes_to_the_original(device, name):
    plain, patched, _ = layer_pair(name, device)
    x = jagged(torch.randn(2, 5, 64, device=device))
    with pytest.warns(UserWarning, match="given a NestedTensor"):
        assert torch.equal(patched(x).values(), plain(x).values())


@torch.no_grad()
def test_a_weight_may_be_of_a_subclass(device):
    plain, patched, _ = layer_pair("norm", device)
    x = torch.randn(2, 64, device=device)
    patched.weight = type("Tagged", (torch.nn.Parameter,), {})(patched.weight.data)
    torch.testing.assert_close(patched(x), plain(x))
    patched.weight = torch.nn.Parameter(Halved(plain.weight.data))
    with pytest.warns(UserWarning, match="LlamaRMSNorm runs without fusejit: .* a Halved"):
        assert torch.equal(patched(x).stored / 2, plain(x))


@pytest.mark.parametrize("family", ["mamba", "mamba2", "lfm2"])
@torch.no_grad()
def test_a_model_in_fp64_decodes_as_the_original(device, family):
    results = []
    with pytest.warns(UserWarning, match="given torch.float64"):  # noqa: PT031
        for model in pair(small_config(family), device, torch.float64):
            cache = cache_in(model(tokens(model, 2, 5), use_cache=True))
            results.append(model(tokens(model, 2, 1), use_cache=True, **cache).logits)
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", ["llama", "mamba", "mamba2"])
def test_a_model_on_the_meta_device_stays_on_our_ops(family):
    model = pair(small_config(family), "cpu")[1].to("meta")
    with Watch() as watch:
        layer = model.base_model.layers[0]
        y = (layer.mlp if family == "llama" else layer)(torch.empty(2, 5, 64, device="meta"))
        y.sum().backward()
    assert y.shape == (2, 5, 64)
    assert "fused_backward" in watch.seen


def test_an_exported_layer_stays_on_our_ops(device):
    _, patched, _ = layer_pair("mlp", device)
    program = torch.export.export(patched, (torch.randn(2, 64, device=device),), strict=False)
    assert "fusejit.fused" in program.run_decompositions({}).graph_module.code


def by_func_grad(layer, x):
    return torch.func.grad(lambda x: layer(x).square().sum())(x)


def by_forward_mode(layer, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.flip(1)))).tangent


@pytest.mark.parametrize("name", ["norm", "mlp", "mixer"])
@pytest.mark.parametrize("derivative", [by_func_grad, by_forward_mode])
def test_derivatives_that_our_ops_lack_come_from_the_original(device, name, derivative):
    plain, patched, _ = layer_pair(name, device)
    x = torch.randn(2, 5, 64, device=device)
    patched(x)
    with pytest.warns(UserWarning, match="runs without fusejit"):
        assert torch.equal(derivative(patched, x), derivative(plain, x))


@pytest.mark.parametrize("name", ["norm", "mlp"])
def test_fx_traces_the_original(name):
    plain, patched, _ = layer_pair(name, "cpu")
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(patched))
    x = torch.randn(2, 64)
    assert torch.equal(traced(x), plain(x))


def test_a_compiled_layer_warns_too_and_stays_one_graph(device):
    torch.compiler.reset()
    plain, patched, _ = layer_pair("norm", device)
    x = torch.randn(2, 64, dtype=torch.float64, device=device)
    with pytest.warns(UserWarning, match="LlamaRMSNorm runs without fusejit: .*float64"):
        assert torch.equal(torch.compile(patched, backend="eager", fullgraph=True)(x), plain(x))


def test_a_step_keeps_the_gradient_of_a_bias_that_alone_is_trained():
    gradients = []
    with pytest.warns(UserWarning, match="gradients are on"):  # noqa: PT031
        for model in pair(small_config("mamba", num_hidden_layers=1), "cpu"):
            model.requires_grad_(False)
            cache = cache_in(model(tokens(model, 1, 5), use_cache=True))
            for state in states_in(cache):
                state.data = state.to(bf16)  # The original would overwrite a saved one in fp32.
            bias = model.backbone.layers[0].mixer.dt_proj.bias.requires_grad_()
            logits = model(tokens(model, 1, 1), use_cache=True, **cache).logits
            gradients.append(torch.autograd.grad(logits.sum(), bias))
    assert_near(gradients[1][0], gradients[0][0])


def test_an_eps_that_is_learnt_gets_its_gradient(device):
    plain, patched, _ = layer_pair("norm", device)
    x = torch.randn(2, 64, device=device)
    for layer in plain, patched:
        layer.variance_epsilon = torch.nn.Parameter(torch.tensor(0.5, device=device))
        layer(x).sum().backward()
    torch.testing.assert_close(patched.variance_epsilon.grad, plain.variance_epsilon.grad)
