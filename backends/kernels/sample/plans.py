"""A row's plan: what the triage found out, for the kernels that follow it.

A plan is a short row of float32 values. Its integers are below 2^24, so they are exact.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.scalars import row_of

# A row's route says where the later kernels read its logits.
SETTLED = constexpr(0)  # Nowhere: the row needs no more work.
GATHERED = constexpr(1)  # In the row's buffer, which holds only the tiles that reach above the floor.
IN_PLACE = constexpr(2)  # In the logits themselves, because too many tiles reach above the floor.
COPIED = constexpr(3)  # In the row's buffer, which holds every tile. This replaces IN_PLACE for a row with edits.

#: A row is gathered if at most one tile in this many reaches above its floor.
GATHERED_SHARE = constexpr(4)
#: The jobs that share the gathering of one row. Job i takes every PARTS-th tile from tile i on, so that the likely
#: tokens, which crowd the low ids, are spread over all jobs.
PARTS = constexpr(16)

# The fields of a plan. A settled row has only the first two.
ROUTE = constexpr(0)
FLOOR = constexpr(1)
BEST = constexpr(2)  # The row's largest logit.
TEMPERATURE = constexpr(3)
TOP_K = constexpr(4)
TOP_P = constexpr(5)
NUM_TILES = constexpr(6)  # How many tiles reach above the floor.
# A row with top-p alone already has a token, which stands if the logit NEEDED is inside the nucleus. That is so if the
# gathering finds more than EXCESS of mass at or below that logit. TOTAL is the row's whole mass, and 0 in other rows.
TOTAL = constexpr(7)
NEEDED = constexpr(8)
EXCESS = constexpr(9)  # The mass that the gathering will read, minus top-p times TOTAL.
PLACES = constexpr(16)  # For each part, the place in the buffer of its first tile.
PLAN_LENGTH = constexpr(PLACES.value + PARTS.value)


@triton.jit
def plan_of(plans: tensor, row: tensor) -> tensor:
    return row_of(plans, PLAN_LENGTH, row)


@triton.jit
def read_int(plan: tensor, field: tensor) -> tensor:
    return tl.load(plan + field).to(tl.int32)
