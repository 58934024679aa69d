"""Suffix drafts: find each source's voters, and take the best of their proposals."""

import torch
from numba.extending import register_jitable

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.suffix_drafts import UNIT, VOTERS, in_units
from portable_sampling.ops.suffix_store import CONTEXTS, GAP, WAYS, cell_of

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.structs import Struct, constructor
from ..native.vectors import lowest_bit
from ..native.views import Indices, IntMatrix, Ints, LongMatrix, Longs
from ..rows.requests import NONE, is_listed, pad_run, slot_of
from .suffix_store import context_hash, or_gap, total_of

register_jitable(in_units)


class Source(Struct):
    """`length` tokens of a ring, from `first`; and the best places found in them so far, in order."""

    ring: Ints
    first: int
    length: int
    voters: int
    matched: Ints
    places: Ints


class Search(Struct):
    """One request's limits, and its best proposal so far, whose score is `votes / voters`."""

    room: int
    factor: int
    least_share: int
    stop_ids: Ints
    excluded_ids: Ints
    proposal: Ints
    draft: Longs
    votes: int
    voters: int
    matched: int


_new_source, _new_search = constructor(Source), constructor(Search)


@native
def _token(source: Source, place: int) -> int:
    if not 0 <= place < source.length:
        return GAP
    at = source.first + place
    return or_gap(source.ring[at if at < len(source.ring) else at - len(source.ring)])


@native
def _consider(source: Source, tail: Ints, place: int) -> None:
    """Make a place a voter if it ranks among the best. A place that is offered twice counts once."""
    matched = 0
    while matched < len(tail) and _token(source, place - 1 - matched) == tail[len(tail) - 1 - matched] != GAP:
        matched += 1
    if matched == 0 or _token(source, place) == GAP:
        return
    rank = source.voters
    while rank and (source.matched[rank - 1], source.places[rank - 1]) < (matched, place):
        rank -= 1
    if rank == VOTERS or (rank and source.places[rank - 1] == place):
        return
    source.voters = min(source.voters + 1, VOTERS)
    for moved in range(source.voters - 1, rank, -1):
        source.matched[moved], source.places[moved] = source.matched[moved - 1], source.places[moved - 1]
    source.matched[rank], source.places[rank] = matched, place


@native
def _search_history(source: Source, tail: Ints, own: Ints) -> None:
    source.ring, source.first, source.length, source.voters = own, 0, len(own), 0
    last = own[len(own) - 1]
    for place in range(len(own) - 1, 0, -1):
        if own[place - 1] == last:
            _consider(source, tail, place)
            if source.voters == VOTERS and source.matched[VOTERS - 1] == len(tail):  # No older place can rank.
                break


@native
def _search_store(source: Source, tail: Ints, own: Ints, tokens: Ints, index: Longs, total: int) -> None:
    oldest = max(total - len(tokens), 0)
    source.ring, source.first, source.length, source.voters = tokens, oldest % len(tokens), total - oldest, 0
    for length in CONTEXTS:
        context = context_hash(own, length)
        for way in range(WAYS):
            position = index[cell_of(context, way, len(index))]
            if oldest <= position < total:
                _consider(source, tail, position - oldest)


@native
def _vote(source: Source, agreeing: int, step: int) -> tuple[int, int, int]:
    """Among a set of voters, as bits: the most frequent token at a step, its votes, and the set that gave it."""
    winner, most, supporters = GAP, 0, 0
    while agreeing:
        token, votes, same, others = _token(source, source.places[lowest_bit(agreeing)] + step), 0, 0, agreeing
        while others:
            voter, others = lowest_bit(others), others & others - 1
            if _token(source, source.places[voter] + step) == token:
                votes, same = votes + 1, same | 1 << voter
        if token != GAP and votes > most:
            winner, most, supporters = token, votes, same
        agreeing &= ~same
    return winner, most, supporters


@native
def _propose(search: Search, source: Source, voters: int) -> None:
    """The proposal of the source's first voters replaces the draft if it is better."""
    matched, agreeing, all_votes, length = source.matched[voters - 1], (1 << voters) - 1, 0, 0
    while length < min(search.room, matched * search.factor // UNIT):
        token, votes, agreeing = _vote(source, agreeing, length)
        if token == GAP or votes * UNIT < search.least_share * voters:
            break
        if is_listed(search.stop_ids, token) or is_listed(search.excluded_ids, token):
            break
        search.proposal[length], length, all_votes = token, length + 1, all_votes + votes
    if (all_votes * search.voters, matched) > (search.votes * voters, search.matched):
        search.votes, search.voters, search.matched = all_votes, voters, matched
        for step in range(pad_run(search.draft, length)):
            search.draft[step] = search.proposal[step]


@native
def _propose_each_length(search: Search, source: Source) -> None:
    for voters in range(1, source.voters + 1):
        if voters == source.voters or source.matched[voters] < source.matched[voters - 1]:
            _propose(search, source, voters)


def _spec(given: Arguments) -> LaunchSpec:
    requests, max_drafts = given["slots"].shape[0], given["max_drafts"]
    results = {"drafts": (torch.int64, (requests, max_drafts))}
    return LaunchSpec(results=results, scratch=2 * VOTERS + max_drafts, jobs=requests, work=given["history"].shape[1])


@kernel(_spec)
def suffix_drafts(
    jobs: Jobs,
    slots: Indices,
    history: IntMatrix,
    lengths: Ints,
    max_drafts: int,
    max_depth: int,
    max_spec_factor: float,
    min_token_prob: float,
    max_lengths: Ints,
    finish: Ints,
    stop_ids: IntMatrix,
    num_stop_ids: Ints,
    excluded_ids: Ints,
    store_tokens: Ints,
    store_index: Longs,
    store_total: Longs,
    drafts: LongMatrix,
    scratch: Ints,
) -> None:
    source, search = _new_source(), _new_search()
    source.matched, source.places, search.proposal = (
        scratch[:VOTERS],
        scratch[VOTERS : 2 * VOTERS],
        scratch[2 * VOTERS :],
    )
    search.factor, search.least_share = in_units(max_spec_factor, min_token_prob)
    search.excluded_ids = excluded_ids
    for request in jobs:
        pad_run(drafts[request], 0)
        slot = slot_of(slots, request, len(history))
        if slot == NONE or (finish.given and finish[slot] != 0):
            continue
        own = history[slot][: lengths[slot]]
        limit = min(max_lengths[slot], history.width) if max_lengths.given else history.width
        search.room = min(limit - len(own) - 1, max_drafts)
        if search.room <= 0 or len(own) == 0:
            continue
        if stop_ids.given:
            search.stop_ids = stop_ids[slot][: num_stop_ids[slot]]
        search.draft, search.votes, search.voters, search.matched = drafts[request], 0, 1, 0
        tail = own[len(own) - max_depth :]
        _search_history(source, tail, own)
        _propose_each_length(search, source)
        if store_tokens.given:
            _search_store(source, tail, own, store_tokens, store_index, total_of(store_total))
            _propose_each_length(search, source)
