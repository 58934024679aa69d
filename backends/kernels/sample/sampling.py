"""`gumbel_sample` and `sample`, and `sample` with the scores that the same read of the logits gives."""

import torch
from torch import Tensor

from portable_sampling import SampleResult, SlotState
from portable_sampling.ops.stream import DRAFT_STREAM, DRAW_STREAM

from ...collect import implements
from ..common.drafts import earlier_drafts
from ..common.launch import Runtime
from ..ops.logprobs import empty_moments, scores
from .cutoff import Cuts
from .direct import draw_summarized
from .edits import Edits
from .picks import Draws
from .row_masks import with_bans
from .summary import Rows, summarize_edited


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
    edits = slot_edits(runtime, logits, state, drafts, row_starts, parents)
    edits = with_bans(runtime, logits, slots, positions, state, mask, mask_rows, edits)
    rows, draws = Rows.of(logits, slots, state.temperature), Draws.of(state.seeds, positions, DRAW_STREAM, forced)
    return SampleResult(runtime.draw(runtime, rows, edits if edits.active else None, slot_cuts(rows, state), draws)[0])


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
    edits = slot_edits(runtime, logits, state, drafts, row_starts, parents)
    edits = with_bans(runtime, logits, slots, positions, state, mask, mask_rows, edits)
    rows, draws = Rows.of(logits, slots, state.temperature), Draws.of(state.seeds, positions, DRAW_STREAM, forced)
    moments = empty_moments(runtime, logits)
    summary = summarize_edited(runtime, rows, edits, moments)
    tokens = draw_summarized(runtime, rows, summary, edits, slot_cuts(rows, state), draws)
    no_mask = runtime.empty(torch.int32, logits.shape[0], 0)
    return tokens, *scores(runtime, logits, tokens, moments, k, token_ids, entropy, drawn=True), no_mask


def slot_cuts(rows: Rows, s: SlotState) -> Cuts | None:
    return None if s.top_k is None and s.top_p is None and s.min_p is None else Cuts.of(rows, s.top_k, s.top_p, s.min_p)


def slot_edits(
    runtime: Runtime,
    logits: Tensor,
    s: SlotState,
    drafts: Tensor | None,
    row_starts: Tensor | None,
    parents: Tensor | None,
) -> Edits:
    """The kernel arguments for the penalties, the biases and the drafts. The caller adds the mask."""
    edits = Edits.none(runtime.empty(torch.float32, 1), runtime.empty(torch.int32, 1))
    if s.seen is not None or s.bad_word_ids is not None:
        edits = edits._replace(**earlier_drafts(runtime, logits, drafts, row_starts, parents, edits.earlier)._asdict())
    if s.seen is not None and s.counts is not None:
        tables = {name: getattr(s, name) for name in ("repetition", "frequency", "presence", "seen", "counts")}
        edits = edits._replace(**tables, seen_stride=s.seen.stride(0), counts_stride=s.counts.stride(0), penalties=1)
    if s.bias_ids is not None and s.bias_values is not None and s.num_bias is not None:
        edits = edits._replace(
            bias_ids=s.bias_ids,
            bias_ids_stride=s.bias_ids.stride(0),
            bias_values=s.bias_values,
            bias_values_stride=s.bias_values.stride(0),
            num_bias=s.num_bias,
            bias_capacity=s.bias_ids.shape[1],
        )
    return edits
