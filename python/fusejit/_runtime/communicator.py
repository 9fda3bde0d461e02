"""The ranks that linear_allreduce sums over."""

from __future__ import annotations

import itertools
import sys
import weakref

from fusejit import _native
from fusejit._errors import InvalidArgumentError
from fusejit._runtime.params import to_param
from fusejit._runtime.streams import device_index

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from torch.distributed import ProcessGroup

    AllGather = Callable[[bytes], Sequence[bytes]]

_numbers = itertools.count(1)

CPU_GROUPS: dict[int, weakref.ref[ProcessGroup] | None] = {}
"""Those of the communicators on the CPU, by number. None stands for a rank on its own.

A group that outlived destroy_process_group would keep its threads, which can abort Python's exit.
"""


class Communicator:
    """One rank's end of a group of 1 to 8. All ranks make theirs at the same time.

    The ranks are those of `group`, by default torch.distributed's whole world, with any backend.
    Without torch.distributed, give `rank`, `size` and `all_gather`, a function that takes this
    rank's bytes and returns every rank's, in order.

    `dtypes` are those that calls may have; their kernels are loaded now. `timeout` is how many
    seconds a call waits for the other ranks. A route that any rank turns off is off for all.
    """

    rank: int
    size: int
    has_peer_memory: bool = False
    has_nccl: bool = False
    _number: int = 0

    def __init__(
        self,
        group: ProcessGroup | None = None,
        *,
        device: object = None,
        dtypes: Sequence[Any] = ("bf16", "fp16", "fp32"),
        timeout: float = 30.0,
        peer_memory: bool = True,
        nccl: bool = True,
        rank: int | None = None,
        size: int | None = None,
        all_gather: AllGather | None = None,
    ) -> None:
        if rank is None and size is None and all_gather is None:
            group, rank, size, all_gather = _ranks_of(group)
        elif rank is None or size is None or all_gather is None or group is not None:
            raise InvalidArgumentError("give either a group, or all of rank, size and all_gather")
        self.rank, self.size, number = rank, size, next(_numbers)
        if str(device) == "cpu":
            if group is None and size != 1:
                raise InvalidArgumentError("a Communicator on the CPU needs a group")
            CPU_GROUPS[number] = None if group is None else weakref.ref(group)
        else:
            if isinstance(timeout, str) or not 0 < timeout <= 1e7:
                raise InvalidArgumentError(
                    f"timeout is {timeout!r}; it must be a number of seconds, from 0 to 1e7"
                )
            names = [str(to_param("dtypes", dtype)[1]) for dtype in dtypes]
            self.has_peer_memory, self.has_nccl = _native.open_communicator(
                number, rank, size, all_gather,
                device_index(device), names, max(round(timeout * 1000), 1), peer_memory, nccl,
            )  # fmt: skip
        self._number = number

    def check(self) -> None:
        """Raises CommunicationError if a call that has already run on the GPU failed.

        From then on, so does every call: make a new Communicator on each rank.
        """
        if self._number not in CPU_GROUPS:
            _native.check_communicator(self._number)

    def __reduce__(self) -> str:
        raise TypeError("a Communicator cannot be pickled; each process makes its own")

    def __copy__(self) -> Communicator:
        return self

    def __deepcopy__(self, memo: object) -> Communicator:
        return self

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            CPU_GROUPS.pop(self._number, None)
            _native.close_communicator(self._number)


def _ranks_of(given: ProcessGroup | None) -> tuple[ProcessGroup | None, int, int, AllGather]:
    from torch import distributed

    if not (distributed.is_available() and distributed.is_initialized()):
        raise InvalidArgumentError(
            "a Communicator needs torch.distributed.init_process_group(), "
            "or else rank, size and all_gather"
        )
    group = distributed.group.WORLD if given is None else given
    rank, size = distributed.get_rank(group), distributed.get_world_size(group)
    if rank < 0:
        raise InvalidArgumentError("this process is not in the group")

    def all_gather(mine: bytes) -> list[bytes]:
        parts = [b""] * size
        distributed.all_gather_object(parts, mine, group)
        return parts

    return group, rank, size, all_gather
