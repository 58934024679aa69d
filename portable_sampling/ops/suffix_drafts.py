"""Suffix drafts (SuffixDecoding, arXiv 2411.04975), which guess that text will continue as it did before."""

import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from . import suffix_store as store
from . import tensors as t
from .catalog import Arguments, op
from .rows import example_ids, listed, live_rows
from .suffix_store import GAP, with_gaps

ExcludedIds = Annotated[Tensor, t.Layout("excluded", torch.int32)]

MAX_DEPTH = 64
#: How many occurrences from each source get a vote.
VOTERS = 32
#: `max_spec_factor` and `min_token_prob` are rounded to multiples of 1 / UNIT, so that backends agree exactly.
UNIT = 2**16


class Occurrence(NamedTuple):
    """An earlier place where the history's last `matched` tokens occur. Tuples compare in order of rank."""

    matched: int
    position: int
    following: tuple[int, ...]


class Proposal(NamedTuple):
    score: Fraction
    matched: int
    tokens: list[int]


def in_units(max_spec_factor: float, min_token_prob: float) -> tuple[int, int]:
    """Convert to fixed point. Rounding favours drafting, so 0.3 times 10 tokens is 3, and 1 vote in 10 reaches 0.1."""
    return math.ceil(min(max_spec_factor, t.MAX_DRAFTS) * UNIT), math.floor(min_token_prob * UNIT)


def check_settings(max_drafts: int, max_depth: int, max_spec_factor: float, min_token_prob: float) -> None:
    for name, value, least, most in (
        ("max_drafts", max_drafts, 0, t.MAX_DRAFTS),
        ("max_depth", max_depth, 1, MAX_DEPTH),
        ("max_spec_factor", max_spec_factor, 0, math.inf),
        ("min_token_prob", min_token_prob, 0, 1),
    ):
        if not least <= value <= most:
            raise ValueError(f"{name} must be from {least} to {most}, not {value}")


def _rule(given: Arguments) -> None:
    check_settings(given["max_drafts"], given["max_depth"], given["max_spec_factor"], given["min_token_prob"])
    store.check_store(given)


def _example(vocab_size: int) -> Arguments:
    """The store continues slot 2, up to an excluded id. The others repeat themselves, up to a limit or a stop id."""
    repeating = [1, 8, 9, 4, 1, 0, 0, 0]
    return store.example_store(vocab_size) | {
        "history": example_ids(vocab_size, [repeating, repeating, [9, 8, 7, 3, 0, 0, 0, 0], repeating]),
        "lengths": torch.tensor([5, 5, 4, 5], dtype=torch.int32),
        "stop_ids": example_ids(vocab_size, [[6, 9]] * 4),
        "num_stop_ids": torch.tensor([0, 0, 1, 2], dtype=torch.int32),
        "max_drafts": 3,
        "max_depth": 4,
        "max_spec_factor": 2.0,
        "min_token_prob": 0.1,
        "max_lengths": torch.tensor([7, 8, 8, 8], dtype=torch.int32),
        "finish": torch.tensor([0, 1, 0, 0], dtype=torch.int32),
        "excluded_ids": example_ids(vocab_size, [4]),
    }


