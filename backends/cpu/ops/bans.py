"""Grammar masks, the minimum length, bad words and forced tokens, in place."""

from portable_sampling.ops.catalog import Arguments

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints, LogitRow, Logits
from ..rows.bitsets import ban_unset
from ..rows.edits import leaves_another
from ..rows.requests import NONE, PATH, completes_bad_word, earlier_drafts, find_masks, find_owners, mask_words, slot_of
from ..rows.row import begin, new_row, set_up
from ..rows.values import BANNED, ban_all
from .launch_specs import by_row


@native
def _ban(logits: LogitRow, token: int) -> None:
    if 0 <= token < len(logits):
        logits[token] = BANNED


def _mask_spec(given: Arguments) -> LaunchSpec:
    num_rows, vocab_size = given["logits"].shape
    return LaunchSpec(scratch=num_rows, jobs=given["mask"].shape[0], work=vocab_size)


@kernel(_mask_spec)
def bitmask(jobs: Jobs, logits: Logits, mask: IntMatrix, rows: Indices, scratch: Ints) -> None:
    masks = scratch[: len(logits)]
    find_masks(masks, mask, rows)
    for index in jobs:
        at = rows[index] if rows.given else index
        if 0 <= at < len(logits):
            ban_unset(logits[at], mask_words(masks, mask, at))


@kernel(lambda given: LaunchSpec(scratch=by_row(given).scratch))
def apply_min_tokens(
    logits: Logits,
    slots: Indices,
    positions: Indices,
    min_lengths: Ints,
    stop_ids: IntMatrix,
    num_stop_ids: Ints,
    scratch: Ints,
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in range(len(logits)):
        slot = slot_of(slots, at, len(min_lengths))
        if slot != NONE and positions[at] < min_lengths[slot]:
            begin(row, logits[at], 1.0)
            ids = stop_ids[slot][: num_stop_ids[slot]]
            if leaves_another(row, ids):
                for entry in range(len(ids)):
                    _ban(logits[at], ids[entry])


@kernel(lambda given: LaunchSpec(scratch=PATH + given["logits"].shape[0]))
def apply_bad_words(
    logits: Logits,
    slots: Indices,
    bad_word_ids: IntMatrix,
    bad_word_offsets: IntMatrix,
    num_bad_words: Ints,
    history: IntMatrix,
    prompt_lengths: Ints,
    lengths: Ints,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    scratch: Ints,
) -> None:
    path, owners = scratch[:PATH], scratch[PATH : PATH + len(logits)]
    find_owners(owners, row_starts)
    for at in range(len(logits)):
        slot = slot_of(slots, at, len(num_bad_words))
        if slot != NONE:
            offsets = bad_word_offsets[slot][: num_bad_words[slot] + 1]
            output = history[slot][prompt_lengths[slot] : lengths[slot]]
            earlier = earlier_drafts(drafts, row_starts, parents, owners, at, logits.width, path)
            for word in range(len(offsets) - 1):
                _ban(logits[at], completes_bad_word(bad_word_ids[slot], offsets, word, output, earlier))


@kernel()
def apply_forced_tokens(logits: Logits, forced: Indices) -> None:
    for at in range(len(logits)):
        token = forced[at]
        if 0 <= token < logits.width:
            ban_all(logits[at])
            logits[at][token] = 0
