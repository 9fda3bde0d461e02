import inspect

import pytest
import torch
from torch.nn import functional

import fusejit
from fusejit import compat
from numerics import DTYPES, exact_rms_norm

SIGNATURES = {
    "causal_conv1d_fn": (
        "x weight bias seq_idx initial_states return_final_states final_states_out activation"
    ),
    "causal_conv1d_ref": (
        "x weight bias initial_states return_final_states final_states_out activation"
    ),
    "causal_conv1d_update_ref": "x conv_state weight bias activation cache_seqlens",
    "causal_conv1d_update": "x conv_state weight bias activation cache_seqlens conv_state_indices",
    "chunk_gated_delta_rule": (
        "q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel "
        "use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens cu_seqlens_cpu "
        "chunk_indices cp_context return_intermediate_states disable_recompute use_graph "
        "max_num_seqs kwargs"
    ),
    "fused_recurrent_gated_delta_rule": (
        "q k v g gk gv beta scale initial_state output_final_state use_qk_l2norm_in_kernel "
        "use_gate_in_kernel A_log dt_bias use_beta_sigmoid_in_kernel allow_neg_eigval "
        "state_v_first cu_seqlens kwargs"
    ),
    "fused_add_rms_norm": "input residual weight eps",
    "fused_rmsnorm": "input weight eps",
    "fused_swiglu": "x y",
    "install": "replace",
    "linear": "input weight bias",
    "linear_allreduce": "input weight bias",
    "rms_norm": "output input weight eps",
    "rms_norm_split_rope": "x sin_freqs cos_freqs weights out_fp8",
    "LayerNormGated": "hidden_size eps group_size norm_before_gate device dtype",
    "RMSNormGated": "hidden_size eps group_size norm_before_gate device dtype",
    "causal_conv1d_varlen_states": "x cu_seqlens state_len",
    "layernorm_fn": "x weight bias z eps group_size norm_before_gate is_rms_norm",
    "rmsnorm_fn": "x weight bias z eps group_size norm_before_gate",
    "mamba_chunk_scan_combined": "x dt A B C chunk_size D z dt_bias initial_states seq_idx "
    "cu_seqlens dt_softplus dt_limit return_final_states return_varlen_states state_dtype",
    "mamba_split_conv1d_scan_combined": "zxbcdt conv1d_weight conv1d_bias dt_bias A D chunk_size "
    "initial_states seq_idx dt_limit return_final_states activation rmsnorm_weight rmsnorm_eps "
    "outproj_weight outproj_bias headdim ngroups norm_before_gate state_dtype",
    "selective_scan_fn": "u delta A B C D z delta_bias delta_softplus return_last_state",
    "selective_scan_ref": "u delta A B C D z delta_bias delta_softplus return_last_state",
    "selective_state_update_ref": "state x dt A B C D z dt_bias dt_softplus",
    "selective_state_update": "state x dt A B C D z dt_bias dt_softplus state_batch_indices",
    "set_communicator": "communicator",
    "silu_and_mul": "input",
}


@pytest.mark.parametrize("name", compat.__all__)
def test_signatures(name):
    assert list(inspect.signature(getattr(compat, name)).parameters) == SIGNATURES[name].split()


@pytest.mark.parametrize("name", sorted({*SIGNATURES} - {"install", "set_communicator"}))
@pytest.mark.parametrize("trained", [False, True])
def test_none_for_a_tensor_is_a_clear_error(name, trained):
    function = getattr(compat, name)
    needed = {
        it.name: torch.ones(2, 2, 2, requires_grad=trained) if it.annotation is torch.Tensor else 0
        for it in inspect.signature(function).parameters.values()
        if it.default is it.empty and it.kind is not it.VAR_KEYWORD
    } | ({"weights": None} if name == "rms_norm_split_rope" else {})
    for absent in [each for each in needed if torch.is_tensor(needed[each])]:
        if absent == "weight" and name in ("rms_norm", "fused_add_rms_norm"):
            continue  # These go without one.
        with pytest.raises(fusejit.InvalidArgumentError, match="is None; it must be a tensor"):
            function(**needed | {absent: None})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_dtype", DTYPES)
def test_fused_rmsnorm_rounds_first_and_promotes(device, dtype, weight_dtype):
    x = torch.randn(4, 64, device=device).to(dtype) * 300
    weight = torch.randn(64, device=device, dtype=weight_dtype)
    expected = exact_rms_norm(x, None, 1e-5).to(dtype) * weight
    torch.testing.assert_close(compat.fused_rmsnorm(x, weight, 1e-5), expected)


def test_the_gated_activations(device):
    x = torch.randn(2, 3, 32, device=device)
    expected = functional.silu(x[..., :16]) * x[..., 16:]
    torch.testing.assert_close(compat.silu_and_mul(x), expected)
    torch.testing.assert_close(compat.fused_swiglu(*x.chunk(2, -1)), expected)
    torch.testing.assert_close(
        compat.fused_swiglu(x, x[0].half()), functional.silu(x) * x[0].half()
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_norms_that_write_in_place(device, requires_grad):
    x, residual, dy = (torch.randn(4, 32, device=device) for _ in range(3))
    weight = torch.randn(32, device=device, requires_grad=requires_grad)
    s = x + residual
    expected = exact_rms_norm(exact_rms_norm(s, weight, 0.5), weight, 0.25).float()
    assert compat.fused_add_rms_norm(x, residual, weight, 0.5) is None
    assert compat.rms_norm(x, x, weight, 0.25) is None
    torch.testing.assert_close((x, residual), (expected, s))
    if requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y, weight, dy) for y in (x, expected)))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_rms_norm_split_rope_takes_sin_first(device, out_dtype):
    x, weight = torch.randn(2, 3, 64, device=device).bfloat16(), torch.randn(64, device=device)
    cos, sin = torch.randn(2, 1, 4, 3, 8, device=device).bfloat16()
    y = compat.rms_norm_split_rope(x, sin, cos, weight, out_dtype != torch.bfloat16)
    assert y.dtype == out_dtype
    expected = fusejit.rms_norm_split_rope(x, cos, sin, weight, 1e-6, out_dtype=out_dtype)
    assert torch.equal(y.float(), expected.float())
