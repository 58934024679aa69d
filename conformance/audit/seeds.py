"""The checks that a seed repeats, and that samples which should differ do."""

import math
from collections.abc import Sequence

from .answers import Choice
from .check import Check, Notes, Session, Unsupported, Wrong
from .connection import Refused
from .draws import distance, shared_positions
from .server import LENGTH, PROMPTS, Body
from .statistics import Count

_SEEDS = (0, 1, 2, 3, 7, 42, 1234, 65_536, 65_537, 123_456_789, 2**30, 2**31 - 2)
#: The requests beside each seeded one in the crowd. They end at different times, so that the batch keeps changing.
_NEIGHBOURS: tuple[Body, ...] = (
    {"max_tokens": 5, "temperature": 0},
    {"max_tokens": 13, "seed": 99},
    {"max_tokens": LENGTH - 5, "temperature": 0.8},
)
#: If two runs' log-probabilities differ by d, a token may differ with a probability of this many times d.
_SENSITIVITY = 50
#: The error that is allowed in each log-probability of a whole text.
_TEXT_MARGIN = 0.1
_N_REQUESTS = 8


def _add_copies(copies: Count, choices: Sequence[Choice]) -> None:
    """A sample equals an earlier one with at most the total probability of those. Unscored text may be certain."""
    earlier: dict[object, float] = {}
    for choice in choices:
        if earlier:
            copies.add(choice.output in earlier, 0, sum(earlier.values()), 1)
        earlier[choice.output] = math.exp(sum(token.logprob + _TEXT_MARGIN for token in choice.tokens if token.top))


def _assert_varied(copies: Count, what: str) -> None:
    if copies.fails:
        raise Wrong(f"{what} gave the same text {copies}")
    if copies.observed and copies.detectable() is None:
        raise Unsupported(f"{what} gave the same text, but the model may leave no choice")


def _alone(session: Session) -> list[Choice]:
    return [session.server.complete(PROMPTS[0], seed=seed) for seed in _SEEDS]


def _assert_repeated(session: Session, notes: Notes, first: Sequence[Choice], second: Sequence[Choice]) -> None:
    """The sampler is blamed only for differences that the model's own noise cannot explain."""
    noisy, exact, noise = session.count(), session.count(), 0.0
    for pair in zip(first, second, strict=True):
        for one, other in shared_positions(*pair):
            differs, apart = one.text != other.text, distance(one, other)
            noisy.add(differs, 0, _SENSITIVITY * apart, 0)
            exact.add(differs, 0, 0, 1 - math.exp(one.logprob))
            noise = max(noise, apart)
    changed = sum(one.output != other.output for one, other in zip(first, second, strict=True))
    problem = f"{changed} of {len(first)} seeds gave another text the second time"
    if noisy.fails:
        raise Wrong(f"{problem}, though the log-probabilities agreed within {noise:.2g}")
    if changed and not exact.trials:
        raise Unsupported(f"{problem}. Without log-probabilities, the model's own noise cannot be ruled out")
    if changed:
        raise Unsupported(f"{problem}, but the model's log-probabilities also differed, by up to {noise:.2g}")
    notes.trials, notes.detectable = len(exact.trials) or len(first), exact.detectable()
    _add_copies(copies := session.count(), first)
    _assert_varied(copies, "different seeds")


def _seed_alone(session: Session, notes: Notes) -> None:
    _assert_repeated(session, notes, _alone(session), _alone(session))


def _seed_in_a_crowd(session: Session, notes: Notes) -> None:
    if session.server.concurrency < 2:
        raise Unsupported("a crowd needs a --concurrency of at least 2")
    alone, neighbours = _alone(session), list(zip(PROMPTS[1:], _NEIGHBOURS, strict=True))
    crowd = session.server.complete_all(each for seed in _SEEDS for each in (*neighbours, (PROMPTS[0], {"seed": seed})))
    _assert_repeated(session, notes, alone, crowd[len(neighbours) :: len(neighbours) + 1])


def _n_differs(session: Session, notes: Notes) -> None:
    """Half of the requests have a seed, which a server may wrongly give to every choice."""
    server, counts, n = session.server, {False: session.count(), True: session.count()}, 4
    try:
        server.choices(PROMPTS[0], n=n, max_tokens=1)
    except Refused:
        n = 2
    notes.settings = {"n": n}
    for number in range(_N_REQUESTS):
        is_seeded = number >= len(PROMPTS)
        body: Body = {"n": n, "seed": number} if is_seeded else {"n": n}
        try:
            choices = server.choices(PROMPTS[number % len(PROMPTS)], **body)
        except Refused:
            if not is_seeded:
                raise
            notes.remark = "The server refuses a seed together with n, so only requests without one were checked."
            continue
        if len(choices) != n:
            raise Wrong(f"n is {n}, but the answer has {len(choices)} choice{'s' * (len(choices) > 1)}")
        _add_copies(counts[is_seeded], choices)
    for is_seeded, copies in counts.items():
        _assert_varied(copies, f"two choices of a request {'with' if is_seeded else 'without'} a seed")
    notes.trials = sum(len(copies.trials) for copies in counts.values())
    notes.detectable = max(filter(None, (copies.detectable() for copies in counts.values())), default=None)


CHECKS = (
    Check("seed", "A seed gives the same text again, and other seeds give other texts.", _seed_alone, 2 * len(_SEEDS)),
    Check(
        "seed-in-a-crowd",
        "A seed gives the same text among other requests as it does alone.",
        _seed_in_a_crowd,
        (2 + len(_NEIGHBOURS)) * len(_SEEDS),
    ),
    Check("n", "The n choices of a request are different samples.", _n_differs, _N_REQUESTS + 1),
)
