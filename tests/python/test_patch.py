import copy
import json
import pickle
import sys
from collections import Counter
from types import ModuleType

import pytest
import torch

import fusejit
from processes import run_python

transformers = pytest.importorskip("transformers")

from small_models import FAMILIES, Watch, generate, model_of, pair, small_config, tokens  # noqa: E402

each_family = pytest.mark.parametrize("family", FAMILIES)


def logits_and_gradients(model, prompt):
    result = model.train()(prompt, labels=prompt, use_cache=False)
    gradients = torch.autograd.grad(result.loss, list(model.parameters()))
    return result.logits.detach().float(), torch.cat([each.float().flatten() for each in gradients])


def ops_in(manifest):
    return {each["op"] for each in json.loads(manifest.to_json())["ops"]}


@each_family
def test_what_is_replaced_and_that_the_state_dict_stays(family):
    model = model_of(small_config(family), "cpu")
    before = model.state_dict(keep_vars=True)
    report = fusejit.patch(model)
    assert Counter(report.replaced.values()) == FAMILIES[family][1]
    assert list(report.left) == ["model.layers.1.feed_forward.experts"] * (family == "jamba")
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
    with torch.backends.cudnn.flags(allow_tf32=False):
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
def test_each_phase_calls_our_ops(device, family, tmp_path):
    def used(work):
        """On a GPU, those whose kernels were launched."""
        if device == "cpu":
            with Watch() as watch:
                work()
            return watch.seen
        (path := tmp_path / "used.json").unlink(missing_ok=True)
        with fusejit.record(path):
            work()
        return ops_in(fusejit.Manifest.from_file(path))

    model = model_of(small_config(family), device, torch.bfloat16)
    ops = set(", ".join(fusejit.patch(model).replaced.values()).split(", "))
    forward = {op for op in ops if not op.endswith("_update")}
    prompt, results = tokens(model, 2, 9), []
    with torch.no_grad():
        assert used(lambda: results.append(model(prompt, use_cache=True))) == forward
        cache = {k: v for k, v in results[0].items() if isinstance(v, transformers.Cache)}
        decode = used(lambda: model(prompt[:, :1], use_cache=True, **cache))
        assert decode == ops - {"causal_conv1d", "selective_scan"}
    loss = model.train()(prompt, labels=prompt, use_cache=False).loss
    assert used(loss.backward) == {f"{op}_backward" for op in forward}


@each_family
def test_the_config_names_just_the_ops_that_are_called(family, tmp_path):
    model = model_of(small_config(family), "cpu", torch.bfloat16)
    model.config.save_pretrained(tmp_path)
    fusejit.patch(model)
    with Watch() as watch:
        generate(model, tokens(model, 1, 3), 2)
        logits_and_gradients(model, tokens(model, 1, 3))
    manifest = fusejit.Manifest.from_model(tmp_path, dtype=torch.bfloat16, training=True)
    assert watch.typed == {
        (op["op"], op["dtype"], op["width"] if "mul" in op["op"] else op.get("hidden"))
        for op in json.loads(manifest.to_json())["ops"]
    }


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
def test_copies_and_compiled_models_stay_patched_and_other_models_are_not(family):
    plain, patched = pair(small_config(family), "cpu")
    prompt, graphs = tokens(plain, 1, 5), []
    for model in plain, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)):
        with torch.no_grad(), Watch() as watch:
            model(prompt)
        assert len(watch.seen) == (0 if model is plain else 2 + (family == "mamba"))

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    with torch.no_grad():
        torch.compile(patched, backend=backend, fullgraph=True)(prompt, use_cache=False)
    assert all(f"fusejit.{op}" in graphs[0] for op in watch.seen)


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
    assert report.replaced["model.multi_modal_projector.mm_soft_emb_norm"] == "rms_norm"
    assert all("vision_tower" in name for name in report.left)
    prompt = torch.tensor([[2, 95, 95, 95, 95, 7, 8]], device=device)
    image = torch.randn(1, 3, 16, 16, device=device)
    logits = [model(prompt, pixel_values=image).logits for model in models]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=2e-5)


def test_mamba2s_gated_norm_of_one_group():
    plain, patched = pair(small_config("mamba2", n_groups=1), "cpu")
    assert (
        fusejit.patch(patched).replaced["backbone.layers.0.mixer.norm"] == "act_and_mul, rms_norm"
    )
    prompt = tokens(plain, 2, 9)
    torch.testing.assert_close(plain(prompt).logits, patched(prompt).logits)


def test_mamba2_keeps_an_installed_chunked_scan(monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", ModuleType("ssd"))
    model = model_of(small_config("mamba2"), "cpu")
    assert "chunked scan" in fusejit.patch(model).left["backbone.layers.0.mixer"]
    with torch.no_grad(), Watch() as watch:
        model(tokens(model, 1, 5))
    assert "causal_conv1d" in watch.seen
    assert "selective_scan" not in watch.seen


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
