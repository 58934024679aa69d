"""DRY."""

from ..native.entry import Jobs
from ..native.functions import Float32, float32, native
from ..native.kernels import kernel
from ..native.separate import Separate
from ..native.views import Floats, IndexMatrix, Indices, IntMatrix, Ints, Logits, reuse_as_floats
from ..rows.bitsets import has_bit
from ..rows.history_window import (
    Window,
    begin_window,
    capped,
    last_tokens,
    list_repeats,
    merge_entries,
    new_window,
    set_up_window,
    window_spec,
)
from ..rows.requests import NONE, slot_of
from ..rows.values import BANNED, LARGEST, clean, lowered


@native
def _unbroken(tokens: Ints, most: int, breakers: Ints, vocab_size: int) -> int:
    """How many of the newest tokens are no breakers, up to `most`."""
    for back in range(most):
        token = tokens[len(tokens) - 1 - back]
        if 0 <= token < vocab_size and has_bit(breakers, token):
            return back
    return most


@native
def _power(base: Float32, exponent: int) -> Float32:
    power = float32(1)
    while exponent:
        if exponent & 1:
            power *= base
        base, exponent = base * base, exponent >> 1
    return power


@Separate
def list_dry_penalties(
    window: Window,
    multiplier: Float32,
    base: Float32,
    allowed: int,
    last_n: int,
    breakers: Ints,
    reach: int,
    longest: int,
) -> int:
    """List each token to penalize once, with its penalty. Returns how many there are."""
    if not (multiplier > 0 and base >= 1):
        return 0
    tokens, allowed, ids, amounts = last_tokens(window, last_n, reach), max(allowed, 0), window.ids, window.amounts
    count, most, size = list_repeats(window, tokens, allowed, capped(len(tokens), longest)), 0, 0
    for entry in range(count):
        most = max(most, amounts[entry])
    most = _unbroken(tokens, most, breakers, window.vocab_size)
    for entry in range(merge_entries(window, count, False) if most >= allowed else 0):
        if not has_bit(breakers, ids[entry]):
            penalty = min(multiplier * _power(base, min(amounts[entry], most) - allowed), LARGEST)
            ids[size], reuse_as_floats(amounts)[size], size = ids[entry], penalty, size + 1
    return size


@kernel(lambda given: window_spec(given, list_dry_penalties))
def apply_dry(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    dry_multiplier: Floats,
    dry_base: Floats,
    dry_allowed_length: Ints,
    dry_last_n: Ints,
    dry_breakers: IntMatrix,
    history: IntMatrix,
    lengths: Ints,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    reach: int,
    longest: int,
    scratch: Ints,
) -> None:
    window = new_window()
    set_up_window(window, logits, row_starts, scratch)
    for at in jobs:
        slot = slot_of(slots, at, len(dry_multiplier))
        if slot == NONE:
            continue
        begin_window(window, at, history[slot][: lengths[slot]], drafts, row_starts, parents, scratch)
        multiplier, base, allowed = dry_multiplier[slot], dry_base[slot], dry_allowed_length[slot]
        count = list_dry_penalties(
            window, multiplier, base, allowed, dry_last_n[slot], dry_breakers[slot], reach, longest
        )
        row, penalties = logits[at], reuse_as_floats(window.amounts)
        for entry in range(count):
            token = window.ids[entry]
            if row[token] > BANNED:
                row[token] = lowered(clean(row[token]), penalties[entry])
