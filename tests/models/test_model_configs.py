"""deploy/families.json, against tracing the modules that transformers builds."""

import json
from types import SimpleNamespace

import pytest
import torch

import fusejit

transformers = pytest.importorskip("transformers")

from small_models import FAMILIES, small_config  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:some of the model")


def derived(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return json.loads(fusejit.Manifest.from_model(folder, **options).to_json())["ops"]


def manifest_of(ops):
    return fusejit.Manifest.from_json(json.dumps({"version": 2, "ops": ops}))


def check_against_tracing(folder, dtype, training=False, ranks=1):
    """Other ops have the same names in both. Graphs are compared by building the listed ones."""
    from fusejit._models import _listing

    is_mamba2 = json.loads((folder / "config.json").read_text())["model_type"] == "mamba2"
    if is_mamba2 and hasattr(transformers.models.mamba2.modeling_mamba2, "Mamba2RMSNormGated"):
        pytest.xfail("this transformers gives the norm groups, which the list lacks")
    traced = fusejit.Manifest()
    _listing.add(traced, str(folder), dtype, ranks, training, False)
    traced = json.loads(traced.to_json())["ops"]
    listed = fusejit.Manifest.from_model(
        folder, dtype=dtype, training=training, tensor_parallel=ranks
    )
    listed = json.loads(listed.to_json())["ops"]
    named = [each for each in traced if "op" in each]
    assert named == [each for each in listed if not each["op"].startswith(("patched", "cross"))]
    fusejit.warm(manifest_of([each for each in listed if each not in named]), archs="90")
    graphs = [each for each in traced if "graph" in each]
    assert len(graphs) >= 4
    assert fusejit.warm(manifest_of(graphs), archs="90").compiled == 0


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_absent_fields_have_transformers_defaults(family, tmp_path):
    few = {"num_hidden_layers": 8 if family == "jamba" else 2}
    few |= {"full_attn_idxs": [1]} if family == "lfm2" else {}
    fields = {"text_config": few, "vision_config": few} if family == "gemma3" else few
    derived(tmp_path, {"model_type": family} | fields, dtype="bf16")
    check_against_tracing(tmp_path, "bf16")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_config(family, tmp_path):
    small_config(family, dtype="float16").save_pretrained(tmp_path)
    ops = json.loads(fusejit.Manifest.from_file(tmp_path / "config.json").to_json())["ops"]
    assert {op["dtype"] for op in ops} == ({"fp16", "fp32"} if "mamba" in family else {"fp16"})
    check_against_tracing(tmp_path, "fp16", training=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"block_ff_dim": 6656, "block_ffn_dim_multiplier": 1.3},
        {"intermediate_size": 1000, "block_auto_adjust_ff_dim": False, "head_dim": 48},
    ],
)
def test_lfm2s_widths(fields, tmp_path):
    layers = {"num_hidden_layers": 2, "full_attn_idxs": [1]}
    derived(tmp_path, {"model_type": "lfm2"} | layers | fields, dtype="bf16")
    check_against_tracing(tmp_path, "bf16")


@pytest.mark.parametrize("activation", ["swish", "relu", "gelu", "gelu_pytorch_tanh"])
def test_each_listed_activation_on_two_ranks_in_fp32(activation, tmp_path):
    small_config("llama", hidden_act=activation).save_pretrained(tmp_path)
    check_against_tracing(tmp_path, "fp32", ranks=2)


def test_another_activation_is_traced(tmp_path):
    ops = derived(tmp_path, small_config("llama", hidden_act="mish").to_dict(), dtype="bf16")
    assert any("softplus" in line for each in ops for line in each["graph"])


@pytest.mark.parametrize("saved", [torch.float32, torch.float16, torch.bfloat16])
def test_every_quantizer_gets_the_type_that_transformers_runs_it_in(saved, tmp_path, monkeypatch):
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    names = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

    own = SimpleNamespace(quantization_config=SimpleNamespace(dequantize=True))

    def runs_in(quantizer, dtype):
        try:
            return {names[quantizer.update_dtype(own, dtype)]}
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
    assert [op["width"] for op in ops if op["op"] == "patched_gate"] == [mlp.w1.out_features]
