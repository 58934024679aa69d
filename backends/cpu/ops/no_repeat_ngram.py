"""The n-gram ban."""

from ..native.entry import Jobs
from ..native.kernels import kernel
from ..native.separate import Separate
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints, Logits
from ..rows.history_window import (
    Window,
    begin_window,
    capped,
    last_tokens,
    list_repeats,
    new_window,
    set_up_window,
    window_spec,
)
from ..rows.requests import NONE, slot_of
from ..rows.values import BANNED


@Separate
def list_repeated_ngrams(window: Window, size: int, last_n: int, reach: int, longest: int) -> int:
    """List the tokens to ban, some perhaps more than once. Returns the length of the list."""
    if size <= 0:
        return 0
    tokens = last_tokens(window, last_n, reach)
    count = list_repeats(window, tokens, size - 1, capped(size - 1, longest))
    if size == 1 and len(tokens) and 0 <= tokens[0] < window.vocab_size:
        window.ids[count], count = tokens[0], count + 1
    return count


@kernel(lambda given: window_spec(given, list_repeated_ngrams))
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
    window = new_window()
    set_up_window(window, logits, row_starts, scratch)
    for at in jobs:
        slot = slot_of(slots, at, len(ngram_size))
        if slot != NONE:
            begin_window(window, at, history[slot][: lengths[slot]], drafts, row_starts, parents, scratch)
            for entry in range(list_repeated_ngrams(window, ngram_size[slot], ngram_window[slot], reach, longest)):
                logits[at][window.ids[entry]] = BANNED
