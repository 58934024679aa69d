"""XTC, in place."""

import math

from portable_sampling.stages.xtc import XTC_STREAM

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import kernel
from ..native.views import Floats, Indices, Ints, Logits, Longs
from ..rows.cutoff import COUNT, cutoff_at, keep_between, mass_from, split_row
from ..rows.noise import random_words, uniform
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, new_row, set_up
from ..rows.summary import summarize
from ..rows.values import LOWEST, is_greedy
from .launch_specs import by_row


@native
def _exclude_top_choices(row: Row, threshold: float) -> None:
    least = cutoff_at(row, math.log(threshold * mass_from(row, LOWEST))) if threshold > 0 else LOWEST
    if least < row.best:
        _, last, _ = split_row(row, least, COUNT)
        keep_between(row, LOWEST, last)


@kernel(by_row)
def apply_xtc(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    temperature: Floats,
    seeds: Longs,
    positions: Indices,
    xtc_probability: Floats,
    xtc_threshold: Floats,
    scratch: Ints,
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot == NONE or is_greedy(temperature[slot]) or not xtc_threshold[slot] <= 1:
            continue
        random_words(row.token_noise, 0, seeds[slot], positions[at], XTC_STREAM, 0)
        if uniform(row.token_noise[0]) < xtc_probability[slot]:
            begin(row, logits[at], temperature[slot])
            if summarize(row):
                _exclude_top_choices(row, xtc_threshold[slot])
