"""Faults in the draw, in `sample` and in speculation."""

import dataclasses

import torch

import portable_sampling as ps
from portable_sampling.ops.draw import as_tiles
from portable_sampling.ops.rows import BANNED, clean
from portable_sampling.ops.stream import TILE, uniform

from . import eager, wrong


def draw_with(noise, a):
    """The two-level draw in float32, with another way from uniforms to noise."""
    tokens = []
    for row, slot, position in zip(a.logits, a.slots, a.positions.tolist(), strict=True):
        tiles, seed = as_tiles(row), int(a.seeds[slot])
        tile = (tiles.logsumexp(1) + noise(uniform(seed, position, 0, torch.arange(len(tiles))))).argmax()
        ids = tile * TILE + torch.arange(TILE)
        tokens.append(ids[(tiles[tile] + noise(uniform(seed, position, 1, ids))).argmax()])
    return torch.stack(tokens)


@wrong("gumbel_sample/hard/extreme-noise", r"result\[\d\] is \d+, but the reference has")
def the_uniform_can_be_zero(right, a):
    return draw_with(lambda u: -(-(-(u - 2**-32).float()).log1p()).log(), a)


@wrong("gumbel_sample/hard/thin-tail", "is 0, but the reference has")
def noise_has_a_short_tail(right, a):
    return draw_with(lambda u: -(-(1 - u.float()).clamp(max=1 - 2**-23).log()).log(), a)


@wrong("gumbel_sample/hard/dead-row", r"result\[0\] is 0, but the reference has -1")
def a_dead_row_gives_token_zero(right, a):
    return right().clamp(min=0)


@wrong("gumbel_sample/hard/greedy-ties", r"result\[0\] is 3, but the reference has 1")
def greedy_takes_the_last_of_ties(right, a):
    return a.logits.shape[1] - 1 - right(logits=a.logits.flip(1))


@wrong("gumbel_sample/differential/v1000", "has dtype torch.int32, but must have torch.int64")
def tokens_are_int32(right, a):
    return right().int()


@wrong("gumbel_sample/seeded/v32000", "beyond the rounding margin")
def position_is_off_by_one(right, a):
    return right(positions=a.positions + 1)


@wrong("gumbel_sample/invariant/temperature-applies-once", "with scaled=True")
def temperature_applies_twice(right, a):
    return right(scaled=False)


@wrong("gumbel_sample/invariant/any-batch-any-slot", "depends on its batch or slot")
def noise_is_keyed_by_slot(right, a):
    return right(seeds=a.seeds + torch.arange(len(a.seeds)))


@wrong("gumbel_sample/statistics/independent-across-high-seed-bits", "not independent")
def seeds_are_read_as_32_bits(right, a):
    return right(seeds=a.seeds & 0xFFFFFFFF)


@wrong("gumbel_sample/statistics/independent-of-the-drafter", "not independent")
def the_drafter_shares_the_targets_stream(right, a):
    return right(drafting=False)


@wrong("gumbel_sample/statistics/follows-the-target", "does not follow the target")
def temperature_is_ignored(right, a):
    return right(scaled=True)


