"""Repetition, frequency and presence penalties, on the tokens that a request has seen."""

from ..native.functions import Float32, float32, native
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, bits_of, flags_of, load, lowest_bit, prefetch, store, where
from ..native.views import Floats, Indices, Ints, LogitRow, as_logits
from .bitsets import WORD, has_bit
from .values import BANNED, LOWEST, clean, clean_lanes

#: The room that `Penalties.pending` needs.
PENDING = 256


class Penalties(Struct):
    repetition: Float32
    frequency: Float32
    presence: Float32
    seen: Ints
    counts: Ints
    #: The drafts before the row, which count too.
    drafts: Indices
    pending: Ints


new_penalties = constructor(Penalties)


@native
def are_neutral(penalties: Penalties) -> bool:
    return bool(penalties.repetition == 1 and penalties.frequency == 0 and penalties.presence == 0)


@native
def only_lower(penalties: Penalties) -> bool:
    return bool(penalties.repetition >= 1 and penalties.frequency >= 0 and penalties.presence >= 0)


@native
def _occurrences(drafts: Indices, token: int) -> int:
    count = 0
    for at in range(len(drafts)):
        count += drafts[at] == token
    return count


@native
def penalized(logit: Float32, repetition: Float32, frequency: Float32, presence: Float32, count: Float32) -> Float32:
    """A clean logit after the penalties. Every operation rounds to float32, as the op defines."""
    after = logit * (float32(1) / repetition if logit > 0 else repetition) - frequency * count
    return clean(after - presence * float32(count > 0)) if logit > BANNED else BANNED


@native
def _penalize_token(penalties: Penalties, logits: LogitRow, at: int, count: int) -> None:
    before = clean(logits[at])
    if before > BANNED:
        logits[at] = penalized(before, penalties.repetition, penalties.frequency, penalties.presence, count)


@native
def penalize(penalties: Penalties, logits: LogitRow, first: int) -> None:
    """In place, on the logits of the tokens from `first`, which begins a word."""
    seen, counts, drafts, pending = penalties.seen, penalties.counts, penalties.drafts, penalties.pending
    start, end = first, first + len(logits)
    while start < end:
        # Tokens are listed first, so that their cache misses overlap.
        size = 0
        while start < end and size <= PENDING - WORD:
            bits = seen[start >> 5] & (1 << min(end - start, WORD)) - 1
            while bits:
                token = start + lowest_bit(bits)
                prefetch(counts, token)
                prefetch(logits, token - first)
                pending[size], size, bits = token, size + 1, bits & bits - 1
            start += WORD
        for at in range(size):
            token = pending[at]
            _penalize_token(penalties, logits, token - first, counts[token] + _occurrences(drafts, token))
    for at in range(len(drafts)):
        token = drafts[at]
        if first <= token < end and not has_bit(seen, token) and not _occurrences(drafts[:at], token):
            _penalize_token(penalties, logits, token - first, _occurrences(drafts, token))


@native
def penalize_tile(penalties: Penalties, values: Floats, first: int, floor: Float32) -> None:
    """`penalize` for clean values, 16 at a time where it can: a text's common tokens crowd into a few tiles.

    A value that is sure to stay below the floor may be left as it is, which saves the cache miss of its count.
    """
    if len(penalties.drafts) or len(values) % LANES:
        penalize(penalties, as_logits(values), first)
        return
    repetition, frequency, presence = penalties.repetition, penalties.frequency, penalties.presence
    reciprocal, floor = float32(1) / repetition, floor if only_lower(penalties) else LOWEST
    for at in range(0, len(values), LANES):
        before = load(values, at)
        bits = penalties.seen[(first + at) >> 5] >> (at & LANES) & bits_of(before >= floor)
        if bits:
            counts = load(penalties.counts, first + at)
            after = before * where(before > 0.0, reciprocal, repetition) - counts * frequency
            after = clean_lanes(after - where(counts > 0.0, 1.0, 0.0) * presence)
            store(values, at, where(flags_of(bits, 0), after, before))
