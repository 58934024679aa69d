"""The k best tokens, and a row's other scores, from its moments.

The k best tokens lie in the k spans with the best maxima. They are collected from there in the order of their ids, cut
down to a few more than k, and each is then put in its column by counting those that come before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..collect import implements
from ..kernels.common.launch import IndexMatrix, Runtime, index, index_matrix, kernel, matrix
from ..kernels.common.scalars import BANNED, LARGEST, TILE, clean, read_below, row_of
from ..kernels.ops.logprobs import SORT_ABOVE, as_given, entropy_of, logit_of, store_named, with_sorted_logprobs
from ..kernels.sample.edits import Edits, recorded_cap
from ..kernels.sample.moments import PLANES
from ..kernels.sample.summary import best_of, mass_of_tiles, summary_length, tiles_in
from .lists import SHORTLIST, append, bracket, compact, from_key, list_above, load_for_all, order_key
from .source import Source, block_shape, open_listed
from .summary import SPAN, Moments, summarize_ranked

# Up to this k, whole tiles are the spans and one program does everything.
_SHORT_K = 96
_PLACING_WARPS = 4
# A row's scratch memory begins with its number of candidates, its best logit, the log of its total mass, and whether
# its scores are to be 0.
_HEADER = constexpr(16)


@implements
def topk_logprobs(runtime: Runtime, logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    moments = empty_moments(runtime, logits, k)
    summarize_ranked(runtime, logits, tokens, Moments.of(moments))
    ids, logprobs, ranks, _, _ = scores(runtime, logits, tokens, moments, k, ranked=True)
    return ids, logprobs, ranks


def empty_moments(runtime: Runtime, logits: Tensor, k: int) -> Tensor:
    planes = PLANES.value + (_SHORT_K < k <= SORT_ABOVE) * TILE.value // SPAN.value
    return runtime.empty(torch.float32, logits.shape[0], planes, summary_length(logits.shape[1]))


def scores(
    runtime: Runtime,
    logits: Tensor,
    tokens: Tensor,
    moments: Tensor,
    k: int,
    token_ids: Tensor | None = None,
    entropy: bool = False,
    ranked: bool = False,
    drawn: bool = False,
    edits: Edits | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """What `topk_logprobs`, `token_logprobs` and `entropy` return.

    `ranked` says that the moments hold the ranks. `drawn` says that the tokens come from `sample`, and then the scores
    of a row without a token are 0. A runtime with a soft cap needs the call's `edits`, and a k of at most SORT_ABOVE.
    """
    if k > SORT_ABOVE:
        scored = scores(runtime, logits, tokens, moments, 0, token_ids, entropy, ranked, drawn)
        return with_sorted_logprobs(runtime, logits, scored, k, drawn)

    (rows, vocab), long, shape = logits.shape, k > _SHORT_K, block_shape(runtime, logits)
    ids, logprobs = runtime.empty(torch.int64, rows, 1 + k), runtime.empty(torch.float32, rows, 1 + k)
    ranks, entropies = runtime.empty(torch.int64, rows), runtime.empty(torch.float32, rows if entropy else 0)
    named = runtime.empty(torch.float32, rows, 0 if token_ids is None else token_ids.shape[1])

    # Candidates are cut down to `limit` at the end, and whenever another block might not fit.
    limit = -(-(k + k // 16) // 16) * 16 if long else SHORTLIST.value
    capacity = -(-min(4 * limit + shape["ROW_TILES"] * TILE.value, vocab + SHORTLIST.value) // 16) * 16 if k else 0
    length = -(-(_HEADER.value + 2 * capacity + max(summary_length(vocab), 2 * limit)) // 16) * 16
    lists = {"scratch": runtime.empty(torch.int32, rows, length), "scratch_stride": length, "capacity": capacity}
    best = {"k": k, "ids": ids, "logprobs": logprobs}
    runtime.launch_rows(
        _score,
        rows,
        Moments.of(moments),
        lists,
        best,
        logits=matrix(logits),
        tokens=index(tokens),
        records=lists["scratch"] if edits is None else edits.records,
        record_stride=0 if edits is None else edits.record_stride,
        limit=limit,
        ranked=int(ranked),
        drawn=int(drawn),
        ranks=ranks,
        named_ids=index_matrix(token_ids)
        if token_ids is not None and named.numel()
        else IndexMatrix(*index(tokens), 0, 0),
        named=named if named.numel() else logprobs,
        has_entropy=int(entropy),
        entropies=entropies if entropy else logprobs,
        SPAN=SPAN.value if long else TILE.value,
        **shape,
    )
    if long:
        parts = -(-limit // SHORTLIST.value)
        runtime.launch(_place_long, rows * parts, lists, best, parts=parts, warps=_PLACING_WARPS)
    return ids, logprobs, ranks, named, entropies


@triton.jit
def _rank(source: Source, logit: tensor, ranked: tensor, ROW_TILES: constexpr, CHUNK: constexpr) -> tensor:
    """How many logits reach this one: from the moments, or else from the tiles that do."""
    tiles, rank = tiles_in(source.vocab), 0
    if logit == BANNED:
        rank = source.vocab
    elif ranked != 0:
        for first in range(0, tiles, CHUNK):
            tile = first + tl.arange(0, CHUNK)
            rank += tl.sum(tl.load(source.summary + 3 * tiles + tile, mask=tile < tiles, other=0.0)).to(tl.int32)
    else:
        listed = list_above(source.summary, tiles, _next_below(logit), None, None, source.tile_list, CHUNK)
        for block in range(tl.cdiv(listed, ROW_TILES)):
            rank += tl.sum((open_listed(source, listed, block, ROW_TILES, TILE)[0] >= logit).to(tl.int32))
    return rank


@triton.jit
def _next_below(x: tensor) -> tensor:
    """Unlike `just_below`, it steps over no value. The two zeros are one value."""
    return from_key(tl.where(x == 0, -1, order_key(x)) - 1)


@triton.jit
def _candidate_ids(source: Source) -> tensor:
    return (source.buffer + source.capacity).to(tl.pointer_type(tl.int32))


@triton.jit
def _collect_best(
    source: Source, best: tensor, k: tensor, limit: tensor, SPAN: constexpr, ROW_TILES: constexpr, CHUNK: constexpr
) -> tensor:
    """Leave at most `limit` tokens in the buffer, among them the k best of those above -inf. Returns how many."""
    tiles, ids = tiles_in(source.vocab), _candidate_ids(source)
    maxima, spans = source.summary + tiles * (0 if SPAN == TILE else PLANES), tiles * (TILE // SPAN)
    floor = tl.full((), BANNED, tl.float32)
    threshold, tied, tie_room = bracket(maxima, spans, floor, best, k, k + k // 4 + 7, CHUNK // 8, 8)
    listed = list_above(maxima, spans, threshold, tied, tie_room, source.tile_list, CHUNK)
    size, to_enter, blocks = 0, threshold, tl.cdiv(listed, ROW_TILES * TILE // SPAN)
    for block in range(blocks):
        x, tokens = open_listed(source, listed, block, ROW_TILES, SPAN)
        size = append(x, tokens, to_enter, size, None, source.buffer, ids, True)
        if size > tl.where(block == blocks - 1, limit, 4 * limit):
            tl.debug_barrier()
            threshold, tied, tie_room = bracket(source.buffer, size, threshold, best, k, limit, CHUNK // 8, 2)
            size = compact(source.buffer, ids, size, True, threshold, tied, tie_room, CHUNK)
            to_enter = tl.maximum(threshold, tied)  # A later token loses a tie.
    tl.store(source.buffer + size + tl.arange(0, 16), BANNED)  # `_place` reads a little past the end.
    return size


@triton.jit
def _fill_with_banned(source: Source, size: tensor, k: tensor, blank: tensor, ids: tensor, logprobs: tensor) -> None:
    """The columns that too few candidates leave go to the first tokens at -inf, which are among the first k."""
    for first in range(0, k, 2 * SHORTLIST):
        token = first + tl.arange(0, 2 * SHORTLIST)
        banned = (clean(tl.load(source.logits + token, mask=token < k, other=0.0)) == BANNED).to(tl.int32)
        column = size + tl.cumsum(banned)
        tl.store(ids + column, tl.where(blank, 0, token).to(tl.int64), mask=(banned != 0) & (column <= k))
        tl.store(logprobs + column, tl.where(blank, 0.0, BANNED), mask=(banned != 0) & (column <= k))
        size += tl.sum(banned)


@triton.jit
def _place(
    values: tensor,
    tokens: tensor,
    size: tensor,
    first: tensor,
    best: tensor,
    log_total: tensor,
    blank: tensor,
    k: tensor,
    ids: tensor,
    logprobs: tensor,
    AT_ONCE: constexpr,
) -> None:
    """Write SHORTLIST candidates, from `first`, to their columns. In a `blank` row their scores are 0."""
    own = first + tl.arange(0, SHORTLIST)
    x = tl.load(values + own, mask=own < size, other=LARGEST)
    below, before = _next_below(x), tl.zeros((SHORTLIST, AT_ONCE), tl.int32)
    for start in range(0, size, 2 * AT_ONCE):
        for half in tl.static_range(2):
            earlier = tl.arange(0, AT_ONCE)[None, :] + half * AT_ONCE < (own - start)[:, None]
            others = load_for_all(values, start + half * AT_ONCE, SHORTLIST, AT_ONCE)
            before += (others > tl.where(earlier, below[:, None], x[:, None])).to(tl.int32)
    column = 1 + tl.sum(before, axis=1)
    wanted = (own < size) & (column <= k)
    tl.store(ids + column, tl.where(blank, 0, tl.load(tokens + own, mask=own < size)).to(tl.int64), mask=wanted)
    tl.store(logprobs + column, tl.where(blank, 0.0, x - best - log_total), mask=wanted)


@kernel("logits", "stride", "vocab", "moments", "scratch", "scratch_stride", "capacity")
def _score(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    moments: tensor,
    planes: tensor,
    scratch: tensor,
    scratch_stride: tensor,
    capacity: tensor,
    tokens: tensor,
    token_step: tensor,
    k: tensor,
    limit: tensor,
    ids: tensor,
    logprobs: tensor,
    ranked: tensor,
    drawn: tensor,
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
    SPAN: constexpr,
    CAPPED: constexpr,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> None:
    row, tiles = tl.program_id(0), tiles_in(vocab)
    header, summary = row_of(scratch, scratch_stride, row), row_of(moments, planes * tiles, row)
    buffer, span_list = header.to(tl.pointer_type(tl.float32)) + _HEADER, header + _HEADER + 2 * capacity
    cap = recorded_cap(row_of(records, record_stride, row)) if CAPPED else None
    source = Source(
        row_of(logits, stride, row), vocab, (), summary, span_list, buffer, capacity, (cap,) if CAPPED else ()
    )
    own_ids, own_logprobs = row_of(ids, 1 + k, row), row_of(logprobs, 1 + k, row)
    token = read_below(tokens, token_step, row, vocab)
    logit, blank = logit_of(source.logits, token, cap), (drawn != 0) & (token < 0)

    best = tl.maximum(best_of(summary, tiles, CHUNK), -LARGEST)
    total = tl.maximum(mass_of_tiles(summary, tiles, BANNED, best, 1.0, CHUNK), 1.0)
    log_total = tl.log(total)
    tl.store(own_ids, as_given(tokens, token_step, row))
    tl.store(own_logprobs, tl.where(blank, 0.0, logit - best - log_total))
    tl.store(ranks + row, tl.where(token < 0, 0, _rank(source, logit, ranked, ROW_TILES, CHUNK)).to(tl.int64))
    own_named_ids, own_named = row_of(named_ids, named_stride * named_step, row), row_of(named, num_named, row)
    if blank:
        for first in range(0, num_named, SHORTLIST):
            column = first + tl.arange(0, SHORTLIST)
            tl.store(own_named + column, 0.0, mask=column < num_named)
    else:
        store_named(source.logits, vocab, own_named_ids, named_step, num_named, best, total, own_named, cap)
    if has_entropy != 0:
        tl.store(entropies + row, tl.where(blank, 0.0, entropy_of(summary, tiles, best, total, 1.0, CHUNK)))

    if k > 0:
        size = _collect_best(source, best, k, limit, SPAN, ROW_TILES, CHUNK)
        if size < k:
            _fill_with_banned(source, size, k, blank, own_ids, own_logprobs)
        if SPAN == TILE:
            tl.debug_barrier()
            _place(buffer, _candidate_ids(source), size, 0, best, log_total, blank, k, own_ids, own_logprobs, 8)
        else:
            tl.store(header, size)
            tl.store(header + 1, best.to(tl.int32, bitcast=True))
            tl.store(header + 2, log_total.to(tl.int32, bitcast=True))
            tl.store(header + 3, blank.to(tl.int32))


@kernel("scratch", "scratch_stride", "capacity")
def _place_long(
    jobs: tensor,
    parts: tensor,
    scratch: tensor,
    scratch_stride: tensor,
    capacity: tensor,
    k: tensor,
    ids: tensor,
    logprobs: tensor,
) -> None:
    row, first = tl.program_id(0) // parts, tl.program_id(0) % parts * SHORTLIST
    header = row_of(scratch, scratch_stride, row)
    floats, size = header.to(tl.pointer_type(tl.float32)), tl.load(header)
    if first < size:
        best, log_total, blank = tl.load(floats + 1), tl.load(floats + 2), tl.load(header + 3) != 0
        values, tokens = floats + _HEADER, header + _HEADER + capacity
        own_ids, own_logprobs = row_of(ids, 1 + k, row), row_of(logprobs, 1 + k, row)
        _place(values, tokens, size, first, best, log_total, blank, k, own_ids, own_logprobs, 4)
