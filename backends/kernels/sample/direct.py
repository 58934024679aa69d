"""The draw for any vendor. It needs no scans and no gathers, and no kernel reads what it wrote.

1. `summary.py` reads the logits once.
2. `triage.py` opens one tile of each row, which settles most rows. For the others it finds a floor: a threshold that
   the cuts can only raise. A call without cuts ends here.
3. `gather.py` copies the tiles that reach above the floor to a compact buffer.
4. `threshold.py` raises the floor to the exact threshold.
5. `redraw.py` draws among the tokens above that threshold.
"""

from torch import Tensor

from ..common.launch import Runtime
from .cutoff import Cuts
from .edits import Edits
from .gather import gather
from .picks import Draws
from .redraw import redraw
from .summary import Rows, summarize
from .threshold import find_thresholds
from .triage import triage


def draw(runtime: Runtime, rows: Rows, edits: Edits | None, cuts: Cuts | None, draws: Draws) -> tuple[Tensor, Tensor]:
    """Each row's token, and the summary that it was drawn from."""
    summary = summarize(runtime, rows)
    return draw_summarized(runtime, rows, summary, edits or Edits.none(rows.slots), cuts, draws), summary


def draw_summarized(
    runtime: Runtime, rows: Rows, summary: Tensor, edits: Edits, cuts: Cuts | None, draws: Draws
) -> Tensor:
    plans, _, _, tokens = triage(runtime, rows, summary, edits, cuts or Cuts.of(rows), draws, every_row=True)
    if cuts is not None:
        gathered = gather(runtime, rows, summary, edits, plans)
        thresholds, routes = find_thresholds(runtime, rows, summary, plans, gathered)
        redraw(runtime, rows, summary, plans, gathered, thresholds, routes, draws, tokens)
    return tokens


def cut(runtime: Runtime, rows: Rows, cuts: Cuts, every_row: bool) -> tuple[Tensor, Tensor]:
    """Each row's threshold, and its only token, BY_THRESHOLD or UNCUT. `every_row` includes greedy and uncut rows."""
    summary = summarize(runtime, rows)
    edits = Edits.none(rows.slots)
    plans, thresholds, only_tokens, _ = triage(runtime, rows, summary, edits, cuts, None, every_row)
    if cuts.top_k_step or cuts.has_top_p:  # With min-p alone, the floor is the exact threshold.
        thresholds, _ = find_thresholds(runtime, rows, summary, plans, gather(runtime, rows, summary, edits, plans))
    return thresholds, only_tokens
