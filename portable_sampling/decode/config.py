"""A sampler's fixed shapes and limits, and whether a request fits them."""

import difflib
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .. import values
from ..ops.tensors import MAX_DRAFTS, MAX_ROWS, MAX_VOCAB
from ..ops.thinking import MAX_CLOSE_MARKERS, MAX_MARKER_TOKENS
from ..stages.base import PHASES, Stages, check_ids
from ..stages.soft_cap import checked_soft_cap
from ..stages.table import BANNED_SEQUENCES, MARKING, REPETITION_STOP, SOFT_CAP, STAGES, STANDARD
from ..stages.user import Stage
from ..stages.user_stage import UserStage
from ..stages.watermark import Watermark
from .params import LOGPROBS_MODES, LogprobsMode, SamplingParams

MAX_LIST = 2**20

_BUILT_IN = {stage.name: stage for stage in (*STAGES, BANNED_SEQUENCES, REPETITION_STOP)}

_RANGES = {
    "vocab_size": (1, MAX_VOCAB),
    "max_requests": (1, MAX_ROWS),
    "max_len": (1, values.MAX_LEN),
    "max_drafts": (0, MAX_DRAFTS),
    "max_logprob_token_ids": (0, MAX_LIST),
    "max_logit_bias": (0, MAX_LIST),
    "max_allowed_token_ids": (0, MAX_LIST),
    "max_stop_token_ids": (0, MAX_LIST),
    "max_stop_sequence_tokens": (0, MAX_LIST),
    "max_bad_word_tokens": (0, MAX_LIST),
}


