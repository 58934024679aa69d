"""Faults in suffix drafts and their store."""

import torch

from . import wrong


@wrong("suffix_drafts/hard/draft-past-the-limit", r"result\[0, 1\] is 4, but the reference has -1")
def suffix_drafts_leave_no_room_for_the_last_token(right, a):
    return right(max_lengths=a.max_lengths + 1)


@wrong("suffix_drafts/hard/remembered-miss", r"result\[0, 0\] is -1, but the reference has 3")
def a_miss_is_remembered(right, a):
    return right(store_index=torch.zeros_like(a.store_index))


@wrong("suffix_drafts/hard/listed-token", r"result\[0, 1\] is 3, but the reference has -1")
def only_the_first_block_of_stop_ids_ends_a_draft(right, a):
    return right(num_stop_ids=a.num_stop_ids.clamp(max=32))


@wrong("suffix_drafts/hard/limits-at-their-edges", r"result\[0, 0\] is -1, but the reference has 19")
def a_probability_at_the_minimum_is_too_low(right, a):
    return right(min_token_prob=a.min_token_prob + 2**-16)


@wrong("suffix_drafts/differential/crowded-votes", r"result\[\d+, \d+\] is")
def matches_stop_one_token_short(right, a):
    return right(max_depth=max(a.max_depth - 1, 1))


@wrong("store_outputs/differential/v1000", r"store_\w+\[\d+\] is")
def prompts_reach_the_shared_store(right, a):
    return right(prompt_lengths=a.prompt_lengths * 0)


@wrong("store_outputs/hard/more-than-the-store-holds", r"store_tokens\[\d\] is")
def outputs_are_stored_in_any_order(right, a):
    return right(slots=a.slots.flip(0))
