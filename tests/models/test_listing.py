"""Manifests of the models that the list of families does not have."""

import json

import pytest
import torch

import fusejit
from processes import run_python

transformers = pytest.importorskip("transformers")

from any_family import small_config  # noqa: E402
from small_models import generate, logits_and_gradients, model_of, tokens  # noqa: E402


def graphs_in(manifest):
    return {"\n".join(it["graph"]) for it in json.loads(manifest.to_json())["ops"] if "graph" in it}


@pytest.mark.parametrize("family", ["gpt2", "qwen2_moe", "qwen3_next"])
def test_it_lists_all_that_a_model_calls(device, family, tmp_path):
    model = model_of(small_config(family), device, torch.bfloat16)
    model.config.save_pretrained(tmp_path)
    manifest = fusejit.Manifest.from_model(tmp_path, dtype="bf16", training=True)
    fusejit.patch(model)
    with fusejit.record(tmp_path / "used.json"):
        for batch, length in (1, 1), (3, 18):
            generate(model, tokens(model, batch, length), 2)
        logits_and_gradients(model, tokens(model, 3, 7))
    used = fusejit.Manifest.from_file(tmp_path / "used.json")
    assert len(used) > 4
    assert len(manifest) == len(used.add(manifest))


def test_ranks_divide_the_gates(tmp_path):
    small_config("granite").save_pretrained(tmp_path)
    whole, half = (
        "".join(graphs_in(fusejit.Manifest.from_model(tmp_path, dtype="bf16", tensor_parallel=n)))
        for n in (1, 2)
    )
    assert ("width=136" in whole, "width=136" in half, "width=68" in half) == (True, False, True)
    with pytest.raises(fusejit.InvalidArgumentError, match="among 3 ranks"):
        fusejit.Manifest.from_model(tmp_path, dtype="bf16", tensor_parallel=3)


def test_a_model_of_images_is_listed_layer_by_layer(tmp_path):
    transformers.ViTConfig(hidden_size=48, hidden_act="gelu_new").save_pretrained(tmp_path)
    graphs = "".join(graphs_in(fusejit.Manifest.from_file(tmp_path)))
    assert "width=48" in graphs
    assert "width=3072" in graphs


def test_a_multimodal_model_is_listed_whole_if_transformers_can_build_it(tmp_path, capfd):
    vision = transformers.CLIPVisionConfig(
        hidden_size=48, intermediate_size=88, num_hidden_layers=1
    )
    config = transformers.LlavaConfig(text_config=small_config("llama"), vision_config=vision)
    config.save_pretrained(tmp_path)
    graphs = "".join(graphs_in(fusejit.Manifest.from_model(tmp_path, dtype="bf16")))
    assert all(f"width={width}" in graphs for width in (48, 88, 136))
    assert "only the text" not in capfd.readouterr().err

    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"model_type": "mine"}))
    assert "patched_gate" in fusejit.Manifest.from_model(tmp_path, dtype="bf16").to_json()
    assert "only the text model's kernels" in capfd.readouterr().err


OWN_CODE = """
import pathlib, transformers

pathlib.Path({mark!r}).touch()


class Config(transformers.LlamaConfig):
    model_type = "mine"


class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_the_command_runs_a_checkpoints_code_only_if_asked(tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE.format(mark=str(mark := tmp_path / "ran")))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = small_config("llama").to_dict() | {"model_type": "mine", "auto_map": classes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fusejit.InvalidArgumentError, match="trust_remote_code"):
        fusejit.Manifest.from_model(tmp_path, dtype="bf16")
    assert not mark.exists()
    words = "pack", tmp_path, "--dtype", "bf16", "--arch", "90", "-o", tmp_path / "m.fjb"
    variables = {"HF_MODULES_CACHE": tmp_path / "modules", "CUDA_VISIBLE_DEVICES": ""}
    run_python("-m", "fusejit", *words, "--trust-remote-code", **variables)
    assert mark.exists()
    assert len(graphs_in(fusejit.Manifest.from_file(tmp_path / "m.fjb"))) == 5
