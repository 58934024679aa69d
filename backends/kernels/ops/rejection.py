"""Rejection sampling against a drafter's logits.

Every row is drawn as usual, which serves greedy requests and the row after the last draft. Then each draft is judged
from the two summaries, and only a request's first refused row is read again, for its residual. With `draft_columns`,
that row of the drafter's is first spread over the target's vocabulary, so the map adds no variant of the large kernels.
Block verification reads the residuals of more rows, and then corrects the verdicts.
"""

import dataclasses
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import stream
from portable_sampling.ops.rows import in_vocabulary
from portable_sampling.ops.tensors import MAX_DRAFTS, MAX_ROWS

from ...collect import implements
from ..common.blocks import by_tile, groups_from, job_block, load_logits, needs_job_loop, open_tile, own_jobs
from ..common.drafts import load_run, request_rows
from ..common.launch import Index, Matrix, Runtime, as_words, index, kernel, tile_count
from ..common.noise import read_key, uniform
from ..common.scalars import BANNED, LARGEST, TILE, clamp, clean, read_below, read_temperature, row_of
from ..sample.draw import draw_summarized
from ..sample.marked_draw import empty_leaders, launch_race
from ..sample.picks import Draws, leading_tile, pick_in_tile
from ..sample.processed import Processed, load_processed, logit_in_tile, open_processed, read_interval
from ..sample.summary import Rows, best_tile, mass_of_tiles, store_summary, summary_length, summary_of, tiles_in
from .acceptance import accept_drafts, empty_runs, store_run
from .marked_residual import race_residual, replace_last_tokens
from .verdicts import (
    ACCEPTED,
    DRAFTER,
    LOG_RATIO,
    REFUSED,
    SCALES,
    UNIFORM,
    USUAL,
    first_stop,
    judge_blocks,
    probability,
    residual_of,
)

_ACCEPT_STREAM = constexpr(stream.ACCEPT_STREAM)
_RESIDUAL_STREAM = constexpr(stream.RESIDUAL_STREAM)


class Target(NamedTuple):
    """The target's rows after their usual draw."""

    rows: Rows
    draws: Draws
    sampled: Tensor
    #: The summaries of the processed logits. Each has `planes` planes, and the first row's is number `first_summary`.
    summaries: Tensor
    planes: int = 2
    first_summary: int = 0
    #: None if the logits are processed already.
    processed: Processed | None = None


class Drafter(NamedTuple):
    drafts: Tensor
    row_starts: Tensor
    logits: Tensor
    columns: Tensor | None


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
    block: bool = False,
    marks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rows, draws = Rows.of(logits, slots, temperature, scaled), Draws.of(seeds, positions, stream.DRAW_STREAM)
    summary = runtime.summarize(runtime, rows)
    sampled = draw_summarized(runtime, rows, summary, None, None, draws, marks=marks).tokens
    if draft_logits is None:
        return accept_drafts(runtime, sampled, drafts, row_starts)
    drafter = Drafter(drafts, row_starts, draft_logits, draft_columns)
    return verify(runtime, Target(rows, draws, sampled, summary), drafter, block, marks)