@op(
    together=(("stop_ids", "num_stop_ids"), ("store_tokens", "store_index", "store_total")),
    rule=_rule,
    optional=True,
    example=_example,
)
def suffix_drafts(
    slots: t.RequestIndex,
    history: t.History,
    lengths: t.SlotInt,
    max_drafts: int,
    max_depth: int,
    max_spec_factor: float,
    min_token_prob: float,
    max_lengths: t.SlotInt | None = None,
    finish: t.SlotInt | None = None,
    stop_ids: t.StopIds | None = None,
    num_stop_ids: t.SlotInt | None = None,
    excluded_ids: ExcludedIds | None = None,
    store_tokens: store.StoreTokens | None = None,
    store_index: store.StoreIndex | None = None,
    store_total: store.StoreTotal | None = None,
) -> Tensor:
    """Propose drafts for each request, from what followed its last tokens when they occurred before.

    Returns int64 [B, max_drafts], padded with -1. Every backend gives exactly the same tokens. Padding gets no drafts,
    and neither does a request whose `finish` is not 0.

    Occurrences come from two sources. One is the request's own history. The other is the store of earlier outputs, at
    the positions that its index lists for the request's last tokens. An occurrence must match from 1 to `max_depth` of
    those tokens, and must be followed by a token. Longer matches rank first, and then newer ones. The first 32
    occurrences of each source are its *voters*.

    For each source and each match length, the voters that match at least that many tokens build a *proposal*, one token
    at a time. Only the voters that agreed with the proposal so far may vote, and the most frequent next token wins. In
    a tie, the token of the voter with the best rank wins. That token's probability is the share of the proposal's
    voters that still agree.

    A proposal ends before a stop id, an excluded id, or a token whose probability is below `min_token_prob`. Its length
    is at most `max_spec_factor` times the match length. It also leaves room for one more token within `max_lengths` and
    the history.

    The proposal with the largest sum of probabilities becomes the drafts. In a tie the longer match wins, and then
    the request's own history.

    `max_spec_factor` is rounded up to a multiple of 2^-16, and `min_token_prob` is rounded down to one. An id outside
    the range 0 to 2^20 - 1 matches nothing, not even itself, and is never drafted. The look-up reads all 16 cells of
    each of the four keys that [`store_outputs`](#store_outputs) defines, and ignores any position that the store does
    not hold. `max_depth` may be up to 64.
    """
    factor, least_share = in_units(max_spec_factor, min_token_prob)
    drafts = torch.full((len(slots), max_drafts), -1, dtype=torch.int64)
    for request, slot in live_rows(slots, history):
        own = with_gaps(listed(history, lengths, slot))
        limit = history.shape[1] if max_lengths is None else min(int(max_lengths[slot]), history.shape[1])
        room = min(limit - len(own) - 1, max_drafts)
        if room <= 0 or (finish is not None and finish[slot] != 0):
            continue
        barred = set() if excluded_ids is None else set(excluded_ids.tolist())
        if stop_ids is not None and num_stop_ids is not None:
            barred |= set(listed(stop_ids, num_stop_ids, slot).tolist())

        tail = own[-max_depth:]
        sources = [_voters(tail, own, range(len(own)), room)]
        if store_tokens is not None and store_index is not None and store_total is not None:
            sources.append(_voters(tail, *_stored(own, store_tokens, store_index, store_total), room))
        proposals = [
            _proposal(voters, matched, min(room, matched * factor // UNIT), Fraction(least_share, UNIT), barred)
            for voters in sources
            for matched in {voter.matched for voter in voters}
        ]
        if proposals:
            tokens = max(proposals, key=lambda proposal: (proposal.score, proposal.matched)).tokens
            drafts[request, : len(tokens)] = torch.tensor(tokens, dtype=torch.int64)
    return drafts


def _stored(own: list[int], tokens: Tensor, index: Tensor, store_total: Tensor) -> tuple[list[int], set[int]]:
    """Return the store's tokens, oldest first, and the places in them that the index lists for this history."""
    total = store.total_of(store_total)
    oldest = max(total - len(tokens), 0)
    text = with_gaps(tokens.roll(-(oldest % len(tokens)))[: total - oldest])
    contexts = store.context_hashes(own)
    cells = [store.cell_of(context, way, len(index)) for context in contexts for way in range(store.WAYS)]
    return text, {position - oldest for position in index[cells].tolist() if oldest <= position < total}


def _voters(tail: list[int], text: list[int], positions: Iterable[int], room: int) -> list[Occurrence]:
    found = []
    for position in positions:
        matched = 0
        while matched < min(len(tail), position) and text[position - 1 - matched] == tail[-1 - matched] != GAP:
            matched += 1
        if matched and text[position] != GAP:
            found.append(Occurrence(matched, position, (*text[position : position + room], GAP)))
    return sorted(found, reverse=True)[:VOTERS]


def _proposal(voters: list[Occurrence], matched: int, most: int, least_share: Fraction, barred: set[int]) -> Proposal:
    agreeing = [voter.following for voter in voters if voter.matched >= matched]
    everyone, score, tokens = len(agreeing), Fraction(0), []
    for step in range(most):
        votes = Counter(following[step] for following in agreeing if following[step] != GAP)
        if not votes:
            break
        token, count = votes.most_common(1)[0]  # In a tie, this is the token that was counted first.
        if token in barred or Fraction(count, everyone) < least_share:
            break
        tokens.append(token)
        score += Fraction(count, everyone)
        agreeing = [following for following in agreeing if following[step] == token]
    return Proposal(score, matched, tokens)
