"""Reading a row's processed logits without a copy, and the pass that summarizes the tokens which the cuts keep.

A processed logit is the edited logit if that lies in the row's interval, and otherwise -inf. The pass opens only the
tiles that reach into the interval. It gives the sampling mask, and the moments that processed log-probabilities and
the verification of drafts need.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import (
    groups_from,
    job_block,
    load_block,
    needs_job_loop,
    open_tile,
    own_jobs,
    store_bits,
    tokens_of,
)
from ..common.launch import Runtime, index, kernel, optional_index, tile_count
from ..common.scalars import BANNED, LARGEST, TILE, clean, larger, read_below, read_temperature, row_of
from ..common.soft_cap import soft_capped
from .edits import Edits, load_edited, recorded_cap, row_edits
from .moments import PLANES, Modes, is_scored_after_cuts, read_mode, store_moments
from .picks import Drawn, read_forced
from .summary import Rows, summary_of, tiles_in


class Processed(NamedTuple):
    """What turns the model's logits into processed ones, as kernel arguments: the `Edits`, and the rows' intervals."""

    records: Tensor
    record_stride: int
    mask: Tensor
    seen: Tensor
    counts: Tensor
    counts_stride: int
    lows: Tensor
    highs: Tensor
    only_tokens: Tensor

    @classmethod
    def of(cls, edits: Edits, drawn: Drawn) -> "Processed":
        return cls(*edits, drawn.lows, drawn.highs, drawn.only_tokens)

    @classmethod
    def none(cls, floats: Tensor, words: Tensor) -> "Processed":
        """For a kernel's variant that reads the logits as they are. The two tensors are never read."""
        return cls(*Edits.none(words), floats, floats, words)


