"""What a backend costs without its device. None of it is device time."""

from typing import NamedTuple

from ..offline.costs import tables
from ..offline.costs.results import Costs

_TIME, _COUNT = "not device time", "a count, not a time"
_PARTS = (
    (
        tables.host_times,
        _TIME,
        "The CPU time of the thread that makes one uncaptured call, with a driver that does nothing. "
        "The ratio is ours over vLLM's, so lower is better.",
    ),
    (
        tables.batch_sizes,
        _TIME,
        "The CPU time of the first two steps at a batch size that the sampler has not seen, once its kernels are "
        "compiled. Each figure is the median over the batch sizes from 2 to 64.",
    ),
    (
        tables.steps,
        _COUNT,
        "What one sampler step does in Triton's interpreter, with the chip's block sizes and a model's logits. The "
        "chain adds up the loads of each launch's busiest program, and is a proxy for latency. All loads are a proxy "
        "for throughput. Traffic is the bytes loaded and stored, over the size of the logits. A row that starts with "
        "“with” adds its feature to top-k and top-p.",
    ),
    (
        tables.sass,
        _COUNT,
        "The machine instructions on the path that a full block takes through the pass over the logits, and how many "
        "programs of a kernel fit one H100 multiprocessor at once.",
    ),
    (
        tables.library_calls,
        _COUNT,
        "The calls into Ascend's library of vector routines that each kernel's compiled IR holds. A call in a loop or "
        "in a branch counts once.",
    ),
    (
        tables.work,
        _COUNT,
        "The PTX instructions that one call executes in an emulator. The longest path is that of the busiest warp. It "
        "is a proxy for latency that ignores caches and stalls.",
    ),
    (tables.start_ups, _TIME, "The CPU time of a new process up to the end of its first step, compiling included."),
)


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
    for table, label, meaning in _PARTS:
        if measured := [run for run in runs if len(table(run)) > 1]:
            headings, *rows = table(measured[-1])
            found.append(Part(measured[-1], label, meaning, headings, rows))
    return found


def missing(runs: list[Costs]) -> dict[str, str]:
    """What the newest run, or any run that a part is taken from, did not measure, and why."""
    shown = *(part.run for part in parts(runs)), runs[-1]
    return {what: why for run in shown for what, why in run.missing.items()}
