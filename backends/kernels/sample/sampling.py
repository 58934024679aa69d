"""`gumbel_sample` and `sample`."""

from torch import Tensor

from portable_sampling import SampleResult, SlotState
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM

from ...collect import implements
from ..common.launch import Runtime
from .draw import Cuts, draw_summarized
from .edit_tables import edit_tables, with_soft_cap
from .picks import Draws
from .summary import Rows


@implements
def gumbel_sample(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    scaled: bool = False,
    drafting: bool = False,
    marks: Tensor | None = None,
) -> Tensor:
    draws = Draws.of(seeds, positions, DRAFT_STREAM if drafting else DRAW_STREAM)
    rows = Rows.of(logits, slots, temperature, scaled)
    return draw_summarized(runtime, rows, runtime.summarize(runtime, rows), None, None, draws, marks=marks).tokens


@implements
def sample(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    mask: Tensor | None = None,
    mask_rows: Tensor | None = None,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    forced: Tensor | None = None,
    marks: Tensor | None = None,
) -> SampleResult:
    runtime = with_soft_cap(runtime, state)
    tables = edit_tables(runtime, logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents)
    rows, draws = Rows.of(logits, slots, state.temperature), Draws.of(state.seeds, positions, DRAW_STREAM, forced)
    cuts = Cuts.of_state(rows, state)
    summary = runtime.summarize(runtime, rows, tables, rules=cuts.rules)
    drawn = draw_summarized(runtime, rows, summary, tables and tables.edits, cuts, draws, marks=marks)
    return SampleResult(drawn.tokens)
