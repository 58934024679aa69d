"""Rejection sampling against a drafter's logits.

Every row is drawn as usual, which serves greedy requests and the row after the last draft. Then each draft is judged
from the two summaries, and only a request's first refused row is read again, for its residual. With `draft_columns`,
that row of the drafter's is first spread over the target's vocabulary, so the map adds no variant of the large kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import stream
from portable_sampling.ops.rows import in_vocabulary

from ...collect import implements
from ..common.blocks import by_tile, job_block, load_logits, open_tile
from ..common.drafts import RUN, load_run, request_rows
from ..common.launch import Runtime, as_words, index, kernel, matrix
from ..common.noise import read_key, uniform
from ..common.scalars import BANNED, LARGEST, TILE, clamp, clean, read_below, read_temperature, row_of, weight
from ..sample.draw import draw_summarized
from ..sample.picks import Draws, leading_tile, pick_in_tile
from ..sample.summary import Rows, best_tile, mass_of_tiles, store_summary, summary_length, summary_of, tiles_in
from .acceptance import accept_drafts, empty_runs, store_run

_ACCEPT_STREAM = constexpr(stream.ACCEPT_STREAM)
_RESIDUAL_STREAM = constexpr(stream.RESIDUAL_STREAM)

# A draft's verdict. _USUAL ends the run with the row's usual draw.
_ACCEPTED = constexpr(0)
_REFUSED = constexpr(1)
_USUAL = constexpr(2)
# Kept for each refused draft: the best logit, the temperature and 1 / total mass, of the target and then the drafter.
_SCALES = constexpr(6)


@implements
def rejection_sample(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    drafts: Tensor,
    row_starts: Tensor,
    draft_logits: Tensor | None = None,
    draft_columns: Tensor | None = None,
    scaled: bool = False,
) -> tuple[Tensor, Tensor]:
    rows, draws = Rows.of(logits, slots, temperature, scaled), Draws.of(seeds, positions, stream.DRAW_STREAM)
    summary = runtime.summarize(runtime, rows)
    sampled = draw_summarized(runtime, rows, summary, None, None, draws).tokens
    if draft_logits is None or drafts.numel() == 0:
        return accept_drafts(runtime, sampled, drafts, row_starts)

    (requests, max_drafts), draft_vocab = drafts.shape, draft_logits.shape[2]
    draft_summary = runtime.empty(torch.float32, requests, max_drafts, 2, summary_length(draft_vocab))
    verdicts = runtime.empty(torch.int32, requests, max_drafts)
    scales = runtime.empty(torch.float32, requests, max_drafts, _SCALES.value)
    residuals = runtime.empty(torch.float32, requests, 2, summary_length(rows.vocab))
    tokens, num_tokens = empty_runs(runtime, drafts)

    drafter = {
        "draft_logits": draft_logits,
        "slot_stride": draft_logits.stride(0),
        "step_stride": draft_logits.stride(1),
        "draft_vocab": draft_vocab,
        "starts": index(row_starts),
        "num_rows": rows.size,
        "max_drafts": max_drafts,
    }
    runs = {"drafts": index(drafts), "draft_stride": drafts.stride(0)}
    usual = {"seeds": draws.seeds, "positions": index(positions), "sampled": as_words(sampled), "summaries": summary}
    target, judged = {"logits": matrix(logits), "slots": index(slots)}, {"verdicts": verdicts, "scales": scales}

    settings = {"vocab": rows.vocab, "slots": index(slots), "num_slots": rows.num_slots, "temperature": temperature}
    runtime.launch_blocks(
        _summarize_drafter, drafts.numel(), draft_vocab, settings, drafter, runs, summaries=draft_summary
    )
    mapped = draft_columns is not None
    columns = {"columns": draft_columns if mapped else verdicts, "mapped": int(mapped)}
    runtime.launch_rows(
        _judge, drafts.numel(), rows, drafter, runs, usual, judged, columns, draft_summaries=draft_summary
    )
    request_stride = 0
    if draft_columns is not None and rows.size and rows.num_slots:
        if runtime.simt:
            spread = runtime.empty(draft_logits.dtype, requests, rows.vocab)
            given = {"vocab": rows.vocab, "slots": index(slots), "verdicts": verdicts, "columns": draft_columns}
            runtime.launch_blocks(_spread, requests, rows.vocab, given, drafter, spread=spread)
        else:
            spread = _spread_in_torch(draft_logits, draft_columns, verdicts, slots, row_starts)
        drafter |= {"draft_logits": spread, "slot_stride": 0, "step_stride": 0, "draft_vocab": rows.vocab}
        request_stride = rows.vocab
    drafter["request_stride"] = request_stride
    runtime.launch_blocks(_summarize_residual, requests, rows.vocab, target, drafter, judged, residuals=residuals)
    runtime.launch_rows(
        _emit, requests, target, drafter, runs, usual, judged, residuals=residuals, tokens=tokens, num_tokens=num_tokens
    )
    return tokens, num_tokens


def _spread_in_torch(
    draft_logits: Tensor, columns: Tensor, verdicts: Tensor, slots: Tensor, row_starts: Tensor
) -> Tensor:
    """`_spread` for a vector unit, on which a kernel would gather one logit at a time."""
    num_slots, max_drafts, width = draft_logits.shape
    step = ((verdicts != _ACCEPTED.value).cumsum(1) == 0).sum(1).clamp(max=max_drafts - 1)
    row = (row_starts[:-1].clamp(0, len(slots)) + step).clamp(max=len(slots) - 1)
    refused = draft_logits[slots[row].long().clamp(0, num_slots - 1), step]
    spread = refused.index_select(1, columns.long().clamp(0, width - 1))
    return spread.masked_fill_(~in_vocabulary(columns, width), BANNED.value)


@triton.jit
def _locate(
    entry: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    starts: tensor,
    start_step: tensor,
    num_rows: tensor,
    max_drafts: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
) -> tuple[tensor, tensor, tensor, tensor]:
    """For one entry of the [B, S] drafts: its step, row, slot and token. Slot -1 means nothing to judge."""
    request, step = entry // max_drafts, entry % max_drafts
    start, owned = request_rows(starts, start_step, request, num_rows)
    draft, slot = read_below(row_of(drafts, draft_stride * draft_step, request), draft_step, step, vocab), -1
    if (draft >= 0) & (step < owned - 1):
        slot = read_below(slots, slot_step, start + step, num_slots)
    return step, start + step, slot, draft


@triton.jit
def _first_stop(verdicts: tensor, request: tensor, max_drafts: tensor) -> tuple[tensor, tensor]:
    """How many drafts were accepted, and whether the next was refused."""
    lane = tl.arange(0, RUN)
    verdict = tl.load(verdicts + request * max_drafts + lane, mask=lane < max_drafts, other=_USUAL)
    first = tl.min(tl.where(verdict == _ACCEPTED, 2 * RUN, 2 * lane + (verdict == _REFUSED).to(tl.int32)))
    return first >> 1, (first & 1) != 0


@triton.jit
def _probability(x: tensor, scales: tensor) -> tensor:
    return weight(x, tl.load(scales), tl.load(scales + 1)) * tl.load(scales + 2)


@triton.jit
def _logits_at(source: tensor, width: tensor, column: tensor) -> tensor:
    """A drafter's logits as float32, and -inf for a column outside its row."""
    x = tl.load(source + clamp(column, width - 1)).to(tl.float32)
    return tl.where((column >= 0) & (column < width), x, BANNED)


