"""One bit for each token, in 32-bit words."""

from portable_sampling.ops.stream import TILE

from ..native.functions import native
from ..native.vectors import LANES, flags_of, keep_only
from ..native.views import Ints, LogitRow
from .values import BANNED

WORD = 32
TILE_WORDS = TILE // WORD
ALL = -1


@native
def fill(words: Ints, value: int) -> None:
    for at in range(len(words)):
        words[at] = value


@native
def has_bit(words: Ints, token: int) -> bool:
    return bool(words[token >> 5] >> (token & 31) & 1)


@native
def has_bits(words: Ints, tile: int) -> bool:
    """Whether any of a tile's is set."""
    first = tile * TILE_WORDS
    return bool(words[first] | words[first + 1] | words[first + 2] | words[first + 3])


@native
def has_all_bits(words: Ints, tile: int) -> bool:
    first = tile * TILE_WORDS
    return bool(words[first] & words[first + 1] & words[first + 2] & words[first + 3] == ALL)


@native
def set_bit(words: Ints, token: int) -> None:
    words[token >> 5] |= 1 << (token & 31)


@native
def clear_bit(words: Ints, token: int) -> None:
    words[token >> 5] &= ~(1 << (token & 31))


@native
def set_listed(words: Ints, ids: Ints, vocab_size: int) -> None:
    for at in range(len(ids)):
        token = ids[at]
        if 0 <= token < vocab_size:
            set_bit(words, token)


@native
def ban_unset(logits: LogitRow, words: Ints) -> None:
    """Ban the tokens whose bit is 0, and those past the last word."""
    whole = len(logits) // WORD
    for at in range(whole):
        word = words[at] if at < len(words) else 0
        if word != ALL:
            keep_only(logits, at * WORD, flags_of(word, 0))
            keep_only(logits, at * WORD + LANES, flags_of(word, LANES))
    for token in range(whole * WORD, len(logits)):
        if whole >= len(words) or not has_bit(words, token):
            logits[token] = BANNED