@dataclass(kw_only=True)
class Config:
    """The checked arguments of `Sampler`, whose docstring says what they mean."""

    vocab_size: int
    max_requests: int
    max_len: int
    max_drafts: int
    verification: str
    soft_cap: float | None
    watermark: Watermark | None
    max_logprobs: int | None
    max_logprob_token_ids: int
    logprobs_mode: LogprobsMode
    entropy: bool
    #: Once it is checked, this is a bool.
    sampling_mask: Any
    routing: bool
    think_start: Sequence[int]
    think_end: Sequence[int]
    think_close: Sequence[Sequence[int]]
    penalties: bool
    cuts: bool
    stops: bool
    max_logit_bias: int
    max_allowed_token_ids: int
    max_stop_token_ids: int
    max_stop_sequence_tokens: int
    max_bad_word_tokens: int
    #: The stages that warm-up compiles and that a captured step serves.
    declared: Stages

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            setattr(self, name, values.integer(name, getattr(self, name), least, most))
        if self.max_logprobs is not None:
            self.max_logprobs = values.integer("max_logprobs", self.max_logprobs, 0, self.vocab_size)
        elif self.max_logprob_token_ids:
            self.max_logprobs = 0
        values.one_of("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        values.one_of("verification", self.verification, ("token", "block"))
        self.verifies_blocks = self.verification == "block"
        self.soft_cap = checked_soft_cap(self.soft_cap)
        self._check_watermark()
        self.takes_draft_logits = self.watermark is None or self.watermark.has_draft_key
        if wants_ids := isinstance(self.sampling_mask, str):
            if self.sampling_mask != "ids":
                raise ValueError(f"sampling_mask must be True, False or 'ids', not {self.sampling_mask!r:.80}")
            self.sampling_mask = True  # The step is the same. Only the requests keep the mask in another form.
        for name in ("entropy", "sampling_mask", "routing", "penalties", "cuts", "stops"):
            setattr(self, name, values.flag(name, getattr(self, name)))
        is_on = {"entropy": self.entropy, "sampling_ids" if wants_ids else "sampling_mask": self.sampling_mask}
        #: The lists with an entry for each token that every request gets.
        self.token_lists = tuple(name for name, on in is_on.items() if on)
        self._check_markers()
        self.user_stages = tuple(stage for stage in self.declared if isinstance(stage, UserStage))
        #: Every stage, in the order in which they run. A user's stages of one phase keep the order given.
        self.stages: Stages = tuple(
            sorted((*_BUILT_IN.values(), MARKING, *self.user_stages), key=lambda stage: PHASES.index(stage.phase))
        )
        self.reports_scores = self.max_logprobs is not None or self.entropy
        self.reports_processed = self.reports_scores and self.logprobs_mode != "raw"

    def _check_watermark(self) -> None:
        if self.watermark is None:
            return
        if not isinstance(self.watermark, Watermark):  # The value is not shown, as it may be a key.
            raise TypeError(f"watermark must be a portable_sampling.Watermark, not {type(self.watermark).__name__}")
        if self.verifies_blocks:
            raise ValueError("a watermark needs verification='token', since a marked drafter cannot renew its noise")
        _check_distinct("name", [MARKING.name, *(stage.name for stage in self.declared)])
        self.declared += (MARKING,)

    def _check_markers(self) -> None:
        self.think_start = values.token_ids("think_start", self.think_start)
        self.think_end = values.token_ids("think_end", self.think_end)
        self.think_close = values.token_sequences("think_close", self.think_close)
        closers = {f"think_close[{index}]": marker for index, marker in enumerate(self.think_close)}
        for name, marker in {"think_start": self.think_start, "think_end": self.think_end, **closers}.items():
            values.check_vocabulary(name, marker, self.vocab_size)
            if len(marker) > MAX_MARKER_TOKENS:
                raise ValueError(f"{name} has {len(marker)} tokens; the limit is {MAX_MARKER_TOKENS}")
        if len(closers) > MAX_CLOSE_MARKERS:
            raise ValueError(f"think_close has {len(closers)} sequences; the limit is {MAX_CLOSE_MARKERS}")
        if bool(self.think_start) != bool(self.think_end):
            raise ValueError("think_start also needs think_end" if self.think_start else "think_end needs think_start")
        if closers and not self.think_start:
            raise ValueError("think_close also needs think_start and think_end")

    def mode_number(self, params: SamplingParams) -> int:
        """The place of the request's mode in `LOGPROBS_MODES`."""
        return LOGPROBS_MODES.index(params.logprobs_mode or self.logprobs_mode)

    def max_length(self, prompt_length: int, params: SamplingParams) -> int:
        """How long the request's history may grow."""
        by_max_tokens = None if params.max_tokens is None else prompt_length + params.max_tokens
        return min(limit for limit in (self.max_len, params.max_length, by_max_tokens) if limit is not None)

    def check_request(self, prompt: Sequence[int], params: SamplingParams) -> None:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        makes_tokens = not params.pooling and params.max_tokens != 0
        for name, limit in (("max_len", self.max_len), ("max_length", params.max_length)):
            if limit is not None and len(prompt) > (longest := limit - makes_tokens):
                raise ValueError(f"prompt_ids has {len(prompt)} tokens, but {name} = {limit} allows {longest}")
        self._check_lists(params)
        self._check_features(params)
        self._check_stages(params)

    def _check_lists(self, params: SamplingParams) -> None:
        stop_ids, stop_sequences = stops_of(params)
        check_ids("stop_token_ids", params.stop_token_ids, self, "max_stop_token_ids")
        check_ids("stop_sequences", list(chain(*stop_sequences)), self, "max_stop_sequence_tokens")
        check_ids("stop_token_ids with the one-token stop_sequences", stop_ids, self, "max_stop_token_ids")
        check_ids("logprob_token_ids", params.logprob_token_ids, self, "max_logprob_token_ids")

    def _check_features(self, params: SamplingParams) -> None:
        def refuse(name: str, needs: str) -> ValueError:
            return ValueError(f"{name} is {getattr(params, name)!r}, which needs a Sampler built with {needs}")

        if params.logprobs is not None and (self.max_logprobs is None or params.logprobs > self.max_logprobs):
            raise refuse("logprobs", f"max_logprobs={params.logprobs} or more, not {self.max_logprobs}")
        if self.mode_number(params) > LOGPROBS_MODES.index(self.logprobs_mode):
            raise refuse("logprobs_mode", f"logprobs_mode={params.logprobs_mode!r}")
        if params.thinking_budget is not None and not self.think_start:
            raise refuse("thinking_budget", "think_start and think_end")
        if not params.stops_while_thinking and not self.think_start:
            raise refuse("stops_while_thinking", "think_start and think_end")

    def _check_stages(self, params: SamplingParams) -> None:
        if params.extra:
            known = [key for stage in self.user_stages for key in stage.params]
            if unknown := [key for key in params.extra if key not in known]:
                others = f"; they take {_with_guess(unknown[0], known)}" if known else ""
                raise ValueError(f"extra has {unknown[0]!r:.80}, which none of the Sampler's own stages takes{others}")
        for stage in self.stages:
            if stage.is_used(params):
                stage.check(params, self)


def declared_stages(given: Any) -> Stages:
    """The standard stages, and those that the argument `stages` of `Sampler` names."""
    wanted = (given,) if isinstance(given, str | Stage) else values.in_order("stages", given or (), "stages")
    for each in wanted:
        if isinstance(each, str) and each == SOFT_CAP.name:
            raise ValueError("stages names 'soft_cap', which is no rule. Pass the model's cap, as in soft_cap=30.0")
        if isinstance(each, Watermark) or (isinstance(each, str) and each == MARKING.name):
            raise ValueError("a watermark does not go in stages. Pass it as watermark=Watermark(...)")
        if isinstance(each, str) and each not in _BUILT_IN:
            known = _with_guess(each, [name for name in _BUILT_IN if name not in (*STANDARD, SOFT_CAP.name)])
            raise ValueError(f"stages names {each!r:.80}, but the built-in ones are: {known}")
        if not isinstance(each, str | Stage):
            raise TypeError(
                f"stages must hold names and instances of portable_sampling.Stage, not {reprlib.repr(each)}"
            )
    own = [UserStage(each) for each in wanted if isinstance(each, Stage)]
    _check_distinct("name", [*_BUILT_IN, *(stage.name for stage in own)])
    _check_distinct("parameter", [key for stage in own for key in stage.params])
    return *(stage for name, stage in _BUILT_IN.items() if name in STANDARD or name in wanted), *own


def _with_guess(given: str, known: list[str]) -> str:
    guesses = difflib.get_close_matches(given[:80].lower(), known, n=1)
    return ", ".join(known) + "".join(f". Did you mean {guess!r}?" for guess in guesses)


def _check_distinct(what: str, names: list[str]) -> None:
    if twice := [name for place, name in enumerate(names) if name in names[:place]]:
        raise ValueError(f"two stages have the {what} {twice[0]!r}")


def stops_of(params: SamplingParams) -> tuple[list[int], list[Sequence[int]]]:
    """The stop ids and the longer sequences. A sequence of one token counts as a stop id, so `min_tokens` bans it."""
    singles = (sequence[0] for sequence in params.stop_sequences if len(sequence) == 1)
    longer = [sequence for sequence in params.stop_sequences if len(sequence) > 1]
    return list(dict.fromkeys(chain(params.stop_token_ids, singles))), longer
