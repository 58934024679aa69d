"""Suffix drafts in two launches: `_find` lists the best occurrences in each part of each source, and `_choose` votes.

An occurrence is one int32 key, `matched * MAX_SPAN + place`, so that a larger key ranks first. A key below MAX_SPAN is
no occurrence. A place counts from the start of the history, or from the store's oldest token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import suffix_drafts as definition
from portable_sampling.ops.suffix_store import MAX_SPAN
from portable_sampling.ops.tensors import MAX_DRAFTS, MAX_ROWS

from ...collect import implements
from ..common.blocks import bit_values, needs_job_loop, own_jobs
from ..common.launch import Runtime, index, kernel, matrix, optional_matrix
from ..common.scalars import MAX_VOCAB, clamp, count_bits, list_length, read_below, row_of
from .suffix_index import GAP, LEVELS, WAYS, as_token, context_hash, read_total, scramble, token_at

_SPAN = constexpr(MAX_SPAN)
_VOTERS = constexpr(definition.VOTERS)
_UNIT = constexpr(definition.UNIT)
_MAX_DEPTH = constexpr(definition.MAX_DEPTH)
_MAX_DRAFTS = constexpr(MAX_DRAFTS)
_BLOCK = constexpr(1024)  # Places of the history that are matched at once.
# The first places of a history are a part of their own. A match that ends after them cannot reach its start.
_HEAD = constexpr(2 * definition.MAX_DEPTH)
_MAX_PARTS = constexpr(32)  # Jobs that share one history.
_UNROLLED = constexpr(4)  # Tokens compared between two checks that any match is still growing.
# Ascend divides integer vectors in float32, so large ones are taken apart with shifts and masks.
_SPAN_BITS = constexpr(MAX_SPAN.bit_length() - 1)
_UNIT_BITS = constexpr(definition.UNIT.bit_length() - 1)
_TOKEN_BITS = constexpr(MAX_VOCAB.value.bit_length() - 1)


@implements
def suffix_drafts(
    runtime: Runtime,
    slots: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_drafts: int,
    max_depth: int,
    max_spec_factor: float,
    min_token_prob: float,
    max_lengths: Tensor | None = None,
    finish: Tensor | None = None,
    stop_ids: Tensor | None = None,
    num_stop_ids: Tensor | None = None,
    excluded_ids: Tensor | None = None,
    store_tokens: Tensor | None = None,
    store_index: Tensor | None = None,
    store_total: Tensor | None = None,
) -> Tensor:
    requests, (num_slots, max_len) = slots.shape[0], history.shape
    drafts = runtime.empty(torch.int64, requests, max_drafts)
    if max_drafts == 0:
        return drafts
    ring = {"store_tokens": lengths, "capacity": 0, "store_total": drafts}
    cells = {"store_index": drafts, "cells": 0}
    if store_tokens is not None and store_index is not None and store_total is not None:
        ring = {"store_tokens": store_tokens, "capacity": store_tokens.shape[0], "store_total": store_total}
        cells = {"store_index": store_index, "cells": store_index.shape[0]}
    parts = min(max_len // _BLOCK.value + 2, _MAX_PARTS.value)
    lists = parts + (store_tokens is not None)
    texts = {"slots": index(slots), "num_slots": num_slots, "history": matrix(history), "lengths": lengths}
    found = {"keys": runtime.empty(torch.int32, requests, lists, _VOTERS.value), "parts": parts, "lists": lists}
    groups, loops = (texts, ring, found, cells), needs_job_loop(runtime, MAX_ROWS * (_MAX_PARTS.value + 1))
    runtime.launch(_find, requests * lists, *groups, max_depth=max_depth, warps=runtime.block_warps, LOOPS=loops)

    def optional(name: str, table: Tensor | None, size_name: str) -> dict[str, Tensor | int]:
        return {name: lengths, size_name: 0} if table is None else {name: table, size_name: table.shape[0]}

    factor, least_share = definition.in_units(max_spec_factor, min_token_prob)
    runtime.launch_rows(
        _choose,
        requests,
        texts,
        ring,
        found,
        optional("max_lengths", max_lengths, "has_max_lengths"),
        optional("finish", finish, "has_finish"),
        optional("excluded_ids", excluded_ids, "num_excluded"),
        stop_ids=optional_matrix(stop_ids, lengths),
        num_stop_ids=lengths if num_stop_ids is None else num_stop_ids,
        factor=factor,
        least_share=least_share,
        drafts=drafts,
        max_drafts=max_drafts,
        LOOPS=needs_job_loop(runtime, requests),
    )
    return drafts


@triton.jit
def _ring(store_total: tensor, capacity: tensor) -> tuple[tensor, tensor, tensor]:
    """The store's oldest position, where it lives, and how many tokens there are."""
    total = read_total(store_total)
    oldest = tl.maximum(total - capacity, 0)
    return oldest, (oldest % capacity).to(tl.int32), (total - oldest).to(tl.int32)


