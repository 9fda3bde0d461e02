"""The six families with Mamba-2's mixer."""

import pytest
import torch

import fusejit
from processes import run_python

pytest.importorskip("transformers")

from any_family import small_config
from small_models import Watch, assert_near, logits_and_gradients, pair, tokens

FAMILIES = ["bamba", "falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h", "zamba2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_training_and_a_prompt_in_two_parts_use_the_chunked_scan(device, family):
    plain, patched = pair(small_config(family), device)
    prompt = tokens(plain, 2, 70)
    with Watch() as watch:
        found = logits_and_gradients(patched, prompt)
    assert {"ssd", "ssd_backward"} <= watch.seen
    for ours, theirs in zip(found, logits_and_gradients(plain, prompt), strict=True):
        assert_near(ours, theirs)

    @torch.no_grad()
    def second_part(model):
        first = model.eval()(prompt[:, :9], use_cache=True)
        cache = {name: first[name] for name in first.keys() & {"past_key_values", "cache_params"}}
        return model(prompt[:, 9:], **cache).logits

    assert_near(second_part(patched), second_part(plain))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixer_keeps_packed_sequences_apart(device, family):
    plain, patched = (
        next(each for each in model.modules() if hasattr(each, "dt_bias")).train()
        for model in pair(small_config(family), device)
    )
    x = torch.randn(1, 80, plain.in_proj.in_features, device=device, requires_grad=True)
    seq_idx = torch.arange(3).repeat_interleave(torch.tensor([2, 67, 11]))[None].to(device)
    ours, theirs = patched(x, seq_idx=seq_idx), torch.cat([*map(plain, x.split([2, 67, 11], 1))], 1)
    assert_near(ours, theirs)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs)))


def test_an_installed_mamba_ssm_is_replaced_and_its_grouped_norm_kept():
    script = """
import torch, fusejit
from functools import wraps
fusejit.compat.install()
from mamba_ssm.ops.triton import ssd_combined as package
calls = []
for name in "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined":
    def spy(*args, function=getattr(package, name), **options):
        calls.append(function)
        return function(*args, **options)
    setattr(package, name, wraps(getattr(package, name))(spy))
from transformers.integrations import hub_kernels
vars(hub_kernels).get("_PACKAGE_SUPPORTED_DEVICES", {}).clear()  # So that the CPU uses it too.
from small_models import *
plain, patched = pair(small_config("mamba2"), "cpu")
for is_training in True, False:
    theirs = logits_and_gradients(plain, tokens(plain, 2, 9), is_training)
    print(len(calls))
    ours = logits_and_gradients(patched, tokens(plain, 2, 9), is_training)
    torch.testing.assert_close(ours, theirs)
print(len(calls))
"""
    assert run_python("-c", script).split() == ["2", "4", "4"]


@pytest.mark.parametrize("logits", [True, False])
def test_mamba2s_head_hands_seq_idx_on(device, logits):
    plain, patched = pair(small_config("mamba2"), device)
    fusejit.patch(patched, logits=logits)
    prompt = tokens(plain, 1, 20)
    seq_idx = (torch.arange(20, device=device) >= 7).int()[None]
    apart = torch.cat([plain(each).logits for each in prompt.split([7, 13], 1)], 1)
    assert_near(patched(prompt, seq_idx=seq_idx).logits, apart)
    loss = torch.nn.functional.cross_entropy(apart[0, :-1], prompt[0, 1:])
    assert_near(patched(prompt, seq_idx=seq_idx, labels=prompt).loss, loss)


def test_a_listing_has_packed_batches_and_the_installed_route(tmp_path):
    small_config("bamba").save_pretrained(tmp_path)
    script = f"""
import fusejit, torch
fusejit.compat.install()
listed = fusejit.Manifest.from_model({str(tmp_path)!r}, dtype=torch.bfloat16, training=True)
from fusejit.compat._gated_norm import _gated_norm
x = torch.empty(2, 3, 128, device="meta", dtype=torch.bfloat16, requires_grad=True)
plan = _gated_norm.plan(x, x[0, 0], None, x, 1e-5, 1, False, True)
before = listed.to_json()
print('"seq_idx": true' in before, listed.add(plan.manifest()).to_json() == before)
"""
    assert run_python("-c", script).split() == ["True", "True"]
