"""A whole sampler for vLLM's model runners that have one of their own, usually because their platform lacks Triton.

It reads nothing of the runner's sampler or request state. It learns of requests from the scheduler's output, and keeps
them in one of our `Sampler`s. `port_takeover.py` puts it in place.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.worker.gpu.sample.output import SamplerOutput, SamplingMaskTensors

from ...decode.delivery.transfer import upload
from ...decode.output import StepOutput
from ...decode.params import SamplingParams
from ...decode.sampler import Sampler
from ...registry.warm_up import LONG_K, warm_up
from ...stages.sample_and_score import tokens_by_row
from ...stages.table import RULES
from ..devices import ops_for
from . import extra_args, layouts
from .logprobs import Logprobs
from .process import logger
from .watermark import watermark_of


class PortSampler:
    """Serves every sampling setting of vLLM's, and the built-in rules.

    Raises:
        ValueError: the engine is beyond the limits of a `Sampler`, or has a watermark that we do not know.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        self._model, drafting = config.model_config, config.speculative_config
        self._vocab_size, self._ops = self._model.get_vocab_size(), ops_for(device)
        self._max_drafts = 0 if drafting is None else drafting.num_speculative_tokens
        self._reports_processed = self._model.logprobs_mode == "processed_logprobs"
        self._thinking = _thinking_options(config.reasoning_config)
        self._counts_nans = envs.VLLM_COMPUTE_NANS_IN_LOGITS
        self._sampler = Sampler(
            self._ops,
            self._vocab_size,
            config.scheduler_config.max_num_seqs,
            self._model.max_model_len + self._max_drafts + 1,  # vLLM ends every request before we would.
            max_drafts=self._max_drafts,
            sampling_mask=self._model.return_sampling_mask,
            stops=False,  # vLLM decides whether a stop token ends a request, as with `ignore_eos`.
            max_stop_token_ids=envs.VLLM_MAX_STOP_TOKEN_IDS + 64,  # vLLM adds the model's end-of-text tokens.
            max_stop_sequence_tokens=0,
            max_bad_word_tokens=envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS,
            watermark=config.watermark_config and watermark_of(config.watermark_config),
            stages=[rule.name for rule in RULES],
            **self._logprob_options(),
            **self._thinking,
        )
        #: Both are by request id. The second has the requests that want log-probabilities: how many of the best
        #: tokens, and which named ones.
        self._slots: dict[str, int] = {}
        self._scored: dict[str, tuple[int, list[int]]] = {}

    def _logprob_options(self) -> dict[str, Any]:
        """Raw log-probabilities can be computed after a step, so only the steps that want them pay for them."""
        if not self._reports_processed:
            return {}
        most = min(self._model.max_logprobs, self._vocab_size)
        return {"logprobs_mode": "processed", "max_logprobs": most, "max_logprob_token_ids": MAX_LOGPROB_TOKEN_IDS}

    def warm_up(self) -> None:
        dtype = self._model.head_dtype
        self._sampler.warm_up(dtype)
        calls = dict.fromkeys(("bitmask", "topk_logprobs", "token_logprobs"), (dtype,))
        warm_up(self._ops.planner.selection, self._vocab_size, dtype, calls, most_logprobs=LONG_K)

    def update(self, scheduler_output: Any) -> None:
        """Let the step's finished and preempted requests go, and admit its new and resumed ones."""
        new = scheduler_output.scheduled_new_reqs
        gone = *scheduler_output.finished_req_ids, *(scheduler_output.preempted_req_ids or ())
        for request_id in (*gone, *(request.req_id for request in new)):  # Streaming input adds a request again.
            self._scored.pop(request_id, None)
            if (slot := self._slots.pop(request_id, None)) is not None:
                self._sampler.remove(slot)
        for request in new:
            if request.sampling_params is not None:
                self._admit(request)

    def _admit(self, request: Any) -> None:
        tokens, given = request.prefill_token_ids, request.sampling_params
        try:
            slot = self._sampler.add(tokens[: request.prompt_len], self._params_of(given))
        except (TypeError, ValueError) as error:  # Raising would stop the engine. Without a slot it gets no token.
            logger.warning("portable-sampling cannot sample request %s, so it fails: %s", request.req_id, error)
            return
        self._slots[request.req_id] = slot
        if output := tokens[request.prompt_len :]:
            self._sampler.append(slot, output)
        if given.logprobs is not None or given.logprob_token_ids:
            count = self._vocab_size if given.logprobs == -1 else given.logprobs or 0
            self._scored[request.req_id] = count, list(given.logprob_token_ids or ())

    def _params_of(self, given: Any) -> SamplingParams:
        # vLLM seeds NumPy alike on all ranks, and takes its own samplers' seeds from there.
        seed = int(np.random.randint(2**63 - 1)) if given.seed is None else given.seed
        stop_ids = [token for token in given.all_stop_token_ids if 0 <= token < self._vocab_size]
        return extra_args.with_vllms_fields(
            given,
            seed=seed,
            watermark=None if given.watermarking else False,
            min_tokens=given.min_tokens,
            stop_token_ids=stop_ids if given.min_tokens else None,
            logit_bias=given.logit_bias or None,
            allowed_token_ids=given.allowed_token_ids or None,
            bad_words=given.bad_words_token_ids,
            thinking_budget=given.thinking_token_budget if self._thinking else None,
            logprob_token_ids=given.logprob_token_ids if self._reports_processed else None,
        )

    def __call__(self, logits: Tensor, batch: Any) -> SamplerOutput:
        """Draw each request's tokens, and verify its drafts if it has any. A request with no token left gets -1."""
        count, device = batch.num_reqs, logits.device
        slots, is_sampled = [self._slots.get(request_id, -1) for request_id in batch.req_ids], None
        if batch.has_prefill:  # A chunk that leaves some of its prompt to a later step gives no token.
            is_last_chunk = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
            slots = np.where(is_last_chunk, slots, -1).tolist()
            is_sampled = upload(torch.from_numpy(is_last_chunk).int(), device)

        if logits.shape[0] == count:
            out = self._sampler.step(logits, slots)
            ones, num_rejected = _ones_and_zeros(count, device)
            num_sampled = ones if is_sampled is None else is_sampled
        else:
            row_starts = batch.cu_num_logits[: count + 1]
            drafts = layouts.drafts_of(batch.input_ids[batch.logits_indices], row_starts, self._max_drafts)
            by_row = np.repeat(slots, np.diff(batch.cu_num_logits_np[: count + 1])).tolist()
            out = self._sampler.step(logits, by_row, drafts=drafts, row_starts=row_starts)
            num_sampled = out.num_tokens.clamp_min(1)
            num_rejected = (row_starts[1:] - row_starts[:-1]).int() - num_sampled
            if is_sampled is not None:
                num_sampled, num_rejected = num_sampled * is_sampled, num_rejected * is_sampled
        return SamplerOutput(
            sampled_token_ids=out.tokens,
            logprobs_tensors=self._logprobs(logits, batch, out) if self._scored else None,
            num_nans=logits.isnan().sum(1, dtype=torch.int32) if self._counts_nans else None,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            sampling_mask_tensors=None if out.sampling_mask is None else self._sampling_masks(out),
        )

    def _logprobs(self, logits: Tensor, batch: Any, out: StepOutput) -> Any:
        wanted = [self._scored.get(request_id) for request_id in batch.req_ids]
        if not any(wanted):
            return None
        k, starts = max(each[0] for each in wanted if each), batch.cu_num_logits_np[: batch.num_reqs + 1]
        named = _padded([each[1] if each else [] for each in wanted], np.diff(starts), logits.device)
        if out.logprob_ids is not None and out.logprobs is not None and out.ranks is not None:
            found = Logprobs(out.logprob_ids[:, : 1 + k], out.logprobs[:, : 1 + k], out.ranks)
            if named is not None and out.named_logprobs is not None:
                found = found.with_named(named, out.named_logprobs[:, : named.shape[1]])
        else:
            tokens = (
                out.tokens[:, 0] if out.row_starts is None else tokens_by_row(out.tokens, out.row_starts, len(logits))
            )
            found = self._raw_logprobs(logits, tokens, k, named)
        return found.for_vllm(None if out.row_starts is None else starts.tolist())

    def _raw_logprobs(self, logits: Tensor, tokens: Tensor, k: int, named: Tensor | None) -> Logprobs:
        found = Logprobs(*self._ops.topk_logprobs(logits, tokens, k))
        if self._model.logprobs_mode != "raw_logits":
            return found if named is None else found.with_named(named, self._ops.token_logprobs(logits, named))
        found = found._replace(logprobs=logits.gather(1, found.ids.clamp_min(0)).float())
        return found if named is None else found.with_named(named, logits.gather(1, named.clamp_min(0)).float())

    def _sampling_masks(self, out: StepOutput) -> SamplingMaskTensors:
        """vLLM reads a token's bitmask whenever its count exceeds the list of ids, which is empty here."""
        assert out.sampling_mask is not None
        rows = out.accepted_rows.flatten()
        bits, no_ids = out.sampling_mask[rows].view(torch.uint8), out.sampling_mask.new_empty((len(rows), 0))
        return SamplingMaskTensors(no_ids, bits, (rows >= 0).int(), self._vocab_size, out.tokens.shape[1])


def _thinking_options(reasoning: Any) -> dict[str, Any]:
    """As in vLLM, there is no budget unless the engine knows all three markers."""
    names = "reasoning_start_token_ids", "reasoning_end_token_ids", "natural_reasoning_end_token_ids"
    start, forced_end, natural_end = markers = [getattr(reasoning, name, None) for name in names]
    return {"think_start": start, "think_end": forced_end, "think_close": [natural_end]} if all(markers) else {}


def _padded(lists: list[list[int]], repeats: Any, device: torch.device) -> Tensor | None:
    """Return each request's ids for each of its rows, padded with -1, or None if no request has any."""
    if not (width := max(map(len, lists))):
        return None
    by_request = np.array([ids + [-1] * (width - len(ids)) for ids in lists], dtype=np.int64)
    return upload(torch.from_numpy(by_request.repeat(repeats, axis=0)), device)


@functools.cache
def _ones_and_zeros(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """All plain steps of one size share their counts, which vLLM only reads."""
    ones = torch.ones(count, dtype=torch.int32, device=device)
    return ones, torch.zeros_like(ones)
