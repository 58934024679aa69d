"""An exact test of counts against probabilities, with a known false-alarm rate and a known power.

The total-variation distance is the largest error in the probability of any set of outcomes. So every set gets a
two-sided binomial test, and the false alarms are shared equally among them. No approximation is made.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..reports.report import POWER

#: The full level takes as many draws as it needs to catch this total-variation bias.
FULL_BIAS = 0.01
#: A test that catches only a larger bias than this shows too little to be called a pass.
WEAKEST_BIAS = 0.15
_MOST_OUTCOMES = 12
_STEP = 4096


@dataclass(frozen=True)
class ExactTest:
    probabilities: tuple[float, ...]
    draws: int
    false_alarm: float

    def __post_init__(self) -> None:
        if not 2 <= len(self.probabilities) <= _MOST_OUTCOMES or abs(sum(self.probabilities) - 1) > 1e-9:
            raise ValueError(f"it takes 2 to {_MOST_OUTCOMES} probabilities that sum to 1, not {self.probabilities}")

    @classmethod
    def catching(cls, bias: float, probabilities: tuple[float, ...], false_alarm: float) -> "ExactTest":
        """A test with enough draws to catch this bias."""
        test = cls(probabilities, _STEP, false_alarm)
        while (shortfall := test.detectable_bias / bias) > 1:
            test = cls(
                probabilities, max(int(test.draws * shortfall**2) // _STEP * _STEP, test.draws + _STEP), false_alarm
            )
        return test

    @functools.cached_property
    def _sets(self) -> Any:
        """A row of 0 and 1 for each set of outcomes, or else its complement."""
        size = len(self.probabilities)
        return np.arange(1, 2 ** (size - 1))[:, None] >> np.arange(size) & 1

    @functools.cached_property
    def _bounds(self) -> tuple[Any, Any, Any]:
        """Each set's probability, and the fewest and most draws that may fall in it."""
        from scipy.stats import binom

        p, tail = self._sets @ np.array(self.probabilities), self.false_alarm / (2 * len(self._sets))
        return p, binom.ppf(tail, self.draws, p), self.draws - binom.ppf(tail, self.draws, 1 - p)

    @functools.cached_property
    def detectable_bias(self) -> float:
        """Every distribution this far from the target, in total variation, fails with probability `POWER` or more."""
        from scipy.stats import beta

        p, fewest, most = self._bounds
        # The true probabilities at which a count above `most`, or below `fewest`, has just that chance.
        up = np.where(most < self.draws, beta.ppf(POWER, most + 1, np.maximum(self.draws - most, 1)), 1)
        down = np.where(fewest > 0, beta.ppf(1 - POWER, np.maximum(fewest, 1), self.draws - fewest + 1), 0)
        return float(max((up - p).max(), (p - down).max()))

    def rejected(self, counts: Sequence[int]) -> list[int] | None:
        """The set of outcomes whose count lies furthest outside its bounds, or None if all are inside."""
        _, fewest, most = self._bounds
        observed = self._sets @ np.array(counts)
        excess = np.maximum(fewest - observed, observed - most)
        return None if excess.max() <= 0 else [int(at) for at in np.flatnonzero(self._sets[excess.argmax()])]
