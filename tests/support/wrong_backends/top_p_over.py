"""Faults in the total of which top-p takes its share."""

import dataclasses

from . import wrong


@wrong("sample/hard/each-total-of-top-p", r"result.tokens\[\d+\]")
def top_p_over_is_ignored(right, a):
    return right(state=dataclasses.replace(a.state, stages=None))


@wrong("sampling_mask/hard/each-total-of-top-p", "top_p_over 2")
def the_whole_row_is_taken_for_what_top_k_left(right, a):
    return right(top_p_over=a.top_p_over.clamp(max=1))


@wrong("apply_top_k_top_p/hard/a-wider-total-keeps-the-other-cuts", "but the reference has -inf")
def a_top_p_over_the_whole_row_replaces_top_k(right, a):
    right(top_k=None if a.top_k is None else a.top_k * (a.top_p_over != 2))
