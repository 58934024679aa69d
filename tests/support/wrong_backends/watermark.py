"""Faults in a watermark's marks and draws."""

import torch

from portable_sampling.ops.rows import BANNED
from portable_sampling.stages.watermark import IN_ALL

from . import wrong


@wrong("mark_rows/hard/repeats-in-the-prompt", r"result\[0, 0\] is 0, but the reference has 1")
def a_context_of_the_prompt_counts_as_a_repeat(right, a):
    return right(deduplicate=IN_ALL)


@wrong("mark_rows/differential/every-setting-sglang", r"result\[\d+, \d\] is")
def a_context_ignores_the_drafts(right, a):
    return right(drafts=None, row_starts=None)


@wrong("gumbel_sample/differential/marked-v1000", "beyond the rounding margin")
def a_mark_loses_the_high_half_of_its_key(right, a):
    return right(marks=a.marks.index_fill(1, torch.tensor([2]), 0))


@wrong("sample/hard/marked-luckiest-token", r"result.tokens\[2\] is 0, but the reference has 8300")
def the_bound_on_keyed_noise_is_too_low(right, a):
    return right(logits=a.logits.masked_fill(a.logits < a.logits.amax(1, keepdim=True) - 20 * 0.5, BANNED))


@wrong("rejection_sample/hard/marked-replacements", "beyond the rounding margin")
def a_replacement_token_is_not_marked(right, a):
    is_last = torch.zeros(len(a.marks) + 1, dtype=torch.bool).index_fill(0, a.row_starts, True)[1:]
    return right(marks=a.marks * is_last[:, None])
