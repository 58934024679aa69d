"""Faults in `screen_logits`. Each spoils one part of a plain screening."""

import math

import torch

from portable_sampling.ops.coarse_copy import CoarseCopy
from portable_sampling.ops.rows import GREEDY_BELOW
from portable_sampling_conformance.inputs.layers import ranges_of

from . import wrong


def screen(right, a, share=1.0, rows=None, best=None, notices=True, moves_on=True, depth=0.0):
    """In the greedy rows, or else in `rows`, settle what can be the best token, or else the `best` highest bounds."""
    right()
    a.next_part.add_(moves_on)
    copy = CoarseCopy(*(getattr(a, name) for name in CoarseCopy._fields))
    middle, radius = (each.float() for each in ranges_of(copy, a.hidden, len(a.weight)))
    if notices and ((a.logits - middle).abs() > radius).any():
        a.stale.fill_(1)
    if notices and a.stale.any():
        return
    upper, rows = middle + share * radius, ~(a.state.temperature[a.slots] >= GREEDY_BELOW) if rows is None else rows
    level = (middle - share * radius).amax(1, keepdim=True) if best is None else upper.topk(best).values[:, -1:]
    a.logits.copy_(torch.where(rows[:, None] & (upper < level - depth), upper, a.logits))


@wrong("screen_logits/hard/worst-rounding", "it is no upper bound")
def the_bound_is_a_fifth_too_tight(right, a):
    screen(right, a, share=0.8)


@wrong("screen_logits/hard/plain", "it is no upper bound")
def the_estimate_is_taken_for_a_bound(right, a):
    screen(right, a, share=1e-3)


@wrong("screen_logits/hard/duplicate-and-zero-rows", "a bound was left where it changes the draw")
def only_the_highest_bound_is_settled(right, a):
    screen(right, a, best=1)


@wrong("screen_logits/hard/301-channels", "a bound was left where it changes the draw")
def a_random_draw_is_screened_like_a_greedy_one(right, a):
    screen(right, a, rows=a.slots >= 0)


@wrong("screen_logits/hard/plain-kept-bfloat16", "the cuts see it")
def the_kept_tokens_are_not_all_settled(right, a):
    screen(right, a, rows=a.slots >= 0, best=200)


@wrong("screen_logits/hard/soft-cap-kept", "the cuts see it")
def min_p_is_measured_before_the_soft_cap(right, a):
    screen(right, a, rows=a.state.min_p == 0.05, depth=-math.log(0.05))


@wrong("screen_logits/hard/stale-copy-logits-fell", "it is no upper bound")
def a_stale_copy_goes_unnoticed(right, a):
    screen(right, a, notices=False)


@wrong("screen_logits/hard/one-bit-of-the-last-token-changed", "a token of the audited part has changed")
def the_checksums_are_ignored(right, a):
    screen(right, a)


@wrong("screen_logits/hard/one-bit-of-the-last-token-changed-in-another-part", "the first weights of a token have")
def there_is_no_spot_check(right, a):
    screen(right, a)


@wrong("screen_logits/hard/plain", "the audit must move on")
def the_same_part_is_audited_every_time(right, a):
    screen(right, a, moves_on=False)


@wrong("screen_logits/hard/copy-marked-stale", "needs every true logit")
def the_stale_flag_is_ignored(right, a):
    screen(right, a, notices=False)


@wrong("screen_logits/hard/plain", "the copy was made from these very weights")
def a_fresh_copy_is_called_stale(right, a):
    right()
    a.stale.fill_(1)


@wrong("screen_logits/differential/v1000", "but the reference has")
def the_bias_is_added_after_the_scale(right, a):
    right(bias=a.bias / a.scale)
