"""The draw with a watermark's noise: the token whose weight over its keyed exponential is largest.

That noise belongs to single tokens, so every tile that is heavy enough to win is opened.
"""

import math

from portable_sampling.ops.marks import NOISE_RANGE, SGLANG, TOKEN_DOMAIN, VLLM, WORD
from portable_sampling.ops.stream import TILE

from ..native.functions import Float32, float32, inlined, native
from ..native.separate import Separate
from ..native.vectors import LANES, bits_of, load, lowest_bit, maximum, where
from ..native.views import IntMatrix, Ints
from .murmur import murmur_mix, murmur_words
from .noise import WORDS_AT_ONCE, philox_words
from .requests import NONE
from .row import Row, cutoff_at, weigh_tile

# A token's exponential -ln(u) is never below 1 - u, so most tokens can be ruled out without taking a logarithm. These
# are the least values of 1 - u, and its value for one unit of a word. Each is a little too small, to cover rounding.
_LEAST_OF_VLLM, _LEAST_OF_SGLANG = 0.999 * 2.0**-24, 0.999 * 2.0**-33
_WORD_UNIT = float32(0.999 * 2.0**-32)


@inlined
def take_mark(row: Row, marks: IntMatrix, at: int) -> None:
    if marks.given:
        row.mark = marks[at]


@inlined
def is_marked(mark: Ints) -> bool:
    return len(mark) > 0 and mark[0] in (VLLM, SGLANG)


@inlined
def _fill_words(words: Ints, mark: Ints, first: int) -> None:
    """Write the random words of the 32 tokens from `first` on."""
    if mark[0] == VLLM:
        key = (mark[1] ^ mark[6]) & WORD | (mark[2] ^ TOKEN_DOMAIN) << 32
        philox_words(words, 0, key, first >> 2, mark[3], mark[4], mark[5], WORD)
    else:
        murmur_words(words, murmur_mix(murmur_mix(murmur_mix(0, mark[1]), mark[2]), mark[3]), first)


@inlined
def _exponential(scheme: int, word: int) -> float:
    return -math.log(((word >> 8) + 1) / (2**24 + 1) if scheme == VLLM else (word + 0.5) / 2**32)


@native
def race_in_tile(row: Row, tile: int, winner: int, lead: float) -> tuple[int, float]:
    """The tile's best token and its score, if that beats `lead`; or else the two given. It reads `row.weights`."""
    weights, words, mark = row.weights, row.token_noise, row.mark
    least = _LEAST_OF_VLLM if mark[0] == VLLM else _LEAST_OF_SGLANG
    for first in range(0, TILE, WORDS_AT_ONCE):
        if not bits_of(maximum(load(weights, first), load(weights, first + LANES)) > float32(lead * least)):
            continue
        _fill_words(words, mark, tile * TILE + first)
        for start in range(0, WORDS_AT_ONCE, LANES):
            signed = load(words, start)  # A uniform near 1 is a word just below 2^32, which reads as a small negative.
            # Any other word gives a uniform below one half, for which 0.499 is a lower bound of 1 - u.
            complement = where(signed < 0.0, (-1.0 - signed) * _WORD_UNIT, 0.499)
            rivals = bits_of(load(weights, first + start) > complement * float32(lead))
            while rivals:
                at, rivals = start + lowest_bit(rivals), rivals & rivals - 1
                score = weights[first + at] / _exponential(mark[0], words[at] & WORD)
                if score > lead:
                    winner, lead = tile * TILE + first + at, score
    return winner, lead


@Separate
def draw_marked(row: Row, cutoff: Float32) -> int:
    """A token from the cutoff up."""
    winner, lead, floor = NONE, 0.0, max(cutoff, cutoff_at(row, -NOISE_RANGE))
    for first in range(0, row.tiles, LANES):
        tiles = bits_of(load(row.maxima, first) >= floor)
        while tiles:
            tile, tiles = first + lowest_bit(tiles), tiles & tiles - 1
            weigh_tile(row, tile, floor)
            winner, lead = race_in_tile(row, tile, winner, lead)
    return winner
