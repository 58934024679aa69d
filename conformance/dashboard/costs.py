"""What a backend costs without its device. None of it is device time."""

from typing import NamedTuple

from ..offline.costs import tables
from ..offline.costs.results import Costs

_PARTS = (
    (
        tables.host_times,
        "The CPU time of the thread that makes one uncaptured call, with a driver that does nothing. "
        "The ratio is ours over vLLM's, so lower is better.",
    ),
    (
        tables.work,
        "PTX instructions that one call executes in an emulator. The longest path is the busiest warp's: "
        "a proxy for latency, which knows nothing of caches or stalls.",
    ),
    (tables.start_ups, "The CPU time of a new process up to the end of its first step, compiling included."),
)


class Part(NamedTuple):
    run: Costs
    meaning: str
    #: The first names the part.
    headings: list[str]
    rows: list[list[str]]

    @property
    def conditions(self) -> str:
        return tables.heading(self.run).replace("`", "")


def parts(runs: list[Costs]) -> list[Part]:
    """Each from the newest run that measured it."""
    found = []
    for table, meaning in _PARTS:
        if measured := [run for run in runs if len(table(run)) > 1]:
            headings, *rows = table(measured[-1])
            found.append(Part(measured[-1], meaning, headings, rows))
    return found
