"""patch() beside the `kernels` package, and fusejit as a provider for it."""

import dataclasses

import pytest
import torch
from torch import nn

import fusejit

pytest.importorskip("transformers")
kernels = pytest.importorskip("kernels")

from small_models import Watch, model_of, small_config, tokens  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:\\s*No kernel mapping")
hub_calls = []


@dataclasses.dataclass(frozen=True)
class Hub:
    """Stands for a repository there."""

    name: str

    def load(self):
        def forward(module, x):
            hub_calls.append(self.name)
            return getattr(type(module), "_fusejit_original", type(module)).forward(module, x)

        return type("Layer", (nn.Module,), {"forward": forward})


def kernelize(model, mapping):
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")


@pytest.mark.parametrize("order", ["patch first", "kernelize first", "around"])
def test_each_layer_has_one_of_the_two_in_any_order(device, order):
    model = model_of(small_config("llama"), device)
    model.extra = type(model.model.layers[0].mlp.act_fn)()  # Alone, it gains nothing from fusing.
    prompt, hub = tokens(model, 2, 5), {name: {"cpu": Hub(name)} for name in ("RMSNorm", "SiLU")}
    wanted = model(prompt).logits
    if order != "patch first":
        kernelize(model, hub)
    assert not fusejit.patch(model).left
    if order != "kernelize first":
        kernelize(model, hub)
    hub_calls.clear()
    with Watch() as watch:
        torch.testing.assert_close(model(prompt).logits, wanted, rtol=1e-4, atol=2e-5)
    model.extra(wanted)
    assert (watch.count, hub_calls) == (11, ["SiLU"])
    fusejit.unpatch(model)
    kernelize(model, hub)
    model(prompt)
    assert hub_calls.count("RMSNorm") == 5


@pytest.mark.parametrize(("family", "count"), [("llama", 9), ("lfm2", 9)])
def test_fusejit_provides_layers(device, family, count):
    model = model_of(small_config(family), device)
    prompt = tokens(model, 2, 5)
    wanted = model(prompt, use_cache=False).logits
    try:
        kernelize(
            model, {name: {"cpu": it["cuda"]} for name, it in fusejit.kernel_mapping().items()}
        )
        with Watch() as watch:
            logits = model(prompt, use_cache=False).logits
    finally:
        kernelize(model, {})  # It changes functions that all models share.
    torch.testing.assert_close(logits, wanted, rtol=1e-4, atol=2e-5)
    assert (watch.count, "causal_conv1d" in watch.seen) == (count, family == "lfm2")
