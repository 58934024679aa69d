"""The tokens that DRY penalizes and that the n-gram rule bans, one chunk of a row's text at a time."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.scalars import clamp
from ..common.text import repeats_in, tokens_in, window_begin
from .bitsets import is_token

_OVERFLOW_NATS = constexpr(100.0)  # float32 ends at e^88.7. The rest allows for the rounding of a power.


@triton.jit
def is_breaker(breakers: tensor, vocab: tensor, token: tensor) -> tensor:
    word = tl.load(breakers + (clamp(token, vocab - 1) >> 5))
    return is_token(token, vocab) & ((word & (1 << (token & 31))) != 0)


@triton.jit
def dry_span(
    history: tensor,
    length: tensor,
    drafts: tensor,
    end: tensor,
    vocab: tensor,
    base: tensor,
    allowed: tensor,
    last_n: tensor,
    breakers: tensor,
    reach: tensor,
    longest: tensor,
    SIMT: constexpr,
) -> tuple[tensor, tensor]:
    """Where DRY's window begins, and how far a repeat must be followed. The window is empty if no repeat can count.

    A repeat ends at a breaker. It also stops mattering once its penalty overflows, and ln(base) >= 1 - 1 / base.
    """
    begin = window_begin(end, last_n, reach)
    overflow = tl.where(base > 1, _OVERFLOW_NATS + 1 + _OVERFLOW_NATS / tl.maximum(base - 1, 1e-7), 0.0).to(tl.int32)
    most = tl.minimum(tl.minimum(end - begin - 1, longest), tl.minimum(allowed, end - begin) + overflow)
    done, back = 0, 31 - tl.arange(0, 32)
    while done < most:
        recent = tokens_in(history, length, drafts, end, end - done - 32, 32, SIMT)
        most = tl.min(tl.where(is_breaker(breakers, vocab, recent), tl.minimum(done + back, most), most))
        done += 32
    return tl.where(most >= allowed, begin, end), most


@triton.jit
def ngram_span(end: tensor, size: tensor, last_n: tensor, reach: tensor, longest: tensor) -> tuple[tensor, tensor]:
    """Where the n-gram rule's window begins, and the repeat that bans a token. The window is empty if none can."""
    begin, needed = window_begin(end, last_n, reach), tl.maximum(size, 0) - 1
    return tl.where((needed >= 0) & (needed <= tl.minimum(end - begin - 1, longest)), begin, end), needed


@triton.jit
def repeated_tokens(
    history: tensor,
    length: tensor,
    drafts: tensor,
    begin: tensor,
    end: tensor,
    stop: tensor,
    least: tensor,
    most: tensor,
    best_token: tensor,
    best: tensor,
    SKIPPED: constexpr,
    LANES: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """The tokens of one chunk whose repeat is at least `least`, with -1 in the other lanes. See `repeats_in`.

    Also returns their repeats, whether there may be any such token, and the two values for the next chunk.
    """
    first, repeat, best_token, best = repeats_in(
        history, length, drafts, begin, end, stop, most, best_token, best, LANES, SIMT
    )
    tokens, found = tl.full((LANES,), -1, tl.int32), tl.max(repeat) >= least
    if found:
        counts = (repeat >= least) & (first + tl.arange(0, LANES) >= begin + SKIPPED)
        tokens = tl.where(counts, tokens_in(history, length, drafts, end, first, LANES, SIMT), -1)
    return tokens, repeat, found, best_token, best
