"""The two steps that reach `ops.sample`: ordinary decoding, and verifying token-only drafts.

vLLM has no extension point for either, so these replace methods. A batch that needs more than `sample` gives goes to
vLLM's method, which runs the stages one by one through `launchers`.
"""

import functools
import operator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...ops.state import SlotState
from ...registry.warming import warm_up
from ..devices import ops_for
from . import layouts
from .process import process

# A request's features, as bits. A thinking budget is one that `sample` lacks.
_TOP_K, _TOP_P, _MIN_P, _BIAS, _PENALTIES, _BAD_WORDS, _THINKING = (1 << bit for bit in range(7))


class Tables:
    """One vLLM sampler's own per-slot tensors as `SlotState`s, with only the features that a batch uses."""

    def __init__(self, warms_up: bool) -> None:
        self.warms_up = warms_up
        self._states: dict[int, SlotState] = {}
        self._temperature: Tensor | None = None

    def _refresh(self, sampler: Any) -> None:
        settings, thinking = sampler.sampling_states, sampler.thinking_budget_state
        bias, penalties, words = sampler.logits_processors
        self._temperature = settings.temperature.gpu
        self._states.clear()
        self._uses: list[int] = (
            (settings.top_k.np != settings.vocab_size) * _TOP_K
            | (settings.top_p.np != 1) * _TOP_P
            | (settings.min_p.np != 0) * _MIN_P
            | bias.use_logit_bias * _BIAS
            | penalties.use_penalty * _PENALTIES
            | (words.num_bad_words.np != 0) * _BAD_WORDS
            | (thinking.use_thinking_budget * _THINKING if thinking.enabled else 0)
        ).tolist()

    def state(self, sampler: Any, slots: Any) -> SlotState | None:
        """`slots` is the host's copy of the batch's slots, so nothing is read from the device."""
        if sampler.sampling_states.temperature.gpu is not self._temperature:
            self._refresh(sampler)  # Admitting requests changes the settings, and moves them all to new buffers.
        uses = functools.reduce(operator.or_, set(map(self._uses.__getitem__, slots.tolist())), 0)
        if uses & _THINKING:
            return None
        if uses not in self._states:
            self._states[uses] = self._state_with(sampler, uses)
        return self._states[uses]

    def _state_with(self, sampler: Any, uses: int) -> SlotState:
        settings, requests = sampler.sampling_states, sampler.req_states
        bias, penalties, words = sampler.logits_processors
        buffers = {"temperature": settings.temperature, "seeds": settings.seeds}
        if uses & _TOP_K:
            buffers["top_k"] = settings.top_k
        if uses & _TOP_P:
            buffers["top_p"] = settings.top_p
        if uses & _MIN_P:
            buffers["min_p"] = settings.min_p
        if uses & _BIAS:
            buffers.update(
                bias_ids=bias.logit_bias_token_ids, bias_values=bias.logit_bias, num_bias=bias.num_logit_bias
            )
            buffers.update(allowed_ids=bias.allowed_token_ids, num_allowed=bias.num_allowed_token_ids)
            buffers.update(
                min_lengths=bias.min_lens, stop_ids=bias.stop_token_ids, num_stop_ids=bias.num_stop_token_ids
            )
        if penalized := uses & _PENALTIES:
            buffers.update(repetition=penalties.repetition_penalty, frequency=penalties.frequency_penalty)
            buffers.update(presence=penalties.presence_penalty)
        if uses & _BAD_WORDS:
            buffers.update(bad_word_ids=words.bad_word_token_ids, bad_word_offsets=words.bad_word_offsets)
            buffers.update(num_bad_words=words.num_bad_words, history=requests.all_token_ids)
            buffers.update(prompt_lengths=requests.prompt_len, lengths=requests.total_len)
        counted = {"seen": penalties.prompt_bin_mask, "counts": penalties.output_bin_counts} if penalized else {}
        return SlotState(**{name: buffer.gpu for name, buffer in buffers.items()}, **counted)


_tables: WeakKeyDictionary[Any, Tables] = WeakKeyDictionary()


