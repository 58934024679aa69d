"""`SamplingParams`: the settings of one request."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from .. import values
from ..stages import user_values
from ..stages.base import setting
from ..stages.table import StageParams
from ..stages.user import Stage
from .formats import generation_config, openai
from .formats.text import Tokenizer

LogprobsMode = Literal["raw", "tempered", "processed"]
#: A request may ask for its sampler's mode, or for any mode that is listed before that one.
LOGPROBS_MODES = ("raw", "tempered", "processed")

_Self = TypeVar("_Self", bound="SamplingParams")


def _mode(name: str, given: Any) -> Any:
    values.one_of(name, given, LOGPROBS_MODES)
    return given


def _seed(name: str, given: Any) -> int | None:
    return None if values.is_one_of(name, given, -1) else values.seed(name, given)


def _length_limit(name: str, given: Any) -> int | None:
    """-1 is refused. It may mean "no limit", but it is also what subtracting a prompt that is too long gives."""
    return None if values.is_one_of(name, given, math.inf) else values.count(name, given)


def _logprobs(name: str, given: Any) -> int | None:
    if (plain := values.scalar(name, given)) is True:
        raise TypeError(f"{name} must count the best tokens to report, or be 0 for only the emitted one, not True")
    return None if plain is False else values.count(name, given)


def _extra(name: str, given: Any) -> Mapping[str, Any] | None:
    return user_values.by_name(name, given) or None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams(StageParams):
    """One request's settings.

    The object is frozen and hashable, so lists become tuples. None stands for the default of any field. Each value is
    checked here, and `Sampler.add` then checks it against the vocabulary and the sampler's limits.

    Example:
        params = ps.SamplingParams(temperature=0.7, top_p=0.9, max_tokens=100, stop_token_ids=[2])
    """

    #: The logits are divided by it. A temperature below 1e-5 is greedy: it always takes the best token.
    temperature: float = setting(1.0, functools.partial(values.real, least=0))
    #: Any 64-bit int. With None or -1 the request has no seed, and the sampler gives it one of its own.
    seed: int | None = setting(None, _seed)
    #: The most tokens that the output may have. With None, only `max_length` and the sampler's `max_len` apply. With 0
    #: the request makes no tokens, which is useful for scoring its prompt.
    max_tokens: int | None = setting(None, _length_limit)
    #: The most tokens that the prompt and the output may have together. If `max_tokens` is also set, both apply.
    max_length: int | None = setting(None, _length_limit)
    #: The request ends once it makes one of these tokens. The sampler knows no end-of-text token, so list that here.
    stop_token_ids: Sequence[int] = setting((), values.token_set)
    #: The request ends once its output ends with one of these sequences of tokens.
    stop_sequences: Sequence[Sequence[int]] = setting((), values.token_sequences)
    #: How many tokens a thinking block may hold before the sampler forces its end sequence. None and -1 are no limit.
    thinking_budget: int | None = setting(None, values.limit)
    #: If False, a stop token or stop sequence inside a thinking block does not end the request.
    stops_while_thinking: bool = setting(True, values.flag)
    #: How many of the most likely tokens to report at each position. With 0 only the emitted token is reported, and
    #: with None nothing is.
    logprobs: int | None = setting(None, _logprobs)
    #: The tokens whose log-probabilities are reported at every position.
    logprob_token_ids: Sequence[int] = setting((), values.token_set)
    #: Which distribution the log-probabilities describe: "raw", "tempered" or "processed". None is the sampler's mode.
    logprobs_mode: LogprobsMode | None = setting(None, _mode)
    #: If True, the request makes no tokens. It takes its row of `step(pooled=)` as its result, and finishes.
    pooling: bool = setting(False, values.flag)
    #: The values for your own stages, by the keys of `Stage.params`. Each is a flag, a number or a list of numbers.
    extra: Mapping[str, Any] | None = setting(None, _extra)

    # True if `max_tokens` is only the 20 tokens that transformers makes when a config states no length. Such a limit is
    # not passed on by `from_openai(defaults=)`, where it would cut every reply short.
    _is_length_implied: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, neutral, check in _SETTINGS:  # The fields that a subclass adds are not checked.
            if (value := getattr(self, name)) is not neutral:
                object.__setattr__(self, name, neutral if value is None else check(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens = {self.max_tokens}, not {self.min_tokens}")

    @classmethod
    def from_openai(
        cls: type[_Self],
        body: Mapping[str, Any],
        /,
        *,
        defaults: Any = None,
        tokenizer: Tokenizer | None = None,
        stages: Iterable[Stage | str] = (),
        **overrides: Any,
    ) -> _Self:
        """Read the settings in a chat, completions or Responses request, with the keys that other servers add.

        A setting that would change the draw is either honoured, or refused by name with a `ValueError`. Keys that are
        not about sampling, such as `messages` and `n`, are ignored.

        Args:
            body: the request's parsed JSON.
            defaults: the values for the settings that the body does not send. Pass the model's `GenerationConfig` or
                its dict to use only what that file states, or a `SamplingParams` to use its values. The default limit
                of 20 tokens that `generate` uses is never applied.
            tokenizer: a transformers tokenizer. With it, `bad_words`, `logit_bias` and `dry_sequence_breakers` may
                hold text.
            stages: your own stages. The body's values for the keys of their `params` go to `extra`.
            **overrides: fields of this class or keys of the body, which replace the body's values. For example,
                `stop=None` says that you match the stop strings yourself. `stop_token_ids` is different: it gives the
                end-of-text tokens, which join the body's stop ids unless the body sets `ignore_eos`.

        Example:
            body = {"messages": [], "top_p": 0.9, "stop_token_ids": [9]}
            params = ps.SamplingParams.from_openai(body, defaults={"temperature": 0.6}, stop_token_ids=[2])
            assert params == ps.SamplingParams(temperature=0.6, top_p=0.9, stop_token_ids=[9, 2])
        """
        fields = dataclasses.fields(cls)
        if isinstance(defaults, SamplingParams):
            base = {field.name: getattr(defaults, field.name) for field in fields if hasattr(defaults, field.name)}
            if defaults._is_length_implied:
                del base["max_tokens"]
        else:
            base = {} if defaults is None else generation_config.defaults_in(defaults, fields)
        return cls(**openai.settings_of(body, overrides, fields, base, tokenizer, stages))

    @classmethod
    def from_generation_config(
        cls: type[_Self], config: Any, /, *, prompt_ids: Sequence[int] | None = None, **overrides: Any
    ) -> _Self:
        """Return the settings that transformers' `generate` would use with this config.

        That includes the defaults of `generate`: it is greedy, makes 20 tokens, and with `do_sample` has a `top_k` of
        50. A setting that cannot be honoured, such as `num_beams`, is refused by name with a `ValueError`.

        Args:
            config: a `GenerationConfig`, or the parsed JSON of a `generation_config.json`.
            prompt_ids: the request's prompt. It is needed only for `min_length`, which counts the prompt.
            **overrides: fields of this class or keys of the config, which replace the config's values. Overriding
                the temperature turns sampling on.

        Example:
            config = {"do_sample": True, "temperature": 0.6, "eos_token_id": 2, "max_length": 4096}
            params = ps.SamplingParams.from_generation_config(config)
            assert params == ps.SamplingParams(temperature=0.6, top_k=50, stop_token_ids=[2], max_length=4096)
        """
        settings, is_length_implied = generation_config.settings_of(
            config, overrides, dataclasses.fields(cls), prompt_ids
        )
        params = cls(**settings)
        if is_length_implied:
            object.__setattr__(params, "_is_length_implied", True)
        return params


_SETTINGS = [(field.name, field.default, field.metadata["check"]) for field in dataclasses.fields(SamplingParams)]
