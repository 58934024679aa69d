"""Faults in the two passes of `replay_logprobs`."""

import torch

from . import wrong


@wrong("replay_forward/hard/the-temperature-applies-inside-the-mask", r"result\[0\]\[0\] is -3.68")
def the_forward_pass_ignores_the_mask(right, a):
    return right(mask=None)


@wrong("replay_forward/differential/v1000", r"result\[1\]\[\d+\].*row_temperature")
def the_entropy_is_not_tempered(right, a):
    logprobs, _, best, log_mass = right()
    return logprobs, right(row_temperature=torch.ones_like(a.row_temperature))[1], best, log_mass


@wrong("replay_backward/hard/a-token-among-other-columns-and-padding", r"gradient\[1, 3\] is 2, but the reference has")
def a_token_beyond_the_columns_is_clamped(right, a):
    right(tokens=a.tokens.clamp(max=a.logits.shape[1] - 1))


@wrong("replay_backward/differential/v1000", r"gradient\[\d+, \d+\].*entropy_gradient")
def the_entropy_has_no_gradient(right, a):
    right(entropy_gradient=a.entropy_gradient * 0)


@wrong("replay_backward/differential/v4099-flat", r"gradient\[\d+, \d+\] is 0, ")
def small_elements_of_the_gradient_are_dropped(right, a):
    right()
    a.gradient.masked_fill_(a.gradient.abs() < 1e-6, 0)


@wrong("replay_backward/hard/an-overflow-reaches-the-loss-scaler", "not finite must show")
def an_overflow_is_hidden(right, a):
    right()
    a.gradient.nan_to_num_()
