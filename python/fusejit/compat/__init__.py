"""fusejit's ops under the names and signatures that widely used extensions give them."""

from fusejit.compat._delta import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fusejit.compat._gated_norm import LayerNormGated, RMSNormGated, layernorm_fn, rmsnorm_fn
from fusejit.compat._install import install
from fusejit.compat._linear import linear, linear_allreduce, set_communicator
from fusejit.compat._mamba import (
    causal_conv1d_fn,
    causal_conv1d_update,
    selective_scan_fn,
    selective_state_update,
)
from fusejit.compat._mamba2 import (
    causal_conv1d_varlen_states,
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
)
from fusejit.compat._references import (
    causal_conv1d_ref,
    causal_conv1d_update_ref,
    selective_scan_ref,
    selective_state_update_ref,
)
from fusejit.compat._transformer import (
    fused_add_rms_norm,
    fused_rmsnorm,
    fused_swiglu,
    rms_norm,
    rms_norm_split_rope,
    silu_and_mul,
)

__all__ = [
    "LayerNormGated",
    "RMSNormGated",
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
    "causal_conv1d_varlen_states",
    "chunk_gated_delta_rule",
    "fused_add_rms_norm",
    "fused_recurrent_gated_delta_rule",
    "fused_rmsnorm",
    "fused_swiglu",
    "install",
    "layernorm_fn",
    "linear",
    "linear_allreduce",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rms_norm",
    "rms_norm_split_rope",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_scan_ref",
    "selective_state_update",
    "selective_state_update_ref",
    "set_communicator",
    "silu_and_mul",
]

for _name in __all__:  # So that pickles use the public name.
    globals()[_name].__module__ = __name__
