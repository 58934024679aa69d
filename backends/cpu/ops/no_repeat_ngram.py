"""No-repeat n-gram, in place."""

from ..native.entry import Jobs
from ..native.kernels import kernel
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints, Logits
from ..rows.history_window import capped, new_windows, repeat_lengths, set_up_windows, window_of, window_spec
from ..rows.requests import NONE, slot_of
from ..rows.values import BANNED


@kernel(window_spec)
def apply_no_repeat_ngram(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    ngram_size: Ints,
    ngram_window: Ints,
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
    set_up_windows(windows, logits, history, drafts, row_starts, parents, reach, scratch)
    for at in jobs:
        slot = slot_of(slots, at, len(ngram_size))
        if slot == NONE or ngram_size[slot] <= 0:
            continue
        tokens, lead = window_of(windows, at, history[slot][: lengths[slot]], ngram_window[slot]), ngram_size[slot] - 1
        repeats, row = repeat_lengths(windows, tokens, capped(lead, longest)), logits[at]
        for back in range(len(tokens)):
            if repeats[back] >= lead and 0 <= tokens[back] < len(row):
                row[tokens[back]] = BANNED