@triton.jit
def _normalize(
    summary: tensor, vocab: tensor, temperature: tensor, scales: tensor, CHUNK: constexpr
) -> tuple[tensor, tensor]:
    """The best logit and 1 / total mass, which are also stored for `_probability`."""
    best, _ = best_tile(summary, tiles_in(vocab), CHUNK)
    best = tl.maximum(best, -LARGEST)
    share = 1.0 / tl.maximum(mass_of_tiles(summary, tiles_in(vocab), BANNED, best, temperature, CHUNK), 1.0)
    tl.store(scales, best)
    tl.store(scales + 1, temperature)
    tl.store(scales + 2, share)
    return best, share


@kernel("draft_logits", "slot_stride", "step_stride", "draft_vocab")
def _summarize_drafter(
    jobs: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    draft_logits: tensor,
    slot_stride: tensor,
    step_stride: tensor,
    draft_vocab: tensor,
    starts: tensor,
    start_step: tensor,
    num_rows: tensor,
    max_drafts: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    summaries: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        entry, first = job_block(job, draft_vocab, TILES)
        step, _row, slot, _draft = _locate(
            entry, vocab, slots, slot_step, num_slots,
            starts, start_step, num_rows, max_drafts, drafts, draft_step, draft_stride,
        )  # fmt: skip
        if slot >= 0:
            row_temperature, greedy = read_temperature(temperature, slot, 0)
            if greedy == 0:
                source = row_of(row_of(draft_logits, slot_stride, slot), step_stride, step)
                x = load_logits(source, draft_vocab, first, TILES, GROUP, SIMT)
                store_summary(summary_of(summaries, draft_vocab, entry), draft_vocab, first, x, row_temperature, greedy)


@kernel()
def _judge(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    scaled: tensor,
    draft_logits: tensor,
    slot_stride: tensor,
    step_stride: tensor,
    draft_vocab: tensor,
    starts: tensor,
    start_step: tensor,
    num_rows: tensor,
    max_drafts: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    sampled: tensor,
    summaries: tensor,
    draft_summaries: tensor,
    verdicts: tensor,
    scales: tensor,
    columns: tensor,
    mapped: tensor,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> None:
    for entry in range(tl.program_id(0), jobs, tl.num_programs(0)):
        step, row, slot, draft = _locate(
            entry, vocab, slots, slot_step, num_slots,
            starts, start_step, num_rows, max_drafts, drafts, draft_step, draft_stride,
        )  # fmt: skip
        verdict = tl.full((), _USUAL, tl.int32)
        if slot >= 0:
            usual = tl.load(sampled + 2 * row)
            row_temperature, greedy = read_temperature(temperature, slot, 0)
            verdict = tl.where(usual == draft, _ACCEPTED, _USUAL)
            if (greedy == 0) & (usual >= 0):
                target_temperature, stored = tl.where(scaled != 0, 1.0, row_temperature), scales + entry * _SCALES
                best, share = _normalize(summary_of(summaries, vocab, row), vocab, target_temperature, stored, CHUNK)
                target = clean(tl.load(row_of(logits, stride, row) + draft))
                draft_summary = summary_of(draft_summaries, draft_vocab, entry)
                draft_best, draft_share = _normalize(draft_summary, draft_vocab, row_temperature, stored + 3, CHUNK)
                source = row_of(row_of(draft_logits, slot_stride, slot), step_stride, step)
                column = draft
                if mapped != 0:
                    column = tl.load(columns + draft)
                drafted = clean(_logits_at(source, draft_vocab, column))

                key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
                u = uniform(key_low, key_high, position, _ACCEPT_STREAM, 0, TILE, UNSIGNED, JOIN)
                u = tl.max(tl.where(tl.arange(0, TILE) == 0, u, 0.0))
                # In logarithms, since both probabilities may be too small for float32.
                log_p, log_q = (target - best) / target_temperature, (drafted - draft_best) / row_temperature
                verdict = tl.where(tl.log(u * draft_share / share) + log_q < log_p, _ACCEPTED, _REFUSED)
        tl.store(verdicts + entry, verdict)


@kernel()
def _spread(
    jobs: tensor,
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
    columns: tensor,
    spread: tensor,
    TILES: constexpr,
) -> None:
    """Each request's refused row of the drafter's logits, by the target's ids."""
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        request, first = job_block(job, vocab, TILES)
        start, _ = request_rows(starts, start_step, request, num_rows)
        step, refused = _first_stop(verdicts, request, max_drafts)
        if refused:
            slot, token = tl.load(slots + (start + step) * slot_step), first + tl.arange(0, TILES * TILE)
            source = row_of(row_of(draft_logits, slot_stride, slot), step_stride, step)
            x = _logits_at(source, draft_vocab, tl.load(columns + token, mask=token < vocab, other=-1))
            tl.store(row_of(spread, vocab, request) + token, x.to(spread.dtype.element_ty), mask=token < vocab)


@kernel("logits", "stride", "vocab", "draft_logits", "slot_stride", "step_stride", "draft_vocab", "request_stride")
def _summarize_residual(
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
    residuals: tensor,
    request_stride: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        request, first = job_block(job, vocab, TILES)
        start, _ = request_rows(starts, start_step, request, num_rows)
        step, refused = _first_stop(verdicts, request, max_drafts)
        if refused:
            slot, stored = tl.load(slots + (start + step) * slot_step), scales + (request * max_drafts + step) * _SCALES
            source = row_of(row_of(row_of(draft_logits, request_stride, request), slot_stride, slot), step_stride, step)
            p = _probability(
                load_logits(row_of(logits, stride, start + step), vocab, first, TILES, GROUP, SIMT), stored
            )
            q = _probability(load_logits(source, draft_vocab, first, TILES, GROUP, SIMT), stored + 3)
            mass = tl.sum(by_tile(tl.maximum(p - q, 0.0)), axis=1)
            # As a summary whose live tiles all have the maximum 0.
            summary, tile = summary_of(residuals, vocab, request), first // TILE + tl.arange(0, TILES)
            tl.store(summary + tile, tl.where(mass > 0, 0.0, BANNED), mask=tile < tiles)
            tl.store(summary + tiles + tile, mass, mask=tile < tiles)


@kernel()
def _emit(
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
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    sampled: tensor,
    summaries: tensor,
    verdicts: tensor,
    scales: tensor,
    residuals: tensor,
    tokens: tensor,
    num_tokens: tensor,
    request_stride: tensor,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    for request in range(tl.program_id(0), jobs, tl.num_programs(0)):
        start, owned = request_rows(starts, start_step, request, num_rows)
        step, refused = _first_stop(verdicts, request, max_drafts)
        row, last = start + step, -1
        if refused:
            slot, stored = tl.load(slots + row * slot_step), scales + (request * max_drafts + step) * _SCALES
            key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
            tile, score, _ = leading_tile(
                summary_of(residuals, vocab, request), tiles, BANNED, 0.0, 1.0, LARGEST, -1,
                key_low, key_high, position, _RESIDUAL_STREAM, CHUNK, UNSIGNED, JOIN,
            )  # fmt: skip
            if score < 0:  # Rounding left no residual.
                tile, _score, _second = leading_tile(
                    summary_of(summaries, vocab, row), tiles, BANNED, tl.load(stored), tl.load(stored + 1), LARGEST, -1,
                    key_low, key_high, position, _RESIDUAL_STREAM, CHUNK, UNSIGNED, JOIN,
                )  # fmt: skip
            source = row_of(row_of(row_of(draft_logits, request_stride, request), slot_stride, slot), step_stride, step)
            p = _probability(open_tile(row_of(logits, stride, row), vocab, tile), stored)
            residual = tl.maximum(p - _probability(open_tile(source, draft_vocab, tile), stored + 3), 0.0)
            weights = tl.where(tl.max(residual) > 0, residual, p)
            last = pick_in_tile(weights, tile, key_low, key_high, position, _RESIDUAL_STREAM, UNSIGNED, JOIN)
        elif owned > 0:
            last = tl.load(sampled + 2 * row)
        run = load_run(drafts, draft_step, draft_stride, max_drafts, request, vocab)
        store_run(tokens, num_tokens, request, max_drafts, run, step, last)
