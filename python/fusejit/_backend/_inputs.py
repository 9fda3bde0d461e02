"""What a graph does to its inputs, and the check that a call's share no memory that it missed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph

from fusejit._backend._nodes import example, is_plain, storages, written_by
from fusejit._backend._report import report

MAX_KNOWN = 256


def written_inputs(graph: Graph) -> list[int]:
    written = {each for node in graph.nodes for each in written_by(node)}
    return [
        at for at, it in enumerate(graph.find_nodes(op="placeholder")) if storages(it) & written
    ]


class AliasGuard:
    """Dynamo's guards let a later call's inputs share memory where the example's did not. Reads
    may have been moved across writes, so such a call runs the original graph."""

    def __init__(
        self, graph: Graph, ours: Callable[..., Any], original: Callable[..., Any]
    ) -> None:
        self.ours, self.original, self.written = ours, original, written_inputs(graph)
        values = [example(each) for each in graph.find_nodes(op="placeholder")]
        self.storages = {
            at: storages(each).pop()
            for at, each in enumerate(values)
            if isinstance(each, Tensor) and is_plain(each)
        }
        self.sizes = [at for at, each in enumerate(values) if not isinstance(each, Tensor)]
        self.known: set[tuple[Any, ...]] = set()
        """The addresses and sizes of calls that have passed."""

    def __call__(self, *args: Any) -> Any:
        key = *[args[at].data_ptr() for at in self.storages], *[args[at] for at in self.sizes]
        if key not in self.known:
            if self.shares_more(args):
                report.left["a call: it writes to an input whose memory another shares"] += 1
                return self.original(*args)
            self.known = {*self.known, key} if len(self.known) < MAX_KNOWN else {key}
        return self.ours(*args)

    def shares_more(self, args: Sequence[Any]) -> bool:
        real = {at: args[at].untyped_storage().data_ptr() for at in self.storages}
        owners = {real[at]: self.storages[at] for at in self.written if real.get(at)}
        return any(owners.get(real[at], its) != its for at, its in self.storages.items())
