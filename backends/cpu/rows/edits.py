"""Giving a row its edits. The logits are not touched: an edit is applied when its tile is read."""

from portable_sampling.ops.stream import TILE

from ..native.functions import native
from ..native.vectors import LANES, bits_of, load
from ..native.views import Floats, Ints
from .bitsets import ALL, WORD, clear_bit, fill, has_bits, set_listed
from .row import NO_BIAS, Row, open_tile
from .values import BANNED, LOWEST


@native
def ban(row: Row, token: int) -> None:
    """An id outside the vocabulary is ignored."""
    if 0 <= token < len(row.logits):
        if not row.has_bans:
            fill(row.allowed, ALL)
            row.has_bans = True
        clear_bit(row.allowed, token)


@native
def allow_only(row: Row, words: Ints) -> None:
    """Ban the tokens whose bit is 0, and those past the last word."""
    allowed, is_first = row.allowed, not row.has_bans
    for at in range(min(len(words), len(allowed))):
        allowed[at] = words[at] if is_first else words[at] & allowed[at]
    row.has_bans = True
    fill(allowed[len(words) :], 0)


@native
def allow_listed(row: Row, ids: Ints) -> None:
    """An empty list is off."""
    if len(ids):
        fill(row.spare_bits, 0)
        set_listed(row.spare_bits, ids, len(row.logits))
        allow_only(row, row.spare_bits)


@native
def _link(first: Ints, following: Ints, ids: Ints, vocab_size: int) -> None:
    """Make a linked list of each tile's places in `ids`, with the last place first."""
    fill(first, NO_BIAS)
    for entry in range(len(ids)):
        token = ids[entry]
        if 0 <= token < vocab_size:
            following[entry] = first[token // TILE]
            first[token // TILE] = entry


@native
def add_biases(row: Row, ids: Ints, values: Floats) -> None:
    if len(ids):
        row.has_bias, row.bias_ids, row.bias_values = True, ids, values
        _link(row.first_bias, row.next_bias, ids, len(row.logits))


@native
def add_adjustments(row: Row, ids: Ints, adjustments: Floats, num_dry: int, links: Ints) -> None:
    """The window's entries come after DRY's, so they are applied first. `links` needs a word for each entry."""
    if len(ids):
        row.has_adjustments, row.adjusted_ids, row.adjustments, row.num_dry = True, ids, adjustments, num_dry
        window_lowers = row.window_repetition >= 1 and row.window_frequency >= 0 and row.window_presence >= 0
        row.adjustments_raise, row.next_adjustment = len(ids) > num_dry and not window_lowers, links
        _link(row.first_adjustment, links, ids, len(row.logits))


@native
def leaves_another(row: Row, ids: Ints) -> bool:
    """Whether the edits so far leave a token that is not listed."""
    listed = row.spare_bits
    fill(listed, 0)
    set_listed(listed, ids, len(row.logits))
    for tile in range(row.tiles):
        if not row.has_bans or has_bits(row.allowed, tile):
            values = open_tile(row, tile, LOWEST)
            for at in range(0, TILE, LANES):
                if bits_of(load(values, at) > BANNED) & ~(listed[(tile * TILE + at) // WORD] >> at % WORD):
                    return True
    return False
