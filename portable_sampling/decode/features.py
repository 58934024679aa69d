"""Which of the state's features the seated requests use. A step that is not being recorded skips the others."""

import collections
import dataclasses
from collections.abc import Iterator

from ..ops import state as s
from .config import stops_of
from .params import SamplingParams

_CUT_FIELDS = ("top_k", "top_p", "min_p")


def _fields_for(p: SamplingParams) -> Iterator[str]:
    if p.temperature != 0 and (p.top_k > 0 or p.top_p != 1 or p.min_p != 0):
        yield from _CUT_FIELDS
    if p.repetition_penalty != 1 or p.frequency_penalty != 0 or p.presence_penalty != 0:
        yield from s.PENALTY_FIELDS
    if p.logit_bias:
        yield from s.BIAS_FIELDS
    if p.allowed_token_ids:
        yield from s.ALLOWED_FIELDS
    if p.min_tokens and stops_of(p)[0]:
        yield from s.MIN_TOKENS_FIELDS
    if p.bad_words:
        yield from s.BAD_WORD_FIELDS + s.HISTORY_FIELDS


class Features:
    """Counts the users of each field as requests come and go, so that a step need not look at its requests."""

    def __init__(self, whole: s.SlotState) -> None:
        self._whole = whole
        self._users = collections.Counter(("temperature", "seeds"))
        self._states: dict[frozenset[str], s.SlotState] = {}
        #: The state without the features that no seated request uses. It shares the whole one's tensors.
        self.state = self._in_use()

    def add(self, params: SamplingParams) -> None:
        self._users += collections.Counter(_fields_for(params))
        self.state = self._in_use()

    def remove(self, params: SamplingParams) -> None:
        self._users -= collections.Counter(_fields_for(params))
        self.state = self._in_use()

    def _in_use(self) -> s.SlotState:
        if (used := frozenset(self._users)) not in self._states:
            unused = dict.fromkeys(name for name in s.STATE_FIELDS if name not in used)
            self._states[used] = dataclasses.replace(self._whole, **unused)  # type: ignore[arg-type]
        return self._states[used]
