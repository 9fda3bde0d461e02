"""The five families with a gated delta rule."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from any_family import small_config  # noqa: E402
from small_models import Watch, assert_near, logits_and_gradients, pair, tokens  # noqa: E402

FAMILIES = ["olmo_hybrid", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_exp_text"]


@pytest.mark.parametrize("family", FAMILIES)
def test_training_prompts_and_decoding_use_our_rule(device, family):
    plain, patched = pair(small_config(family), device)
    prompt = tokens(plain, 2, 70)

    @torch.no_grad()
    def in_parts(model):
        first = model.eval()(prompt[:, :9], use_cache=True)
        later = prompt[:, 9:].split([59, 1, 1], 1)
        return torch.cat(
            [model(it, past_key_values=first.past_key_values).logits for it in later], 1
        )

    with Watch() as watch:
        found = [*logits_and_gradients(patched, prompt), in_parts(patched)]
    assert {
        "causal_conv1d",
        "gated_delta",
        "gated_delta_backward",
        "gated_delta_update",
    } <= watch.seen
    for ours, theirs in zip(
        found, [*logits_and_gradients(plain, prompt), in_parts(plain)], strict=True
    ):
        assert_near(ours, theirs)


@pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_recurrent_states_to_keep"),
    reason="this transformers cannot take back a recurrent layer's steps",
)
@pytest.mark.parametrize("family", ["qwen3_next", "bamba"])
@torch.no_grad()
def test_a_cache_can_go_back_some_steps(device, family):
    def after_going_back(model):
        prompt, cache = tokens(model, 1, 12), transformers.DynamicCache(config=model.config)
        cache.activate_past_recording(recurrent_states_to_keep=4)
        model.eval()(prompt[:, :11], cache=cache)
        cache.crop(-3)
        return model(prompt[:, 11:], cache=cache).logits

    assert_near(*map(after_going_back, pair(small_config(family), device)[::-1]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixer_keeps_packed_sequences_apart(device, family):
    plain, patched = (
        next(each for each in model.modules() if hasattr(each, "dt_bias")).train()
        for model in pair(small_config(family), device)
    )
    x = torch.randn(1, 80, plain.hidden_size, device=device, requires_grad=True)
    offsets = torch.tensor([0, 2, 69, 80], device=device)
    seq_idx = torch.arange(3, device=device).repeat_interleave(offsets.diff())[None]
    ours = patched(x, seq_idx=seq_idx, cu_seq_lens_q=offsets)
    theirs = torch.cat([*map(plain, x.split([2, 67, 11], 1))], 1)
    assert_near(ours, theirs)
    for half in {"seq_idx": seq_idx}, {"cu_seq_lens_q": offsets}:
        with pytest.warns(match="only with both seq_idx and cu_seq_lens_q"):
            patched(x, **half)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs)))
