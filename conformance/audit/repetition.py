"""The check of the repetition penalty.

That penalty scales logits, and log-probabilities differ from logits by an offset that a client cannot see. So only a
bound on the probability of a repeat is known, and a logit of 0 is not changed at all.
"""

import numpy as np

from .check import Check, Notes, Session, Unsupported, Wrong
from .connection import Refused
from .draws import PROBE_REQUESTS, collect
from .statistics import Array, widened

#: Some servers take no penalty above 2.
_PENALTIES = (10, 2)
#: The check assumes that the likeliest repeat has a logit at least this far from 0 at half of the positions.
_AWAY_FROM_ZERO = 1.0


def _likeliest_repeats(seen: Array, others: float, penalty: float) -> float:
    """The highest probability of a repeat, given the repeats' log-probabilities and the mass of the other tokens."""
    # The highest lies where one repeat has a logit of 0, or where the assumption ends. Each row tries one such offset.
    zeros = np.append(seen, (seen[0] - _AWAY_FROM_ZERO, seen[0] + _AWAY_FROM_ZERO))[:, None]
    logits = seen - zeros
    mass = np.exp(np.where(logits > 0, logits / penalty, logits * penalty) + zeros).sum(axis=1)
    chances = mass / (mass + others)
    return float(chances.max() + chances[abs(logits[:, 0]) > 0.999 * _AWAY_FROM_ZERO].max()) / 2


def _makes_repeats_rarer(session: Session, notes: Notes) -> None:
    """llama.cpp calls the setting `repeat_penalty`, so the request has every name that the server accepts."""
    names = [name for name in ("repetition_penalty", "repeat_penalty") if name in session.server.neutral]
    for penalty in _PENALTIES:
        notes.settings = dict.fromkeys(names or ["repetition_penalty"], penalty)
        try:
            draws, _ = collect(session, notes.settings, reads_output=True)
            break
        except Refused:
            if penalty == _PENALTIES[-1]:
                raise
    notes.trials, repeats = len(draws), session.count()
    for draw in draws:
        seen = [at for at in draw.comparable() if draw.repeats[at]]
        new = [at for at in draw.comparable(beside_prompt=True) if at not in seen]
        if seen and new and draw.index in seen + new:
            repeated, others = np.exp(draw.logprobs[seen]).sum(), np.exp(draw.logprobs[new]).sum()
            _, high = widened(_likeliest_repeats(draw.logprobs[seen], others, penalty), draw.margin)
            repeats.add(draw.index in seen, 0, high, repeated / (repeated + others))

    ignored = repeats.without_the_setting()
    if ignored.observed < ignored.limits()[0]:
        notes.remark = "Repeats became rarer. Log-probabilities cannot show whether the penalty has the right size."
    elif repeats.fails:
        raise Wrong(f"it repeated a token {repeats}")
    else:
        raise Unsupported(
            f"it repeated a token {repeats.observed:,} times, against about "
            f"{sum(trial.faulty for trial in repeats.trials):,.0f} without the penalty. That is too few trials to tell "
            "whether the penalty works. More --draws may help"
        )


CHECKS = (Check("repetition-penalty", "The penalty makes repeats rarer.", _makes_repeats_rarer, PROBE_REQUESTS, 1),)
