"""`find_repetitions`: every pattern length is tried at once, on a window at the end of each request's tokens."""

import torch
from torch import Tensor

from portable_sampling.batched.integers import arange, leading
from portable_sampling.batched.slots import first_slots
from portable_sampling.ops.rows import in_vocabulary
from portable_sampling.stages.repetition_stop import MAX_PATTERN, MAX_SPAN, limit_of

from ..collect import implements
from .host_or_device import chunks
from .suffix_matching import window


def _repeats(text: Tensor, steps: int, sizes: Tensor, count: Tensor) -> Tensor:
    """[B, sizes, steps]: whether each of the text's last tokens ends `count` copies of a pattern of each size."""
    places = arange(text.shape[1], text)
    earlier = text[:, (places - sizes[:, None]).clamp(min=0)]
    differences = (text[:, None] != earlier) * places.int()
    in_history = differences[..., : text.shape[1] - steps].amax(dim=2, keepdim=True)
    in_run = differences[..., None, -steps:] * (places[-steps:] <= places[-steps:, None])
    last_difference = torch.maximum(in_history, in_run.amax(dim=3))
    return places[-steps:] - last_difference >= (sizes * (count - 1))[..., None]


@implements
def find_repetitions(
    slots: Tensor,
    tokens: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    vocab_size: int,
    shortest_pattern: Tensor,
    longest_pattern: Tensor,
    pattern_count: Tensor,
    repetition_min_lengths: Tensor,
    row_starts: Tensor | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> Tensor:
    (requests, steps), (num_slots, capacity) = tokens.shape, history.shape
    found = history.new_zeros(requests)
    if num_slots == 0:
        return found
    slots = first_slots(slots, arange(requests + 1, slots) if row_starts is None else row_starts)
    safe, run, reach = slots.long().clamp(0, num_slots - 1), tokens.long(), limit_of(reach, MAX_SPAN)
    length, count = lengths[safe, None].long().clamp(0, capacity), pattern_count[safe, None].long()
    ends = length + 1 + arange(steps, run)
    may_stop = leading(in_vocabulary(run, vocab_size)) & (ends >= repetition_min_lengths[safe, None])
    may_stop = may_stop & (safe == slots)[:, None] & (count >= 2)
    in_reach = (ends - prompt_lengths[safe, None].clamp(min=0)).clamp(max=reach)

    looks_back = min(reach, capacity)
    sizes = 1 + arange(min(limit_of(longest, MAX_PATTERN), (looks_back + steps) // 2 + 1), run)
    is_wanted = (sizes >= shortest_pattern[safe, None]) & (sizes <= longest_pattern[safe, None])
    for part in chunks(run, sizes.shape[0] * (looks_back + steps * steps)):
        text = window(history, safe[part], length[part], run[part], looks_back).int()
        fits = is_wanted[part, :, None] & ((sizes * count[part])[..., None] <= in_reach[part, None])
        stops = (_repeats(text, steps, sizes, count[part]) & fits).any(dim=1) & may_stop[part]
        found[part] = (leading(~stops).sum(dim=1) + 1) * stops.any(dim=1)
    return found
