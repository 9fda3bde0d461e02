import copy
import gc
import pickle
import sys
import weakref
from collections import Counter

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import fusejit
from processes import run_python

transformers = pytest.importorskip("transformers")

from small_models import (  # noqa: E402
    FAMILIES,
    LOSS,
    NORM,
    Watch,
    generate,
    logits_and_gradients,
    model_of,
    pair,
    small_config,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs without fusejit")
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_what_is_replaced_and_that_the_state_dict_stays(family):
    model = model_of(small_config(family), "cpu")
    before = model.state_dict(keep_vars=True)
    report = fusejit.patch(model)
    assert Counter(report.replaced.values()) == FAMILIES[family][1] | {LOSS: 1}
    assert not report.left
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert vars(fusejit.patch(model)) == vars(report)


@each_family
def test_in_fp32_it_agrees_with_the_original(device, family):
    plain, patched = pair(small_config(family), device)
    prompt = tokens(plain, 2, 19)
    mask = torch.ones_like(prompt)
    mask[0, :5] = 0
    options = {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    steps = [generate(model, prompt, 6, **options) for model in (plain, patched)]
    results = [logits_and_gradients(model, prompt) for model in (plain, patched)]
    assert torch.equal(steps[0].sequences, steps[1].sequences)
    torch.testing.assert_close(steps[0].logits, steps[1].logits, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def check_no_further_from_fp32(config, device, batch, length):
    """Both errors are sums of roundings. Their ratio varies by up to 5% between prompts,
    and so by under 2% over eight."""
    exact, squares = model_of(config, device), torch.zeros(2, 2)
    models = pair(config, device, torch.bfloat16)
    for prompt in tokens(exact, 8 * batch, length).split(batch):
        with torch.backends.cudnn.flags(allow_tf32=False):
            truths = logits_and_gradients(exact, prompt)
        for row, model in zip(squares, models, strict=True):
            results = zip(logits_and_gradients(model, prompt), truths, strict=True)
            row += torch.stack([(result - truth).square().sum() for result, truth in results]).cpu()
    theirs, ours = squares.sqrt()
    assert (ours < 1.05 * theirs).all()


@each_family
def test_in_bf16_it_is_no_further_from_fp32(device, family):
    check_no_further_from_fp32(small_config(family), device, 8, 17)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}),
        ("mamba", {"hidden_size": 2560}),
    ],
)
def test_layers_of_real_sizes_are_no_further_from_fp32(family, sizes):
    check_no_further_from_fp32(small_config(family, **sizes), "cuda", 2, 65)


@each_family
def test_each_phase_calls_our_ops(device, family):
    def used(work):
        with Watch() as watch:
            work()
        return watch.seen, watch.count

    model = model_of(small_config(family), device, torch.bfloat16)
    replaced = [each for each in fusejit.patch(model).replaced.values() if each != LOSS]
    ops = {"fused"} | {op for each in replaced if "(" not in each for op in each.split(", ")}
    count = sum(("(" in each) + ("rotary" in each) for each in replaced)  # RoPE has q and k.
    forward = {op for op in ops if not op.endswith("_update")}
    prompt, results = tokens(model, 2, 9), []
    with torch.no_grad():
        assert used(lambda: results.append(model(prompt, use_cache=True))) == (forward, count)
        cache = {k: v for k, v in results[0].items() if isinstance(v, transformers.Cache)}
        decode = used(lambda: model(prompt[:, :1], use_cache=True, **cache))
        assert decode == (ops - {"causal_conv1d", "selective_scan", "ssd"}, count)
    loss = model.train()(prompt, labels=prompt, use_cache=False).loss
    assert used(loss.backward)[0] == {f"{op}_backward" for op in forward}


def test_rope_keeps_the_layout_and_leaves_other_models_alone(device, monkeypatch):
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda q, *rest, **options: seen.append(q.stride()) or attend(q, *rest, **options),
    )
    plain, patched = pair(small_config("llama", num_hidden_layers=1), device)
    for model in patched, plain:
        with Watch() as watch:
            model(tokens(model, 2, 5))
    assert (seen[0], watch.count) == (seen[1], 0)
    family = sys.modules[type(plain).__module__]
    monkeypatch.setattr(family, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q * 9, k))
    logits = [model(tokens(model, 2, 5)).logits for model in (plain, patched)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=2e-5)


