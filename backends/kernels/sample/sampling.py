"""`gumbel_sample` and `sample`, and `sample` with the scores that the same read of the logits gives."""

import torch
from torch import Tensor

from portable_sampling import SampleResult, SlotState
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM

from ...collect import implements
from ..common.launch import Runtime
from ..ops.logprobs import empty_moments, scores
from .cutoff import Cuts
from .direct import draw_summarized
from .edit_tables import edit_tables
from .edits import Edits, EditTables
from .picks import Draws
from .summary import Rows, summarize, summarize_edited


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
) -> Tensor:
    draws = Draws.of(seeds, positions, DRAFT_STREAM if drafting else DRAW_STREAM)
    return runtime.draw(runtime, Rows.of(logits, slots, temperature, scaled), None, None, draws)[0]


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
) -> SampleResult:
    """`backends/cuda/sampling.py` replaces this on NVIDIA and AMD GPUs."""
    tables = edit_tables(runtime, logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents)
    rows, draws = Rows.of(logits, slots, state.temperature), Draws.of(state.seeds, positions, DRAW_STREAM, forced)
    summary = summarize(runtime, rows) if tables is None else summarize_edited(runtime, rows, tables)
    edits = Edits.none(rows.slots) if tables is None else tables.edits
    return SampleResult(draw_summarized(runtime, rows, summary, edits, slot_cuts(rows, state), draws))


@implements
def sample_and_score(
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
    token_ids: Tensor | None = None,
    k: int = 0,
    entropy: bool = False,
) -> tuple[Tensor, ...]:
    tables = edit_tables(runtime, logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents)
    rows, draws = Rows.of(logits, slots, state.temperature), Draws.of(state.seeds, positions, DRAW_STREAM, forced)
    moments = empty_moments(runtime, logits)
    tables = tables or EditTables.none(moments, runtime.empty(torch.int32, 1))
    summary = summarize_edited(runtime, rows, tables, moments)
    tokens = draw_summarized(runtime, rows, summary, tables.edits, slot_cuts(rows, state), draws)
    no_mask = runtime.empty(torch.int32, logits.shape[0], 0)
    return tokens, *scores(runtime, logits, tokens, moments, k, token_ids, entropy, drawn=True), no_mask


def slot_cuts(rows: Rows, s: SlotState) -> Cuts | None:
    return None if s.top_k is None and s.top_p is None and s.min_p is None else Cuts.of(rows, s.top_k, s.top_p, s.min_p)
