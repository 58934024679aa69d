"""The target for a step with a watermark, which is the same on every device."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..results import Measurement
from ..settings import WATERMARKED
from ..verdict import Verdict, ratio, subject


def verdicts(found: Iterable[Measurement]) -> Iterator[Verdict]:
    """The target is for steps with a cut. Without one, nearly every token needs the watermark's noise."""
    means = {m.case: m.ours.mean for m in found}
    for case, mean in means.items():
        if case.setting in WATERMARKED and (plain := WATERMARKED[case.setting][0]) != "temperature":
            share = ratio(mean, means.get(replace(case, setting=plain)))
            yield Verdict("time of a marked step, relative to an unmarked one", subject(case), 1.5, False, share)