@triton.jit
def read_interval(
    lows: tensor, highs: tensor, only_tokens: tensor, row: tensor, PROCESSED: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The last three run-time arguments of `load_processed`."""
    low, high, only = BANNED, LARGEST, -1
    if PROCESSED:
        low, high, only = tl.load(lows + row), tl.load(highs + row), tl.load(only_tokens + row)
    return low, high, only


@triton.jit
def load_processed(
    source: tensor,
    end: tensor,
    first: tensor,
    group: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    row: tensor,
    slot: tensor,
    low: tensor,
    high: tensor,
    only: tensor,
    PROCESSED: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
) -> tensor:
    """A block of clean float32 logits, with -inf from token `end` on. Without PROCESSED they are only capped.

    A row that keeps only one token has 0 there, as a forced row does. With CAPPED, a negated `record_stride` leaves out
    the edits but keeps the cap.
    """
    if PROCESSED:
        edited, record, own_mask, own_seen, own_counts, r, inverse, f, p = row_edits(
            records, larger(record_stride, -record_stride) if CAPPED else record_stride,
            mask, seen, counts, counts_stride, row, slot,
        )  # fmt: skip
        if CAPPED:
            edited = tl.where(record_stride > 0, edited, 0)
        x = load_edited(
            source, end, first, group, edited, record, own_mask, own_seen, own_counts, r, inverse, f, p,
            GROUP, SIMT, CAPPED,
        )  # fmt: skip
        x = tl.where((x > tl.where(only < 0, low, LARGEST)) & (x <= high), x, BANNED)
        x = tl.where(tokens_of(group, GROUP) == only, 0.0, x)
    else:
        x = load_block(source, end, first, group, True, BANNED, GROUP, SIMT)
        if CAPPED:
            x = soft_capped(x, recorded_cap(row_of(records, record_stride, row)), SIMT)
        x = clean(x)
    return x


@triton.jit
def open_processed(
    source: tensor,
    vocab: tensor,
    tile: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    row: tensor,
    slot: tensor,
    low: tensor,
    high: tensor,
    only: tensor,
    PROCESSED: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
) -> tensor:
    """As `load_processed`, for one tile."""
    if PROCESSED or CAPPED:
        block = load_processed(
            source, vocab, tile * TILE, groups_from(tile * TILE, 1, GROUP),
            records, record_stride, mask, seen, counts, counts_stride, row, slot, low, high, only,
            PROCESSED, GROUP, SIMT, CAPPED,
        )  # fmt: skip
        x = tl.reshape(block, (TILE,))
    else:
        x = open_tile(source, vocab, tile)
    return x


@triton.jit
def logit_in_tile(x: tensor, token: tensor) -> tensor:
    return tl.max(tl.where(tl.arange(0, TILE) == token % TILE, x, BANNED))


def summarize_kept(
    runtime: Runtime,
    rows: Rows,
    summary: Tensor,
    processed: Processed,
    tokens: Tensor,
    forced: Tensor | None,
    *,
    modes: Modes | None = None,
    is_verifying: bool = False,
    moments: Tensor | None = None,
    kept: Tensor | None = None,
) -> None:
    """Fill in the mask `kept`, and the second half of `moments` for the rows that `modes` or verification needs."""
    (runtime.roomy() if runtime.capped else runtime).launch_blocks(
        _summarize_kept,
        rows.size,
        rows.vocab,
        rows,
        processed,
        modes or Modes.none(processed.only_tokens),
        summaries=summary,
        tokens=index(tokens),
        forced=optional_index(forced, processed.only_tokens),
        has_modes=int(modes is not None),
        is_verifying=int(is_verifying),
        moments=summary if moments is None else moments,
        num_rows=rows.size,
        kept=processed.only_tokens if kept is None else kept,
        kept_words=0 if kept is None else kept.shape[1],
        LOOPS=needs_job_loop(runtime, rows.size * -(-tile_count(rows.vocab) // runtime.block_tiles)),
    )


@kernel("logits", "stride", "vocab", "counts", "counts_stride")
def _summarize_kept(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    scaled: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    modes: tensor,
    has_cuts: tensor,
    summaries: tensor,
    tokens: tensor,
    token_step: tensor,
    forced: tensor,
    forced_step: tensor,
    has_modes: tensor,
    is_verifying: tensor,
    moments: tensor,
    num_rows: tensor,
    kept: tensor,
    kept_words: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    LOOPS: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), jobs_end, jobs_step):
        row, first = job_block(job, vocab, TILES)
        tile, own_moments = first // TILE + tl.arange(0, TILES), row_of(moments, PLANES * tiles, num_rows + row)
        has_bits = False
        if tl.load(tokens + row * token_step) >= 0:
            slot, summary = read_below(slots, slot_step, row, num_slots), summary_of(summaries, vocab, row)
            row_temperature, greedy = read_temperature(temperature, slot, scaled)
            low, high, only = read_interval(lows, highs, only_tokens, row, True)
            is_scored = False
            if has_modes != 0:
                is_forced = read_forced(forced, forced_step, row, vocab) >= 0
                is_scored = is_scored_after_cuts(read_mode(modes, slot), greedy, is_forced, has_cuts)
            needs_moments = is_scored | ((is_verifying != 0) & (greedy == 0))
            if needs_moments | (kept_words != 0):
                top = tl.load(summary + tile, mask=tile < tiles, other=BANNED)
                is_reached = tl.where(only < 0, tl.where(top > low, 1, 0), tl.where(tile == only // TILE, 1, 0))
                end = tl.minimum(tl.max(is_reached * (tile + 1)) * TILE, vocab)
                # Verification needs only each tile's maximum and mass. Without cuts, the summary has them already.
                is_uncut = (only < 0) & (low == BANNED) & (high == LARGEST) & (is_scored == 0) & (kept_words == 0)
                if (end > 0) & (is_uncut == 0):
                    group = groups_from(first, TILES, GROUP)
                    if SIMT:  # A group that is moved past the vocabulary is not read.
                        own_top = tl.load(summary + group * GROUP // TILE, mask=group * GROUP < vocab, other=BANNED)
                        group = tl.where((only >= 0) | (own_top > low), group, tl.cdiv(vocab, TILE) * (TILE // GROUP))
                    x = load_processed(
                        row_of(logits, stride, row), vocab if SIMT else end, first, group, records, record_stride,
                        mask, seen, counts, counts_stride, row, slot, low, high, only, True, GROUP, SIMT, CAPPED,
                    )  # fmt: skip
                    if needs_moments:
                        store_moments(own_moments, tiles, first, x, None, row_temperature)
                    if kept_words != 0:
                        store_bits(row_of(kept, kept_words, row), vocab, first, x > BANNED)
                    has_bits = True
                elif needs_moments:
                    mass = tl.load(summary + tiles + tile, mask=tile < tl.where(is_uncut, tiles, 0), other=0.0)
                    tl.store(own_moments + tile, tl.where(mass > 0, top, BANNED), mask=tile < tiles)
                    tl.store(own_moments + tiles + tile, mass, mask=tile < tiles)
                    tl.store(own_moments + 2 * tiles + tile, tl.zeros((TILES,), tl.float32), mask=tile < tiles)
        if (has_bits == 0) & (kept_words != 0):
            word = first // 32 + tl.arange(0, TILES * TILE // 32)
            tl.store(row_of(kept, kept_words, row) + word, tl.zeros(word.shape, tl.int32), mask=word < kept_words)
