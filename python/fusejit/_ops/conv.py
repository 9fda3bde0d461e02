"""The causal convolution."""

from __future__ import annotations

from fusejit._ops import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    from torch import Tensor

    ConvActivation = Literal["none", "silu"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ConvActivation = "none",
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Any:
    """Filters each channel of x, [batch, channels, length], with its row of `weight`.

    The result has x's layout. The states are [batch, channels, width - 1]: the samples
    before x, and the last ones. With `return_final_states` it returns (out, final_states).
    With `seq_idx`, int32 [batch, length], a sample reaches only outputs that have its id.
    """
    outputs = run(
        "causal_conv1d", x, weight, bias, seq_idx, initial_states, activation, return_final_states
    )
    return outputs if return_final_states else outputs[0]


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ConvActivation = "none",
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """causal_conv1d of new samples, whose history is in `conv_state`, which it updates in place.

    x is [batch, channels] or [batch, channels, length], and the state [slots, channels, width - 1
    or more]. `cache_seqlens` makes the state a ring, and `conv_state_indices` picks each row's
    slot; both are int32 [batch]. It has no gradient.
    """
    y: Tensor = run(
        "causal_conv1d_update",
        x, conv_state, weight, bias, cache_seqlens, conv_state_indices, activation,
    )  # fmt: skip
    return y
