"""Presents vLLM's per-slot tensors as a `SlotState`, without copying them."""

import functools
import operator
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from ...ops.state import SlotState

# Each bit says that a request uses one feature.
_NOISE, _TOP_K, _TOP_P, _MIN_P, _BIAS, _PENALTIES, _BAD_WORDS = (1 << bit for bit in range(7))
_LOGPROBS, _THINKING, _RULES = (1 << bit for bit in range(7, 10))

#: For each feature, the fields of `SlotState` that it needs, and where each one is found in `owners(sampler)`.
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
#: Every attribute of `owners(sampler)` that the adapter reads.
PATHS = *_ON_HOST, *(path for tensors in _TENSORS.values() for path in tensors.values())


def owners(sampler: Any) -> SimpleNamespace:
    """Return the objects in which vLLM's sampler keeps its per-slot tensors, under short names."""
    processors = dict(zip(("bias", "penalties", "words"), sampler.logits_processors, strict=False))
    return SimpleNamespace(settings=sampler.sampling_states, requests=sampler.req_states, **processors)


class BatchState(NamedTuple):
    #: It has only the features that the batch uses.
    state: SlotState
    #: False if the draw gives the same tokens whatever positions it is given.
    reads_positions: bool
    #: Whether a request of the batch wants log-probabilities. It is False unless `Tables.knows_call` is set.
    has_logprobs: bool
    #: Whether a request of the batch has a thinking budget.
    has_budget: bool
    #: Whether the backend's `sample_and_score` takes this state, by what else differs between the calls.
    can_score: dict[Hashable, bool]


class Tables:
    """Gives the `SlotState` for each batch of one vLLM sampler."""

    def __init__(self, knows_call: bool) -> None:
        #: Whether we know all that the sampler's `__call__` reads, beyond the attributes in `PATHS`.
        self.knows_call = knows_call
        self._states: dict[Hashable, BatchState] = {}
        self._temperature: Tensor | None = None
        #: The feature bits of each slot.
        self._features: list[int] = []

    def state(self, sampler: Any, slots: Any) -> BatchState:
        """Return the batch's state. `slots` is the host's copy of its slots, so nothing is read from the device."""
        if sampler.sampling_states.temperature.gpu is not self._temperature:
            self._refresh(sampler)  # vLLM moves all settings to new buffers whenever it admits requests.
        slots = slots.tolist()
        used = functools.reduce(operator.or_, set(map(self._features.__getitem__, slots)), 0)
        key = used, sampler.logits_processors[-1].uses_in(slots) if used & _RULES else None
        if key not in self._states:
            self._states[key] = _batch_state(sampler, *key)
        return self._states[key]

    def _refresh(self, sampler: Any) -> None:
        settings, thinking = sampler.sampling_states, sampler.thinking_budget_state
        bias, penalties, words, *rules = sampler.logits_processors
        self._temperature = settings.temperature.gpu
        self._states.clear()
        has_logprobs = False
        if self.knows_call:
            has_logprobs = (settings.num_logprobs >= 0) | (sampler.logprob_token_ids_state.num_token_ids.np != 0)
        self._features = (
            (settings.temperature.np != 0) * _NOISE
            | (settings.top_k.np != settings.vocab_size) * _TOP_K
            | (settings.top_p.np != 1) * _TOP_P
            | (settings.min_p.np != 0) * _MIN_P
            | bias.use_logit_bias * _BIAS
            | penalties.use_penalty * _PENALTIES
            | (words.num_bad_words.np != 0) * _BAD_WORDS
            | has_logprobs * _LOGPROBS
            | (thinking.use_thinking_budget * _THINKING if thinking.enabled else 0)
        ).tolist()
        for slot in rules[0].used if rules else ():
            self._features[slot] |= _RULES


def _batch_state(sampler: Any, used: int, rule_uses: Any) -> BatchState:
    found = owners(sampler)
    paths = {name: path for bit, own in _TENSORS.items() if used & bit == bit for name, path in own.items()}
    fields = {name: operator.attrgetter(path)(found) for name, path in paths.items()}
    return BatchState(
        state=sampler.logits_processors[-1].added_to(fields, rule_uses) if rule_uses else SlotState(**fields),
        reads_positions=bool(used & (_NOISE | _BIAS)),  # vLLM keeps `min_tokens` with the bias.
        has_logprobs=bool(used & _LOGPROBS),
        has_budget=bool(used & _THINKING),
        can_score={},
    )
