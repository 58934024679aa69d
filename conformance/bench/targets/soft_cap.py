"""The target for a step with a soft cap, which is the same on every device."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..results import STEP, Measurement
from ..verdict import Verdict, ratio, subject


def verdicts(found: Iterable[Measurement]) -> Iterator[Verdict]:
    """A step is about one read of the logits, so a pass of its own for the cap would at least double its time."""
    means = {m.case: m.ours.mean for m in found}
    for case, mean in means.items():
        if (case.op, case.setting) == (STEP, "soft-cap"):
            share = ratio(mean, means.get(replace(case, setting="top-k-top-p")))
            yield Verdict("time of a step with a soft cap, relative to one without", subject(case), 1.5, False, share)
