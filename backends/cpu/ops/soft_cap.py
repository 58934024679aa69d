"""`apply_soft_cap`."""

from ..native.entry import Jobs
from ..native.kernels import kernel
from ..native.vectors import LANES, largest, load, store, vector
from ..native.views import Floats, Indices, Logits
from ..rows.requests import NONE, slot_of
from ..rows.soft_cap import NO_CAP, cap_of, soft_capped
from ..rows.values import clean, clean_lanes
from .launch_specs import by_row_without_scratch


@kernel(by_row_without_scratch)
def apply_soft_cap(jobs: Jobs, logits: Logits, slots: Indices, soft_cap: Floats) -> None:
    for at in jobs:
        slot = slot_of(slots, at, len(soft_cap))
        cap = NO_CAP if slot == NONE else cap_of(soft_cap, slot)
        if cap != NO_CAP:
            row, whole = logits[at], logits.width // LANES * LANES
            for first in range(0, whole, LANES):
                store(row, first, soft_capped(clean_lanes(load(row, first)), cap))
            for token in range(whole, len(row)):
                row[token] = largest(soft_capped(vector(clean(row[token])), cap))
