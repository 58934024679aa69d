"""Log-probabilities, ranks and entropy, from the moments that one pass over the logits gives."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import rows as row_rules

from ...collect import implements
from ..common.blocks import groups_from, job_block, load_logits, needs_job_loop, own_jobs
from ..common.launch import Index, IndexMatrix, Runtime, index, index_matrix, kernel, matrix, optional_index
from ..common.scalars import BANNED, LARGEST, LOG2E, MAX_INT, TILE, clean, read_below, read_temperature, row_of
from ..common.soft_cap import soft_capped
from ..sample.edits import Edits
from ..sample.moments import DEEPEST, PLANES, RAW, Modes, is_scored_after_cuts, read_mode, store_moments
from ..sample.picks import Draws, read_forced
from ..sample.processed import Processed, load_processed, logit_in_tile, open_processed, read_interval
from ..sample.summary import Rows, best_tile, load_summary, mass_of_tiles, summary_length, tiles_in

_LANES = constexpr(256)
#: The largest k that the kernels select, which takes them longer as it grows.
SORT_ABOVE = 2048
_SORTED_AT_ONCE = 2**23  # Logits. Each takes about 32 bytes while it is sorted.

_RANKED_TILES = 4  # With edits, Intel's CPU runtime cannot build the kernel for more tiles at once.


class ByMode(NamedTuple):
    """What the scores need if a slot's mode may be other than raw."""

    rows: Rows
    processed: Processed
    modes: Modes
    draws: Draws


@implements
def token_logprobs(runtime: Runtime, logits: Tensor, token_ids: Tensor) -> Tensor:
    logprobs = runtime.empty(torch.float32, *token_ids.shape)
    if logprobs.numel():
        summary = _summarize(runtime, logits)
        runtime.launch_rows(
            _look_up,
            logits.shape[0],
            logits=matrix(logits),
            summaries=summary,
            ids=index_matrix(token_ids),
            logprobs=logprobs,
        )
    return logprobs


@implements
def entropy(runtime: Runtime, logits: Tensor) -> Tensor:
    result = runtime.empty(torch.float32, logits.shape[0])
    runtime.launch_rows(
        _entropy, logits.shape[0], vocab=logits.shape[1], summaries=_summarize(runtime, logits), result=result
    )
    return result


