"""Working out a row's patches from its biases, its penalty window and DRY.

The history names a token many times, so the rules first add up what they know of each marked token. They use planes,
which are arrays with one entry for each rank. The first plane holds the token, and its patch later replaces it. Each of
the bias, the count in the window and DRY's exponent has a further plane, if the row uses it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import ID_BITS

from ..common.scalars import BANNED, as_float32, clamp, clean, rounded
from ..common.soft_cap import soft_capped
from ..common.text import tokens_in
from .bitsets import LANES, is_token, listed, with_ids
from .edits import RECORD, SPARE
from .patches import rank_of, width_of
from .penalties import inverse_of, is_neutral, penalized, with_dry
from .rules import is_breaker, repeated_tokens

_IN_WINDOW = constexpr(1 << ID_BITS)  # This is added to the entry in the first plane, for a token of the window.


@triton.jit
def planes_of(total: tensor, bias_count: tensor, window_size: tensor, dry_size: tensor) -> tuple[tensor, ...]:
    """Where the planes of the biases, the counts and the exponents begin, and where the last ends."""
    counts = total + tl.where(bias_count > 0, total, 0)
    exponents = counts + tl.where(window_size > 0, total, 0)
    return total, counts, exponents, exponents + tl.where(dry_size > 0, total, 0)


@triton.jit
def _entries(record: tensor, vocab: tensor, token: tensor) -> tuple[tensor, tensor]:
    """The tokens' places in the first plane, counted from the record, and which tokens are in the vocabulary."""
    width = width_of(vocab)
    return RECORD + 2 * width + rank_of(record + RECORD, width, clamp(token, vocab - 1)), is_token(token, vocab)


@triton.jit
def _raise_to(record: tensor, place: tensor, value: tensor, wanted: tensor, SIMT: constexpr) -> None:
    if SIMT:
        tl.atomic_max(record + place, value, mask=wanted, sem="relaxed")
    else:  # Ascend's compiler crashes if an atomic's value and mask come out of the same loop.
        tl.atomic_max(record + tl.where(wanted, place, SPARE), value, sem="relaxed")


@triton.jit
def _put(record: tensor, place: tensor, value: tensor, wanted: tensor) -> None:
    tl.store(record + tl.where(wanted, place, SPARE), value.to(tl.int32, bitcast=True), mask=wanted)


@triton.jit
def walk_lists(
    bits: tensor,
    first_word: tensor,
    record: tensor,
    total: tensor,
    vocab: tensor,
    bias_ids: tensor,
    biases: tensor,
    bias_count: tensor,
    history: tensor,
    length: tensor,
    drafts: tensor,
    end: tensor,
    output_begin: tensor,
    window_begin: tensor,
    dry_begin: tensor,
    dry_least: tensor,
    dry_most: tensor,
    TALLY: constexpr,
    SCATTER: constexpr,
    RULES: constexpr,
    TEXT_LANES: constexpr,
    SIMT: constexpr,
) -> tensor:
    """Mark the tokens that get a patch, as `bitsets.with_ids` does. With TALLY, fill in the planes instead."""
    bias_plane, count_plane, exponent_plane, _ = planes_of(total, bias_count, end - window_begin, end - dry_begin)
    for first in range(0, bias_count, LANES):
        biased = listed(bias_ids, first, bias_count)
        if TALLY:
            entry = first + tl.arange(0, LANES)
            bias_place, is_biased = _entries(record, vocab, biased)
            _raise_to(record, bias_place, biased, is_biased, SIMT)
            _put(record, bias_place + bias_plane, tl.load(biases + entry, mask=entry < bias_count), is_biased)
        else:
            bits = with_ids(bits, record + RECORD, first_word, biased, vocab, SCATTER)

    if RULES:
        for first in range(window_begin, end, TEXT_LANES):
            at = first + tl.arange(0, TEXT_LANES)
            token = tl.where(at < end, tokens_in(history, length, drafts, end, first, TEXT_LANES, SIMT), -1)
            if TALLY:
                place, known = _entries(record, vocab, token)
                _raise_to(record, place, token + _IN_WINDOW, known, SIMT)
                counted = known & (at >= output_begin)
                count = record + tl.where(counted, place + count_plane, SPARE)
                tl.atomic_add(count, counted.to(tl.int32), mask=counted, sem="relaxed")
            else:
                bits = with_ids(bits, record + RECORD, first_word, token, vocab, SCATTER)

        best_token, best = 0, 0
        for done in range(0, end - dry_begin, TEXT_LANES):
            token, repeat, found, best_token, best = repeated_tokens(
                history, length, drafts, dry_begin, end, end - done, dry_least, dry_most, best_token, best,
                1, TEXT_LANES, SIMT,
            )  # fmt: skip
            if not TALLY:  # Intel's CPU runtime crashes if this depends on `found`.
                bits = with_ids(bits, record + RECORD, first_word, token, vocab, SCATTER)
            elif found:
                place, known = _entries(record, vocab, token)
                _raise_to(record, place, token, known, SIMT)
                _raise_to(record, place + exponent_plane, repeat - dry_least + 1, known, SIMT)
    return bits


