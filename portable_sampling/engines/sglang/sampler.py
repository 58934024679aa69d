"""Our replacement for SGLang's sampler. SGLang has already applied the penalties, the grammar and the logit bias."""

import functools
from typing import Any

import torch
from sglang.srt.layers import sampler as stock
from torch import Tensor

from ...batched.bits import unpack_bits
from ...stages.call import SampleCall
from ...stages.pipeline import processed
from ..devices import ops_for
from . import empty_rows
from .logprobs import divide_by_temperature, write_named_logprobs, write_top_logprobs
from .settings import state_of


class PortableSampler(stock.Sampler):  # type: ignore[misc]
    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[Any],
        positions: Tensor,
        *,
        logprob_logits: Tensor | None = None,
    ) -> Tensor:
        logits = logits_output.next_token_logits
        ops, slots = ops_for(logits.device), _row_numbers(len(logits), logits.device)
        if not len(logits):
            return slots
        state = state_of(sampling_info)
        # SGLang gives the position of a row's input, and the ops take that of the token to draw. A batch without seeds
        # gets new ones in every step, so its positions do not matter.
        drawn_at = slots if sampling_info.sampling_seeds is None else positions + 1
        drawn = ops.sample(logits, slots, drawn_at, state).tokens
        self._sync_token_ids_across_tp(drawn, sampling_info)
        empty_rows.report(logits_output, drawn)
        tokens: Tensor = drawn.clamp(min=0)

        if return_logprob:
            scores = logits if logprob_logits is None else logprob_logits
            if not (sampling_info.facts.all_greedy or stock.SGLANG_RETURN_ORIGINAL_LOGPROB):
                scores = divide_by_temperature(scores, sampling_info.temperatures)
            write_top_logprobs(ops, logits_output, scores, tokens, top_logprobs_nums)
            write_named_logprobs(ops, logits_output, scores, token_ids_logprobs)
        if (mask_rows := sampling_info.sampling_mask_batch_indices) is not None:
            asked = processed(vars(ops), SampleCall(logits[mask_rows], mask_rows, mask_rows, state))
            kept = ops.sampling_mask(asked, mask_rows, state.temperature)
            weights = divide_by_temperature(asked, sampling_info.temperatures[mask_rows]).softmax(1)
            weights *= unpack_bits(kept, asked.shape[1])
            logits_output.sampling_mask_output = self._build_sampling_mask_output(
                tokens,
                stock._SamplingMaskCapture(weights=weights, token_ids=None, selected_weight=None, batch_rows=mask_rows),
                sampling_info.sampling_support_logprobs_capture_indices,
            )
        return tokens


@functools.lru_cache(maxsize=1024)
def _row_numbers(count: int, device: torch.device) -> Tensor:
    """Return `arange(count)`. The cache saves a kernel launch in every step."""
    return torch.arange(count, device=device)
