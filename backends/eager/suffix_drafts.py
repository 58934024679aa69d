"""Suffix drafts. An occurrence is one int32 key, `matched * MAX_SPAN + place`, so that a larger key ranks first."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from portable_sampling.batched.devices import on_host
from portable_sampling.batched.integers import arange, largest_integers, leading, shift_right, sort_integers
from portable_sampling.batched.slots import is_live, rows_of, setting
from portable_sampling.ops.suffix_drafts import MAX_DEPTH, UNIT, VOTERS, in_units
from portable_sampling.ops.suffix_store import CONTEXTS, GAP, MAX_SPAN, MAX_TOTAL, SPAN_BITS
from portable_sampling.ops.tensors import MAX_VOCAB

from ..collect import implements
from .host_or_device import idle
from .ragged import by_length
from .suffix_store import gapped, probe, read
from .tables import listed_ids

# A source's voters, best first: their match lengths [B, VOTERS], and the tokens that follow [B, VOTERS, S].
Voters = tuple[Tensor, Tensor]


@implements
def suffix_drafts(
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
    drafts = torch.full((slots.shape[0], max_drafts), -1, dtype=torch.int64, device=slots.device)
    if drafts.numel() == 0 or history.numel() == 0:
        return drafts
    width = history.shape[1]
    length = setting(lengths, slots, 0).clamp(0, width)
    limit = width if max_lengths is None else setting(max_lengths, slots, 0).clamp(0, width)
    running = is_live(slots, history)[:, None] if finish is None else setting(finish, slots, 1) == 0
    room = (limit - length - 1).clamp(0, max_drafts) * running
    if idle(room):
        return drafts

    barred = [drafts[:, :0].int()]
    if stop_ids is not None and num_stop_ids is not None:
        barred.append(gapped(*listed_ids(stop_ids, num_stop_ids, slots, MAX_VOCAB)))
    if excluded_ids is not None:
        barred.append(excluded_ids.expand(slots.shape[0], -1))
    barred_ids = torch.cat(barred, 1)

    back = arange(max(max_depth, CONTEXTS[-1]), slots)
    for part, reach in by_length((length * (room > 0))[:, 0], width, fixed=VOTERS * max(VOTERS, barred_ids.shape[1])):
        own = rows_of(history[:, :reach], slots[part])
        newest_first = read(own, length[part] - 1 - back, back < length[part])
        tail = newest_first[:, :max_depth].masked_fill(newest_first[:, :max_depth] == GAP, GAP - 1)  # Matches nothing.
        sources = [_own_voters(tail, gapped(own, arange(own.shape[1], own) < length[part]), max_drafts)]
        if store_tokens is not None and store_index is not None and store_total is not None:
            positions = probe(newest_first, store_index)
            sources.append(_stored_voters(tail, positions, store_tokens, store_total, max_drafts))
        drafts[part] = _vote(sources, room[part], barred_ids[part], *in_units(max_spec_factor, min_token_prob)).long()
    return drafts


def _own_voters(tail: Tensor, own: Tensor, max_drafts: int) -> Voters:
    depth, width = tail.shape[1], own.shape[1]
    padded, matching, matched = pad(own, (depth, 0), value=GAP), own != GAP, torch.zeros_like(own)
    for back in range(1, depth + 1):
        matching = matching & (padded[:, depth - back : depth - back + width] == tail[:, back - 1, None])
        if idle(matching):
            break
        matched += matching
    matched, places = _best(matched * MAX_SPAN + arange(width, own).int(), max_drafts)
    return matched, read(own, places.flatten(1), places.flatten(1) < width).view_as(places)


def _stored_voters(tail: Tensor, positions: Tensor, tokens: Tensor, store_total: Tensor, max_drafts: int) -> Voters:
    total = store_total.clamp(0, MAX_TOTAL)
    oldest = (total - tokens.shape[0]).clamp(min=0)

    def stored(places: Tensor) -> Tensor:
        return gapped(tokens[(oldest + places) % tokens.shape[0]], (places >= 0) & (places < total - oldest))

    places = (positions.clamp(min=0) - oldest).clamp(0, MAX_SPAN).int()
    places, _ = sort_integers(places, SPAN_BITS, descending=True)
    first_mention = places != pad(places[:, :-1], (1, 0), value=-1)
    matched = leading((stored(places[..., None] - 1 - arange(tail.shape[1], tail)) == tail[:, None]).flatten(0, 1))
    keys = matched.sum(1, dtype=torch.int32).view_as(places) * MAX_SPAN + places
    count, following = _best(keys * (first_mention & (stored(places) != GAP)), max_drafts)
    return count, stored(following)


def _best(keys: Tensor, max_drafts: int) -> tuple[Tensor, Tensor]:
    """The voters' match lengths, 0 where there is no voter, and the places of their next tokens."""
    best = largest_integers(pad(keys, (0, max(VOTERS - keys.shape[1], 0))), VOTERS, 31)
    return shift_right(best, SPAN_BITS), (best & (MAX_SPAN - 1))[..., None] + arange(max_drafts, keys)


def _vote(sources: list[Voters], room: Tensor, barred: Tensor, factor: int, least_share: int) -> Tensor:
    """Proposal i of a source is made by its voters 0 to i, so a running sum counts the votes of all of them at once."""
    matched, following = (torch.stack(parts, 1) for parts in zip(*sources, strict=True))
    if on_host(room):
        voters = max(int((matched > 0).sum(-1).max()), 1)
        matched, following = matched[..., :voters], following[:, :, :voters]
    rank = arange(matched.shape[-1], room).int()
    most = torch.minimum(room[..., None], matched * factor // UNIT)
    going = matched > pad(matched[..., 1:], (0, 1))  # One proposal for each match length.
    agreeing = alike = rank >= 0
    votes_so_far, count, leader = torch.zeros_like(matched), torch.zeros_like(matched), torch.zeros_like(matched)
    for step in range(following.shape[-1]):
        tokens = following[..., step]
        alike = alike & (tokens[..., None] == tokens[..., None, :]) & (tokens[..., None] != GAP)
        best = ((alike.cumsum(-2, dtype=torch.int32) * VOTERS + (VOTERS - 1 - rank)) * agreeing).amax(-1)
        votes, winner = best // VOTERS, (VOTERS - 1 - best % VOTERS).clamp(max=len(rank) - 1)
        token = tokens.gather(-1, winner.long())
        going = going & (step < most) & (votes > 0) & (votes * UNIT >= (rank + 1) * least_share)
        going = going & (token[..., None] != barred[:, None, None]).all(-1)
        if idle(going):
            break
        agreeing = agreeing & (tokens[..., None, :] == token[..., None])
        votes_so_far, count, leader = votes_so_far + votes * going, count + going, torch.where(going, winner, leader)

    # Two unequal fractions with denominators up to VOTERS differ by more than 1 / VOTERS^2, so this keeps their order.
    score = votes_so_far * VOTERS**2 // (rank + 1)
    chosen = (score * (MAX_DEPTH + 1) + matched).flatten(1).argmax(1, keepdim=True)
    voter = chosen - chosen % len(rank) + leader.flatten(1).gather(1, chosen)
    draft = following.flatten(1, 2).gather(1, voter[..., None].expand(-1, -1, following.shape[-1]))[:, 0]
    return draft.masked_fill(arange(draft.shape[1], draft) >= count.flatten(1).gather(1, chosen), -1)
