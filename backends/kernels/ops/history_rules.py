"""The penalty window, DRY and the n-gram ban in place, from the same device functions as in `sample`."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.drafts import earlier_drafts
from ..common.launch import Runtime, kernel, optional_matrix
from ..common.scalars import clamp, read_below, row_of
from ..common.text import text_end
from ..sample.edit_tables import limit, patch_in_place, text_lanes
from ..sample.rules import ngram_span, repeated_tokens
from ..sample.summary import SlotRows
from .min_tokens import ban_ids


@implements
def apply_penalty_window(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    window_repetition: Tensor,
    window_frequency: Tensor,
    window_presence: Tensor,
    penalty_last_n: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    reach: int | None = None,
) -> None:
    window = {
        "window_repetition": window_repetition,
        "window_frequency": window_frequency,
        "window_presence": window_presence,
        "penalty_last_n": penalty_last_n,
        "reach": reach,
    }
    given = {"penalty_window": window, "history": history, "prompt_lengths": prompt_lengths, "lengths": lengths}
    earlier = earlier_drafts(runtime, logits, drafts, row_starts, parents, lengths)
    patch_in_place(runtime, SlotRows.of(logits, slots, lengths), given, earlier)


@implements
def apply_dry(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    dry_multiplier: Tensor,
    dry_base: Tensor,
    dry_allowed_length: Tensor,
    dry_last_n: Tensor,
    dry_breakers: Tensor,
    history: Tensor,
    lengths: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> None:
    dry = {
        "dry_multiplier": dry_multiplier,
        "dry_base": dry_base,
        "dry_allowed_length": dry_allowed_length,
        "dry_last_n": dry_last_n,
        "dry_breakers": dry_breakers,
        "reach": reach,
        "longest": longest,
    }
    given = {"dry": dry, "history": history, "lengths": lengths}
    earlier = earlier_drafts(runtime, logits, drafts, row_starts, parents, lengths)
    patch_in_place(runtime, SlotRows.of(logits, slots, lengths), given, earlier)


@implements
def apply_no_repeat_ngram(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    ngram_size: Tensor,
    ngram_window: Tensor,
    history: Tensor,
    lengths: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> None:
    runtime.launch(
        _ban_ngrams,
        logits.shape[0],
        SlotRows.of(logits, slots, lengths),
        earlier_drafts(runtime, logits, drafts, row_starts, parents, lengths),
        ngram_size=ngram_size,
        ngram_window=ngram_window,
        history=optional_matrix(history if history.shape[1] else None, lengths),  # Its first entry may be loaded.
        lengths=lengths,
        reach=limit(reach),
        longest=limit(longest),
        warps=runtime.block_warps,
        TEXT_LANES=text_lanes(runtime),
    )


@kernel()
def _ban_ngrams(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    ngram_size: tensor,
    ngram_window: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    lengths: tensor,
    earlier: tensor,
    max_drafts: tensor,
    reach: tensor,
    longest: tensor,
    TEXT_LANES: constexpr,
    SIMT: constexpr,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            past, drafts = row_of(history, history_stride, slot), earlier + row * max_drafts
            length = clamp(tl.load(lengths + slot), max_len)
            end = text_end(length, drafts, max_drafts)
            begin, needed = ngram_span(end, tl.load(ngram_size + slot), tl.load(ngram_window + slot), reach, longest)
            best_token, best = 0, 0
            for done in range(0, end - begin, TEXT_LANES):
                banned, _, any_banned, best_token, best = repeated_tokens(
                    past, length, drafts, begin, end, end - done, needed, needed, best_token, best, 0, TEXT_LANES, SIMT
                )
                if any_banned:
                    ban_ids(row_of(logits, stride, row), vocab, banned)
