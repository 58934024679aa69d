"""What the kernels of the second phase pass to each other.

A row's *plan* is the state of its search, as a short row of float32 values. Its integers are small, so they are exact.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.scalars import row_of

# The bits of a kernel's `wanted`.
TOKENS = constexpr(1)
INTERVALS = constexpr(2)
#: Greedy rows and rows without cuts are marked UNCUT.
ONLY_CUT_ROWS = constexpr(4)
#: The shared kernels take only the rows that use a rule, and a vendor's own kernel takes the others.
SHARES_ROWS = constexpr(8)
#: The launch takes only the rows whose first token is in doubt.
SECOND_TRY = constexpr(16)

# A plan's first field is the search's `todo`, or one of these.
NO_DRAW = constexpr(-1)
TAKES_BEST = constexpr(-2)

# The fields of a plan. `search.narrow` describes most of them.
TODO = constexpr(0)
BEST = constexpr(1)
LOW = constexpr(2)
HIGH = constexpr(3)
CROWD = constexpr(4)  # No tile keeps more tokens than this.
# Only a row with tasks left has the others.
LO = constexpr(5)
HI = constexpr(6)
TOTAL = constexpr(7)
CENTER = constexpr(8)
MIN_P_FLOOR = constexpr(9)
SHARE = constexpr(10)  # The p of the last task.
CUT_TEMPERATURE = constexpr(11)
CUT_SUMMARY = constexpr(12)  # Which of the row's summaries is at that temperature.
PLAN_LENGTH = constexpr(16)


@triton.jit
def plan_of(plans: tensor, row: tensor) -> tensor:
    return row_of(plans, PLAN_LENGTH, row)


@triton.jit
def read_int(plan: tensor, field: tensor) -> tensor:
    return tl.load(plan + field).to(tl.int32)
