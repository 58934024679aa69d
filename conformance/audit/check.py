"""What a check is, what it is handed, and how it says that it did not pass."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .connection import Refused
from .server import PROMPTS, Server
from .statistics import Count

#: The most `Count` tests that one check makes. They share its false alarms.
_MOST_COUNTS = 8
_FEWEST_LOGPROBS = 5
#: Low ids hold punctuation and common words in most vocabularies. OpenAI's API takes up to 300 biases.
_BIASED_IDS = (range(20, 320), range(4, 32))
#: The most requests that `Session.known_token` sends.
SEARCH_REQUESTS = 13
#: A bias that forces a token.
FORCE = 100


class Wrong(Exception):
    """The server is wrong. The message says how."""


class Unsupported(Exception):
    """The server's answers cannot decide the check. The message says why."""


@functools.lru_cache(maxsize=4096)
def is_plain(text: str) -> bool:
    """A special token may be left out of an answer, and the parts of a character all have the same text."""
    return bool(text) and "\ufffd" not in text and not re.fullmatch(r"<.+>|bytes:.*", text)


@dataclass
class Session:
    """What the checks of one audit share."""

    server: Server
    #: How many completions a check of the draws takes.
    completions: int
    #: The chance that one check fails a correct server.
    false_alarm: float

    def count(self) -> Count:
        return Count(self.false_alarm / _MOST_COUNTS)

    def needs_logprobs(self) -> None:
        if (given := self.server.num_logprobs) < _FEWEST_LOGPROBS:
            raise Unsupported(f"the server gives {given} log-probabilities a token, and this needs {_FEWEST_LOGPROBS}")

    @functools.cached_property
    def known_token(self) -> int:
        """The id of a likely token. A client has no tokenizer, so this bisects a range of ids that are all forced."""

        def best_of(ids: range) -> str:
            bias = dict.fromkeys(map(str, ids), FORCE)
            return self.server.complete(PROMPTS[0], scored=False, temperature=0, max_tokens=1, logit_bias=bias).text

        try:
            best = best_of(ids := _BIASED_IDS[0])
        except Refused:
            best = best_of(ids := _BIASED_IDS[1])
        while len(ids) > 1:
            half = len(ids) // 2
            ids = ids[:half] if best_of(ids[:half]) == best else ids[half:]
        return ids[0]


@dataclass
class Notes:
    """What a check records for its finding as it goes."""

    settings: dict[str, Any] = field(default_factory=dict)
    trials: int = 0
    detectable: float | None = None
    #: The message of a pass.
    remark: str = ""


@dataclass(frozen=True)
class Check:
    name: str
    claim: str
    run: Callable[[Session, Notes], None]
    #: It sends at most this many requests, plus `per_completion` times `Session.completions`.
    requests: int
    per_completion: int = 0
