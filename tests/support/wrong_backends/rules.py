"""Faults in the built-in rules."""

import dataclasses

import torch

from portable_sampling.ops.rows import BANNED, LARGEST

from . import wrong


@wrong("apply_penalty_window/hard/the-window-cuts-into-the-prompt", r"logits\[0, 1\] is 0.25, but the reference has 1")
def the_window_counts_the_prompt(right, a):
    right(prompt_lengths=a.prompt_lengths * 0)


@wrong("apply_penalty_window/hard/drafts-push-tokens-out", r"logits\[1, 0\] is 1, but the reference has 2")
def the_window_ignores_drafts(right, a):
    right(drafts=None, row_starts=None)


@wrong("apply_dry/hard/lengths-breakers-and-windows", r"logits\[3, 3\] is -1, but the reference has -0.5")
def a_repeat_runs_across_breakers(right, a):
    right(dry_breakers=a.dry_breakers * 0)


@wrong("apply_dry/hard/an-overflow-is-no-ban", r"logits\[0, 0\] is -inf")
def the_penalty_overflows(right, a):
    right()
    a.logits.masked_fill_(a.logits == -LARGEST, BANNED)


@wrong("apply_dry/differential/looping", r"logits\[\d+, \d+\]")
def repeats_are_measured_up_to_50(right, a):
    right(longest=50)


@wrong("apply_no_repeat_ngram/hard/sizes-and-windows", r"logits\[2, 3\] is -inf")
def an_ngram_may_begin_before_the_window(right, a):
    right(ngram_window=torch.where(a.ngram_window > 0, a.ngram_window + 1, -1))


@wrong("apply_top_n_sigma/hard/population-of-the-finite", r"logits\[0, 2\] is 0, but the reference has -inf")
def the_deviation_is_a_samples(right, a):
    count = a.logits.isfinite().sum(1)
    right(top_n_sigma=a.top_n_sigma * (count / (count - 1)).sqrt())


@wrong("apply_typical_p/hard/the-best-token-may-go", r"logits\[0, 0\]")
def the_best_token_always_stays(right, a):
    best = a.logits.max(1, keepdim=True)
    right()
    a.logits.scatter_(1, best.indices, best.values)


@wrong("apply_typical_p/differential/v1000", r"logits\[\d+, \d+\] is -inf")
def the_token_that_reaches_p_is_dropped(right, a):
    right(typical_p=torch.where(a.typical_p < 1, a.typical_p - 0.002, 1.0))


@wrong("sample/hard/the-cuts-come-before-a-last-temperature", r"result.tokens\[\d+\]")
def temperature_last_is_ignored(right, a):
    return right(state=dataclasses.replace(a.state, stages=None))


@wrong("apply_xtc/hard/a-coin-for-each-seed-and-position", r"logits\[\d+, \d+\]")
def the_coin_is_the_same_at_every_position(right, a):
    right(positions=a.positions * 0)
