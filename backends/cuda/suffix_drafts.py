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
from portable_sampling.ops.tensors import MAX_DRAFTS

from ..collect import implements
from ..kernels.common.launch import Runtime, index, kernel, matrix, optional_matrix
from ..kernels.common.scalars import MAX_VOCAB, clamp, list_length, read_below, row_of
from .suffix_store import GAP, LEVELS, WAYS, context_hash, read_total, scramble, token_at

_SPAN = constexpr(MAX_SPAN)
_VOTERS = constexpr(definition.VOTERS)
_UNIT = constexpr(definition.UNIT)
_MAX_DEPTH = constexpr(definition.MAX_DEPTH)
_MAX_DRAFTS = constexpr(MAX_DRAFTS)
_BLOCK = constexpr(1024)  # Places of the history that are matched at once.
_MAX_PARTS = constexpr(32)  # Jobs that share one history.
_UNROLLED = constexpr(4)  # Tokens compared between two checks that any match is still growing.
_WARPS = 4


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
    parts = min(max_len // _BLOCK.value + 1, _MAX_PARTS.value)
    lists = parts + (store_tokens is not None)
    texts = {"slots": index(slots), "num_slots": num_slots, "history": matrix(history), "lengths": lengths}
    found = {"keys": runtime.empty(torch.int32, requests, lists, _VOTERS.value), "parts": parts, "lists": lists}
    runtime.launch(_find, requests * lists, texts, ring, found, cells, max_depth=max_depth, warps=_WARPS)

    def optional(name: str, table: Tensor | None, size_name: str) -> dict[str, Tensor | int]:
        return {name: lengths, size_name: 0} if table is None else {name: table, size_name: table.shape[0]}

    factor, least_share = definition.in_units(max_spec_factor, min_token_prob)
    runtime.launch(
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
        warps=_WARPS,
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
def _keys(
    text: tensor, origin: tensor, wrap: tensor, size: tensor, place: tensor, own: tensor, length: tensor, depth: tensor
) -> tensor:
    """The keys of these places in a source of `size` tokens, against the last `depth` of the `length` tokens `own`."""
    growing = _read(text, origin, wrap, place, place < size) != GAP
    matched, back, longest = tl.zeros_like(place), depth * 0, depth * 0
    while (longest == back) & (back < depth):
        present = growing  # As of now, so that these loads need not wait for each other.
        for _ in tl.static_range(_UNROLLED):
            wanted = token_at(own, length - 1 - back, back < depth)
            token = _read(text, origin, wrap, place - 1 - back, present & (place > back))
            growing = growing & (token == wanted) & (token != GAP)
            matched += growing.to(tl.int32)
            back += 1
        longest = tl.max(matched)
    return matched * _SPAN + place


@triton.jit
def _no_voters() -> tensor:
    """Distinct and rising, so that `_merge` fills them from the first."""
    return tl.arange(0, _VOTERS) - _VOTERS


@triton.jit
def _merge(kept: tensor, keys: tensor) -> tensor:
    """The best distinct keys of both. They come out in order if `kept` was `_no_voters`."""
    top, worst = tl.max(keys), tl.min(kept)
    while (top >= _SPAN) & (top > worst):
        kept = tl.where(kept == worst, top, kept)
        top, worst = tl.max(tl.where(keys < top, keys, 0)), tl.min(kept)
    return kept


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
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot, part = read_below(slots, slot_step, job // lists, num_slots), job % lists
        if slot >= 0:
            own, length = row_of(history, history_stride, slot), clamp(tl.load(lengths + slot), max_len)
            depth, kept = tl.minimum(length, max_depth), _no_voters()
            if part < parts:
                # Newest first, so that a later block gets in only with a longer match.
                for end in range(part * _BLOCK, length, parts * _BLOCK):
                    places = tl.maximum(length - end - _BLOCK + tl.arange(0, _BLOCK), 0)
                    kept = _merge(kept, _keys(own, 0, max_len, length, places, own, length, depth))
            else:
                probe = tl.arange(0, LEVELS * WAYS)
                hashed = context_hash(own, length, length, probe // WAYS)
                position = tl.load(store_index + scramble(hashed + probe % WAYS) % cells)
                oldest, origin, size = _ring(store_total, capacity)
                named = tl.minimum(tl.maximum(position, oldest) - oldest, size).to(tl.int32)
                kept = _merge(kept, _keys(store_tokens, origin, capacity, size, named, own, length, depth))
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

    Proposal i is made by voters 0 to i, so a running sum counts the votes of all proposals at once. In the matrices a
    row is a proposal and a column a voter.
    """
    rank = tl.arange(0, _VOTERS)
    seniority = rank ^ (_VOTERS - 1)  # Counts down, so that a maximum prefers the first voter.
    matched, place = tl.maximum(voters, 0) // _SPAN, tl.maximum(voters, 0) % _SPAN
    everyone = tl.sum((matched[None, :] >= matched[:, None]).to(tl.int32), axis=1)
    most = tl.where(everyone == rank + 1, tl.minimum(matched * factor // _UNIT, room), 0)
    alike = tl.full((_VOTERS, _VOTERS), 1, tl.int32)  # Here the row is a voter too.
    agreeing = alike != 0
    votes_so_far, count, leader = tl.zeros_like(rank), tl.zeros_like(rank), tl.zeros_like(rank)
    step = room * 0
    while tl.max(most) > step:
        tokens = _read(text, origin, wrap, place + step, (matched > 0) & (place + step < size))
        alike = tl.where((tokens[:, None] == tokens[None, :]) & (tokens != GAP)[None, :], alike, 0)
        votes = tl.where(agreeing, tl.cumsum(alike, axis=0), 0)
        ballot = seniority * MAX_VOCAB + tl.maximum(tokens, 0)
        best = tl.max(votes * (MAX_VOCAB * _VOTERS) + ballot[None, :], axis=1)
        token, won = best % MAX_VOCAB, best // (MAX_VOCAB * _VOTERS)
        barred = _is_listed(token, stop_ids, num_stops) | _is_listed(token, excluded_ids, num_excluded)
        going = (most > step) & (won > 0) & (won * _UNIT >= everyone * least_share) & ~barred
        agreeing = agreeing & (tokens[None, :] == token[:, None])
        votes_so_far += tl.where(going, won, 0)
        count += going.to(tl.int32)
        leader = tl.where(going, best // MAX_VOCAB % _VOTERS, leader)
        most = tl.where(going, most, 0)
        step += 1

    # Two unequal fractions with denominators up to VOTERS differ by more than 1 / VOTERS^2, so this keeps their order.
    merit = tl.where(count > 0, votes_so_far * (_VOTERS * _VOTERS) // everyone * (_MAX_DEPTH + 1) + matched, 0)
    top = tl.max(merit)
    chosen = tl.max(tl.where(merit == top, count * _VOTERS + leader, 0))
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
) -> None:
    for request in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot, draft = read_below(slots, slot_step, request, num_slots), tl.full((_MAX_DRAFTS,), GAP, tl.int32)
        if slot >= 0:
            own, length = row_of(history, history_stride, slot), clamp(tl.load(lengths + slot), max_len)
            limit = clamp(tl.load(max_lengths + slot, mask=has_max_lengths != 0, other=max_len), max_len)
            running = tl.load(finish + slot, mask=has_finish != 0, other=0) == 0
            room = tl.where(running, clamp(limit - length - 1, max_drafts), 0)
            stops, num_stops = row_of(stop_ids, stop_stride, slot), list_length(num_stop_ids, slot, stop_width)
            rules = room, factor, least_share, stops, num_stops, excluded_ids, num_excluded

            found, entry = row_of(keys, lists * _VOTERS, request), tl.arange(0, _MAX_PARTS * _VOTERS)
            voters = _merge(_no_voters(), tl.load(found + entry, mask=entry < parts * _VOTERS, other=0))
            merit, draft = _best_proposal(voters, own, 0, max_len, length, *rules)
            if capacity > 0:
                _, origin, size = _ring(store_total, capacity)
                voters = tl.load(found + parts * _VOTERS + tl.arange(0, _VOTERS))
                stored_merit, stored = _best_proposal(voters, store_tokens, origin, capacity, size, *rules)
                draft = tl.where(stored_merit > merit, stored, draft)
        at = tl.arange(0, _MAX_DRAFTS)
        tl.store(row_of(drafts, max_drafts, request) + at, draft, mask=at < max_drafts)