@pytest.mark.gpu
@each_family
def test_a_bundle_packed_from_the_config_serves_everything(family, tmp_path):
    model = model_of(small_config(family), "cuda", torch.bfloat16)
    model.config.save_pretrained(tmp_path)
    command = "-m", "fusejit", "pack", tmp_path, "--dtype", "bf16", "--training"
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    run_python(*command, "--arch", arch, "-o", tmp_path / "m.fjb", CUDA_VISIBLE_DEVICES="")
    fusejit.patch(model)
    with fusejit.configure(compile="off", cache_size=0, bundles=[tmp_path / "m.fjb"]):
        for batch, length in (1, 1), (1, 2), (3, 7), (8, 64), (17, 131):
            assert generate(model, tokens(model, batch, length), 3).shape == (batch, length + 3)
        assert logits_and_gradients(model, tokens(model, 3, 37))[1].isfinite().all()


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "mamba2", "jamba", "lfm2"])
def test_under_autocast_the_types_are_the_originals(device, family):
    types = []
    for model in pair(small_config(family), device):
        types.append(seen := {})
        for name, module in model.named_modules():
            if name.endswith(("norm", "mlp", "mixer", "mamba")):
                module.register_forward_hook(lambda _, x, y, n=name, s=seen: s.update({n: y.dtype}))
        with torch.autocast(device, torch.bfloat16):
            assert logits_and_gradients(model, tokens(model, 2, 9))[1].isfinite().all()
    assert types[0]
    assert types[0] == types[1]


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_copies_and_compiled_models_stay_patched_and_other_models_are_not(device, family):
    torch.compiler.reset()
    plain, patched = pair(small_config(family), device)
    prompt, graphs = tokens(plain, 1, 5), []
    for its in map(vars, patched.modules()):  # With those of kernels 0.16, no model can be pickled.
        if any("__reduce__" not in vars(type(it)) for it in its.get("_kernel_funcs", {}).values()):
            del its["_kernel_funcs"]
    for model in plain, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)):
        with torch.no_grad(), Watch() as watch:
            wanted = model(prompt, labels=prompt)[:2]
        assert watch.count == (0 if model is plain else 12 if family == "llama" else 4)

    def compiler(graph, _):
        graphs.append(graph.code)
        return graph

    with torch.no_grad():
        compiled = torch.compile(
            patched, backend=aot_autograd(fw_compiler=compiler), fullgraph=True
        )
        torch.testing.assert_close(compiled(prompt, labels=prompt, use_cache=False)[:2], wanted)
    assert all(f"fusejit.{op}" in graphs[0] for op in watch.seen)
    assert graphs[0].count("fusejit.fused.") == watch.count


def test_a_multimodal_gemma3_agrees_with_the_original(device):
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "gemma3",
        text_config=small_config("gemma3_text").to_dict(),
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=95,
    )
    models = pair(config, device)
    for model in models:
        model.model.multi_modal_projector.mm_input_projection_weight.data.copy_(torch.eye(32, 64))
    report = fusejit.patch(models[1])
    assert report.replaced["model.multi_modal_projector.mm_soft_emb_norm"] == NORM
    assert not report.left
    prompt = torch.tensor([[2, 95, 95, 95, 95, 7, 8]], device=device)
    image = torch.randn(1, 3, 16, 16, device=device)
    with pytest.warns(
        UserWarning, match="not the innermost"
    ):  # The projector's input is transposed.
        logits = [model(prompt, pixel_values=image).logits for model in models]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=2e-5)


def test_a_decoding_step_keeps_its_gradient():
    gradients = []
    with pytest.warns(UserWarning, match="runs without fusejit"):  # noqa: PT031
        for model in pair(small_config("mamba", num_hidden_layers=1), "cpu"):
            with torch.no_grad():
                cache = model(tokens(model, 1, 5), use_cache=True).cache_params
            logits = model(tokens(model, 1, 1), cache_params=cache, use_cache=True).logits
            gradients.append(torch.autograd.grad(logits.sum(), model.backbone.layers[0].mixer.D))
    torch.testing.assert_close(*gradients)


def test_mamba2_trains_on_from_a_cache():
    gradients = []
    for model in pair(small_config("mamba2"), "cpu"):
        with torch.no_grad():
            cache = model(tokens(model, 1, 5), use_cache=True).cache_params
        logits = model(tokens(model, 1, 3), cache_params=cache, use_cache=True).logits
        gradients.append(torch.autograd.grad(logits.sum(), model.backbone.layers[0].mixer.A_log))
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_the_first_call_compiles_side_by_side(family, empty_cache):
    model = model_of(small_config(family, hidden_size=192, state_size=12), "cuda", torch.bfloat16)
    fusejit.patch(model)
    compiles = [fusejit.counters().compiles]
    norm = next(each for name, each in model.named_modules() if name.endswith("norm"))
    norm.register_forward_hook(lambda *_: compiles.append(fusejit.counters().compiles))
    with torch.no_grad():
        model(tokens(model, 2, 16))
    assert compiles[1] - compiles[0] == (2 if family == "llama" else 3)
    assert fusejit.counters().compiles - compiles[1] == 1  # RoPE; or the last norm, in fp32.


@pytest.mark.parametrize("logits", [True, False])
def test_no_tensor_waits_for_the_garbage_collector(device, logits):
    model, kept = model_of(small_config("qwen3", hidden_size=40 + 8 * logits), device), []
    fusejit.patch(model, logits=logits)
    for each in model.modules():
        if isinstance(each, torch.nn.Linear) and each is not model.lm_head:
            each.register_forward_hook(lambda _, x, y: kept.extend(map(weakref.ref, [x[0], y])))
    prompt = tokens(model, 2, 5)
    gc.disable()
    try:
        for _ in range(2):
            model(prompt, labels=prompt, use_cache=False).loss.backward()
            assert kept
            assert [each() for each in kept if each() is not None] == []
    finally:
        gc.enable()
