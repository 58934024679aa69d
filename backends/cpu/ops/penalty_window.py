"""The penalties over a window of the history."""

from ..native.entry import Jobs
from ..native.kernels import kernel
from ..native.separate import Separate
from ..native.vectors import prefetch
from ..native.views import Floats, IndexMatrix, Indices, IntMatrix, Ints, Logits, reuse_as_floats
from ..rows.history_window import (
    Window,
    begin_window,
    last_tokens,
    merge_entries,
    new_window,
    set_up_window,
    window_spec,
)
from ..rows.penalties import penalized
from ..rows.requests import NONE, slot_of
from ..rows.values import BANNED, clean


@Separate
def count_window(window: Window, last_n: int, prompt_length: int, reach: int) -> int:
    """List each token of the window once, with how often the window's output has it. Returns how many there are."""
    tokens, ids, amounts, count = last_tokens(window, last_n, reach), window.ids, window.amounts, 0
    first_output = len(tokens) - len(window.history[prompt_length:]) - len(window.drafts)
    for at in range(len(tokens)):
        if 0 <= tokens[at] < window.vocab_size:
            ids[count], amounts[count], count = tokens[at], at >= first_output, count + 1
    count = merge_entries(window, count, True)
    for entry in range(count):
        reuse_as_floats(amounts)[entry] = amounts[entry]
    return count


@kernel(lambda given: window_spec(given, count_window))
def apply_penalty_window(
    jobs: Jobs,
    logits: Logits,
    slots: Indices,
    window_repetition: Floats,
    window_frequency: Floats,
    window_presence: Floats,
    penalty_last_n: Ints,
    history: IntMatrix,
    prompt_lengths: Ints,
    lengths: Ints,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    reach: int,
    scratch: Ints,
) -> None:
    window = new_window()
    set_up_window(window, logits, row_starts, scratch)
    for at in jobs:
        slot = slot_of(slots, at, len(penalty_last_n))
        if slot == NONE:
            continue
        begin_window(window, at, history[slot][: lengths[slot]], drafts, row_starts, parents, scratch)
        ids = window.ids[: count_window(window, penalty_last_n[slot], prompt_lengths[slot], reach)]
        row, counts = logits[at], reuse_as_floats(window.amounts)
        for entry in range(len(ids)):
            prefetch(row, ids[entry])
        repetition, frequency, presence = window_repetition[slot], window_frequency[slot], window_presence[slot]
        for entry in range(len(ids)):
            if row[ids[entry]] > BANNED:
                row[ids[entry]] = penalized(clean(row[ids[entry]]), repetition, frequency, presence, counts[entry])
