"""Every family that builds from a small config, patched, against the original."""

import copy
import os
import warnings

import pytest
import torch

import fusejit

transformers = pytest.importorskip("transformers")

from any_family import ALL, small_config  # noqa: E402
from small_models import Watch, logits_and_gradients, model_of, tokens  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*runs without fusejit")

SAMPLE = """apertus bert bitnet cohere deepseek_v3 falcon_h1 glm4 gpt2 gpt_oss gptj nemotron phi3
    qwen2_moe qwen3_next stablelm""".split()
IS_SAMPLED = "MODELS_ON_HOST" in os.environ and os.environ.get("STRESS") != "long"


def distance(ours, exact):
    return [(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]


@pytest.mark.parametrize("family", SAMPLE if IS_SAMPLED else ALL)
def test_a_family_agrees_with_its_original(device, family):
    warnings.filterwarnings("ignore", "ZayaQKNorm .* not the innermost")  # It follows a conv.
    plain = model_of(small_config(family), device)
    patched = copy.deepcopy(plain)
    fusejit.patch(patched)
    prompt = tokens(plain, 4, 9)
    exact = logits_and_gradients(plain, prompt, is_training=False)
    assert max(distance(logits_and_gradients(patched, prompt, is_training=False), exact)) < 1e-4
    with torch.no_grad(), Watch() as watch:
        logits = patched(prompt, use_cache=False).logits
    assert "fused" in watch.seen
    assert distance([logits], exact[:1])[0] < 1e-4


def test_nearly_every_family_has_its_norms_fused():
    covered = []
    for family in ALL:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(small_config(family))
        replaced = fusejit.patch(model).replaced.values()
        covered += [family] * any("rsqrt" in it or "_norm" in it or "pow" in it for it in replaced)
    assert len(covered) > 160


CONVOLVING = """bamba falcon_h1 falcon_mamba glm5_next granitemoehybrid inkling_text jamba
    kimi_linear lfm2 lfm2_moe mamba mamba2 nemotron_h olmo_hybrid qwen3_5_text qwen3_5_moe_text
    qwen3_next qwen4_exp_text zamba zamba2""".split()


@pytest.mark.parametrize("family", CONVOLVING)
@torch.no_grad()
def test_a_family_decodes_through_our_convolution(family):
    check_decoding("cpu", family)


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONVOLVING)
@torch.no_grad()
def test_it_does_so_on_a_gpu(family):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_decoding("cuda", family)


def check_decoding(place, family):
    kind = "AutoModelForCausalLM" if family in ALL else "AutoModelForImageTextToText"
    plain = model_of(small_config(family), place, kind=getattr(transformers, kind))
    patched = copy.deepcopy(plain)
    fusejit.patch(patched)
    prompt, results = tokens(plain, 2, 7), []
    for model in plain, patched:
        with Watch() as watch:
            first = model(prompt[:, :6], use_cache=True)
            cache = {k: v for k, v in first.items() if isinstance(v, transformers.Cache)}
            results.append([first.logits, model(prompt[:, 6:], use_cache=True, **cache).logits])
    assert {"causal_conv1d", "causal_conv1d_update"} <= watch.seen
    assert max(distance(*results)) < 1e-4
