"""fusejit's ops under the names and signatures that widely used extensions give them."""

from fusejit.compat._install import install
from fusejit.compat._linear import linear, linear_allreduce, set_communicator
from fusejit.compat._mamba import (
    causal_conv1d_fn,
    causal_conv1d_update,
    selective_scan_fn,
    selective_state_update,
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
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "fused_add_rms_norm",
    "fused_rmsnorm",
    "fused_swiglu",
    "install",
    "linear",
    "linear_allreduce",
    "rms_norm",
    "rms_norm_split_rope",
    "selective_scan_fn",
    "selective_state_update",
    "set_communicator",
    "silu_and_mul",
]
