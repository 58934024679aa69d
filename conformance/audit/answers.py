"""A server's answer as choices and tokens, whichever endpoint it came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from ..reports.records import RecordError, decode
from .connection import ServerError

#: Servers write a probability of 0 as null, as -inf, or as a number such as -9999.
_LOWEST_LOGPROB = -1000
_HIGHEST_LOGPROB = 0.01


class Token(NamedTuple):
    text: str
    logprob: float
    #: The most likely tokens at this position, best first, with their log-probabilities.
    top: tuple[tuple[str, float], ...]


class Choice(NamedTuple):
    text: str
    finish: str | None
    #: Empty if the answer has no log-probabilities.
    tokens: tuple[Token, ...]
    #: The number of tokens in the whole answer, if the server counts them.
    length: int | None

    @property
    def output(self) -> tuple[str, ...]:
        """What makes two choices the same. The text alone does not, because a server may hide a model's reasoning."""
        return self.text, *(token.text for token in self.tokens)

    @property
    def unscored_letters(self) -> int:
        """How many more letters the text has than the tokens have. It is negative if some text is hidden."""
        return count_letters(self.text) - sum(count_letters(token.text) for token in self.tokens)


def count_letters(text: str) -> int:
    """Only ASCII letters and digits count, because servers write the other characters of a token in several ways."""
    return len(re.findall("[A-Za-z0-9]", text))


@dataclass
class _Entry:
    token: str
    logprob: float | None = None
    top_logprobs: "list[_Entry] | None" = None


@dataclass
class _Logprobs:
    """Chat uses `content`, and so does llama.cpp for completions. Other servers' completions use the three lists."""

    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def read(self) -> tuple[Token, ...]:
        if self.content is not None:
            return tuple(
                _token(entry.token, entry.logprob, [(each.token, each.logprob) for each in entry.top_logprobs or ()])
                for entry in self.content
            )
        rows = zip(self.tokens or (), self.token_logprobs or (), self.top_logprobs or (), strict=False)
        return tuple(_token(text, value, (top or {}).items()) for text, value, top in rows)


@dataclass
class _Message:
    content: str | None = None


@dataclass
class _Choice:
    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


@dataclass
class _Usage:
    completion_tokens: int | None = None


@dataclass
class _Answer:
    choices: list[_Choice]
    usage: _Usage | None = None


def choices_of(document: object) -> list[Choice]:
    try:
        answer = decode(_Answer, document)
    except RecordError as error:
        raise ServerError(f"the answer is not a completion: {error}") from None
    if not answer.choices:
        raise ServerError("the answer has no choices")
    return [
        Choice(
            text=(choice.message.content if choice.message else choice.text) or "",
            finish=choice.finish_reason,
            tokens=choice.logprobs.read() if choice.logprobs else (),
            length=answer.usage.completion_tokens if answer.usage else None,
        )
        for choice in answer.choices
    ]


def _token(text: str, logprob: float | None, listed: Iterable[tuple[str, Any]]) -> Token:
    """A NaN, or a value that is well above 0, is no log-probability."""
    top = [pair for pair in listed if pair[1] is not None and _LOWEST_LOGPROB < pair[1] < _HIGHEST_LOGPROB]
    if logprob is None:
        logprob = dict(top).get(text, _LOWEST_LOGPROB)
    is_valid = _LOWEST_LOGPROB < logprob < _HIGHEST_LOGPROB
    return Token(text, logprob if is_valid else _LOWEST_LOGPROB, tuple(sorted(top, key=itemgetter(1), reverse=True)))
