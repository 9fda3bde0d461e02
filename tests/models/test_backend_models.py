"""transformers' models under torch.compile(backend="fusejit"), against eager torch."""

import os

import pytest
import torch

import fusejit

transformers = pytest.importorskip("transformers")

from any_family import ALL, small_config  # noqa: E402
from small_models import generate, logits_and_gradients, model_of, tokens  # noqa: E402

SAMPLE = "bert gemma2 gpt2 gpt_neox llama qwen3_moe".split()
IS_SAMPLED = os.environ.get("STRESS") != "long"


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def is_near(ours, theirs):
    return all((a - b).norm() < 1e-4 * b.norm() for a, b in zip(ours, theirs, strict=True))


def results(model, prompt):
    with torch.no_grad():
        few = model(prompt[:1, :3], use_cache=False).logits
    return few, *logits_and_gradients(model, prompt, is_training=False)


@pytest.mark.parametrize("family", SAMPLE if IS_SAMPLED else ALL)
def test_a_family_agrees_with_eager(device, family):
    model = model_of(small_config(family), device)
    prompt = tokens(model, 4, 9)

    def compiled_by(backend):
        torch.compiler.reset()
        return results(torch.compile(model, backend=backend, dynamic=False), prompt)

    try:
        ours = compiled_by("fusejit")
    except Exception:
        with pytest.raises(Exception):  # noqa: B017, PT011
            compiled_by("eager")
        pytest.skip("Dynamo cannot trace it")
    assert fusejit.compile_report().fused
    # Some, such as Doge, take another branch while Dynamo traces them.
    assert is_near(ours, results(model, prompt)) or is_near(ours, compiled_by("eager"))


def logits_of_generation(model, batch, **options):
    prompt = tokens(model, batch, 5)
    mask = torch.ones_like(prompt)
    mask[1:, :2] = 0
    options |= {"output_logits": True, "return_dict_in_generate": True, "attention_mask": mask}
    return generate(model, prompt, 6, cache_implementation="static", **options).logits


def compile_config():
    config = transformers.CompileConfig(backend="fusejit")
    config._compile_all_devices = True
    return config


@pytest.mark.parametrize("batch", [1, 3])
def test_a_layer_decodes_in_seven_calls(device, batch):
    config = small_config("qwen3")
    config.num_key_value_heads = 2
    model = model_of(config, device)
    exact = logits_of_generation(model, batch, disable_compile=True)
    assert is_near(logits_of_generation(model, batch, compile_config=compile_config()), exact)
    report, layers = fusejit.compile_report(), config.num_hidden_layers
    assert report.fused["decode_attention"] == layers
    assert sum(report.fused.values()) == 7 * layers + 3
    expected = {"embedding", "foreach_add", *["the CUDA graph"] * (device == "cpu")}
    assert {each.partition(":")[0] for each in report.left} == expected


@pytest.mark.gpu
def test_a_recorded_model_runs_with_compiling_off(tmp_path):
    model = model_of(small_config("llama"), "cuda", torch.bfloat16)
    with fusejit.record(tmp_path / "model.json"):
        recorded = logits_of_generation(model, 1, compile_config=compile_config())
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    fusejit.pack(tmp_path / "model.json", tmp_path / "model.fjb", archs=arch)
    with fusejit.configure(cache_dir=tmp_path, bundles=[tmp_path / "model.fjb"], compile="off"):
        before = fusejit.counters().compiles
        for batch in 12, 1:
            torch.compiler.reset()
            found = logits_of_generation(model, batch, compile_config=compile_config())
        assert fusejit.counters().compiles == before
    assert all(map(torch.equal, found, recorded))
