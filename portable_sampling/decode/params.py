"""What a request asks for."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from .. import values
from ..stages import user_values
from ..stages.base import setting
from ..stages.table import StageParams
from .formats import generation_config, openai

LogprobsMode = Literal["raw", "tempered", "processed"]
#: A sampler serves its own mode and those before it.
LOGPROBS_MODES = ("raw", "tempered", "processed")

_Self = TypeVar("_Self", bound="SamplingParams")


def _mode(name: str, given: Any) -> Any:
    values.one_of(name, given, LOGPROBS_MODES)
    return given


def _seed(name: str, given: Any) -> int | None:
    return None if values.is_one_of(name, given, -1) else values.seed(name, given)


def _max_tokens(name: str, given: Any) -> int | None:
    """-1 is refused: it is as often what remains of a context that is too short."""
    return None if values.is_one_of(name, given, math.inf) else values.count(name, given)


def _logprobs(name: str, given: Any) -> int | None:
    if (plain := values.scalar(name, given)) is True:
        raise TypeError(f"{name} must count the best tokens to report, or be 0 for only the emitted one, not True")
    return None if plain is False else values.count(name, given)


def _extra(name: str, given: Any) -> Mapping[str, Any] | None:
    return user_values.by_name(name, given) or None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams(StageParams):
    """One request's settings: those below, and each stage's, such as `top_p`. Frozen and hashable: lists become tuples.

    None stands for any default. Values are checked here, and `Sampler.add` checks them against the vocabulary and the
    sampler's limits.
    """

    #: Below 1e-5 is greedy.
    temperature: float = setting(1.0, functools.partial(values.real, least=0))
    #: Any 64-bit int. With None or -1 the request has no seed, and the sampler gives it one of its own.
    seed: int | None = setting(None, _seed)
    #: None is no limit but the sampler's `max_len`. With 0 the request only has its prompt scored.
    max_tokens: int | None = setting(None, _max_tokens)
    #: The most tokens that the prompt and the output may have together. If `max_tokens` is also set, both apply.
    max_length: int | None = setting(None, _max_tokens)
    #: The sampler knows no end-of-text token: list it here.
    stop_token_ids: Sequence[int] = setting((), values.token_set)
    stop_sequences: Sequence[Sequence[int]] = setting((), values.token_sequences)
    #: How many tokens each thinking block may hold before the end sequence is forced. -1 is no limit.
    thinking_budget: int | None = setting(None, values.limit)
    #: False ignores stop tokens and sequences that are made inside a thinking block.
    stops_while_thinking: bool = setting(True, values.flag)
    #: How many of the best tokens to report beside each emitted one; 0 reports only that one.
    logprobs: int | None = setting(None, _logprobs)
    #: Ids whose log-probabilities are reported at every step.
    logprob_token_ids: Sequence[int] = setting((), values.token_set)
    #: None is the sampler's mode.
    logprobs_mode: LogprobsMode | None = setting(None, _mode)
    #: The request makes no tokens. It takes its row of `step(pooled=)` and finishes.
    pooling: bool = setting(False, values.flag)
    #: Values for the sampler's own stages, by their `Stage.params`: flags, numbers and lists of numbers.
    extra: Mapping[str, Any] | None = setting(None, _extra)

    def __post_init__(self) -> None:
        for name, neutral, check in _SETTINGS:  # Not the fields that a subclass adds.
            if (value := getattr(self, name)) is not neutral:
                object.__setattr__(self, name, neutral if value is None else check(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens = {self.max_tokens}, not {self.min_tokens}")

    @classmethod
    def from_openai(cls: type[_Self], body: Mapping[str, Any], /, **overrides: Any) -> _Self:
        """The settings in the parsed JSON of a chat or completions request.

        It ignores what is not about sampling, and refuses by name what it cannot honour, such as `stop` strings. An
        override is one of these fields or of the body's: `stop=None` says that the caller sees to those strings.
        """
        return cls(**openai.settings_of(body, overrides, dataclasses.fields(cls)))

    @classmethod
    def from_generation_config(cls: type[_Self], config: Any, /, **overrides: Any) -> _Self:
        """The settings in transformers' `GenerationConfig`, or in its dict.

        The defaults are those of `generate`: greedy, 20 tokens, and with `do_sample` a `top_k` of 50. What cannot be
        honoured, such as `num_beams`, is refused by name. An override is one of these fields or of the config's.
        """
        return cls(**generation_config.settings_of(config, overrides, dataclasses.fields(cls)))


_SETTINGS = [(field.name, field.default, field.metadata["check"]) for field in dataclasses.fields(SamplingParams)]
