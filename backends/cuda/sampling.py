"""`sample`, alone or with the log-probabilities and entropy that the same read of the logits gives."""

import torch
from torch import Tensor

from portable_sampling import SampleResult, SlotState
from portable_sampling.ops.stream import DRAW_STREAM

from ..collect import implements
from ..kernels.common.launch import Runtime
from ..kernels.sample.edit_tables import edit_tables
from ..kernels.sample.picks import Draws
from ..kernels.sample.sampling import slot_cuts
from ..kernels.sample.summary import Rows
from .fused import draw_summarized
from .logprobs import moments_for, scores
from .summary import Moments, summarize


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
    tokens = _sample(runtime, logits, slots, positions, state, mask, mask_rows, drafts, row_starts, forced, parents)
    return SampleResult(tokens)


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
    moments = moments_for(runtime, logits, k)
    tokens = _sample(
        runtime, logits, slots, positions, state, mask, mask_rows, drafts, row_starts, forced, parents, moments
    )
    no_mask = runtime.empty(torch.int32, logits.shape[0], 0)
    return tokens, *scores(runtime, logits, tokens, moments, k, token_ids, entropy, drawn=True), no_mask


def _sample(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    mask: Tensor | None,
    mask_rows: Tensor | None,
    drafts: Tensor | None,
    row_starts: Tensor | None,
    forced: Tensor | None,
    parents: Tensor | None,
    moments: Moments | None = None,
) -> Tensor:
    tables = edit_tables(runtime, logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents)
    rows, draws = Rows.of(logits, slots, state.temperature), Draws.of(state.seeds, positions, DRAW_STREAM, forced)
    summary = summarize(runtime, rows, tables, moments)
    return draw_summarized(runtime, rows, summary, tables and tables.edits, slot_cuts(rows, state), draws)