@triton.jit
def _read(text: tensor, origin: tensor, wrap: tensor, place: tensor, present: tensor) -> tensor:
    """Tokens of a source that begins at `text[origin]` and goes on at `text[0]` after `wrap` entries."""
    at = origin + place
    return token_at(text, tl.where(at < wrap, at, at - wrap), present)


@triton.jit
def _tokens_at(
    text: tensor, origin: tensor, wrap: tensor, size: tensor, first: tensor, lane: tensor, CONTIGUOUS: constexpr
) -> tensor:
    """The tokens at places `first + lane`. Contiguous places past a history's head are read as one block."""
    at = first + lane
    if CONTIGUOUS:
        tokens = as_token(tl.load(text + at, mask=at < size, other=GAP))
    else:
        tokens = _read(text, origin, wrap, at, (at >= 0) & (at < size))
    return tokens


@triton.jit
def _keys(
    text: tensor,
    origin: tensor,
    wrap: tensor,
    size: tensor,
    first: tensor,
    lane: tensor,
    own: tensor,
    length: tensor,
    depth: tensor,
    CONTIGUOUS: constexpr,
) -> tensor:
    """The keys of places `first + lane` in a source of `size` tokens, against the last `depth` tokens of `own`."""
    # A place that is no occurrence starts at -1, and so never grows.
    matched = tl.where(_tokens_at(text, origin, wrap, size, first, lane, CONTIGUOUS) == GAP, -1, 0)
    back, limit = depth * 0, depth
    while back < limit:
        for _ in tl.static_range(_UNROLLED):
            wanted = token_at(own, length - 1 - back, back < limit)
            token = _tokens_at(text, origin, wrap, size, first - 1 - back, lane, CONTIGUOUS)
            matched = tl.where((matched == back) & (token == wanted) & (token != GAP), matched + 1, matched)
            back += 1
        limit = tl.where(tl.max(matched) == back, limit, 0)
    return tl.where(matched > 0, matched * _SPAN + first + lane, 0)


@triton.jit
def _merge(kept: tensor, keys: tensor) -> tensor:
    """The best distinct keys of both, in order, and then zeros.

    The loop carries them as floats. Ascend's compiler crashes on a carried integer vector that an address depends on.
    """
    matched, place = tl.zeros((_VOTERS,), tl.float32), tl.zeros((_VOTERS,), tl.float32)
    top, rank = tl.maximum(tl.max(kept), tl.max(keys)), 0
    while (top >= _SPAN) & (rank < _VOTERS):
        matched = tl.where(tl.arange(0, _VOTERS) == rank, (top >> _SPAN_BITS).to(tl.float32), matched)
        place = tl.where(tl.arange(0, _VOTERS) == rank, (top & (_SPAN - 1)).to(tl.float32), place)
        top = tl.maximum(tl.max(tl.where(kept < top, kept, 0)), tl.max(tl.where(keys < top, keys, 0)))
        rank += 1
    return matched.to(tl.int32) * _SPAN + place.to(tl.int32)