@triton.jit
def _biased_and_penalized(
    loaded: tensor,
    token: tensor,
    bias: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    drafts: tensor,
    max_drafts: tensor,
    cap: tensor,
    SIMT: constexpr,
    CAPPED: constexpr,
    DIV_RN: constexpr,
) -> tensor:
    """The clean logits of some tokens of the vocabulary, after the soft cap, the biases and the penalties."""
    x = clean(clean(soft_capped(loaded, cap, SIMT) if CAPPED else as_float32(loaded, SIMT)) + bias)
    if is_neutral(repetition, frequency, presence) == 0:
        touched = tl.load(seen + (token >> 5)) & (1 << (token & 31))
        count = tl.where(touched != 0, tl.load(counts + token), 0)
        for step in range(max_drafts):
            drafted = tl.where(token == tl.load(drafts + step), 1, 0)
            touched, count = touched | drafted, count + drafted
        inverse = inverse_of(repetition, DIV_RN)
        x = clean(penalized(x, touched != 0, count, repetition, inverse, frequency, presence, SIMT))
    return x


@triton.jit
def patch_biased(
    record: tensor,
    source: tensor,
    vocab: tensor,
    bias_ids: tensor,
    biases: tensor,
    bias_count: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    drafts: tensor,
    max_drafts: tensor,
    cap: tensor,
    SIMT: constexpr,
    CAPPED: constexpr,
    DIV_RN: constexpr,
) -> None:
    """Write the patches of a call without rules. A slot's biases name no token twice, so they need no planes."""
    for first in range(0, bias_count, LANES):
        entry, token = first + tl.arange(0, LANES), listed(bias_ids, first, bias_count)
        place, known = _entries(record, vocab, token)
        token, bias = clamp(token, vocab - 1), tl.load(biases + entry, mask=entry < bias_count, other=0.0)
        x = _biased_and_penalized(
            tl.load(source + token), token, bias, seen, counts, repetition, frequency, presence, drafts, max_drafts,
            cap, SIMT, CAPPED, DIV_RN,
        )  # fmt: skip
        _put(record, place, x, known)


@triton.jit
def patch_tallied(
    record: tensor,
    total: tensor,
    source: tensor,
    vocab: tensor,
    bias_count: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    drafts: tensor,
    max_drafts: tensor,
    window_size: tensor,
    window_repetition: tensor,
    window_frequency: tensor,
    window_presence: tensor,
    dry_size: tensor,
    dry_multiplier: tensor,
    dry_base: tensor,
    breakers: tensor,
    in_place: tensor,
    cap: tensor,
    SIMT: constexpr,
    CAPPED: constexpr,
    DIV_RN: constexpr,
) -> None:
    """Turn the planes into patches. With `in_place` they are written to the logits themselves."""
    values = record + RECORD + 2 * width_of(vocab)
    bias_plane, count_plane, exponent_plane, _ = planes_of(total, bias_count, window_size, dry_size)
    for first in range(0, total, LANES):
        rank = first + tl.arange(0, LANES)
        key = tl.load(values + rank, mask=rank < total, other=0)
        token, bias = key & (_IN_WINDOW - 1), tl.zeros((LANES,), tl.float32)
        # An unused lane names token 0, which another thread may be writing in place.
        loaded = tl.load(source + token, mask=rank < total, other=0.0) if SIMT else tl.load(source + token)
        if bias_count > 0:
            bias = tl.load(values + bias_plane + rank, mask=rank < total, other=0).to(tl.float32, bitcast=True)
        before = _biased_and_penalized(
            loaded, token, bias, seen, counts, repetition, frequency, presence, drafts, max_drafts,
            cap, SIMT, CAPPED, DIV_RN,
        )  # fmt: skip
        x = before
        if window_size > 0:
            count = tl.load(values + count_plane + rank, mask=rank < total, other=0)
            r, f, p = window_repetition, window_frequency, window_presence
            x = clean(penalized(x, key >= _IN_WINDOW, count, r, inverse_of(r, DIV_RN), f, p, SIMT))
        if dry_size > 0:
            exponent = tl.load(values + exponent_plane + rank, mask=rank < total, other=0) - 1
            exponent = tl.where(is_breaker(breakers, vocab, token), -1, exponent)
            x = with_dry(x, exponent, dry_size, dry_multiplier, dry_base)
        if SIMT:
            tl.debug_barrier()  # Every thread has read what another is about to overwrite.
        if in_place != 0:
            changed = tl.where((x != before) & (before > BANNED), rounded(x, loaded.dtype), loaded)
            tl.store(source + token, changed, mask=rank < total)
        else:
            tl.store(values + rank, x.to(tl.int32, bitcast=True), mask=rank < total)
