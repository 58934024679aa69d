"""A sampler's fixed shapes and limits, and whether a request fits them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from .. import values
from ..ops.tensors import MAX_DRAFTS, MAX_ROWS, MAX_VOCAB
from ..ops.thinking import MAX_CLOSE_MARKERS, MAX_MARKER_TOKENS
from ..stages.base import Stages, check_ids
from ..stages.choosing import check_params
from .params import LOGPROBS_MODES, LogprobsMode, SamplingParams

MAX_LIST = 2**20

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
    """The arguments of `Sampler`, which says what they mean."""

    vocab_size: int
    max_requests: int
    max_len: int
    max_drafts: int
    max_logprobs: int | None
    max_logprob_token_ids: int
    logprobs_mode: LogprobsMode
    entropy: bool
    sampling_mask: bool
    routing: bool
    think_start: Sequence[int]
    think_end: Sequence[int]
    think_close: Sequence[Sequence[int]]
    #: False only under `strict`, for a backend that was written before `stops_while_thinking`.
    can_ignore_stops: bool
    penalties: bool
    cuts: bool
    max_logit_bias: int
    max_allowed_token_ids: int
    max_stop_token_ids: int
    max_stop_sequence_tokens: int
    max_bad_word_tokens: int
    stages: Stages

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            setattr(self, name, values.integer(name, getattr(self, name), least, most))
        if self.max_logprobs is not None:
            self.max_logprobs = values.integer("max_logprobs", self.max_logprobs, 0, self.vocab_size)
        elif self.max_logprob_token_ids:
            self.max_logprobs = 0
        values.one_of("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        for name in ("entropy", "sampling_mask", "routing", "penalties", "cuts"):
            setattr(self, name, values.flag(name, getattr(self, name)))
        self._check_markers()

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
        check_params(self.stages, params, self)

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
        if not params.stops_while_thinking and not self.can_ignore_stops:
            raise refuse("stops_while_thinking", "a backend whose end_step takes it, or without strict")


def stops_of(params: SamplingParams) -> tuple[list[int], list[Sequence[int]]]:
    """The stop ids and the longer sequences. A sequence of one token is a stop id, which `min_tokens` bans."""
    singles = (sequence[0] for sequence in params.stop_sequences if len(sequence) == 1)
    longer = [sequence for sequence in params.stop_sequences if len(sequence) > 1]
    return list(dict.fromkeys(chain(params.stop_token_ids, singles))), longer
