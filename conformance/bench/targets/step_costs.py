"""The targets for one request's stage and for a new batch size, which are the same on every device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from ..results import STEP, Benchmark, Case, Source
from ..verdict import Verdict, ratio, subject


class StageUser(NamedTuple):
    """The one request that uses a stage: the built-in DRY, or a user's stage that does nothing."""

    stage: Literal["dry", "own"]
    #: If false, the request only holds a slot.
    is_in_step: bool


#: The suite that has only these cases. The suite "targets" has them too.
SUITE = "step-costs"
NO_STAGE = "no-stage"
STAGE_USERS = {
    "one-with-dry": StageUser("dry", is_in_step=True),
    "one-with-own-stage": StageUser("own", is_in_step=True),
    "waiting-with-dry": StageUser("dry", is_in_step=False),
    "waiting-with-own-stage": StageUser("own", is_in_step=False),
}
FIRST, SECOND, WARM = "first-at-new-size", "second-at-new-size", "warm-at-new-size"
#: Which step at each new batch size is timed.
NEW_SIZE_STEPS = {FIRST: 1, SECOND: 2, WARM: 8}
SETTINGS = (NO_STAGE, *STAGE_USERS, *NEW_SIZE_STEPS)

_STAGE_BATCH = 256
#: The sizes below this one are timed. They are small, since a small batch hides the least of the host's work.
_NEW_SIZE_BATCH = 16
#: By setting: the name of its target, the setting that it is compared with, and the bound on their ratio.
_TARGETS = {
    **dict.fromkeys(
        STAGE_USERS, ("time of a step when one request uses a stage, relative to a plain step", NO_STAGE, 1.5)
    ),
    FIRST: ("the first step at a new batch size, in warm steps", WARM, 10),
    SECOND: ("the second step at a new batch size, in warm steps", WARM, 1.25),  # The quarter is for noise.
}


def cases(source: Source, vocab: int, dtype: str) -> Iterator[Case]:
    for setting in SETTINGS:
        batch = _NEW_SIZE_BATCH if setting in NEW_SIZE_STEPS else _STAGE_BATCH
        yield Case(op=STEP, setting=setting, source=source, vocab=vocab, dtype=dtype, batch=batch)


def verdicts(result: Benchmark) -> Iterator[Verdict]:
    """A result that has none of these cases gets no verdict on them."""
    medians = {m.case: m.ours.time.median if m.ours.time else None for m in result.measurements}
    for m in result.measurements:
        if m.case.setting in _TARGETS:
            group, other, bound = _TARGETS[m.case.setting]
            value = ratio(medians[m.case], medians.get(replace(m.case, setting=other)))
            yield Verdict(group, subject(m.case), bound, False, value, m.ours.message)
