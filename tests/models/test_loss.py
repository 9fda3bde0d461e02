"""The loss of a causal language model, with its logits and without."""

import pytest
import torch

import fusejit

pytest.importorskip("transformers")

from small_models import Watch, model_of, small_config, tokens

pytestmark = pytest.mark.filterwarnings("error:.*runs without fusejit")


def models(family, place, logits, dtype=torch.float32, **changes):
    plain, patched = (model_of(small_config(family, **changes), place, dtype) for _ in range(2))
    report = fusejit.patch(patched, logits=logits)
    assert report.replaced[""] == "cross_entropy" + ", linear" * (not logits)
    return plain, patched


def step(model, prompt, factor=1.0, **options):
    result = model(prompt, use_cache=False, **options)
    trained = [each for each in model.parameters() if each.requires_grad]
    return result.logits, [result.loss, *torch.autograd.grad(result.loss * factor, trained)]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("fusejit._models._logits.CHUNK_BYTES", 1)


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_every_option_gives_the_originals_loss_and_gradients(device, family, logits):
    plain, patched = models(family, device, logits)
    prompt = tokens(plain, 3, 50)
    labels = prompt.masked_fill(prompt % 5 == 0, -100)
    for options in [
        {},
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(9), "shift_labels": prompt.flip(1)},
        {"ignore_index": 3, "labels": prompt},
    ]:
        theirs, ours = (
            step(it, prompt, 0.3, **{"labels": labels} | options) for it in (plain, patched)
        )
        assert (ours[0] is not None) == logits
        torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=2e-5)
    with torch.no_grad():
        torch.testing.assert_close(*(it(prompt, labels=labels).loss for it in (plain, patched)))
        torch.testing.assert_close(
            *(it(prompt).logits for it in (plain, patched)), rtol=1e-4, atol=2e-5
        )


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1 / 3), (torch.float16, 4096.0)])
def test_under_autocast_its_gradients_are_no_further_from_fp32(device, dtype, factor):
    plain, patched = models("llama", device, logits=False)
    prompt = tokens(plain, 6, 50)
    exact = step(plain, prompt, factor, labels=prompt)[1][-1]
    with torch.autocast(device, dtype):
        theirs, ours = (
            step(each, prompt, factor, labels=prompt)[1][-1] for each in (plain, patched)
        )
    assert (ours - exact).norm() < 1.05 * (theirs - exact).norm()


@pytest.mark.parametrize("logits", [True, False])
def test_no_tensor_is_larger_than_it_must_be(logits):
    model = models("llama", "meta", logits, torch.bfloat16, vocab_size=16384)[1]
    prompt = torch.zeros(8, 128, dtype=torch.long, device="meta")
    with Watch() as watch:
        model(prompt, labels=prompt, use_cache=True).loss.backward()
    assert watch.most_bytes == 2 * 16384 * (1024 if logits else 128)


@pytest.mark.parametrize("logits", [True, False])
def test_a_batch_with_no_labels_has_no_gradient(device, logits):
    plain, patched = models("llama", device, logits)
    prompt = tokens(plain, 2, 9)
    for options in {}, {"num_items_in_batch": torch.tensor(0)}:
        loss, *gradients = step(patched, prompt, labels=torch.full_like(prompt, -100), **options)[1]
        assert loss.isnan()
        assert not any(each.any() for each in gradients)


def test_a_head_with_hooks_is_called_as_it_is():
    plain, patched = models("llama", "cpu", logits=False)
    prompt = tokens(plain, 2, 9)
    for each in plain, patched:
        each.lm_head.register_forward_hook(lambda _, x, y: y * 2)
    with pytest.warns(
        UserWarning, match="the output projection runs without fusejit: it has hooks"
    ):
        torch.testing.assert_close(
            *(step(each, prompt, labels=prompt)[1] for each in (plain, patched))
        )


def test_a_loss_of_the_users_own_stays_and_unpatch_restores_the_logits():
    plain, patched = models("llama", "cpu", logits=False)
    prompt = tokens(plain, 2, 9)
    loss = patched(prompt, labels=prompt).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()
    fusejit.unpatch(patched)
    assert torch.equal(patched(prompt, labels=prompt).logits, plain(prompt).logits)
    plain.loss_function = lambda **_: torch.ones(())
    assert "no loss" in fusejit.patch(plain, logits=False).left[""]
    assert plain(prompt, labels=prompt).loss == 1
