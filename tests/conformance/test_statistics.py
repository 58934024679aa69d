"""The stated false-alarm rate and power are true."""

import numpy as np
import pytest
from scipy.stats import binom
from wrong_backends import Altered, eager

import portable_sampling as ps
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.case import run_case
from portable_sampling_conformance.harness.settings import Settings
from portable_sampling_conformance.harness.statistics import FULL_BIAS, ExactTest

TARGET = (0.4, 0.3, 0.2, 0.1)
CASE = "gumbel_sample/statistics/follows-the-target"


def test_false_alarms_stay_within_their_share():
    test = ExactTest((0.3, 0.7), 2000, 1e-8)
    rejected = [count for count in range(2001) if test.rejected([count, 2000 - count]) is not None]
    assert 1e-9 < binom.pmf(rejected, 2000, 0.3).sum() <= 1e-8


@pytest.mark.parametrize("direction", [(1, -1, 0, 0), (0.5, -0.5, -0.5, 0.5), (1 / 3, 1 / 3, 1 / 3, -1)])
def test_the_stated_bias_is_caught_in_any_direction_and_no_bias_is_not(direction):
    test, random = ExactTest.catching(FULL_BIAS, TARGET, 1e-8), np.random.default_rng(0)
    assert 0.009 < test.detectable_bias <= FULL_BIAS
    biased = np.array(TARGET) + test.detectable_bias * np.array(direction)
    assert sum(test.rejected(counts) is not None for counts in random.multinomial(test.draws, biased, 2000)) > 1960
    assert all(test.rejected(counts) is None for counts in random.multinomial(test.draws, TARGET, 2000))


def test_the_full_level_catches_a_backend_with_a_bias_of_one_percent():
    def sometimes_greedy(right, a):  # One draw in 60 gives the token of probability 0.4.
        return right(temperature=a.temperature * (a.seeds % 60 > 0))

    ops = ps.select("cpu", backend=Altered("gumbel_sample", sometimes_greedy), verify=False)
    assert run_case(all_cases()[CASE], ops, Settings(quick=True)).outcome == "passed"
    result = run_case(all_cases()[CASE], ops, Settings())
    assert result.outcome == "failed" and "[0] came in 0.4" in result.message


@pytest.mark.parametrize(
    ("settings", "outcome", "message"),
    [
        (Settings(), "skipped", "only interpreted"),
        (Settings(draws=100), "skipped", "100 draws would only catch a bias of 0.3"),
        (Settings(quick=True, full_power=True), "passed", ""),
    ],
)
def test_a_test_that_is_too_weak_is_a_skip(settings, outcome, message):
    ops = ps.select("cpu", backend=Altered("gumbel_sample", lambda right, a: right(), "interpreted"), verify=False)
    result = run_case(all_cases()[CASE], ops, settings)
    assert result.outcome == outcome and message in result.message
    assert (result.detectable_bias is None) == (outcome == "skipped")


def test_draws_that_go_to_another_backend_claim_no_power():
    class Older(ps.Backend):
        name = "older"

        def implementations(self, device):
            def gumbel_sample(logits, slots, temperature, seeds, positions):
                return eager().gumbel_sample(logits, slots, temperature, seeds, positions)

            return {"gumbel_sample": gumbel_sample}

    case = all_cases()["gumbel_sample/statistics/independent-of-the-drafter"]
    result = run_case(case, ps.select("cpu", backend=Older(), verify=False), Settings(quick=True))
    assert (result.outcome, result.draws, result.detectable_bias) == ("fallback", None, None)
    assert "calls with" in result.message