@wrong("sample/statistics/independent-across-positions", "not independent")
def two_positions_share_a_counter(right, a):
    return right(positions=a.positions // 2)


@wrong("sample/statistics/follows-the-cut-target", r"the outcome \[3\] has probability 0")
def sample_ignores_top_p(right, a):
    return right(state=dataclasses.replace(a.state, top_p=None))


@wrong("sample/differential/v1000", r"logits is only an input, but logits\[\d+, \d+\] changed")
def sample_masks_the_callers_logits(right, a):
    eager().bitmask(a.logits, a.mask, a.mask_rows)
    return right()


@wrong("sample/invariant/equals-the-composition-bfloat16", "differs from the composition")
def sample_skips_bad_words(right, a):
    return right(state=dataclasses.replace(a.state, num_bad_words=a.state.num_bad_words * 0))


@wrong("sample/hard/bias-before-penalties", r"result.tokens\[0\] is 0, but the reference has 2")
def penalties_come_before_bias(right, a):
    s, logits = a.state, a.logits.clone()
    eager().apply_penalties(logits, a.slots, s.repetition, s.frequency, s.presence, s.seen, s.counts)
    return right(logits=logits, state=dataclasses.replace(s, repetition=torch.ones_like(s.repetition)))


@wrong("sample/differential/v262144", "beyond the rounding margin")
def tokens_are_kept_in_17_bits(right, a):
    tokens = right().tokens
    return ps.SampleResult(torch.where(tokens < 0, tokens, tokens % 2**17))


@wrong("rejection_sample/hard/impossible-draft", r"result\[0\]\[0, 0\] is 1, but the reference has 0")
def an_epsilon_makes_banned_drafts_possible(right, a):
    return right(logits=(a.logits.softmax(1) + 1e-8).log())


@wrong("rejection_sample/statistics/banned-draft", "does not follow the target")
def banned_drafts_are_withheld(right, a):
    banned = a.logits[0][a.drafts] == BANNED
    return right(drafts=a.drafts.masked_fill(banned, -1))


@wrong("rejection_sample/statistics/shared-noise", "does not follow the target")
def a_refusal_draws_from_the_target(right, a):
    tokens, counts = right()
    fresh = eager().gumbel_sample(a.logits[::2], a.slots[::2], a.temperature, a.seeds, a.positions[::2])
    tokens[:, 0] = torch.where(counts == 1, fresh, tokens[:, 0])
    return tokens, counts


@wrong("rejection_sample/statistics/independent-across-draft-steps", "not independent")
def every_step_uses_the_first_uniform(right, a):
    return right(positions=a.positions[::3].repeat_interleave(3))


@wrong("rejection_sample/statistics/token-only-drafts", "does not follow the target")
def a_refused_draft_gets_a_second_chance(right, a):
    first, second = right(), right(positions=a.positions + 2**20)
    return torch.where(first[1][:, None] == 1, second[0], first[0]), torch.where(first[1] == 1, second[1], first[1])


@wrong("rejection_sample/hard/padded-draft", r"result\[0\]\[\d+, 0\] is .*drafts \[-1\]")
def a_padded_draft_counts_as_token_zero(right, a):
    return right(drafts=a.drafts.clamp(min=0))


@wrong("rejection_sample/hard/empty-residual", "empty residual")
def an_empty_residual_gives_no_token(right, a):
    p, q = a.logits[0].softmax(0), a.draft_logits[0, 0].softmax(0)
    tokens, counts = right()
    return (tokens, counts) if (p - q).max() > 1e-6 else (torch.full_like(tokens, -1), counts * 0)


@wrong("rejection_sample/invariant/speculation-equals-decoding", "differs from plain decoding")
def token_only_drafts_use_the_textbook_rule(right, a):
    certain = torch.nn.functional.one_hot(a.drafts, a.logits.shape[1]).float().log()
    return right(draft_logits=certain)


@wrong("rejection_sample/differential/v1000", r"result\[1\].*it must count the tokens")
def the_count_leaves_out_the_last_token(right, a):
    tokens, counts = right()
    return tokens, (counts - 1).clamp(min=0)


@wrong("accept_drafts/hard/first-mismatch-ends-a-run", r"result\[0\]\[0, 1\] is -1, but the reference has 0")
def the_correcting_token_is_dropped(right, a):
    tokens, _ = right()
    tokens[:, :-1].masked_fill_(tokens[:, :-1] != a.drafts, -1)
    return tokens, (tokens >= 0).sum(1, dtype=torch.int32)


@wrong("topk_logprobs/hard/rank", r"result\[2\]\[0\] is 0, but the reference has 1")
def ranks_start_at_zero(right, a):
    ids, logprobs, _ = right()
    return ids, logprobs, (a.logits > a.logits.gather(1, a.tokens[:, None])).sum(1)


@wrong("topk_logprobs/differential/v4099-tied-bfloat16", r"result\[0\]\[0, 1\]")
def ties_come_by_falling_id(right, a):
    ids, logprobs, ranks = right()
    ids[:, 1:] = a.logits.shape[1] - 1 - right(logits=a.logits.flip(1))[0][:, 1:]
    return ids, logprobs, ranks


@wrong("token_logprobs/differential/v4096-peaked-float16", "tolerance")
def logprobs_in_the_logits_own_type(right, a):
    return a.logits.log_softmax(1).gather(1, a.token_ids).float()


@wrong("token_logprobs/hard/named-ids", "is nan, but the reference has -0.69")
def no_maximum_is_subtracted(right, a):
    return (a.logits.exp() / a.logits.exp().sum(1, keepdim=True)).log().gather(1, a.token_ids.clamp(0, 2))


@wrong("entropy/hard/entropy-with-bans", r"result\[0\] is nan, but the reference has 0")
def entropy_multiplies_zero_by_infinity(right, a):
    logprobs = clean(a.logits).log_softmax(1)
    return -(logprobs.exp() * logprobs).sum(1)


@wrong("entropy/differential/v4099-flat", "tolerance")
def the_last_partial_tile_is_dropped(right, a):
    return right(logits=a.logits[:, : a.logits.shape[1] // TILE * TILE])


@wrong("entropy/differential/empty-batch", r"result has shape \[1\], but must have \[0\]")
def an_empty_batch_is_padded_to_one_row(right, a):
    return right() if len(a.logits) else torch.zeros(1)


def _is_aligned(logits):
    return not (logits.data_ptr() % 16 or logits.stride(0) % 16 or logits.shape[1] % 16)


@wrong("sample/hard/greedy-ties", r"only with the vocabulary rounded up to a multiple of 16: .*tokens\[0\] is 3")
def the_vectorized_variant_takes_the_last_of_ties(right, a):
    return right(logits=a.logits + torch.arange(a.logits.shape[1]) * 1e-3 * _is_aligned(a.logits))


@wrong("gumbel_sample/invariant/aligned-equals-unaligned", "the result depends on alignment")
def the_unaligned_variant_has_other_noise(right, a):
    return right(drafting=not _is_aligned(a.logits))


@wrong("rejection_sample/statistics/block-accepts-more", "does not follow the target")
def block_verification_is_token_verification(right, a):
    return right(block=False)


@wrong("rejection_sample/statistics/block-follows-the-target", "biased or not independent")
def block_verification_tests_every_run_with_the_same_noise(right, a):
    return right(positions=a.positions * 0)
