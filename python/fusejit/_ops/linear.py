"""Matrix products."""

from __future__ import annotations

from fusejit._ops import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torch import Tensor

    from fusejit._runtime.communicator import Communicator


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "none",
    residual: Tensor | None = None,
    allow_tf32: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual, rounded once.

    All have one dtype, and `out` may be the residual. `allow_tf32` lets a product of over 16 rows
    round fp32 inputs to 10 bits, for the tensor cores.
    """
    y: Tensor = run("linear", x, weight, bias, residual, activation, allow_tf32, out)
    return y


def linear_allreduce(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    communicator: Communicator,
    allow_tf32: bool = False,
) -> Tensor:
    """The sum over the ranks of x @ weight.T + bias, with the same bits on each.

    Every rank's bias is added, so give it on one. The backward pass takes the result's gradient to
    be the same on all ranks, as it is in a row-parallel layer, and so it sends nothing.
    """
    y: Tensor = run("linear_allreduce", x, weight, bias, communicator._number, allow_tf32)
    return y
