"""What a backend costs without its device. None of it is device time."""

from typing import NamedTuple

from ..offline.costs import tables
from ..offline.costs.results import Costs

_TIMES = tables.host_times, tables.batch_sizes, tables.start_ups


class Part(NamedTuple):
    run: Costs
    #: Says what kind of figure the part has.
    label: str
    meaning: str
    #: The first heading is the part's title.
    headings: list[str]
    rows: list[list[str]]

    @property
    def conditions(self) -> str:
        return tables.heading(self.run).replace("`", "")


def parts(runs: list[Costs]) -> list[Part]:
    """Takes each part from the newest run that measured it."""
    found = []
    for table, meaning in tables.MEANINGS.items():
        label = "not device time" if table in _TIMES else "a count, not a time"
        if measured := [run for run in runs if len(table(run)) > 1]:
            headings, *rows = table(measured[-1])
            found.append(Part(measured[-1], label, meaning, headings, rows))
    return found


def missing(runs: list[Costs]) -> dict[str, str]:
    """What the newest run, or any run that a part is taken from, did not measure, and why."""
    shown = *(part.run for part in parts(runs)), runs[-1]
    return {what: why for run in shown for what, why in run.missing.items()}
