"""Faults in the soft cap."""

import dataclasses

import torch

from . import eager, wrong


@wrong("apply_soft_cap/hard/masks-stay-and-infinity-is-the-cap", r"is -30, but the reference has -inf")
def a_soft_cap_revives_banned_tokens(right, a):
    a.logits.clamp_(min=-60_000)
    right()


@wrong("apply_soft_cap/differential/v1000", r"logits\[\d+, \d+\] is")
def tanh_is_only_as_accurate_as_float16(right, a):
    before = a.logits.clone()
    right()
    a.logits.copy_(torch.where(a.logits == before, before, a.logits.half()))


@wrong("apply_soft_cap/hard/neighbouring-floats-keep-their-order", "ends up above the next higher logit")
def tanh_is_an_accurate_quotient_that_is_not_monotone(right, a):
    cap = a.soft_cap[a.slots, None]
    m = (2 * a.logits.abs().double() / cap).expm1().float()
    a.logits.copy_(a.logits.sign() * cap * (m / (m + 2)))


@wrong("sample/hard/a-soft-cap-makes-ties", r"result.tokens\[0\]")
def greedy_rows_skip_the_soft_cap(right, a):
    caps = a.state.stages["soft_cap"]["soft_cap"] * (a.state.temperature > 0)
    return right(state=dataclasses.replace(a.state, stages={"soft_cap": {"soft_cap": caps}}))


@wrong("sample/hard/a-soft-cap-comes-before-the-edits", r"result.tokens\[0\]")
def biases_come_before_the_soft_cap(right, a):
    logits, state = a.logits.clone(), a.state
    eager().apply_logit_bias(logits, a.slots, state.bias_ids, state.bias_values, state.num_bias)
    return right(logits=logits, state=dataclasses.replace(state, num_bias=torch.zeros_like(state.num_bias)))
