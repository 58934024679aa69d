"""`sample` with the log-probabilities and entropy that the same read of the logits gives."""

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops.stream import DRAW_STREAM

from ..collect import implements
from ..kernels.common.launch import Runtime
from ..kernels.sample.draw import Cuts, draw_summarized
from ..kernels.sample.edit_tables import edit_tables
from ..kernels.sample.picks import Draws
from ..kernels.sample.summary import Rows
from .logprobs import moments_for, scores
from .summary import summarize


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
    cuts, moments = Cuts.of_state(rows, state), moments_for(runtime, logits, k)
    summary = summarize(runtime, rows, tables, moments, cuts.rules)
    tokens = draw_summarized(runtime, rows, summary, tables and tables.edits, cuts, draws).tokens
    no_mask = runtime.empty(torch.int32, logits.shape[0], 0)
    return tokens, *scores(runtime, logits, tokens, moments, k, token_ids, entropy, drawn=True), no_mask
