"""Typical-p. Nothing is sorted: it searches as top-p does, by a token's distance from the mean score."""

from ..native.entry import Jobs
from ..native.functions import Float32, float32, native
from ..native.kernels import kernel
from ..native.separate import Separate
from ..native.views import Floats, Indices, Ints, Logits
from ..rows.cutoff import DEVIATIONS_PER_LOG_ODDS, keep_between
from ..rows.mass import mass_from, summarize_and_weigh
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, new_row, set_up
from ..rows.search import TYPICAL, search_row
from ..rows.values import BANNED, is_greedy, just_above, sort_key, value_of
from .launch_specs import by_row

_FURTHEST = float32(-60)  # A whole vocabulary at this power has 1e-12 of the best token's mass.
_LEAST_GOAL = 1e-30  # Any token reaches it, and the empty set does not.


@native
def _lowest_logit(row: Row, offset: Float32) -> int:
    """The `sort_key` of the lowest logit from the cutoff up whose power is at least this far above the mean."""
    low, high, mean = sort_key(row.cutoff), sort_key(row.best) + 1, float32(row.mean_power)
    while low < high:
        middle = low + high >> 1
        if (value_of(middle) - row.best) * row.scale - mean >= offset:  # The search rounds in the same way.
            high = middle
        else:
            low = middle + 1
    return int(low)


@Separate
def cut_atypical(row: Row, typical_p: float) -> Float32:
    """The most typical tokens are those between two logits. Raise the cutoff to the lower, and return the higher."""
    mass = mass_from(row, row.cutoff)
    spread, goal = DEVIATIONS_PER_LOG_ODDS * row.power_deviation, max(typical_p * mass, _LEAST_GOAL)
    distance = -search_row(row, _FURTHEST, goal, mass, 0.0, spread, TYPICAL)[0]
    low, end = _lowest_logit(row, -distance), _lowest_logit(row, just_above(distance))
    row.cutoff = value_of(low)
    return value_of(end - 1)


@kernel(lambda given: by_row(given, needs=(summarize_and_weigh, cut_atypical)))
def apply_typical_p(
    jobs: Jobs, logits: Logits, slots: Indices, temperature: Floats, typical_p: Floats, scratch: Ints
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot != NONE and not is_greedy(temperature[slot]) and typical_p[slot] < 1:
            begin(row, logits[at], temperature[slot])
            summarize_and_weigh(row, row.temperature)
            if row.best > BANNED:
                ceiling = cut_atypical(row, typical_p[slot])
                keep_between(row, row.cutoff, ceiling)
