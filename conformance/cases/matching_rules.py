"""How the ops that share `differential.py` may differ from the reference. An op with its own module says so there."""

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments

from ..harness import matchers
from ..harness.matching import LOGPROBS, Tolerance, allow, for_each_row


def _rows_without_a_mask(given: Arguments) -> Tensor:
    every_row = torch.arange(len(given["logits"]))
    masked_rows = every_row if given.get("rows") is None else given["rows"]
    return ~torch.isin(every_row, masked_rows)


def _rows_not_forced(given: Arguments) -> Tensor:
    forced: Tensor = given["forced"]
    vocab_size: int = given["logits"].shape[1]
    return (forced < 0) | (forced >= vocab_size)


def _rows_long_enough(given: Arguments) -> Tensor:
    positions: Tensor = given["positions"]
    return positions >= for_each_row(given, "min_lengths")


allow("bitmask", left_alone=_rows_without_a_mask)
allow("apply_forced_tokens", left_alone=_rows_not_forced)
allow("apply_min_tokens", left_alone=_rows_long_enough)

allow("apply_min_p", left_alone=matchers.greedy_rows, matcher=matchers.cut(matchers.within_margins))
allow("apply_top_k_top_p", left_alone=matchers.greedy_rows, matcher=matchers.cut(matchers.within_margins))
allow("sampling_mask", matcher=matchers.kept_bits)

allow("gumbel_sample", matcher=matchers.draw)
allow("sample", matcher=matchers.draw)
allow("rejection_sample", matcher=matchers.runs)

allow("token_logprobs", tolerance=LOGPROBS)
allow("topk_logprobs", tolerance=LOGPROBS)
allow("entropy", tolerance=Tolerance(1e-4, 1e-5, "a float32 sum of terms of up to 14 nats"))
