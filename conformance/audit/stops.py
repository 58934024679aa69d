"""The checks that an output ends where it should. They need no log-probabilities."""

import contextlib
from collections.abc import Iterator
from functools import partial

from ..reports.report import POWER
from .check import FORCE, SEARCH_REQUESTS, Check, Notes, Session, Unsupported, Wrong
from .connection import Refused
from .server import LENGTH, PROMPTS, Body

#: Each stop string is cut from the greedy text: where it starts, as a share of that text, and its length.
_STOPS = ((0.3, 2), (0.5, 14), (0.6, 7))
_DECOY = "\u2603 never \u2603"
_LIMITS = (1, 2, 7, 16)
#: Many models end these within a few tokens.
_CLOSING_PROMPTS = (
    "Reply with only the word yes.",
    "And they lived happily ever after.\n\nThe End",
    "Thanks, goodbye!",
)
#: The end-of-text token has one of these ids in many vocabularies.
_LOW_IDS = ("0", "1", "2")
_EARLY_ENDS = len(_CLOSING_PROMPTS) + (len(_LOW_IDS) + 1) * len(PROMPTS)


def _conclude(notes: Notes, nothing: str) -> None:
    if not notes.trials:
        raise Unsupported(nothing)
    notes.detectable = round(1 - (1 - POWER) ** (1 / notes.trials), 3)


def _stop_strings(session: Session, notes: Notes) -> None:
    """A greedy text may change between runs, so a wrong cut counts only if both texts then repeat."""
    server = session.server
    for prompt in PROMPTS:
        greedy = partial(server.complete, prompt, scored=False, temperature=0)
        whole = greedy().text
        if server.transport.redacted(whole) != whole:  # A stop string cut from it would put the key in the report.
            continue
        for place, length in _STOPS:
            stop = whole[int(place * len(whole)) :][:length]
            if not stop.strip() or "\ufffd" in stop:
                continue
            notes.settings, wanted = {"stop": [_DECOY, stop]}, whole[: whole.find(stop)]
            got = greedy(**notes.settings)
            if stop in got.text:
                raise Wrong(f"the text has the stop string {server.quoted(stop)}")
            if (got.text.strip(), got.finish) == (wanted.strip(), "stop"):
                notes.trials += 1
            elif greedy().text == whole and greedy(**notes.settings) == got:
                raise Wrong(
                    f"with the stop string {server.quoted(stop)}, the text must have {len(wanted)} characters and the "
                    f"finish reason 'stop'. It has {len(got.text)}, and {server.quoted(str(got.finish))}"
                )
    notes.settings = {}
    _conclude(notes, "the server's greedy text was empty, or changed between runs")


def _max_tokens(session: Session, notes: Notes) -> None:
    for prompt in PROMPTS:
        for limit in _LIMITS:
            got = session.server.complete(prompt, max_tokens=limit)
            if (length := got.length or len(got.tokens)) and (length > limit or got.finish == "length"):
                if length != limit:
                    raise Wrong(f"max_tokens is {limit}, but the output reached its limit after {length} tokens")
                notes.trials += 1
    _conclude(notes, "no output reached its limit, or the server does not count tokens")


def _early_ends(session: Session) -> Iterator[tuple[str, Body]]:
    """Requests that may end after a few tokens. They are sent as greedy, so that none ends early by chance."""
    yield from ((prompt, {}) for prompt in _CLOSING_PROMPTS)
    yield from ((prompt, {"logit_bias": {token: FORCE}}) for token in _LOW_IDS for prompt in PROMPTS)
    with contextlib.suppress(Refused):
        token = session.known_token
        yield from ((prompt, {"logit_bias": {str(token): FORCE}, "stop_token_ids": [token]}) for prompt in PROMPTS)


def _min_tokens(session: Session, notes: Notes) -> None:
    server, least = session.server, LENGTH // 2
    notes.settings = {"min_tokens": least}
    server.complete(PROMPTS[0], **notes.settings)  # A refusal of this setting is the finding.
    for prompt, body in _early_ends(session):
        greedy = partial(server.complete, prompt, scored=False, temperature=0, **body)
        with contextlib.suppress(Refused):
            free = greedy(max_tokens=least)
            if free.finish != "stop" or free.length is None or free.length >= least:
                continue
            got = greedy(**notes.settings)
            if (got.length or 0) < least:
                raise Wrong(f"min_tokens is {least}, but the output ended after {got.length}")
            notes.trials += 1
    _conclude(notes, "no request could be made to end early, so the minimum had nothing to prevent")


CHECKS = (
    Check("stop", "The text ends just before a stop string.", _stop_strings, len(PROMPTS) * (1 + 3 * len(_STOPS))),
    Check("max-tokens", "The output ends at max_tokens.", _max_tokens, len(PROMPTS) * len(_LIMITS)),
    Check(
        "min-tokens", "The output does not end before min_tokens.", _min_tokens, 1 + SEARCH_REQUESTS + 2 * _EARLY_ENDS
    ),
)
