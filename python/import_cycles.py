"""A contract for import-linter, whose own miss the cycles that pass through an __init__.py."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output


class NoCycles(Contract):
    def check(self, graph, verbose, **_):
        importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["cycle"]))
