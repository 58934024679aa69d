"""Faults that show only at a documented limit."""

import torch

from . import wrong


@wrong("accept_drafts/hard/most-drafts-in-a-chain", r"result\[0\]\[0, 64\] is -1")
def a_run_fits_in_64_lanes(right, a):
    return right(drafts=a.drafts.masked_fill(torch.arange(a.drafts.shape[1]) == 63, -1))


@wrong("sample/hard/most-drafts-in-a-path", r"result.tokens\[64\] is 7")
def ancestors_are_kept_in_63_bits(right, a):
    if a.parents is None:
        return right()
    return right(parents=a.parents.masked_fill(torch.arange(a.parents.shape[1]) == 63, -2))


@wrong("end_step/hard/longest-markers", r"thinking_opened\[5\] is -1")
def a_marker_is_compared_in_its_last_31_tokens(right, a):
    if a.think_close is None or len(a.think_close) < 264:
        return right()
    return right(think_close=a.think_close.masked_fill(torch.arange(264) % 33 == 0, -1))


@wrong("begin_step/hard/longest-history", r"result\[0\]\[0\] is -1")
def the_room_is_kept_in_24_bits(right, a):
    return right(max_lengths=a.max_lengths % 2**24)


@wrong("apply_min_tokens/hard/longest-list-of-stop-ids", r"logits\[0, 3\] is 0")
def a_count_is_kept_in_20_bits(right, a):
    right(num_stop_ids=a.num_stop_ids % 2**20)


@wrong("gumbel_sample/differential/most-rows", r"row 16320 \+ i of 16384.*result\[63\] is -1")
def row_16383_stands_for_padding(right, a):
    return right(slots=a.slots.masked_fill(torch.arange(len(a.slots)) == 2**14 - 1, -1))


@wrong("gumbel_sample/hard/extreme-temperatures", r"result\[0\] is 5")
def the_lowest_temperature_that_draws_is_greedy(right, a):
    return right(temperature=a.temperature.masked_fill(a.temperature <= 1e-5, 0))
