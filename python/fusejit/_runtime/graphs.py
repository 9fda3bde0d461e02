"""Graphs as things to launch, to differentiate and to look at."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ClassVar

from fusejit import _native
from fusejit._runtime.deploy import Manifest
from fusejit._runtime.kernel import KernelInfo

if TYPE_CHECKING:
    from torch import Tensor

Flags = tuple[bool, ...]
Blanks = list[tuple[tuple[Any, ...], Any]]
"""The shape and the type of each output."""


class Program:
    """A graph, with what has been worked out about it. There is one for each text."""

    _all: ClassVar[dict[str, Program]] = {}

    def __init__(self, graph: _native.Graph, text: str) -> None:
        self.name = graph.register()
        self.graph, self.text, self.tables = graph, text, graph.tables
        self.input_count = len(graph.places[0])
        self._untrained: dict[Flags, list[int]] = {}
        self._gradients: dict[tuple[Flags, Flags], Backward | None] = {}

    @classmethod
    def of(cls, graph: _native.Graph | str) -> Program:
        text = graph if isinstance(graph, str) else graph.text
        if text not in cls._all:
            cls._all[text] = cls(_native.Graph(graph) if isinstance(graph, str) else graph, text)
        return cls._all[text]

    @cached_property
    def outputs(self) -> list[tuple[Any, int, bool]]:
        """With torch's dtypes."""
        return self.graph.outputs

    @cached_property
    def saving(self) -> Program:
        """After this one's outputs, it gives its statistics and then its tables' indices."""
        return Program.of(self.graph.saving_statistics())

    @property
    def is_elementwise(self) -> bool:
        """Every reduction and column map has groups."""
        return " groups=" not in self.text and "= columns" not in self.text

    @property
    def has_products(self) -> bool:
        return "= product " in self.text

    def backward(self, wanted: Flags, given: Flags | None = None) -> Backward | None:
        """None if every gradient is zero. By default all outputs have one."""
        key = wanted, given or (True,) * len(self.outputs)
        if key not in self._gradients:
            graph, of = self.graph.gradient(*key)
            self._gradients[key] = Backward(Program.of(graph), *graph.places, of) if graph else None
        return self._gradients[key]

    def untrained_outputs(self, wanted: Flags) -> list[int]:
        """Those that no wanted input has a gradient from."""
        if wanted not in self._untrained:
            places = range(len(self.outputs))
            self._untrained[wanted] = [
                at
                for at in places
                if self.graph.gradient(wanted, [i == at for i in places])[0] is None
            ]
        return self._untrained[wanted]

    def for_training(self, wanted: Sequence[bool]) -> list[Program]:
        backward = self.backward(tuple(wanted))
        return [self] if backward is None else [self.saving, backward.program]

    def blanks(self, rows: Sequence[Any], summed: Sequence[Any] = ()) -> Blanks:
        """`summed` has as many sizes as `rows` for each output that is a sum over rows."""
        blanks, rest = [], summed
        for dtype, width, is_sum in self.outputs:
            own, rest = (rest[: len(rows)], rest[len(rows) :]) if is_sum else (rows, rest)
            blanks.append(((*own, width), dtype))
        return blanks

    def launch(
        self, inputs: Sequence[Tensor], numbers: Sequence[float], blanks: Blanks
    ) -> list[Tensor]:
        """A graph with no inputs is given one all the same, for its device."""
        outputs = allocate(inputs[0], blanks)
        own = [it.resolve_neg() if it.is_neg() else it for it in inputs[: self.input_count]]
        self.graph.run(own + outputs, numbers)
        return outputs


def allocate(like: Tensor, blanks: Blanks) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in blanks]


class Backward:
    def __init__(
        self, program: Program, inputs: list[int], numbers: list[int], of: list[int]
    ) -> None:
        self.program, self.numbers = program, numbers
        self.inputs = inputs
        """Places among the forward inputs, the outputs' gradients and the statistics."""
        self.of = of
        """For each output, the forward input whose gradient it is."""


class Plan:
    """The graphs of one call of a fused function, and of its backward pass if it has one."""

    def __init__(self, programs: Sequence[Program], notes: Sequence[Sequence[str]] = ()) -> None:
        self._programs, self._notes = programs, notes

    @property
    def graphs(self) -> list[str]:
        """Each graph as text, which `Manifest.add_graph` and the C API take."""
        return [each.text for each in self._programs]

    def _parts(self) -> list[Plan]:
        return [Plan([each]) for each in self._programs]

    def sources(self, arch: str) -> list[str]:
        """The CUDA of each kernel, for an architecture such as "sm_90"."""
        return [source for each in self._programs for source in each.graph.sources(arch)]

    def compile(self, arch: str) -> list[KernelInfo]:
        """Builds and caches those kernels, for aligned tensors. It needs no GPU."""
        return [KernelInfo(**info) for each in self._programs for info in each.graph.compile(arch)]

    def manifest(self) -> Manifest:
        """To warm or pack every kernel that the graphs can need."""
        manifest = Manifest()
        for graph in self.graphs:
            manifest.add_graph(graph)
        return manifest

    def __str__(self) -> str:
        """Each graph, under its name and what its inputs, numbers and outputs are."""
        pairs = zip_longest(self._notes, self.graphs, fillvalue="")
        return "\n".join("".join(f"# {it}\n" for it in notes) + graph for notes, graph in pairs)