@kernel()
def _find(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    lengths: tensor,
    store_tokens: tensor,
    capacity: tensor,
    store_total: tensor,
    keys: tensor,
    parts: tensor,
    lists: tensor,
    store_index: tensor,
    cells: tensor,
    max_depth: tensor,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        slot, part = read_below(slots, slot_step, job // lists, num_slots), job % lists
        if slot >= 0:
            own, length = row_of(history, history_stride, slot), clamp(tl.load(lengths + slot), max_len)
            depth, kept = tl.minimum(length, max_depth), tl.zeros((_VOTERS,), tl.int32)
            if part == 0:
                kept = _merge(kept, _keys(own, 0, max_len, length, 0, tl.arange(0, _HEAD), own, length, depth, False))
            elif part < parts:
                for first in range((part - 1) * _BLOCK + _HEAD, length, (parts - 1) * _BLOCK):
                    lane = tl.arange(0, _BLOCK)
                    kept = _merge(kept, _keys(own, 0, max_len, length, first, lane, own, length, depth, True))
            else:
                probe = tl.arange(0, LEVELS * WAYS)
                hashed = context_hash(own, length, length, probe // WAYS)
                position = tl.load(store_index + scramble(hashed + probe % WAYS) % cells)
                oldest, origin, size = _ring(store_total, capacity)
                named = tl.minimum(tl.maximum(position, oldest) - oldest, size).to(tl.int32)
                kept = _merge(kept, _keys(store_tokens, origin, capacity, size, 0, named, own, length, depth, False))
            tl.store(row_of(keys, _VOTERS, job) + tl.arange(0, _VOTERS), kept)


@triton.jit
def _is_listed(token: tensor, ids: tensor, count: tensor) -> tensor:
    found = tl.zeros_like(token)
    for first in range(0, count, _VOTERS):
        at = first + tl.arange(0, _VOTERS)
        listed = tl.load(ids + at, mask=at < count, other=GAP)
        found |= tl.max((token[:, None] == listed[None, :]).to(tl.int32), axis=1)
    return found != 0


@triton.jit
def _best_proposal(
    voters: tensor,
    text: tensor,
    origin: tensor,
    wrap: tensor,
    size: tensor,
    room: tensor,
    factor: tensor,
    least_share: tensor,
    stop_ids: tensor,
    num_stops: tensor,
    excluded_ids: tensor,
    num_excluded: tensor,
) -> tuple[tensor, tensor]:
    """A source's best proposal: an int that orders by score and then by match length, and its tokens.

    Proposal i is made by voters 0 to i, and the votes of all proposals are counted at once. In the matrices a row is a
    proposal and a column a voter. A set of voters is an int32 with one bit for each.
    """
    rank = tl.arange(0, _VOTERS)
    seniority = rank ^ (_VOTERS - 1)  # Counts down, so that a maximum prefers the first voter.
    matched, place = voters >> _SPAN_BITS, voters & (_SPAN - 1)
    everyone = tl.sum((matched[None, :] >= matched[:, None]).to(tl.int32), axis=1)
    most = tl.where(everyone == rank + 1, tl.minimum((matched * factor) >> _UNIT_BITS, room), 0)
    bit = tl.reshape(bit_values(_VOTERS, False), (_VOTERS,))
    alike = tl.full((_VOTERS,), -1, tl.int32)  # For each voter, those that have named the same tokens so far.
    agreeing = tl.broadcast_to((bit + (bit - 1))[:, None], (_VOTERS, _VOTERS))  # The proposal's voters, or else 0.
    # These three are floats for the same reason as in `_merge`.
    votes_so_far = tl.zeros((_VOTERS,), tl.float32)
    count, leader = votes_so_far, votes_so_far
    step, longest = room * 0, tl.max(most)
    while step < longest:
        tokens = _read(text, origin, wrap, place + step, (matched > 0) & (place + step < size))
        alike &= tl.sum(tl.where(tokens[:, None] == tokens[None, :], bit[None, :], 0), axis=1)
        alike = tl.where(tokens == GAP, 0, alike)
        votes = count_bits(agreeing & alike[None, :])
        ballot = seniority * MAX_VOCAB + tl.maximum(tokens, 0)
        best = tl.max(votes * (MAX_VOCAB * _VOTERS) + ballot[None, :], axis=1)
        token, won = best & (MAX_VOCAB - 1), (best >> _TOKEN_BITS) // _VOTERS
        barred = _is_listed(token, stop_ids, num_stops) | _is_listed(token, excluded_ids, num_excluded)
        going = (most > step) & (won > 0) & (won * _UNIT >= everyone * least_share) & (barred == 0)
        agreeing = tl.where(tokens[None, :] == token[:, None], agreeing, 0)
        votes_so_far += tl.where(going, won, 0).to(tl.float32)
        count += tl.where(going, 1.0, 0.0)
        leader = tl.where(going, ((best >> _TOKEN_BITS) & (_VOTERS - 1)).to(tl.float32), leader)
        most = tl.where(going, most, 0)
        step, longest = step + 1, tl.minimum(longest, tl.max(most))

    # Two unequal fractions with denominators up to VOTERS differ by more than 1 / VOTERS^2, so this keeps their order.
    score = votes_so_far.to(tl.int32) * (_VOTERS * _VOTERS) // everyone
    merit = tl.where(count > 0, score * (_MAX_DEPTH + 1) + matched, 0)
    top = tl.max(merit)
    chosen = tl.max(tl.where(merit == top, count * _VOTERS + leader, 0.0)).to(tl.int32)
    first, at = tl.max(tl.where(seniority == chosen % _VOTERS, place, 0)), tl.arange(0, _MAX_DRAFTS)
    return top, _read(text, origin, wrap, first + at, at < chosen // _VOTERS)


@kernel()
def _choose(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    lengths: tensor,
    store_tokens: tensor,
    capacity: tensor,
    store_total: tensor,
    keys: tensor,
    parts: tensor,
    lists: tensor,
    max_lengths: tensor,
    has_max_lengths: tensor,
    finish: tensor,
    has_finish: tensor,
    stop_ids: tensor,
    stop_stride: tensor,
    stop_width: tensor,
    num_stop_ids: tensor,
    excluded_ids: tensor,
    num_excluded: tensor,
    factor: tensor,
    least_share: tensor,
    drafts: tensor,
    max_drafts: tensor,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for request in range(tl.program_id(0), end, step):
        slot, draft = read_below(slots, slot_step, request, num_slots), tl.full((_MAX_DRAFTS,), GAP, tl.int32)
        if slot >= 0:
            own, length = row_of(history, history_stride, slot), clamp(tl.load(lengths + slot), max_len)
            limit = clamp(tl.load(max_lengths + slot, mask=has_max_lengths != 0, other=max_len), max_len)
            running = tl.load(finish + slot, mask=has_finish != 0, other=0) == 0
            room = tl.where(running, clamp(limit - length - 1, max_drafts), 0)
            stops, num_stops = row_of(stop_ids, stop_stride, slot), list_length(num_stop_ids, slot, stop_width)

            found, entry = row_of(keys, lists * _VOTERS, request), tl.arange(0, _MAX_PARTS * _VOTERS)
            listed = tl.load(found + entry, mask=entry < parts * _VOTERS, other=0)
            merit, draft = _best_proposal(
                _merge(tl.zeros((_VOTERS,), tl.int32), listed), own, 0, max_len, length,
                room, factor, least_share, stops, num_stops, excluded_ids, num_excluded,
            )  # fmt: skip
            if capacity > 0:
                _, origin, size = _ring(store_total, capacity)
                voters = tl.load(found + parts * _VOTERS + tl.arange(0, _VOTERS))
                stored_merit, stored = _best_proposal(
                    voters, store_tokens, origin, capacity, size,
                    room, factor, least_share, stops, num_stops, excluded_ids, num_excluded,
                )  # fmt: skip
                draft = tl.where(stored_merit > merit, stored, draft)
        at = tl.arange(0, _MAX_DRAFTS)
        tl.store(row_of(drafts, max_drafts, request) + at, draft, mask=at < max_drafts)
