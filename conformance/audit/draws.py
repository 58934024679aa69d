"""Collecting drawn tokens, each with the raw log-probabilities that it was drawn from."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle, islice

import numpy as np

from .answers import Choice, Token, count_letters
from .check import FORCE, Session, Unsupported, is_plain
from .server import PROMPTS, Body
from .statistics import Array

#: The error that is allowed in a log-probability.
MARGIN = 0.02
#: If only first tokens can be used, a check takes this many times as many completions.
FIRST_TOKEN_FACTOR = 8
_REPEATS = 4
#: The most requests that `collect` sends besides its completions.
PROBE_REQUESTS = len(PROMPTS) * _REPEATS + 4
_MOST_INCONSISTENT = 0.05


@dataclass(frozen=True)
class Draw:
    """One drawn token, and all that a check may know about it. Equal draws give equal trials."""

    token: Token
    is_first: bool
    #: The most likely tokens, best first. Which ones they are does not depend on the drawn token.
    listed: tuple[tuple[str, float], ...]
    #: False if the list may lack a token, because a server merged two that have the same text.
    is_whole: bool
    margin: float
    #: Only for a penalty: the prompt, and how often each listed token is in the output so far.
    prompt: str = ""
    repeats: tuple[int, ...] = ()

    @cached_property
    def texts(self) -> list[str]:
        return [text for text, _ in self.listed]

    @cached_property
    def logprobs(self) -> Array:
        return np.array([value for _, value in self.listed])

    @cached_property
    def index(self) -> int:
        """The drawn token's place in the list, or the list's length."""
        text, logprob, _ = self.token
        found = (at for at, pair in enumerate(self.listed) if pair[0] == text and abs(pair[1] - logprob) < 1e-3)
        return next(found, len(self.listed))

    def comparable(self, beside_prompt: bool = False) -> tuple[int, ...]:
        """The places of the tokens that their text identifies. `beside_prompt` leaves out any that the prompt has."""
        return _identified(tuple(self.texts), self.prompt if beside_prompt else None)


@lru_cache(maxsize=1024)
def _identified(texts: tuple[str, ...], prompt: str | None) -> tuple[int, ...]:
    places = (at for at, text in enumerate(texts) if is_plain(text) and texts.count(text) == 1)
    return tuple(at for at in places if prompt is None or texts[at].strip() not in prompt)


def distance(first: Token, second: Token) -> float:
    """The largest difference between two lists, over the tokens in the first half of one. Missing counts as 1."""
    theirs, ours = dict(reversed(second.top)), dict(reversed(first.top[: max(len(first.top) // 2, 1)]))
    return max((abs(value - theirs.get(text, value + 1)) for text, value in ours.items()), default=1.0)


def shared_positions(first: Choice, second: Choice) -> Iterator[tuple[Token, Token]]:
    """The pairs of tokens that follow the same text, which ends with the first pair that differs."""
    for pair in zip(first.tokens, second.tokens, strict=False):
        yield pair
        if pair[0].text != pair[1].text:
            return


def collect(session: Session, body: Body, reads_output: bool = False) -> tuple[list[Draw], str]:
    """The draws of many requests with these settings, and a remark if only their first tokens could be used.

    `reads_output` is for a penalty, which does nothing to the first token.
    """
    session.needs_logprobs()
    server = session.server
    if not body or _logprobs_stay_raw(session, body, reads_output):
        prompts = list(islice(cycle(PROMPTS), session.completions))
        choices = server.complete_all((prompt, body) for prompt in prompts)
        _assert_usable(choices)
        pairs = zip(prompts, choices, strict=True)
        return [draw for pair in pairs for draw in _draws_of(session, *pair, reads_output)], ""
    if reads_output:
        raise Unsupported("the server's log-probabilities change with this setting, so they are not raw")
    remark = "The server's log-probabilities change with this setting, so only first tokens were checked."
    return [draw for prompt in PROMPTS for draw in _first_draws(session, prompt, body)], remark


def _logprobs_stay_raw(session: Session, body: Body, reads_output: bool) -> bool:
    """Compare answers with and without the setting. The first request may differ more, since it fills caches."""
    common = {"temperature": 0} if reads_output else {"max_tokens": 1}
    if "logit_bias" in body:  # A small bias on an unlikely token would change the list too little to be seen.
        body = {**body, "logit_bias": dict.fromkeys(body["logit_bias"], FORCE)}
    bodies = common, common, common, {**common, **body}
    _, plain, again, changed = (session.server.complete(PROMPTS[0], **each) for each in bodies)
    noise, change = (
        max((distance(*pair) for pair in shared_positions(plain, other)), default=0.0) for other in (again, changed)
    )
    return change <= MARGIN + 2 * noise


def _assert_usable(choices: Sequence[Choice]) -> None:
    """Judging only the tokens that have a list would be unfair if, say, accepted drafts have none."""
    tokens = [token for choice in choices for token in choice.tokens if is_plain(token.text)]
    is_bare = any(not token.top for token in tokens) or any(choice.text and not choice.tokens for choice in choices)
    unscored = sum(max(choice.unscored_letters, 0) for choice in choices)
    if is_bare or not tokens or unscored > _MOST_INCONSISTENT * sum(count_letters(choice.text) for choice in choices):
        raise Unsupported("some of the server's tokens come without log-probabilities")
    differing = sum(abs(dict(token.top).get(token.text, token.logprob) - token.logprob) > 1e-3 for token in tokens)
    if differing > _MOST_INCONSISTENT * len(tokens):
        raise Unsupported(f"{differing} tokens have another log-probability than their own entries in the top lists")
    if any(sum(math.exp(value) for _, value in top) > 1 + 2 * MARGIN for top in {token.top for token in tokens}):
        raise Unsupported("the probabilities that the server lists add up to more than 1")


def _listed(session: Session, token: Token) -> tuple[tuple[tuple[str, float], ...], bool]:
    """`Draw.listed` and `Draw.is_whole`. A server may add the drawn token to its list, so the last fifth is unused."""
    given = session.server.num_logprobs
    listed = token.top[: given - given // 5]
    return listed, len(token.top) >= given and "\ufffd" not in "".join([text for text, _ in listed])


def _draws_of(session: Session, prompt: str, choice: Choice, reads_output: bool) -> Iterator[Draw]:
    earlier = Counter[str]()
    for token in choice.tokens:
        listed, is_whole = _listed(session, token)
        if listed and reads_output:
            repeats = tuple([earlier.get(text, 0) for text, _ in listed])
            yield Draw(token, not earlier, listed, is_whole, MARGIN, prompt, repeats)
        elif listed:
            yield Draw(token, not earlier, listed, is_whole, MARGIN)
        earlier[token.text] += 1


def _first_draws(session: Session, prompt: str, body: Body) -> Iterator[Draw]:
    """The truth comes from requests without the setting, and the margin grows by how much those disagree."""
    server, count = session.server, session.completions * FIRST_TOKEN_FACTOR // len(PROMPTS)
    plain = server.complete_all([(prompt, {"max_tokens": 1})] * _REPEATS)
    _assert_usable(plain)
    truth, *others = (choice.tokens[0] for choice in plain if choice.tokens and choice.tokens[0].top)
    margin = MARGIN + 2 * max((distance(truth, other) for other in others), default=0.0)
    raw = dict(reversed(truth.top))
    for choice in server.complete_all([(prompt, {**body, "max_tokens": 1})] * count):
        if choice.tokens and is_plain(text := choice.tokens[0].text):
            yield Draw(Token(text, raw.get(text, -np.inf), truth.top), True, *_listed(session, truth), margin)
