"""DRY, in place."""

from ..native.entry import Jobs
from ..native.functions import Float32, float32, native
from ..native.kernels import kernel
from ..native.views import Floats, IndexMatrix, Indices, IntMatrix, Ints, LogitRow, Logits
from ..rows.bitsets import has_bit
from ..rows.history_window import capped, new_windows, repeat_lengths, set_up_windows, window_of, window_spec
from ..rows.requests import NONE, slot_of
from ..rows.values import BANNED, LARGEST, LOWEST, clean

_DONE = -1


@native
def _unbroken(tokens: Ints, breakers: Ints, vocab_size: int) -> int:
    """How many of the newest tokens are no breakers."""
    for back in range(len(tokens)):
        if 0 <= tokens[back] < vocab_size and has_bit(breakers, tokens[back]):
            return back
    return len(tokens)


@native
def _keep_extensions(tokens: Ints, repeats: Ints, allowed: int, breakers: Ints, vocab_size: int) -> int:
    """Move the tokens to penalize to the front, with their exponents in `repeats`. Returns how many there are."""
    count = 0
    for back in range(len(tokens) - 1):  # The oldest follows nothing.
        token = tokens[back]
        if repeats[back] >= allowed and 0 <= token < vocab_size and not has_bit(breakers, token):
            tokens[count], repeats[count] = token, repeats[back] - allowed
            count += 1
    return count


@native
def _power(base: Float32, exponent: int) -> Float32:
    power = float32(1)
    while exponent:
        if exponent & 1:
            power *= base
        base, exponent = base * base, exponent >> 1
    return power


@native
def _penalize(logits: LogitRow, ids: Ints, exponents: Ints, multiplier: Float32, base: Float32, largest: Ints) -> None:
    """Each id once, by its largest exponent. `largest` has a word for each token, but only these ids' are cleared."""
    for at in range(len(ids)):
        largest[ids[at]] = 0
    for at in range(len(ids)):
        largest[ids[at]] = max(largest[ids[at]], exponents[at])
    for at in range(len(ids)):
        token = ids[at]
        if largest[token] != _DONE and logits[token] > BANNED:
            penalty = min(multiplier * _power(base, largest[token]), LARGEST)
            logits[token] = max(clean(logits[token]) - penalty, LOWEST)
        largest[token] = _DONE


@kernel(lambda given: window_spec(given, scratch=given["logits"].shape[1]))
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
    windows = new_windows()
    by_token = set_up_windows(windows, logits, history, drafts, row_starts, parents, reach, scratch)
    for at in jobs:
        slot = slot_of(slots, at, len(dry_multiplier))
        if slot == NONE or not (dry_multiplier[slot] > 0 and dry_base[slot] >= 1):
            continue
        tokens = window_of(windows, at, history[slot][: lengths[slot]], dry_last_n[slot])
        breakers, allowed = dry_breakers[slot], max(dry_allowed_length[slot], 0)
        most = _unbroken(tokens[: capped(len(tokens), longest)], breakers, logits.width)
        if most >= allowed:
            repeats = repeat_lengths(windows, tokens, most)
            count = _keep_extensions(tokens, repeats, allowed, breakers, logits.width)
            _penalize(logits[at], tokens[:count], repeats, dry_multiplier[slot], dry_base[slot], by_token)