def verify(
    runtime: Runtime, target: Target, drafter: Drafter, block: bool, marks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The results of `rejection_sample`."""
    rows, (drafts, row_starts, draft_logits, draft_columns) = target.rows, drafter
    if drafts.numel() == 0:
        return accept_drafts(runtime, target.sampled, drafts, row_starts)
    (requests, max_drafts), draft_vocab = drafts.shape, draft_logits.shape[2]
    num_residuals = requests * (max_drafts if block else 1)
    draft_summary = runtime.empty(torch.float32, requests, max_drafts, 2, summary_length(draft_vocab))
    verdicts = runtime.empty(torch.int32, requests, max_drafts)
    scales = runtime.empty(torch.float32, requests, max_drafts, SCALES.value)
    residuals = runtime.empty(torch.float32, num_residuals, 2, summary_length(rows.vocab))
    tokens, num_tokens = empty_runs(runtime, drafts)

    # Groups of the kernels' arguments.
    model = {
        "draft_logits": draft_logits,
        "slot_stride": draft_logits.stride(0),
        "step_stride": draft_logits.stride(1),
        "draft_vocab": draft_vocab,
        "starts": index(row_starts),
        "num_rows": rows.size,
        "max_drafts": max_drafts,
    }
    runs, slots = {"drafts": index(drafts), "draft_stride": drafts.stride(0)}, Index(rows.slots, rows.slot_step)
    usual = {
        "seeds": target.draws.seeds,
        "positions": Index(target.draws.positions, target.draws.position_step),
        "sampled": as_words(target.sampled),
        "summaries": target.summaries,
        "planes": target.planes,
        "first_summary": target.first_summary,
    }
    logits = {"logits": Matrix(rows.logits, rows.stride, rows.vocab), "slots": slots}
    judged = {"verdicts": verdicts, "scales": scales, "block": int(block)}
    processed = target.processed or Processed.none(scales, verdicts)
    variant = {"PROCESSED": target.processed is not None, "LOOPS": needs_job_loop(runtime, MAX_ROWS * MAX_DRAFTS)}

    settings = {"vocab": rows.vocab, "slots": slots, "num_slots": rows.num_slots, "temperature": rows.temperature}
    runtime.launch_blocks(
        _summarize_drafter, drafts.numel(), draft_vocab, settings, model, runs, summaries=draft_summary
    )
    columns = {
        "columns": verdicts if draft_columns is None else draft_columns,
        "mapped": int(draft_columns is not None),
    }
    groups = rows, model, runs, usual, judged, columns, processed
    runtime.launch_rows(_judge, drafts.numel(), *groups, draft_summaries=draft_summary, **variant)
    model["residual_stride"] = 0
    if draft_columns is not None and rows.size and rows.num_slots:
        if runtime.simt:
            spread = runtime.empty(draft_logits.dtype, num_residuals, rows.vocab)
            given = {"vocab": rows.vocab, "slots": slots, "columns": draft_columns, "spread": spread}
            runtime.launch_blocks(_spread, num_residuals, rows.vocab, given, model, judged)
        else:
            spread = _spread_in_torch(drafter, verdicts, rows.slots[:: rows.slot_step], block)
        model |= {"draft_logits": spread, "slot_stride": 0, "step_stride": 0}
        model |= {"draft_vocab": rows.vocab, "residual_stride": rows.vocab}
    groups_of_residuals = logits, model, judged, processed, {"residuals": residuals}
    has_many_blocks = needs_job_loop(runtime, num_residuals * tile_count(rows.vocab))
    blocks = runtime
    if runtime.simt and target.processed is not None:  # With the edits, two long blocks would spill registers.
        blocks = dataclasses.replace(runtime.roomy(), block_tiles=min(runtime.block_tiles, 16))
    blocks.launch_blocks(
        _summarize_residual, num_residuals, rows.vocab, *groups_of_residuals, **variant | {"LOOPS": has_many_blocks}
    )
    if block:
        sizes, loops = {"vocab": rows.vocab, "max_drafts": max_drafts}, variant["LOOPS"]
        runtime.launch_rows(
            judge_blocks, requests, sizes, scales=scales, residuals=residuals, verdicts=verdicts, LOOPS=loops
        )
    results = {"tokens": tokens, "num_tokens": num_tokens}
    runtime.launch_rows(_emit, requests, *groups_of_residuals, runs, usual, results, **variant)
    if marks is not None:
        leaders, own = empty_leaders(runtime, requests, rows.vocab), {"marks": marks, "mark_stride": marks.stride(0)}
        launch_race(runtime, race_residual, leaders, *groups_of_residuals, own, PROCESSED=variant["PROCESSED"])
        sizes = {"vocab": rows.vocab, "max_drafts": max_drafts}
        runtime.launch_rows(replace_last_tokens, requests, results, sizes, leaders=leaders)
    return tokens, num_tokens


def _spread_in_torch(drafter: Drafter, verdicts: Tensor, slots: Tensor, block: bool) -> Tensor:
    """`_spread` for a vector unit, on which a kernel would gather one logit at a time."""
    (num_slots, max_drafts, width), columns = drafter.logits.shape, drafter.columns
    assert columns is not None
    step = torch.arange(max_drafts, device=slots.device)
    if not block:
        step = ((verdicts != ACCEPTED.value).cumsum(1) == 0).sum(1, keepdim=True).clamp(max=max_drafts - 1)
    row = (drafter.row_starts[:-1, None].clamp(0, len(slots)) + step).clamp(max=len(slots) - 1)
    refused = drafter.logits[slots[row].long().clamp(0, num_slots - 1), step].flatten(0, 1)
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
def _logits_at(source: tensor, width: tensor, column: tensor) -> tensor:
    """A drafter's logits as float32, and -inf for a column outside its row."""
    x = tl.load(source + clamp(column, width - 1)).to(tl.float32)
    return tl.where((column >= 0) & (column < width), x, BANNED)


@triton.jit
def _normalize(
    summary: tensor, vocab: tensor, temperature: tensor, scales: tensor, CHUNK: constexpr
) -> tuple[tensor, tensor]:
    """The best logit and 1 / total mass, which are also stored for `probability`."""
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
    planes: tensor,
    first_summary: tensor,
    draft_summaries: tensor,
    verdicts: tensor,
    scales: tensor,
    block: tensor,
    columns: tensor,
    mapped: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    PROCESSED: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    LOOPS: constexpr,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> None:
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for entry in range(tl.program_id(0), jobs_end, jobs_step):
        step, row, slot, draft = _locate(
            entry, vocab, slots, slot_step, num_slots,
            starts, start_step, num_rows, max_drafts, drafts, draft_step, draft_stride,
        )  # fmt: skip
        verdict, stored, u = tl.full((), USUAL, tl.int32), scales + entry * SCALES, 0.0
        if slot >= 0:
            usual = tl.load(sampled + 2 * row)
            row_temperature, greedy = read_temperature(temperature, slot, 0)
            verdict = tl.where(usual == draft, ACCEPTED, USUAL)
            if (greedy == 0) & (usual >= 0):
                target_temperature = tl.where(scaled != 0, 1.0, row_temperature)
                summary = row_of(summaries, planes * tiles_in(vocab), first_summary + row)
                best, share = _normalize(summary, vocab, target_temperature, stored, CHUNK)
                if PROCESSED:
                    low, high, only = read_interval(lows, highs, only_tokens, row, PROCESSED)
                    x = open_processed(
                        row_of(logits, stride, row), vocab, draft // TILE,
                        records, record_stride, mask, seen, counts, counts_stride,
                        row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
                    )  # fmt: skip
                    target = logit_in_tile(x, draft)
                else:
                    target = clean(tl.load(row_of(logits, stride, row) + draft))
                draft_summary = summary_of(draft_summaries, draft_vocab, entry)
                draft_best, draft_share = _normalize(
                    draft_summary, draft_vocab, row_temperature, stored + DRAFTER, CHUNK
                )
                source = row_of(row_of(draft_logits, slot_stride, slot), step_stride, step)
                column = draft
                if mapped != 0:
                    column = tl.load(columns + draft)
                drafted = clean(_logits_at(source, draft_vocab, column))

                key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
                uniforms = uniform(key_low, key_high, position, _ACCEPT_STREAM, 0, TILE, UNSIGNED, JOIN)
                u = tl.max(tl.where(tl.arange(0, TILE) == step * block, uniforms, 0.0))
                # In logarithms, since both probabilities may be too small for float32.
                log_p, log_q = (target - best) / target_temperature, (drafted - draft_best) / row_temperature
                verdict = tl.where(tl.log(u * draft_share / share) + log_q < log_p, ACCEPTED, REFUSED)
                tl.store(stored + LOG_RATIO, log_p - log_q + tl.log(share / draft_share))
        tl.store(stored + UNIFORM, u)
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
    residual_stride: tensor,
    verdicts: tensor,
    scales: tensor,
    block: tensor,
    columns: tensor,
    spread: tensor,
    TILES: constexpr,
) -> None:
    """The drafter's logits for each residual, by the target's ids."""
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        number, first = job_block(job, vocab, TILES)
        request, step, target_weight = residual_of(number, verdicts, scales, max_drafts, block)
        start, _ = request_rows(starts, start_step, request, num_rows)
        if target_weight >= 0:
            slot, token = tl.load(slots + (start + step) * slot_step), first + tl.arange(0, TILES * TILE)
            source = row_of(row_of(draft_logits, slot_stride, slot), step_stride, step)
            x = _logits_at(source, draft_vocab, tl.load(columns + token, mask=token < vocab, other=-1))
            tl.store(row_of(spread, vocab, number) + token, x.to(spread.dtype.element_ty), mask=token < vocab)


