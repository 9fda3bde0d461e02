"""Manifests derived from configs, against the modules that transformers builds from them."""

import json
from types import SimpleNamespace

import pytest
import torch

import fusejit

transformers = pytest.importorskip("transformers")

from small_models import FAMILIES, small_config  # noqa: E402


def derived(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return json.loads(fusejit.Manifest.from_model(folder, **options).to_json())["ops"]


def check_against_modules(ops, config):
    if config.model_type == "lfm2":
        config.layer_types[0] = "conv"  # By default it has none.
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    built = set()
    for name in fusejit.patch(model).replaced:
        module = model.get_submodule(name)
        if "Weightless" in type(module).__name__:
            continue  # Its buffer does not have the width of its input.
        if "Norm" in type(module).__name__:
            eps = getattr(module, "eps", None) or module.variance_epsilon
            built.add(("rms_norm", len(module.weight), f"{eps:.3g}"))
        if "Gated" in type(module).__name__:
            built.add(("act_and_mul", len(module.weight)))
        if "MLP" in type(module).__name__:
            built.add(("act_and_mul", next(module.children()).out_features))
        if hasattr(module, "conv_kernel_size"):
            built.add(("causal_conv1d", module.conv_kernel_size))
        if hasattr(module, "ssm_state_size"):
            built.add(("selective_scan", module.ssm_state_size))
    assert built == {
        (op["op"], op["hidden"], f"{op['eps']:.3g}")
        if op["op"] == "rms_norm"
        else (op["op"], op.get("width") or op["state_size"])
        for op in ops
        if not op["op"].endswith("_update") and op.get("weight", True)
    }


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_absent_fields_have_transformers_defaults(family, tmp_path):
    ops = derived(tmp_path, {"model_type": family}, dtype=torch.bfloat16)
    check_against_modules(ops, transformers.AutoConfig.for_model(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_config(family, tmp_path):
    small_config(family, dtype="float16").save_pretrained(tmp_path)
    ops = json.loads(fusejit.Manifest.from_file(tmp_path / "config.json").to_json())["ops"]
    check_against_modules(ops, small_config(family))
    assert {op["dtype"] for op in ops} == ({"fp16", "fp32"} if "mamba" in family else {"fp16"})


@pytest.mark.parametrize(
    "fields",
    [
        {"block_ff_dim": 6656, "block_ffn_dim_multiplier": 1.3},
        {"intermediate_size": 1000, "block_auto_adjust_ff_dim": False, "head_dim": 48},
    ],
)
def test_lfm2s_widths(fields, tmp_path):
    ops = derived(tmp_path, {"model_type": "lfm2", "dtype": "bfloat16"} | fields)
    check_against_modules(ops, transformers.AutoConfig.for_model("lfm2", **fields))


def test_a_config_and_a_patch_agree_on_every_activation(tmp_path):
    from fusejit._models._layers import _ACTIVATIONS

    classes = transformers.activations.ACT2CLS
    for name, kind in classes.items():
        ops = derived(tmp_path, {"model_type": "llama", "hidden_act": name}, dtype=torch.bfloat16)
        patched = _ACTIVATIONS.get((kind[0] if isinstance(kind, tuple) else kind).__name__)
        gates = [op["activation"] for op in ops if op["op"] == "act_and_mul"]
        assert gates == ([patched] if patched else []), name
    assert len(classes) > 15


@pytest.mark.parametrize("saved", [torch.float32, torch.float16, torch.bfloat16])
def test_every_quantizer_gets_the_type_that_transformers_runs_it_in(saved, tmp_path, monkeypatch):
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    names = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

    def runs_in(quantizer, dtype):
        try:
            return {names[quantizer.update_dtype(SimpleNamespace(), dtype)]}
        except ValueError:
            return set()

    for method, quantizer in AUTO_QUANTIZER_MAPPING.items():
        # Where transformers refuses the saved type, the user has to choose one that it takes.
        wanted = runs_in(quantizer, saved) or set().union(*(runs_in(quantizer, t) for t in names))
        config = {"model_type": "llama", "dtype": str(saved).removeprefix("torch.")}
        ops = derived(tmp_path, config | {"quantization_config": {"quant_method": method}})
        assert {op["dtype"] for op in ops} == wanted, method
    assert len(AUTO_QUANTIZER_MAPPING) > 20


def test_lfm2s_null_multiplier_means_what_it_does_to_its_mlp(tmp_path):
    from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

    fields = {"hidden_size": 64, "intermediate_size": 1000, "block_ffn_dim_multiplier": None}
    mlp = Lfm2MLP(SimpleNamespace(**fields, block_auto_adjust_ff_dim=True))
    ops = derived(tmp_path, {"model_type": "lfm2", "dtype": "bfloat16"} | fields)
    assert [op["width"] for op in ops if op["op"] == "act_and_mul"] == [mlp.w1.out_features]
