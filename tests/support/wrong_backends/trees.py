"""Faults in trees of drafts, and in mapping a drafter's vocabulary."""

import torch

from . import eager, wrong


@wrong("accept_tree/hard/first-equal-sibling-wins", r"result\[0\]\[0, 2\] is 3")
def the_last_equal_sibling_wins(right, a):
    equal = (a.drafts[:, :, None] == a.drafts[:, None]) & (a.parents[:, :, None] == a.parents[:, None])
    return right(drafts=a.drafts.masked_fill(equal.triu(1).any(2), -1))


@wrong("accept_tree/hard/dead-drafts-do-not-end-their-siblings", r"result\[0\]\[0, 1\] is -1")
def a_padded_draft_ends_the_tree(right, a):
    return right(drafts=a.drafts.masked_fill((a.drafts < 0).cumsum(1) > 0, -1))


@wrong("gather_inputs/hard/tree-with-dead-drafts", r"result\[0\]\[4\] is 3")
def parents_are_read_as_32_bits(right, a):
    return right(parents=a.parents.int())


@wrong("accept_tree/invariant/speculation-equals-decoding", "differs from plain decoding")
def only_first_children_are_tried(right, a):
    later = (a.parents[:, :, None] == a.parents[:, None]).tril(-1).any(2)
    return right(drafts=a.drafts.masked_fill(later, -1))


@wrong("accept_tree/statistics/follows-the-target", "biased")
def the_next_draw_is_read_from_the_next_row(right, a):
    tokens, counts, rows = right()
    tokens[:, 1] = torch.where(counts > 1, a.sampled[a.row_starts[:-1] + 1], -1)
    return tokens, counts, rows


@wrong("sample/invariant/a-tree-row-equals-its-chain", "as a chain")
def siblings_are_penalized_as_ancestors(right, a):
    return right(parents=None)


@wrong("apply_bad_words/hard/a-bad-word-skips-siblings", r"logits\[2, 0\]")
def a_bad_word_runs_across_siblings(right, a):
    return right(parents=None)


@wrong("begin_step/hard/tree-with-a-budget-and-a-limit", r"result\[1\]\[2\] is 3")
def a_position_counts_rows_and_not_depth(right, a):
    slots, positions, forced = right()
    return slots, (positions[0] + torch.arange(len(slots))) * (slots >= 0), forced


@wrong("rejection_sample/statistics/reduced-draft-vocabulary", "does not follow the target")
def the_draft_columns_are_ignored(right, a):
    return eager().rejection_sample(**vars(a) | {"draft_columns": None})
