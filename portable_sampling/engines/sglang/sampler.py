"""SGLang's sampler, on our ops. Penalties, the grammar and logit bias are already in the logits that it is given."""

from typing import Any

import torch
from sglang.srt.layers import sampler as stock
from torch import Tensor

from ...decode.delivery.transfer import upload
from ...ops.cuts import overflow_shift
from ...ops.rows import LARGEST, clean, unpack_bits
from ...ops.state import SlotState
from ...registry.selection import Ops
from ..devices import ops_for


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
        rows = torch.arange(len(logits), device=logits.device)  # SGLang keeps settings by row, so a row is its slot.
        if not len(logits):
            return rows
        ops, state = ops_for(logits.device), state_of(sampling_info)
        # SGLang's position is that of the row's input. Unseeded rows get a new seed each step, so any position will do.
        drawn_at = rows if sampling_info.sampling_seeds is None else positions + 1
        # SGLang cannot fail one request from here, and would feed -1 to the model.
        tokens: Tensor = ops.sample(logits, rows, drawn_at, state).tokens.clamp_(min=0)
        self._sync_token_ids_across_tp(tokens, sampling_info)

        if return_logprob:
            scores = logits if logprob_logits is None else logprob_logits
            if not (sampling_info.facts.all_greedy or stock.SGLANG_RETURN_ORIGINAL_LOGPROB):
                scores = _divided(scores, sampling_info.temperatures)
            _write_top_logprobs(ops, logits_output, scores, tokens, top_logprobs_nums)
            _write_named_logprobs(ops, logits_output, scores, token_ids_logprobs)
        if (asking := sampling_info.sampling_mask_batch_indices) is not None:
            asked = logits[asking]
            kept = ops.sampling_mask(asked, asking, state.temperature, state.top_k, state.top_p, state.min_p)
            weights = _divided(asked, sampling_info.temperatures[asking]).softmax(1) * unpack_bits(kept, asked.shape[1])
            logits_output.sampling_mask_output = self._build_sampling_mask_output(
                tokens,
                stock._SamplingMaskCapture(weights=weights, token_ids=None, selected_weight=None, batch_rows=asking),
                sampling_info.sampling_support_logprobs_capture_indices,
            )
        return tokens


def _divided(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Not `apply_temperature`: SGLang also divides by a temperature that we count as greedy."""
    shift = overflow_shift(clean(logits.amax(1, keepdim=True)), temperatures, torch.float32)
    return (logits - shift).div_(temperatures)


def state_of(info: Any) -> SlotState:
    facts, temperature, seeds = info.facts, info.temperatures.reshape(-1), info.sampling_seeds
    if facts.any_greedy:  # SGLang writes greedy as top-k 1, which gives the same token by a longer route.
        temperature = temperature * (info.top_ks != 1)
    if facts.all_greedy:
        return SlotState(temperature=temperature, seeds=torch.zeros_like(temperature, dtype=torch.int64))
    if seeds is None:  # SGLang seeds the device's generator alike on all ranks, so they agree.
        seeds = torch.empty_like(temperature, dtype=torch.int64).random_()
    return SlotState(
        temperature=temperature,
        seeds=seeds,
        top_k=info.top_ks if facts.need_top_k else None,
        top_p=info.top_ps if facts.need_top_p else None,
        min_p=info.min_ps if facts.need_min_p else None,
    )


def _write_top_logprobs(ops: Ops, output: Any, scores: Tensor, tokens: Tensor, counts: list[int]) -> None:
    ids, logprobs, _ = ops.topk_logprobs(scores, tokens, max(counts, default=0))
    logprobs.clamp_(min=-LARGEST)  # As SGLang does: JSON has no -inf.
    output.next_token_logprobs = logprobs[:, 0].contiguous()
    if any(counts):
        output.next_token_top_logprobs_val = [logprobs[row, 1 : 1 + count] for row, count in enumerate(counts)]
        output.next_token_top_logprobs_idx = [ids[row, 1 : 1 + count] for row, count in enumerate(counts)]


def _write_named_logprobs(ops: Ops, output: Any, scores: Tensor, wanted: list[Any]) -> None:
    if all(ids is None for ids in wanted):
        return
    # Anything but a list names ids for the prompt's positions only.
    named = [ids if isinstance(ids, list) else [] for ids in wanted]
    width = max(1, *map(len, named))
    padded = torch.tensor([ids + [0] * (width - len(ids)) for ids in named], device="cpu")
    logprobs = ops.token_logprobs(scores, upload(padded, scores.device)).clamp_(min=-LARGEST)
    output.next_token_token_ids_logprobs_val = [logprobs[row, : len(ids)] for row, ids in enumerate(named)]
    output.next_token_token_ids_logprobs_idx = named
