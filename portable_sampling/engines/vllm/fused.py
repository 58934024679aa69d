"""The two steps that reach `ops.sample`: ordinary decoding, and verifying token-only drafts.

vLLM has no extension point for either, so these replace methods. A batch that needs more than `sample` gives goes to
vLLM's method, which runs the stages one by one through `launchers`.
"""

import functools
import operator
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...ops.state import SlotState
from ...registry.warming import warm_up
from ...stages.table import STAGES
from ..compatibility import missing_fields
from ..devices import ops_for
from . import layouts
from .process import process

# A request's features, as bits. `sample` lacks the last: a thinking budget, or an opt-in rule.
_TOP_K, _TOP_P, _MIN_P, _BIAS, _PENALTIES, _BAD_WORDS, _UNFUSED = (1 << bit for bit in range(7))

#: Whose attribute each field of `SlotState` is, by the feature that needs it. See `_owners`.
_TENSORS = {
    0: {"temperature": "settings.temperature.gpu", "seeds": "settings.seeds.gpu"},
    _TOP_K: {"top_k": "settings.top_k.gpu"},
    _TOP_P: {"top_p": "settings.top_p.gpu"},
    _MIN_P: {"min_p": "settings.min_p.gpu"},
    _BIAS: {
        "bias_ids": "bias.logit_bias_token_ids.gpu",
        "bias_values": "bias.logit_bias.gpu",
        "num_bias": "bias.num_logit_bias.gpu",
        "allowed_ids": "bias.allowed_token_ids.gpu",
        "num_allowed": "bias.num_allowed_token_ids.gpu",
        "min_lengths": "bias.min_lens.gpu",
        "stop_ids": "bias.stop_token_ids.gpu",
        "num_stop_ids": "bias.num_stop_token_ids.gpu",
    },
    _PENALTIES: {
        "repetition": "penalties.repetition_penalty.gpu",
        "frequency": "penalties.frequency_penalty.gpu",
        "presence": "penalties.presence_penalty.gpu",
        "seen": "penalties.prompt_bin_mask",
        "counts": "penalties.output_bin_counts",
    },
    _BAD_WORDS: {
        "bad_word_ids": "words.bad_word_token_ids.gpu",
        "bad_word_offsets": "words.bad_word_offsets.gpu",
        "num_bad_words": "words.num_bad_words.gpu",
        "history": "requests.all_token_ids.gpu",
        "prompt_lengths": "requests.prompt_len.gpu",
        "lengths": "requests.total_len.gpu",
    },
}
_ON_HOST = (
    *("settings.vocab_size", "settings.temperature.np", "settings.top_k.np", "settings.top_p.np", "settings.min_p.np"),
    *("bias.use_logit_bias", "penalties.use_penalty", "words.num_bad_words.np"),
    *("requests.req_id_to_index", "requests.max_num_reqs", "requests.device"),
)
#: What else the adapter reads of vLLM's two samplers.
SAMPLER_FIELDS = (
    *("sampling_states", "req_states", "logits_processors", "penalties_state", "thinking_budget_state.enabled"),
    *("logprobs_mode", "use_fp64_gumbel", "return_sampling_mask", "use_flashinfer", "trace_replay_state"),
    *("add_request", "apply_staged_writes", "apply_sampling_params", "_sample_random", "get_logprobs_dims"),
)
VERIFIER_FIELDS = ("num_speculative_steps", "synthetic_conditional_rates", "use_block_verification", "fly_window_size")


def _owners(sampler: Any) -> SimpleNamespace:
    processors = dict(zip(("bias", "penalties", "words"), sampler.logits_processors, strict=False))
    return SimpleNamespace(settings=sampler.sampling_states, requests=sampler.req_states, **processors)


def processor_mismatches(sampler: Any) -> list[str]:
    paths = *_ON_HOST, *(path for tensors in _TENSORS.values() for path in tensors.values())
    return missing_fields("Sampler's state", _owners(sampler), paths)


class Tables:
    """One vLLM sampler's own per-slot tensors as `SlotState`s, with only the features that a batch uses."""

    def __init__(self, warms_up: bool) -> None:
        self.warms_up = warms_up
        self._states: dict[int, SlotState] = {}
        self._temperature: Tensor | None = None

    def _refresh(self, sampler: Any) -> None:
        settings, thinking = sampler.sampling_states, sampler.thinking_budget_state
        bias, penalties, words, *rules = sampler.logits_processors
        self._temperature = settings.temperature.gpu
        self._states.clear()
        self._uses: list[int] = (
            (settings.top_k.np != settings.vocab_size) * _TOP_K
            | (settings.top_p.np != 1) * _TOP_P
            | (settings.min_p.np != 0) * _MIN_P
            | bias.use_logit_bias * _BIAS
            | penalties.use_penalty * _PENALTIES
            | (words.num_bad_words.np != 0) * _BAD_WORDS
            | (thinking.use_thinking_budget * _UNFUSED if thinking.enabled else 0)
        ).tolist()
        for slot in rules[0].used if rules else ():
            self._uses[slot] |= _UNFUSED

    def state(self, sampler: Any, slots: Any) -> SlotState | None:
        """`slots` is the host's copy of the batch's slots, so nothing is read from the device."""
        if sampler.sampling_states.temperature.gpu is not self._temperature:
            self._refresh(sampler)  # Admitting requests changes the settings, and moves them all to new buffers.
        uses = functools.reduce(operator.or_, set(map(self._uses.__getitem__, slots.tolist())), 0)
        if uses & _UNFUSED:
            return None
        if uses not in self._states:
            paths = {name: path for bit, own in _TENSORS.items() if uses & bit == bit for name, path in own.items()}
            owners = _owners(sampler)
            self._states[uses] = SlotState(**{name: operator.attrgetter(path)(owners) for name, path in paths.items()})
        return self._states[uses]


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
    on_copies += [stage.op.name for stage in STAGES if stage.is_opt_in and stage.op]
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
    return tables.state(sampler, slots)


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
        return NotImplemented
    # A later step may go stage by stage, so vLLM's memory profile, which seats no request, must see a float32 copy
    # that lives as long as vLLM's own: through the logprobs.
    unread = logits if self.req_states.req_id_to_index else torch.empty_like(logits, dtype=torch.float32)
    # Only the noise and `min_tokens` read a position, so a greedy batch can spare a launch.
    if state.min_lengths is not None or any(self.sampling_states.temperature.np[idx_mapping_np].tolist()):
        pos = pos + 1
    tokens = ops_for(logits.device).sample(logits, expanded_idx_mapping, pos, state).tokens
    return layouts.playable(tokens), unread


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
        return NotImplemented
    ops, drafts = ops_for(logits.device), layouts.drafts_of(draft_sampled, cu_num_logits, self.num_speculative_steps)
    drawn = ops.sample(logits, expanded_idx_mapping, pos + 1, state, drafts=drafts, row_starts=cu_num_logits).tokens
    return logits, *ops.accept_drafts(layouts.playable(drawn), drafts, cu_num_logits)
