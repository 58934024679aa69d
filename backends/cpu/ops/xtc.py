"""XTC."""

import math

from portable_sampling.ops.stream import TILE
from portable_sampling.stages.xtc import XTC_STREAM

from ..native.entry import Jobs
from ..native.functions import Float32, native
from ..native.kernels import kernel
from ..native.separate import Separate
from ..native.views import Floats, Indices, Ints, Logits, Longs
from ..rows.cutoff import keep_between
from ..rows.noise import first_uniform
from ..rows.nucleus import DEPTH_STEP, NEGLIGIBLE, open_layer
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, cutoff_at, new_row, set_up
from ..rows.search import COUNT, split_row
from ..rows.summary import summarize
from ..rows.values import LARGEST, LOWEST, is_greedy
from .launch_specs import by_row


@native
def is_xtc_due(row: Row, probability: Float32, threshold: Float32, seed: int, position: int) -> bool:
    if not (probability > 0 and threshold <= 1):
        return False
    return bool(first_uniform(row.token_noise, seed, position, XTC_STREAM) < probability)


@Separate
def xtc_ceiling(row: Row, threshold: float) -> Float32:
    """The logit of the least likely top choice among the tokens from the cutoff up, or the best if there is none.

    The top choices depend on the row's mass. Tiles are opened, best first, until both bounds on it give the same ones.
    """
    if threshold <= 0:
        return split_row(row, row.cutoff, COUNT)[2]
    opened, previous, depth = 0.0, LARGEST, -DEPTH_STEP
    while True:
        _, mass, unopened = open_layer(row, row.cutoff, LARGEST, previous, depth, False)
        opened += mass
        least = max(cutoff_at(row, math.log(threshold * (opened + unopened))), row.cutoff)
        if least >= row.best:
            return row.best
        last = split_row(row, least, COUNT)[2]
        if last >= min(cutoff_at(row, math.log(threshold * (opened + TILE * unopened))), row.best):
            return last
        if not TILE * unopened > NEGLIGIBLE * opened:
            return last
        previous, depth = depth, depth - DEPTH_STEP


@kernel(lambda given: by_row(given, needs=(xtc_ceiling,)))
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
        if slot == NONE or is_greedy(temperature[slot]):
            continue
        if is_xtc_due(row, xtc_probability[slot], xtc_threshold[slot], seeds[slot], positions[at]):
            begin(row, logits[at], temperature[slot])
            if summarize(row):
                ceiling = xtc_ceiling(row, xtc_threshold[slot])
                if ceiling < row.best:
                    keep_between(row, LOWEST, ceiling)
