"""A test of how often an event happens, when each trial has a probability of its own that is known only roughly.

For any t > 0, the product over the trials of exp(t * happened) / (1 + high * (exp(t) - 1)) is a supermartingale. By
Ville's inequality, it ever exceeds 1/a with a probability of at most a. That gives a limit on the count which holds
even though each token's distribution depends on the tokens before it. No approximation is made.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reports.report import POWER

#: The values of t that are tried, and that share the false alarms. The largest makes one impossible event a failure.
_RATES = np.geomspace(0.02, 64, 24)
_SHARES = np.geomspace(1, 1e-4, 97)
#: Added to each probability's range, for rare tokens that a server leaves out or that share a text.
SLACK = 0.003

Array = NDArray[np.float64]


class Trial(NamedTuple):
    happened: bool
    #: The range of the event's probability on a correct server.
    low: float
    high: float
    #: Its probability if the server has the fault that the check looks for.
    faulty: float

    @classmethod
    def of(cls, happened: bool, *probabilities: float) -> "Trial":
        return cls(happened, *[min(max(float(value), 0.0), 1.0) for value in probabilities])


def widened(probability: float, margin: float) -> tuple[float, float]:
    """The range of a probability, if each log-weight may be off by `margin`."""
    low, high = (probability / (probability + (1 - probability) * math.exp(2 * each)) for each in (margin, -margin))
    return low - SLACK, high + SLACK


def _too_many(probabilities: Array, chance: float) -> float:
    """A count that is reached with at most this chance, for any one rate."""
    cumulants = np.log1p(np.outer(np.expm1(_RATES), probabilities)).sum(axis=1)
    return float(((cumulants - math.log(chance)) / _RATES).min())


def _too_few(probabilities: Array, chance: float) -> float:
    return len(probabilities) - _too_many(1 - probabilities, chance)


@dataclass
class Count:
    """The trials of one event."""

    false_alarm: float
    trials: list[Trial] = field(default_factory=list)

    def add(self, happened: bool, low: float, high: float, faulty: float) -> None:
        self.trials.append(Trial.of(happened, low, high, faulty))

    @property
    def observed(self) -> int:
        return sum(trial.happened for trial in self.trials)

    def _column(self, name: str) -> Array:
        return np.array([getattr(trial, name) for trial in self.trials], dtype=np.float64)

    def limits(self) -> tuple[int, int]:
        """The lowest and the highest count that pass."""
        chance = self.false_alarm / (2 * len(_RATES))
        fewest, most = _too_few(self._column("low"), chance), _too_many(self._column("high"), chance)
        return max(math.floor(fewest) + 1, 0), min(math.ceil(most) - 1, len(self.trials))

    @property
    def fails(self) -> bool:
        fewest, most = self.limits()
        return not fewest <= self.observed <= most

    def detectable(self) -> float | None:
        """The smallest share of faulty trials that fails with probability `POWER`. None if even all would not."""
        fewest, most = self.limits()
        right, faulty = (self._column("low") + self._column("high")) / 2, self._column("faulty")
        smallest = None
        for share in _SHARES:
            mixed = right + share * (faulty - right)
            if _too_few(mixed, 1 - POWER) < most and _too_many(mixed, 1 - POWER) > fewest:
                break
            smallest = float(f"{share:.3g}")
        return smallest

    def without_the_setting(self) -> "Count":
        """The same trials, tested against a server that has the fault throughout."""
        trials = [trial._replace(low=trial.faulty * 0.95, high=min(trial.faulty * 1.05, 1)) for trial in self.trials]
        return Count(self.false_alarm, trials)

    def __str__(self) -> str:
        fewest, most = self.limits()
        allowed = "never does" if not most else f"gives {fewest:,} to {most:,}"
        return f"{self.observed:,} times in {len(self.trials):,}, where a correct server {allowed}"
