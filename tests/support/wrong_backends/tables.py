"""Faults in the ops that keep a slot's tables."""

import torch

from . import wrong


@wrong("bincount/hard/prompt-versus-output", r"(seen|counts)\[0, 0\] is")
def tables_are_not_cleared(right, a):
    before = a.counts.clone()
    right()
    a.counts.add_(before)


@wrong("bincount/hard/placeholder-ids", r"counts\[0, 2\] is 2, but the reference has 1")
def placeholders_count_as_the_last_token(right, a):
    right(history=a.history % a.counts.shape[1])


@wrong("bincount/hard/id-outside-the-vocabulary", r"seen\[1, 0\] is 33, but the reference has 32")
def an_id_past_the_vocabulary_spills_into_the_next_slot(right, a):
    right()
    a.seen[1:, 0] |= (a.history[:-1] == a.counts.shape[1]).any(1)


@wrong("bincount/hard/launch-limits", r"counts\[\d+, 0\] is 0, but must be 5[01]")
def the_grid_is_cut_at_65535_programs(right, a):
    right(slots=a.slots[: 65_535 // -(-a.history.shape[1] // 256)])


@wrong("post_update/hard/full-history", r"history\[1, 0\] is 2, but the reference has 6")
def a_full_history_runs_into_the_next_slot(right, a):
    start = int(a.lengths[0])
    right()
    a.history.view(-1)[start : start + 2] = a.tokens[0]


@wrong("post_update/hard/one-word-twice", r"counts\[0, 31\] is 1, but the reference has 3")
def repeated_tokens_lose_updates(right, a):
    before = a.counts.clone()
    right()
    a.counts.copy_(a.counts.minimum(before + 1))


@wrong("post_update/differential/v1000", r"stray write before the start of lengths, at offset -1")
def padding_writes_before_the_table(right, a):
    right()
    a.lengths.as_strided((1,), (1,), a.lengths.storage_offset() - 1).add_(torch.any(a.slots < 0))
