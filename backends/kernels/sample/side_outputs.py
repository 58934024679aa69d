"""`sample_and_score`: a draw with its side outputs, and with the verification of a draft model's drafts.

The first pass also takes the moments of the logits that raw and tempered scores come from. Everything that depends on
the cuts comes from the draw's intervals, through `processed.py`. No logit is copied.
"""

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops.stream import DRAW_STREAM
from portable_sampling.ops.tensors import words_for
from portable_sampling.stages.pipeline import float32_copy
from portable_sampling.stages.sample_and_score import Scores

from ...collect import implements
from ..common.launch import Runtime
from ..ops import logprobs
from ..ops.acceptance import tokens_by_row
from ..ops.rejection import Drafter, Target, verify
from ..ops.soft_cap import apply_soft_cap
from .draw import Cuts, draw_summarized
from .edit_tables import edit_tables, with_soft_cap
from .edits import Edits
from .moments import PLANES, Modes
from .picks import Draws
from .processed import Processed, summarize_kept
from .summary import Rows, summary_length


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
    scores: bool = True,
    modes: Tensor | None = None,
    sampling_mask: bool = False,
    draft_logits: Tensor | None = None,
    draft_columns: Tensor | None = None,
    block: bool = False,
    marks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    uncapped, runtime = runtime, with_soft_cap(runtime, state)
    tables = edit_tables(runtime, logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents)
    rows, draws = Rows.of(logits, slots, state.temperature), Draws.of(state.seeds, positions, DRAW_STREAM, forced)
    cuts, raw_scorer = Cuts.of_state(rows, state), runtime.raw_scorer or logprobs
    by_mode = Modes(modes, int(cuts.active)) if modes is not None and scores else None
    is_verifying = draft_logits is not None

    # The moments of the tokens that the cuts keep follow those of the first pass.
    moments = None
    if by_mode or is_verifying:
        moments = runtime.empty(torch.float32, 2 * rows.size, PLANES.value, summary_length(rows.vocab))
    first_moments = None if not scores else moments if by_mode else raw_scorer.empty_moments(runtime, logits, k)
    summary = runtime.summarize(runtime, rows, tables, first_moments, cuts.rules, by_mode)
    needs_intervals = moments is not None or sampling_mask
    drawn = draw_summarized(runtime, rows, summary, tables and tables.edits, cuts, draws, needs_intervals, marks)
    tokens, processed = drawn.tokens, Processed.of(tables.edits if tables else Edits.none(rows.slots), drawn)

    kept = runtime.empty(torch.int32, rows.size, words_for(rows.vocab) * sampling_mask)
    if needs_intervals:
        wanted = {"moments": moments, "kept": kept if sampling_mask and not is_verifying else None}
        summarize_kept(
            runtime, rows, summary, processed, tokens, forced, modes=by_mode, is_verifying=is_verifying, **wanted
        )
    if draft_logits is not None:
        assert drafts is not None and row_starts is not None and moments is not None
        target = Target(rows, draws, tokens, moments, PLANES.value, rows.size, processed)
        runs, _ = verify(runtime, target, Drafter(drafts, row_starts, draft_logits, draft_columns), block, marks)
        tokens = tokens_by_row(runtime, runs, row_starts, rows.size)
        if sampling_mask:  # Only now is it known which rows have a token.
            summarize_kept(runtime, rows, summary, processed, tokens, forced, kept=kept)

    if first_moments is None:
        return tokens, *Scores.none(runtime.empty, rows.size), kept
    if by_mode is None:
        edits = tables.edits if tables and runtime.capped else None
        raw = {"token_ids": token_ids, "entropy": entropy, "drawn": True, "edits": edits}
        if tables and runtime.capped and k > logprobs.SORT_ABOVE:  # torch's sort needs the capped rows in memory.
            scored = raw_scorer.scores(runtime, logits, tokens, first_moments, 0, **raw)
            apply_soft_cap(uncapped, capped := float32_copy(logits), slots, tables.soft_cap)
            return tokens, *logprobs.with_sorted_logprobs(uncapped, capped, scored, k, drawn=True), kept
        return tokens, *raw_scorer.scores(runtime, logits, tokens, first_moments, k, **raw), kept
    view = logprobs.ByMode(rows, processed, by_mode, draws)
    return tokens, *logprobs.scores(runtime, logits, tokens, first_moments, k, token_ids, entropy, True, view), kept
