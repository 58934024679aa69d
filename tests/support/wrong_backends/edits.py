"""Faults in the ops that change logits in place."""

import torch

from portable_sampling.ops.rows import BANNED, unpack_bits

from . import wrong


@wrong("apply_penalties/hard/prompt-versus-output", r"logits\[0, 1\] is 1.25, but the reference has 2")
def frequency_counts_the_prompt(right, a):
    right(counts=a.counts.maximum(unpack_bits(a.seen, a.logits.shape[1]).int()))


@wrong("apply_penalties/hard/repetition-by-sign", r"logits\[0, 1\] is -1, but the reference has -4.*repetition 2")
def repetition_divides_negative_logits(right, a):
    sign = a.logits.sign()
    a.logits.abs_()
    right()
    a.logits.mul_(sign)


@wrong("apply_penalties/hard/drafts-count-as-output", r"logits\[1, 1\] is 2, but the reference has 0.5")
def penalties_ignore_drafts(right, a):
    right(drafts=None, row_starts=None)


@wrong("apply_penalties/differential/v129-bfloat16", r"logits\[\d+, \d+\] is .*frequency")
def penalties_round_to_16_bits_between_steps(right, a):
    right(frequency=a.frequency * 0, presence=a.presence * 0)
    right(repetition=torch.ones_like(a.repetition))


@wrong("apply_penalties/differential/v1000", "must be left alone.*it is padding")
def padding_reads_the_last_slot(right, a):
    right(slots=a.slots % len(a.repetition))


@wrong("apply_penalties/hard/bit-31", r"logits\[0, 31\] is 2, but the reference has 4")
def seen_words_are_tested_for_positive(right, a):
    right(seen=a.seen.clamp(min=0))


@wrong("bitmask/hard/narrow-mask", r"logits\[0, 32\] is 32, but the reference has -inf")
def tokens_past_the_mask_are_allowed(right, a):
    right(logits=a.logits[:, : 32 * a.mask.shape[1]])


@wrong("bitmask/differential/strided-bfloat16-int32", "stray write in the padding of logits")
def mask_writes_whole_words(right, a):
    right()
    a.logits.as_strided((1, a.logits.shape[1] + 1), a.logits.stride())[0, -1] = BANNED


@wrong("bitmask/differential/v1000", r"logits\[\d+, \d+\] is .*must be left alone")
def mask_ignores_rows(right, a):
    right(rows=torch.arange(len(a.mask)))


@wrong("apply_min_tokens/hard/zero-times-infinity", r"logits\[0, 1\] is nan.*must be left alone")
def zero_times_infinity(right, a):
    a.logits[:, a.stop_ids[0].long()] += (a.positions < a.min_lengths[a.slots])[:, None] * BANNED


@wrong("apply_min_tokens/hard/zero-times-infinity-spread", "is -inf, but the reference has 5")
def minimum_length_is_off_by_one(right, a):
    right(positions=a.positions - 1)


@wrong("apply_min_tokens/hard/grammar-against-minimum", r"logits\[0, 1\] is -inf, but the reference has 1")
def minimum_length_never_yields(right, a):
    a.logits.scatter_(1, a.stop_ids[a.slots].long(), BANNED)


@wrong("apply_logit_bias/differential/long-lists", r"logits\[\d+, \d+\] is")
def lists_stop_at_one_block(right, a):
    right(num_bias=a.num_bias.clamp(max=1024), num_allowed=a.num_allowed.clamp(max=1024))


@wrong("apply_logit_bias/differential/garbage-int32", r"logits\[\d+, 420\] is")
def bias_id_minus_one_wraps_around(right, a):
    right(bias_ids=a.bias_ids.masked_fill(a.bias_ids == -1, a.logits.shape[1] - 1))


@wrong("apply_bad_words/hard/bad-words-across-drafts", r"logits\[0, 4\] is -inf, but the reference has 9")
def bad_words_match_the_prompt(right, a):
    right(prompt_lengths=a.prompt_lengths * 0)


@wrong("apply_bad_words/differential/v1000", "but the reference has")
def bad_words_ignore_drafts(right, a):
    right(drafts=None, row_starts=None)


@wrong("apply_forced_tokens/hard/forced-beats-every-ban", r"logits\[0, 2\] is -inf, but the reference has 0")
def forcing_does_not_lift_a_ban(right, a):
    banned = a.logits == BANNED
    right()
    a.logits.masked_fill_(banned, BANNED)


@wrong("apply_temperature/hard/mixed-batch", "is inf.*must be left alone.*temperature 0")
def greedy_rows_are_divided_by_zero(right, a):
    a.logits.div_(a.temperature[a.slots, None])


