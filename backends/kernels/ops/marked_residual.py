"""Rejection sampling under a watermark: a marked row's replacement token is drawn again, with the keyed noise."""

import triton.language as tl
from triton.language import constexpr, tensor

from ..common.blocks import groups_from, job_block, load_logits, own_jobs
from ..common.drafts import request_rows
from ..common.launch import kernel
from ..common.marks import race, read_mark
from ..common.scalars import BANNED, LARGEST, TILE, row_of
from ..sample.marked_draw import BLOCK, SPAN, next_span, store_leader, winner_of
from ..sample.processed import load_processed, read_interval
from ..sample.summary import summary_of, tiles_in
from .verdicts import DRAFTER, SCALES, first_stop, probability, residual_of


@kernel()
def race_residual(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    draft_logits: tensor,
    slot_stride: tensor,
    step_stride: tensor,
    draft_vocab: tensor,
    starts: tensor,
    start_step: tensor,
    num_rows: tensor,
    max_drafts: tensor,
    verdicts: tensor,
    scales: tensor,
    block: tensor,
    residuals: tensor,
    residual_stride: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    marks: tensor,
    mark_stride: tensor,
    leaders: tensor,
    PROCESSED: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
    LOOPS: constexpr,
) -> None:
    """One job for each block of each request."""
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), jobs_end, jobs_step):
        request, first = job_block(job, vocab, BLOCK)
        step, refused = first_stop(verdicts, request, max_drafts)
        maximum, lead, winner = tl.full((), -LARGEST, tl.float32), 0.0, -1.0
        if refused:
            first_row, _ = request_rows(starts, start_step, request, num_rows)
            row, stored = first_row + step, scales + (request * max_drafts + step) * SCALES
            slot, number = tl.load(slots + row * slot_step), tl.where(block != 0, request * max_drafts + step, request)
            _request, _step, target_weight = residual_of(number, verdicts, scales, max_drafts, block)
            source = row_of(row_of(row_of(draft_logits, residual_stride, number), slot_stride, slot), step_stride, step)
            is_marked, is_vllm, key_low, key_high, c0, c1, c2 = read_mark(row_of(marks, mark_stride, row))
            low, high, only = read_interval(lows, highs, only_tokens, row, PROCESSED)
            tile = first // TILE + tl.arange(0, BLOCK)
            top = tl.load(summary_of(residuals, vocab, number) + tile, mask=tile < tiles_in(vocab), other=BANNED)
            waiting = tl.where(top > BANNED, tile.to(tl.float32), LARGEST)
            start = tl.where(is_marked, tl.min(waiting), LARGEST)
            while start < LARGEST:
                begin, end, start = next_span(waiting, start, vocab)
                x = load_processed(
                    row_of(logits, stride, row), end, begin, groups_from(begin, SPAN, GROUP), records, record_stride,
                    mask, seen, counts, counts_stride, row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
                )  # fmt: skip
                q = probability(load_logits(source, draft_vocab, begin, SPAN, GROUP, SIMT), stored + DRAFTER)
                residual = tl.reshape(probability(x, stored) * target_weight - q, (SPAN * TILE,))
                maximum, lead, winner = race(
                    tl.where(residual > 0, tl.log(residual), BANNED), begin, 1.0, maximum, lead, winner,
                    is_vllm, key_low, key_high, c0, c1, c2, UNSIGNED, JOIN,
                )  # fmt: skip
        store_leader(leaders, vocab, request, first, maximum, lead, winner)


@kernel()
def replace_last_tokens(
    jobs: tensor, leaders: tensor, vocab: tensor, max_drafts: tensor, tokens: tensor, num_tokens: tensor
) -> None:
    for request in range(tl.program_id(0), jobs, tl.num_programs(0)):
        token, count = winner_of(leaders, vocab, request, 1.0), tl.load(num_tokens + request)
        if (token >= 0) & (count > 0):
            tl.store(row_of(tokens, max_drafts + 1, request) + (count - 1), token.to(tl.int64))
