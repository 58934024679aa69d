"""A watermark's keyed noise, and the race of a span of tokens under it."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops import marks

from .noise import exponential, words_from
from .scalars import LARGEST, larger, weight


def _signed(word: int) -> constexpr:
    return constexpr(word - (word >> 31 << 32))


VLLM, SGLANG, MARK_WORDS = constexpr(marks.VLLM), constexpr(marks.SGLANG), constexpr(marks.MARK_WORDS)
_TOKEN_DOMAIN, _STATE_STEP = _signed(marks.TOKEN_DOMAIN), _signed(marks.STATE_STEP)
_SCRAMBLER_0, _SCRAMBLER_1 = map(_signed, marks.SCRAMBLERS)
_FINISHER_0, _FINISHER_1 = map(_signed, marks.FINISHERS)


@triton.jit
def _shifted(word: tensor, BITS: constexpr) -> tensor:
    """An unsigned shift to the right."""
    return (word >> BITS) & ((1 << (32 - BITS)) - 1)


@triton.jit
def murmur_mix(state: tensor, word: tensor) -> tensor:
    """MurmurHash3's state after one more int32 word."""
    word *= _SCRAMBLER_0
    mixed = state ^ ((word * (1 << 15) + _shifted(word, 17)) * _SCRAMBLER_1)
    return (mixed * (1 << 13) + _shifted(mixed, 19)) * 5 + _STATE_STEP


@triton.jit
def murmur_finish(state: tensor, num_words: tensor) -> tensor:
    state ^= 4 * num_words
    state = (state ^ _shifted(state, 16)) * _FINISHER_0
    state = (state ^ _shifted(state, 13)) * _FINISHER_1
    return state ^ _shifted(state, 16)


@triton.jit
def read_mark(mark: tensor) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor, tensor]:
    """Whether the row is marked, and the six arguments of `race` that describe its mark."""
    scheme, low, high = tl.load(mark), tl.load(mark + 1), tl.load(mark + 2)
    c0, c1, c2, c3 = tl.load(mark + 3), tl.load(mark + 4), tl.load(mark + 5), tl.load(mark + 6)
    is_vllm = scheme == VLLM
    c0 = tl.where(is_vllm, c0, murmur_mix(murmur_mix(murmur_mix(tl.zeros_like(low), low), high), c0))
    return is_vllm | (scheme == SGLANG), is_vllm, low ^ c3, high ^ _TOKEN_DOMAIN, c0, c1, c2


@triton.jit
def _best(weights: tensor, words: tensor, BELOW: constexpr, ABOVE: constexpr) -> tuple[tensor, tensor]:
    """The highest score, and the first lane that has it.

    In units of 2^-32, a uniform is its word plus BELOW. Near 1 only its complement keeps its digits, and the low half
    of that is ABOVE minus the word's.
    """
    high, low = _shifted(words, 16).to(tl.float32), (words & 0xFFFF).to(tl.float32)
    uniform = (high * 65536.0 + (low + BELOW)) * (1.0 / 4294967296.0)
    complement = ((65535.0 - high) * 65536.0 + (ABOVE - low)) * (1.0 / 4294967296.0)
    scores = weights / tl.where(uniform < 0.5, -tl.log(uniform), exponential(complement))
    score = tl.max(scores)
    return score, tl.min(tl.where(scores == score, tl.arange(0, scores.shape[0]).to(tl.float32), LARGEST))


@triton.jit
def race(
    x: tensor,
    first: tensor,
    temperature: tensor,
    maximum: tensor,
    lead: tensor,
    winner: tensor,
    is_vllm: tensor,
    key_low: tensor,
    key_high: tensor,
    c0: tensor,
    c1: tensor,
    c2: tensor,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Let the logits `x` of the tokens from `first` on challenge the winner so far. Returns the three values anew.

    A token's score is its weight over its keyed exponential. `lead` is the winner's score, and weights are relative to
    `maximum`, the largest logit so far. Start with -LARGEST, 0 and -1. `winner` is a float.
    """
    new_maximum, lane = larger(maximum, tl.max(x)), tl.arange(0, x.shape[0])
    weights, lead = weight(x, new_maximum, temperature), lead * weight(maximum, new_maximum, temperature)
    if is_vllm:  # Each branch gives only scalars. With a vector, Ascend's compiler needs five times the memory.
        words = words_from(key_low, key_high, first, c0, c1, c2, x.shape[0], UNSIGNED, JOIN)
        score, place = _best(weights, words & -256, 256.0, 65536.0)
    else:
        score, place = _best(weights, murmur_finish(murmur_mix(c0, first + lane), 4), 0.5, 65535.5)
    return new_maximum, larger(score, lead), tl.where(score > lead, place + first.to(tl.float32), winner)