def adopt(sampler: Any, warms_up: bool) -> None:
    """Fuse this sampler's steps, unless it has stages of its own: a watermark, or custom logits processors."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    # These would take batches with top-k or top-p past our draw.
    sampler.use_flashinfer = sampler.use_xpu_sampler = False
    stages = "apply_sampling_params", "_sample_random"
    if (
        all(getattr(type(sampler), stage) is getattr(Sampler, stage) for stage in stages)
        and len(sampler.logits_processors) == 3
        and not (sampler.use_fp64_gumbel or sampler.return_sampling_mask)
    ):
        _tables[sampler] = Tables(warms_up)


def _warm_up(device: torch.device, vocab_size: int, dtype: torch.dtype) -> None:
    """The ops that the hooks call. vLLM's stages work on a float32 copy, and its drafters on their own logits."""
    on_logits = ["bitmask", "sample", "gumbel_sample", "topk_logprobs", "token_logprobs", "bincount", "post_update"]
    on_copies = ["apply_logit_bias", "apply_min_tokens", "apply_penalties", "apply_bad_words", "apply_temperature"]
    on_copies += ["apply_min_p", "apply_top_k_top_p", "gumbel_sample", "topk_logprobs", "token_logprobs"]
    if process.max_drafts:
        on_logits = on_copies = [*on_logits, *on_copies, "accept_drafts", "rejection_sample"]
    warm_up(ops_for(device)._chooser, vocab_size, dtype, on_logits, on_copies)


def _fused_state(sampler: Any, logits: Tensor, slots: Any, wants_logprobs: bool) -> SlotState | None:
    """The state for `ops.sample`, or None if this batch must go stage by stage."""
    tables = _tables.get(sampler)
    if tables is None or not layouts.fits(logits) or logits.shape[1] != sampler.sampling_states.vocab_size:
        return None
    if tables.warms_up:  # The first call is vLLM's dummy run at start-up, and shows the logits' dtype.
        tables.warms_up = False
        _warm_up(logits.device, logits.shape[1], logits.dtype)
    if wants_logprobs and sampler.logprobs_mode.startswith("processed"):
        return None
    state = tables.state(sampler, slots)
    return state if state is None or state.seen is None or process.bits_cover_output else None


def sample(
    self: Any,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: Any,
    pos: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: Any,
    return_logprobs: bool = False,
) -> Any:
    """`Sampler.sample`. The second result would be the processed logits, which nobody reads on this path."""
    state = (
        _fused_state(self, logits, idx_mapping_np, return_logprobs) if logits.shape[0] == len(idx_mapping_np) else None
    )
    if state is None:
        rows = expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, input_ids, expanded_local_pos
        return process.stock["sample"](self, logits, *rows, seq_lens_upper_bound_np, return_logprobs)
    # Only the noise and `min_tokens` read a position, so a greedy batch can spare a launch.
    if state.min_lengths is not None or any(self.sampling_states.temperature.np[idx_mapping_np].tolist()):
        pos = pos + 1
    tokens = ops_for(logits.device).sample(logits, expanded_idx_mapping, pos, state).tokens
    return layouts.playable(tokens), logits


def _verify(
    self: Any,
    logits: Tensor,
    draft_logits: Any,
    draft_sampled: Tensor,
    pos: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: Any,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: Any,
) -> Any:
    """`RejectionSampler._verify`."""
    sampler, state = self.sampler, None
    if (
        draft_logits is None
        and self.synthetic_conditional_rates is None
        and sampler.trace_replay_state is None
        and not (self.use_block_verification or self.fly_window_size)
        and layouts.fits(logits, self.num_speculative_steps)
    ):
        state = _fused_state(sampler, logits, idx_mapping_np, sampler.get_logprobs_dims(idx_mapping_np) is not None)
    if state is None:
        rows = pos, cu_num_logits, idx_mapping, idx_mapping_np, expanded_idx_mapping, expanded_local_pos
        return process.stock["_verify"](self, logits, draft_logits, draft_sampled, *rows, seq_lens_upper_bound_np)
    ops, drafts = ops_for(logits.device), layouts.drafts_of(draft_sampled, cu_num_logits, self.num_speculative_steps)
    drawn = ops.sample(logits, expanded_idx_mapping, pos + 1, state, drafts=drafts, row_starts=cu_num_logits).tokens
    return logits, *ops.accept_drafts(layouts.playable(drawn), drafts, cu_num_logits)
