"""Matrix products whose callers name no communicator."""

from torch import Tensor

from fusejit._ops import linear as products
from fusejit._runtime.communicator import Communicator
from fusejit.compat._arguments import check_given

_communicator: Communicator | None = None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias."""
    return products.linear(input, weight, bias)


def set_communicator(communicator: Communicator | None) -> None:
    """Chooses the ranks that linear_allreduce sums over."""
    global _communicator
    _communicator = communicator


def linear_allreduce(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The sum over the ranks of input @ weight.T + bias.

    Unless a communicator has been set, the first call makes one of all the world's ranks.
    """
    communicator = _communicator
    if communicator is None:
        check_given("linear_allreduce", input=input, weight=weight)
        communicator = Communicator(device=input.device)
        set_communicator(communicator)
    return products.linear_allreduce(input, weight, bias, communicator=communicator)
