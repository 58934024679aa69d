"""The penalties over a window of the history, in place."""

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import kernel
from ..native.vectors import prefetch
from ..native.views import Floats, IndexMatrix, Indices, IntMatrix, Ints, LogitRow, Logits
from ..rows.history_window import new_windows, set_up_windows, window_of, window_spec
from ..rows.penalties import Penalties, new_penalties, penalize_token
from ..rows.requests import NONE, slot_of

_DONE = -1


@native
def _penalize(penalties: Penalties, logits: LogitRow, tokens: Ints, num_output: int, counts: Ints) -> None:
    """`counts` has a word for each token of the vocabulary, but only the window's are cleared."""
    for back in range(len(tokens)):
        if 0 <= tokens[back] < len(logits):
            prefetch(logits, tokens[back])
            counts[tokens[back]] = 0
    for back in range(min(num_output, len(tokens))):
        if 0 <= tokens[back] < len(logits):
            counts[tokens[back]] += 1
    for back in range(len(tokens)):
        token = tokens[back]
        if 0 <= token < len(logits) and counts[token] != _DONE:
            penalize_token(penalties, logits, token, counts[token])
            counts[token] = _DONE


@kernel(lambda given: window_spec(given, scratch=given["logits"].shape[1]))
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
    windows, penalties = new_windows(), new_penalties()
    counts = set_up_windows(windows, logits, history, drafts, row_starts, parents, reach, scratch)
    for at in jobs:
        slot = slot_of(slots, at, len(penalty_last_n))
        if slot != NONE:
            penalties.repetition = window_repetition[slot]
            penalties.frequency, penalties.presence = window_frequency[slot], window_presence[slot]
            held = history[slot][: lengths[slot]]
            tokens = window_of(windows, at, held, penalty_last_n[slot])
            _penalize(penalties, logits[at], tokens, len(held[prompt_lengths[slot] :]) + windows.num_drafts, counts)
