"""Faults that keep a value in too narrow a type."""

import torch

from . import wrong


@wrong("apply_no_repeat_ngram/hard/ids-with-equal-low-bits", r"logits\[1, 9\] is -inf")
def the_last_token_is_compared_in_16_bits(right, a):
    is_last = torch.arange(a.history.shape[1]) == a.lengths[:, None] - 1
    right(history=torch.where(is_last, a.history & 0xFFFF, a.history))


@wrong("end_step/hard/ids-with-equal-low-bits", r"(result\[2\]|finish)\[1\] is 1")
def stop_ids_are_compared_in_16_bits(right, a):
    if a.stop_ids is None:
        return right()
    twins = torch.stack([a.stop_ids, a.stop_ids ^ 2**16], dim=2).flatten(1)
    return right(stop_ids=twins, num_stop_ids=2 * a.num_stop_ids)


@wrong("apply_penalties/hard/count-finer-than-float16", r"logits\[0, 0\] is 0")
def counts_are_cast_to_the_dtype_of_the_logits(right, a):
    right(counts=a.counts.to(a.logits.dtype).int())


@wrong("rejection_sample/hard/drafter-finer-than-float16", r"result\[0\]\[\d+, 0\] is 1")
def the_drafter_is_cast_to_the_dtype_of_the_target(right, a):
    return right(draft_logits=a.draft_logits.to(a.logits.dtype))


@wrong("store_outputs/hard/places-past-32-bits", r"store_index\[\d+\] is 429496729\d")
def the_newest_place_is_chosen_by_its_low_32_bits(right, a):
    new = torch.zeros_like(a.store_index)
    right(store_index=new)
    a.store_index.copy_(torch.where(new % 2**32 > a.store_index % 2**32, new, a.store_index))
