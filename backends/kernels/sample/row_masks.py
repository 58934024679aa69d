"""The bits that a row's grammar, allowed ids and minimum length leave, in either of the ways of `bitsets.py`.

The minimum length bans the stop ids only if some other token survives the grammar, the allowed ids and the biases.
Nearly always the first permitted token does. A soft cap neither bans a token nor revives one, so it plays no part here.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.blocks import groups_from, is_set, load_bits, load_block
from ..common.scalars import BANNED, TILE, as_float32, clamp, clean
from .bitsets import LANES, WORDS, bits_of, bits_of_list, clear_ids, is_token, listed

_PROBED_TILES = constexpr(4)
_PROBED_WORDS = constexpr(_PROBED_TILES.value * TILE.value // 32)


@triton.jit
def _ruled_out(
    source: tensor, vocab: tensor, ids: tensor, biases: tensor, first: tensor, count: tensor, SIMT: constexpr
) -> tensor:
    """For LANES of a slot's biases: the id if its logit is -inf after the bias, or else -1."""
    token, entry = listed(ids, first, count), first + tl.arange(0, LANES)
    x = clean(as_float32(tl.load(source + clamp(token, vocab - 1)), SIMT))
    return tl.where(x + tl.load(biases + entry, mask=entry < count, other=0.0) > BANNED, -1, token)


@triton.jit
def _granted(grammar: tensor, grammar_words: tensor, first_word: tensor, COUNT: constexpr) -> tensor:
    """Words of the grammar's mask. `grammar_words` is -1 for a row that has none."""
    word = first_word + tl.arange(0, COUNT)
    granted = tl.load(grammar + word, mask=word < tl.maximum(grammar_words, 0), other=0)
    return granted | tl.where(grammar_words < 0, -1, 0)


@triton.jit
def _any_live(x: tensor, bits: tensor) -> tensor:
    """Whether any logit of a block of [words, 32] is above -inf and has its bit set."""
    return tl.max(tl.max(tl.where(is_set(bits[:, None], 32, False), x, BANNED), 1)) > BANNED


@triton.jit
def permitted_words(
    first_word: tensor,
    source: tensor,
    vocab: tensor,
    grammar: tensor,
    grammar_words: tensor,
    allowed: tensor,
    allowed_count: tensor,
    stops: tensor,
    stop_count: tensor,
    bias_ids: tensor,
    biases: tensor,
    bias_count: tensor,
    SIMT: constexpr,
) -> tensor:
    """One job's words of the bitset, without SCATTER."""
    stopping = bits_of_list(stops, stop_count, vocab, first_word, WORDS)
    survives = tl.max(tl.where(stopping != 0, 1, 0)) == 0  # A job without stop ids need not look.
    for word in range(0, tl.where(stop_count > 0, (vocab + 31) // 32, 0), _PROBED_WORDS):
        if survives == 0:
            group = groups_from(word * 32, _PROBED_TILES, 32)
            x = clean(as_float32(load_block(source, vocab, word * 32, group, True, BANNED, 32, False), SIMT))
            others = _granted(grammar, grammar_words, word, _PROBED_WORDS)
            if _any_live(x, others):
                if allowed_count > 0:
                    others &= bits_of_list(allowed, allowed_count, vocab, word, _PROBED_WORDS)
                others &= ~bits_of_list(stops, stop_count, vocab, word, _PROBED_WORDS)
                dead = tl.zeros((_PROBED_WORDS,), tl.int32)
                for entry in range(0, bias_count, LANES):
                    ruled_out = _ruled_out(source, vocab, bias_ids, biases, entry, bias_count, SIMT)
                    dead |= bits_of(ruled_out, vocab, word, _PROBED_WORDS)
                survives = _any_live(x, others & ~dead)

    bits = _granted(grammar, grammar_words, first_word, WORDS) & ~(stopping & tl.where(survives, -1, 0))
    if allowed_count > 0:
        bits &= bits_of_list(allowed, allowed_count, vocab, first_word, WORDS)
    return bits


@triton.jit
def _has_survivor(source: tensor, vocab: tensor, bitset: tensor, GROUP: constexpr, SIMT: constexpr) -> tensor:
    """Whether any token whose bit is set is above -inf. It reads only the blocks that have such bits."""
    width, best, word = (vocab + 31) // 32, tl.full((), BANNED, tl.float32), 0
    while (best == BANNED) & (word < width):
        ahead = word + tl.arange(0, WORDS)
        found = tl.min(tl.where(tl.load(bitset + ahead, mask=ahead < width, other=0) != 0, ahead, word + WORDS))
        first, word = found * 32, found + _PROBED_WORDS
        group = groups_from(first, _PROBED_TILES, GROUP)
        x = clean(as_float32(load_block(source, vocab, first, group, True, BANNED, GROUP, SIMT), SIMT))
        best = tl.max(tl.where(is_set(load_bits(bitset, width, first, group, GROUP, SIMT), GROUP, SIMT), x, BANNED))
    return best > BANNED


@triton.jit
def scatter_permitted(
    bitset: tensor,
    source: tensor,
    vocab: tensor,
    grammar: tensor,
    grammar_words: tensor,
    allowed: tensor,
    allowed_count: tensor,
    stops: tensor,
    stop_count: tensor,
    bias_ids: tensor,
    biases: tensor,
    bias_count: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    """The whole bitset, with SCATTER. If no other token survives, it starts again without the stop ids."""
    width, again = (vocab + 31) // 32, vocab > 0
    while again:
        for first in range(0, width, WORDS):
            word = first + tl.arange(0, WORDS)
            granted = _granted(grammar, tl.where(allowed_count > 0, 0, grammar_words), first, WORDS)
            tl.store(bitset + word, granted, mask=word < width)
        tl.debug_barrier()
        for first in range(0, allowed_count, LANES):
            token = listed(allowed, first, allowed_count)
            known, at = is_token(token, vocab), token >> 5
            bit = tl.load(grammar + at, mask=known & (at < grammar_words), other=tl.where(grammar_words < 0, -1, 0))
            tl.atomic_or(bitset + at, bit & (1 << (token & 31)), mask=known, sem="relaxed")
        tl.debug_barrier()
        again = stop_count > 0
        if again:
            for first in range(0, stop_count, LANES):
                clear_ids(bitset, listed(stops, first, stop_count), vocab)
            for first in range(0, bias_count, LANES):
                ruled_out = _ruled_out(source, vocab, bias_ids, biases, first, bias_count, SIMT)
                clear_ids(bitset, ruled_out, vocab)
            tl.debug_barrier()
            again = _has_survivor(source, vocab, bitset, GROUP, SIMT) == 0
            tl.debug_barrier()
        stop_count = 0