@implements
def topk_logprobs(runtime: Runtime, logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    return scores(runtime, logits, tokens, _summarize(runtime, logits, tokens), k)[:3]


def scores(
    runtime: Runtime,
    logits: Tensor,
    tokens: Tensor,
    moments: Tensor,
    k: int,
    token_ids: Tensor | None = None,
    entropy: bool = False,
    drawn: bool = False,
    by_mode: ByMode | None = None,
    edits: Edits | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """What `topk_logprobs`, `token_logprobs` and `entropy` return.

    `drawn` says that the tokens were drawn after the moments were taken. The moments then hold no ranks, and the scores
    of a row without a token are 0. With `by_mode`, the moments are those of `sample.side_outputs`. Without it, a
    runtime with a soft cap needs the call's `edits`, and a k of at most SORT_ABOVE.
    """
    if k > SORT_ABOVE and by_mode is None:
        scored = scores(runtime, logits, tokens, moments, 0, token_ids, entropy, drawn)
        return with_sorted_logprobs(runtime, logits, scored, k, drawn)

    rows = logits.shape[0]
    ids, logprobs = runtime.empty(torch.int64, rows, 1 + k), runtime.empty(torch.float32, rows, 1 + k)
    ranks, entropies = runtime.empty(torch.int64, rows), runtime.empty(torch.float32, rows if entropy else 0)
    named = runtime.empty(torch.float32, rows, 0 if token_ids is None else token_ids.shape[1])
    has_named = token_ids is not None and token_ids.shape[1] > 0
    (runtime.roomy() if runtime.capped else runtime).launch_rows(
        _score,
        rows,
        *_mode_arguments(by_mode, edits, moments, index(tokens).pointer),
        logits=matrix(logits),
        summaries=moments,
        tokens=index(tokens),
        drawn=int(drawn),
        k=k,
        ids=ids,
        logprobs=logprobs,
        ranks=ranks,
        named_ids=index_matrix(token_ids) if token_ids is not None and has_named else IndexMatrix(*index(tokens), 0, 0),
        named=named if has_named else logprobs,
        has_entropy=int(entropy),
        entropies=entropies if entropy else logprobs,
        PROCESSED=by_mode is not None,
        ROW_TILES=runtime.row_tiles if by_mode is None and not runtime.capped else _RANKED_TILES,
        LOOPS=needs_job_loop(runtime, rows),
    )
    return ids, logprobs, ranks, named, entropies


def _mode_arguments(by_mode: ByMode | None, edits: Edits | None, floats: Tensor, words: Tensor) -> tuple[Any, ...]:
    """Without modes they are dummies, which are never read."""
    rows = Rows(floats, 0, 0, words, 0, 0, floats, 0)
    rows, processed, modes, draws = by_mode or (
        rows,
        Processed(*edits or Edits.none(words), floats, floats, words),
        Modes.none(words),
        Draws.none(words),
    )
    by_slot = {"slots": Index(rows.slots, rows.slot_step), "num_slots": rows.num_slots, "temperature": rows.temperature}
    return processed, modes, by_slot, {"forced": Index(draws.forced, draws.forced_step)}


def with_sorted_logprobs(
    runtime: Runtime, logits: Tensor, scored: tuple[Tensor, ...], k: int, drawn: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Extend what `scores` gave for k = 0 by sorting whole rows, which costs the same for any k."""
    ids = runtime.empty(torch.int64, logits.shape[0], 1 + k)
    ids[:, :1], _, ranks, named, entropies = scored
    rows_at_once = max(_SORTED_AT_ONCE // logits.shape[1], 1)
    for first in range(0, logits.shape[0], rows_at_once):
        part = slice(first, first + rows_at_once)
        values = row_rules.clean(logits[part]) + 0.0  # A radix sort would tell -0 from 0.
        ids[part, 1:] = values.argsort(dim=1, descending=True, stable=True)[:, :k]
    logprobs = token_logprobs(runtime, logits, ids)
    if drawn:
        logprobs.masked_fill_(ids[:, :1] < 0, 0)
        ids[:, 1:].masked_fill_(ids[:, :1] < 0, 0)
    return ids, logprobs, ranks, named, entropies


def empty_moments(runtime: Runtime, logits: Tensor, k: int = 0) -> Tensor:
    return runtime.empty(torch.float32, logits.shape[0], PLANES.value, summary_length(logits.shape[1]))


def _summarize(runtime: Runtime, logits: Tensor, tokens: Tensor | None = None) -> Tensor:
    summary = empty_moments(runtime, logits)
    ranked = optional_index(tokens, summary.view(torch.int32))
    runtime.launch_blocks(_summarize_moments, *logits.shape, logits=matrix(logits), tokens=ranked, summaries=summary)
    return summary


@triton.jit
def logit_of(row: tensor, token: tensor, cap: tensor = None) -> tensor:
    """-inf for token -1. A `cap` is only for a GPU, which rounds a scalar as it rounds a vector."""
    x = tl.load(row + tl.maximum(token, 0))
    if cap is not None:
        x = soft_capped(x, cap, True)
    return tl.where(token >= 0, clean(x), BANNED)


@triton.jit
def store_named(
    row: tensor,
    vocab: tensor,
    ids: tensor,
    id_step: tensor,
    count: tensor,
    best: tensor,
    total: tensor,
    logprobs: tensor,
    cap: tensor = None,
) -> None:
    for first in range(0, count, _LANES):
        at = first + tl.arange(0, _LANES)
        token = read_below(ids, id_step, tl.minimum(at, count - 1), vocab)
        tl.store(logprobs + at, logit_of(row, token, cap) - best - tl.log(total), mask=at < count)


@triton.jit
def entropy_of(
    summary: tensor, tiles: tensor, best: tensor, total: tensor, temperature: tensor, CHUNK: constexpr
) -> tensor:
    moment = 0.0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        top, mass = load_summary(summary, tiles, tile, best, temperature)
        depth = tl.maximum((top - best) / temperature, DEEPEST)
        within = tl.load(summary + 2 * tiles + tile, mask=tile < tiles, other=0.0)
        moment += tl.sum(mass * depth + tl.exp2(depth * LOG2E) * within)
    return tl.log(total) - moment / total


@triton.jit
def as_given(tokens: tensor, token_step: tensor, row: tensor) -> tensor:
    """A row's entry of a `launch.index` as int64, whatever its value."""
    low, high = tl.load(tokens + row * token_step), tl.load(tokens + row * token_step + (token_step - 1))
    given = tl.where(token_step == 1, low.to(tl.int64), (high.to(tl.int64) << 32) + low.to(tl.int64))
    return given + (((token_step == 2) & (low < 0)).to(tl.int64) << 32)


@triton.jit
def _normalizer(summary: tensor, tiles: tensor, temperature: tensor, CHUNK: constexpr) -> tuple[tensor, tensor]:
    """The best logit and the total mass relative to it, finite and at least 1 even in a row with nothing left."""
    best, _ = best_tile(summary, tiles, CHUNK)
    best = tl.maximum(best, -LARGEST)
    return best, tl.maximum(mass_of_tiles(summary, tiles, BANNED, best, temperature, CHUNK), 1.0)


@kernel("logits", "stride", "vocab")
def _summarize_moments(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    tokens: tensor,
    token_step: tensor,
    summaries: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        source, moments = row_of(logits, stride, row), row_of(summaries, PLANES * tiles, row)
        x = load_logits(source, vocab, first, TILES, GROUP, SIMT)
        if token_step > 0:
            store_moments(moments, tiles, first, x, logit_of(source, read_below(tokens, token_step, row, vocab)))
        else:
            store_moments(moments, tiles, first, x, None)


@kernel()
def _look_up(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    summaries: tensor,
    ids: tensor,
    id_step: tensor,
    id_stride: tensor,
    count: tensor,
    logprobs: tensor,
    CHUNK: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        best, total = _normalizer(row_of(summaries, PLANES * tiles, row), tiles, 1.0, CHUNK)
        own_ids, own_logprobs = row_of(ids, id_stride * id_step, row), row_of(logprobs, count, row)
        store_named(row_of(logits, stride, row), vocab, own_ids, id_step, count, best, total, own_logprobs)


@kernel()
def _entropy(jobs: tensor, vocab: tensor, summaries: tensor, result: tensor, CHUNK: constexpr) -> None:
    tiles = tiles_in(vocab)
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        summary = row_of(summaries, PLANES * tiles, row)
        best, total = _normalizer(summary, tiles, 1.0, CHUNK)
        tl.store(result + row, entropy_of(summary, tiles, best, total, 1.0, CHUNK))


@triton.jit
def _head_after(x: tensor, tile: tensor, vocab: tensor, value: tensor, taken: tensor) -> tuple[tensor, tensor]:
    """A tile's best value among the tokens that rank after the taken one, and the tile, or LARGEST if it has none."""
    token = tile * TILE + tl.arange(0, TILE)
    rest = (token < vocab) & ((x < value) | ((x == value) & (token > taken)))
    return tl.max(tl.where(rest, x, BANNED)), tl.min(tl.where(rest, tl.cast(tile, tl.float32), LARGEST))


@triton.jit
def _store_best(
    source: tensor,
    vocab: tensor,
    summary: tensor,
    best: tensor,
    total: tensor,
    temperature: tensor,
    k: tensor,
    ids: tensor,
    logprobs: tensor,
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
    CHUNK: constexpr,
) -> None:
    """Write the k best tokens to columns 1 to k, by merging the tiles. A tile's head is its best value not yet taken.

    A lane stands for every CHUNK-th tile. It holds the best of their heads and the first tile that has it, or LARGEST
    when all are spent. That tile's number is a float, because Ascend's compiler crashes on an integer vector that a
    loop carries and an address depends on.
    """
    tiles, lane = tiles_in(vocab), tl.arange(0, CHUNK)
    heads, owners = tl.full((CHUNK,), BANNED, tl.float32), tl.where(lane < tiles, lane.to(tl.float32), LARGEST)
    for first in range(0, tiles, CHUNK):
        tile = first + lane
        top = tl.load(summary + tile, mask=tile < tiles, other=BANNED)
        heads, owners = tl.maximum(heads, top), tl.where(top > heads, tile.to(tl.float32), owners)

    previous, taken = LARGEST, -1
    for column in range(1, 1 + k):
        value = tl.max(heads)
        opened = tl.min(tl.where(heads == value, owners, LARGEST)).to(tl.int32)
        x = open_processed(
            source, vocab, opened, records, record_stride, mask, seen, counts, counts_stride,
            row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
        )  # fmt: skip
        # The head comes from another kernel, whose compiler may have rounded the cap or the edits differently.
        if PROCESSED or CAPPED:
            value, _ = _head_after(x, opened, vocab, previous, taken)
        candidate = opened * TILE + tl.arange(0, TILE)
        waiting = (x == value) & (candidate > tl.where(value < previous, -1, taken))
        previous, taken = value, tl.min(tl.where(waiting, candidate, MAX_INT))
        head, owner = _head_after(x, opened, vocab, value, taken)
        for first in range(0, tiles, CHUNK):
            other = first + opened % CHUNK
            if (other != opened) & (other < tiles):
                rivals = open_processed(
                    source, vocab, other, records, record_stride, mask, seen, counts, counts_stride,
                    row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
                )  # fmt: skip
                rival, where = _head_after(rivals, other, vocab, value, taken)
                owner = tl.where((rival > head) | ((rival == head) & (where < owner)), where, owner)
                head = tl.maximum(head, rival)
        heads, owners = tl.where(owners == opened, head, heads), tl.where(owners == opened, owner, owners)
        tl.store(ids + column, taken.to(tl.int64))
        tl.store(logprobs + column, (value - best) / temperature - tl.log(total))


@triton.jit
def _rank_from_moments(summary: tensor, tiles: tensor, CHUNK: constexpr) -> tensor:
    rank = 0.0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        rank += tl.sum(tl.load(summary + 3 * tiles + tile, mask=tile < tiles, other=0.0))
    return rank


@triton.jit
def _rank_from_tiles(
    source: tensor,
    vocab: tensor,
    summary: tensor,
    logit: tensor,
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
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> tensor:
    """How many logits reach a finite one. Only the tiles that reach it are read, and nearby ones are read together."""
    tiles, rank = tiles_in(vocab), 0.0
    for start in range(0, tiles, CHUNK):
        tile = start + tl.arange(0, CHUNK)
        waiting = tl.where(tl.load(summary + tile, mask=tile < tiles, other=BANNED) >= logit, tile, MAX_INT)
        first = tl.min(waiting)
        while first < MAX_INT:
            last = tl.max(tl.where(waiting < first + ROW_TILES, waiting, first))
            x = load_processed(
                source, tl.minimum((last + 1) * TILE, vocab), first * TILE, groups_from(first * TILE, ROW_TILES, GROUP),
                records, record_stride, mask, seen, counts, counts_stride,
                row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
            )  # fmt: skip
            rank += tl.sum(tl.sum(tl.where(x >= logit, 1.0, 0.0), axis=1))
            first = tl.min(tl.where(waiting > last, waiting, MAX_INT))
    return rank


@triton.jit
def _store_zeros(pointer: tensor, count: tensor) -> None:
    for first in range(0, count, _LANES):
        column = first + tl.arange(0, _LANES)
        tl.store(pointer + column, tl.zeros((_LANES,), pointer.dtype.element_ty), mask=column < count)


@kernel()
def _score(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    summaries: tensor,
    tokens: tensor,
    token_step: tensor,
    drawn: tensor,
    k: tensor,
    ids: tensor,
    logprobs: tensor,
    ranks: tensor,
    named_ids: tensor,
    named_step: tensor,
    named_stride: tensor,
    num_named: tensor,
    named: tensor,
    has_entropy: tensor,
    entropies: tensor,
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
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    forced: tensor,
    forced_step: tensor,
    PROCESSED: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    LOOPS: constexpr,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> None:
    tiles = tiles_in(vocab)
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for row in range(tl.program_id(0), jobs_end, jobs_step):
        own_ids, own_logprobs = row_of(ids, 1 + k, row), row_of(logprobs, 1 + k, row)
        own_named_ids, own_named = row_of(named_ids, named_stride * named_step, row), row_of(named, num_named, row)
        token, rank, entropy = read_below(tokens, token_step, row, vocab), 0, 0.0
        if (drawn != 0) & (token < 0):
            _store_zeros(own_ids + 1, k)
            _store_zeros(own_logprobs, 1 + k)
            _store_zeros(own_named, num_named)
        else:
            source, summary_row, slot, own_stride, row_temperature = row_of(logits, stride, row), row, 0, 0, 1.0
            low, high, only = BANNED, LARGEST, -1
            if CAPPED:
                own_stride = record_stride
            if PROCESSED:
                # A padding row never gets here, but Intel's CPU runtime loads its settings all the same.
                slot = tl.maximum(read_below(slots, slot_step, row, num_slots), 0)
                mode = read_mode(modes, slot)
                row_temperature, greedy = read_temperature(temperature, slot, mode == RAW)
                own_stride = tl.where(mode == RAW, -record_stride if CAPPED else 0, record_stride)
                if is_scored_after_cuts(mode, greedy, read_forced(forced, forced_step, row, vocab) >= 0, has_cuts):
                    low, high, only = read_interval(lows, highs, only_tokens, row, True)
                    summary_row += jobs
            summary = row_of(summaries, PLANES * tiles, summary_row)
            best, total = _normalizer(summary, tiles, row_temperature, CHUNK)

            logit = BANNED
            if PROCESSED or CAPPED:
                for column in range(-1, num_named):  # The row's own token comes first.
                    listed = token
                    if column >= 0:
                        listed = read_below(own_named_ids, named_step, column, vocab)
                    x = open_processed(
                        source, vocab, tl.maximum(listed, 0) // TILE, records, own_stride, mask, seen, counts,
                        counts_stride, row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED,
                    )  # fmt: skip
                    value = tl.where(listed >= 0, logit_in_tile(x, tl.maximum(listed, 0)), BANNED)
                    logit = tl.where(column < 0, value, logit)
                    if column >= 0:
                        tl.store(own_named + column, (value - best) / row_temperature - tl.log(total))
            else:
                logit = logit_of(source, token)
                store_named(source, vocab, own_named_ids, named_step, num_named, best, total, own_named)
            tl.store(own_logprobs, (logit - best) / row_temperature - tl.log(total))

            rank = tl.where(token < 0, 0, vocab)
            if logit > BANNED:
                if drawn != 0:
                    rank = _rank_from_tiles(
                        source, vocab, summary, logit, records, own_stride, mask, seen, counts, counts_stride,
                        row, slot, low, high, only, PROCESSED, GROUP, SIMT, CAPPED, ROW_TILES, CHUNK,
                    ).to(tl.int32)  # fmt: skip
                else:
                    rank = _rank_from_moments(summary, tiles, CHUNK).to(tl.int32)
            if has_entropy != 0:
                entropy = entropy_of(summary, tiles, best, total, row_temperature, CHUNK)
            if k > 0:
                _store_best(
                    source, vocab, summary, best, total, row_temperature, k, own_ids, own_logprobs, records,
                    own_stride, mask, seen, counts, counts_stride, row, slot, low, high, only,
                    PROCESSED, GROUP, SIMT, CAPPED, CHUNK,
                )  # fmt: skip
        tl.store(own_ids, as_given(tokens, token_step, row))
        tl.store(ranks + row, tl.cast(rank, tl.int64))
        if has_entropy != 0:
            tl.store(entropies + row, entropy)