@wrong("apply_temperature/hard/strided-view", "stray write in the padding of logits, in row 0 at column 5")
def row_stride_is_taken_for_the_width(right, a):
    right(logits=a.logits.as_strided(a.logits.shape, (a.logits.shape[1], 1)))


@wrong("apply_temperature/differential/garbage-int64", r"slot -?\d{10,}: it is padding")
def slots_are_read_as_32_bits(right, a):
    right(slots=a.slots.int())


@wrong("apply_temperature/differential/v1000", r"logits\[\d+, \d+\] is .*temperature")
def temperature_in_half_precision(right, a):
    right(temperature=a.temperature.half().float())


@wrong("apply_temperature/hard/overflow-in-float16", r"logits\[0, 0\] is inf, but the reference has -20480")
def rows_are_divided_without_a_shift(right, a):
    a.logits.copy_(a.logits.float() / a.temperature[a.slots, None])


@wrong("apply_temperature/hard/overflow-in-a-long-row-float16", r"logits\[0, 0\] is")
def each_block_is_shifted_by_its_own_maximum(right, a):
    for block in a.logits.split(4096, dim=1):
        right(logits=block)


@wrong("apply_temperature/hard/32-bit-offsets-logits", r"logits\[3, 0\]")
def rows_past_32_bits_are_missed(right, a):
    offsets = (torch.arange(len(a.logits)) * a.logits.stride(0)).int()
    right(slots=a.slots.masked_fill(offsets < 0, -1))


@wrong("apply_min_p/hard/min-p-at-the-temperature", r"logits\[0, 2\] is .*but the reference has -inf")
def min_p_ignores_the_temperature(right, a):
    right(temperature=torch.ones_like(a.temperature))


@wrong("apply_min_p/differential/v1000", "a cut only writes -inf")
def min_p_also_scales(right, a):
    right()
    a.logits.div_(torch.where(a.slots >= 0, a.temperature[a.slots], 0).clamp(min=1)[:, None])


@wrong("apply_top_k_top_p/hard/ties-at-a-cut", r"logits\[0, [123]\] is -inf, but the reference has 2.*top_k 2")
def top_k_splits_ties(right, a):
    a.logits.scatter_(1, a.logits.argsort(descending=True)[:, int(a.top_k[0]) :], BANNED)


@wrong("apply_top_k_top_p/hard/top-p-keeps-the-crossing-token", r"logits\[0, 1\] is -inf.*top_p 0.6")
def top_p_drops_the_crossing_token(right, a):
    probabilities, order = a.logits.softmax(1).sort(descending=True)
    a.logits.masked_fill_((probabilities.cumsum(1) > a.top_p[:, None]).gather(1, order.argsort()), BANNED)


@wrong("apply_top_k_top_p/hard/top-p-after-top-k", r"logits\[0, 1\] is .*but the reference has -inf")
def top_p_comes_before_top_k(right, a):
    right(top_k=None)
    right(top_p=None)


@wrong("apply_top_k_top_p/differential/wide-cuts-broad", "is -inf, but the reference has")
def candidates_overflow_their_buffer(right, a):
    right()
    right(top_k=torch.full_like(a.top_k, 4096), top_p=None)


@wrong("apply_top_k_top_p/hard/stale-scratch", "is -inf.*top_k 0")
def a_row_without_top_k_inherits_the_last_cutoff(right, a):
    right(top_k=a.top_k.cummax(0).values)


@wrong("sampling_mask/differential/v33-int32", r"the bit of token \[\d+, 33\] is 1")
def bits_past_the_vocabulary_are_set(right, a):
    words = right()
    words[:, -1] |= -1 << a.logits.shape[1] % 32
    return words


@wrong("apply_min_tokens/hard/zero-times-infinity", r"logits\[1, 1\] became NaN")
def a_ban_leaves_nan(right, a):
    before = a.logits.clone()
    right()
    a.logits.masked_fill_(a.logits != before, torch.nan)


@wrong("apply_logit_bias/hard/300-biases", r"logits\[0, \d+\] is .* but the reference has")
def only_the_first_block_of_biases_applies(right, a):
    right(num_bias=a.num_bias.clamp(max=256))


@wrong("bitmask/hard/row-with-two-masks", r"logits\[0, \d\] is")
def only_the_last_mask_of_a_row_counts(right, a):
    is_overruled = (a.rows[:, None] == a.rows).triu(1).any(1)
    return right(rows=a.rows.masked_fill(is_overruled, -1))
