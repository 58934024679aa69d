"""The import-linter contract that keeps import cycles out. `make lint` runs it.

The built-in `acyclic_siblings` contract misses a cycle between a package's `__init__` and one of its own modules.
"""

import graphlib

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class NoCycles(Contract):
    """No module imports itself through others. Imports in a function or under `TYPE_CHECKING` count too."""

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        importers = {module: graph.find_modules_that_directly_import(module) for module in graph.modules}
        try:
            graphlib.TopologicalSorter(importers).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error("\n  imports ".join(check.metadata["cycle"]))