@kernel("logits", "stride", "vocab", "draft_logits", "slot_stride", "step_stride", "draft_vocab", "residual_stride")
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
    PROCESSED: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    TILES: constexpr,
    LOOPS: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), jobs_end, jobs_step):
        number, first = job_block(job, vocab, TILES)
        request, step, target_weight = residual_of(number, verdicts, scales, max_drafts, block)
        start, _ = request_rows(starts, start_step, request, num_rows)
        if target_weight >= 0:
            row, stored = start + step, scales + (request * max_drafts + step) * SCALES
            slot = tl.load(slots + row * slot_step)
            source = row_of(row_of(row_of(draft_logits, residual_stride, number), slot_stride, slot), step_stride, step)
            low, high, only = read_interval(lows, highs, only_tokens, row, PROCESSED)
            x = load_processed(
                row_of(logits, stride, row), vocab, first, groups_from(first, TILES, GROUP),
                records, record_stride, mask, seen, counts, counts_stride,
                row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
            )  # fmt: skip
            p = probability(x, stored) * target_weight
            q = probability(load_logits(source, draft_vocab, first, TILES, GROUP, SIMT), stored + DRAFTER)
            mass = tl.sum(by_tile(tl.maximum(p - q, 0.0)), axis=1)
            # As a summary whose live tiles all have the maximum 0.
            summary, tile = summary_of(residuals, vocab, number), first // TILE + tl.arange(0, TILES)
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
    planes: tensor,
    first_summary: tensor,
    verdicts: tensor,
    scales: tensor,
    block: tensor,
    residuals: tensor,
    tokens: tensor,
    num_tokens: tensor,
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
    PROCESSED: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    LOOPS: constexpr,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for request in range(tl.program_id(0), jobs_end, jobs_step):
        start, owned = request_rows(starts, start_step, request, num_rows)
        step, refused = first_stop(verdicts, request, max_drafts)
        row, last = start + step, -1
        if refused:
            slot, stored = tl.load(slots + row * slot_step), scales + (request * max_drafts + step) * SCALES
            number = tl.where(block != 0, request * max_drafts + step, request)
            _request, _step, target_weight = residual_of(number, verdicts, scales, max_drafts, block)
            key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
            tile, score, _ = leading_tile(
                summary_of(residuals, vocab, number), tiles, BANNED, 0.0, 1.0, LARGEST, -1,
                key_low, key_high, position, _RESIDUAL_STREAM, CHUNK, UNSIGNED, JOIN,
            )  # fmt: skip
            if score < 0:  # Rounding left no residual.
                tile, _score, _second = leading_tile(
                    row_of(summaries, planes * tiles, first_summary + row), tiles, BANNED,
                    tl.load(stored), tl.load(stored + 1), LARGEST, -1,
                    key_low, key_high, position, _RESIDUAL_STREAM, CHUNK, UNSIGNED, JOIN,
                )  # fmt: skip
            source = row_of(row_of(row_of(draft_logits, residual_stride, number), slot_stride, slot), step_stride, step)
            low, high, only = read_interval(lows, highs, only_tokens, row, PROCESSED)
            x = open_processed(
                row_of(logits, stride, row), vocab, tile,
                records, record_stride, mask, seen, counts, counts_stride,
                row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
            )  # fmt: skip
            p, q = probability(x, stored), probability(open_tile(source, draft_vocab, tile), stored + DRAFTER)
            residual = tl.maximum(p * target_weight - q, 0.0)
            weights = tl.where(tl.max(residual) > 0, residual, p)
            last = pick_in_tile(weights, tile, key_low, key_high, position, _RESIDUAL_STREAM, UNSIGNED, JOIN)
        elif owned > 0:
            last = tl.load(sampled + 2 * row)
        run = load_run(drafts, draft_step, draft_stride, max_drafts, request, vocab)
        store_run(tokens, num_tokens, request, max_drafts, run, step, last)
