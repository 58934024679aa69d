"""The audit's checks and statistics, on simulated servers. `make check-audit` measures their power."""

import numpy as np
import pytest
from simulated_server import END, FAULTS, ORDERS, VOCAB, Simulated, finding

from portable_sampling_conformance.audit.connection import Refused
from portable_sampling_conformance.audit.runner import CHECKS
from portable_sampling_conformance.audit.server import PROMPTS
from portable_sampling_conformance.audit.statistics import Count, Trial


def refusing(key, unless=lambda value: False):
    def rewrite(body):
        if key in body and not unless(body[key]):
            raise Refused(f"{key} is not supported")
        return body

    return rewrite


def changing(key, change):
    return lambda body: body | {key: change(body[key])} if key in body else body


@pytest.mark.parametrize("check", CHECKS)
def test_a_correct_server_passes_and_a_faulty_one_fails(check):
    draws = 2048 if check == "repetition-penalty" else 768
    assert finding(check, Simulated(), draws).outcome == "passed"
    assert finding(check, Simulated(fault=FAULTS[check]), draws).outcome == "failed"


@pytest.mark.parametrize("order", ORDERS)
def test_every_engines_order_passes_and_is_named(order):
    found = finding("all-cuts", Simulated(order=order), 512)
    assert found.outcome == "passed" and order in found.message


@pytest.mark.parametrize(
    ("check", "rewrite", "message"),
    [
        ("top-k", changing("top_k", lambda k: k - 1), "the least likely token that these settings keep"),
        ("top-p", changing("top_p", lambda p: p if p == 1 else p - 0.2), "the least likely token"),
        ("temperature", changing("temperature", lambda t: t * t), "make likelier"),
        ("later-tokens", changing("top_k", lambda _: 10), "outside the 16 most likely 0 times"),
        ("logit-bias", changing("logit_bias", lambda _: {}), "must force its token"),
        ("seed", changing("seed", lambda _: 5), "different seeds gave the same text"),
        ("n", changing("n", lambda _: 1), "n is 4, but the answer has 1 choice"),
        ("stop", changing("stop", lambda stops: [stop[:2] for stop in stops]), "the text must have"),
    ],
)
def test_a_setting_that_is_applied_wrongly_fails(check, rewrite, message):
    found = finding(check, Simulated(rewrite=rewrite), 2048)
    assert found.outcome == "failed" and message in found.message, found


@pytest.mark.parametrize(("check", "key"), [("min-p", "min_p"), ("seed", "seed"), ("min-tokens", "min_tokens")])
def test_a_refused_setting_is_not_a_pass(check, key):
    found = finding(check, Simulated(rewrite=refusing(key)))
    assert (found.outcome, found.message) == ("refused", f"{key} is not supported")


def test_what_the_logprobs_cannot_show_is_not_a_pass():
    for check, server, cause in (
        ("top-k", Simulated(rewrite=refusing("logprobs")), "gives 0 log-probabilities"),
        ("presence-penalty", Simulated(processed=True), "they are not raw"),
        ("top-p", Simulated(scale=0.01), "changes too little"),
        ("temperature", Simulated(scale=100), "changes too little"),
        ("seed-in-a-crowd", Simulated(noise=0.1), "log-probabilities also differed"),
    ):
        found = finding(check, server, 512)
        assert found.outcome == "unsupported" and cause in found.message, found


def test_five_logprobs_are_enough():
    few = refusing("logprobs", unless=lambda count: count <= 5)
    assert finding("top-k", Simulated(rewrite=few), 256).outcome == "passed"
    assert finding("top-k", Simulated(rewrite=few, fault={"top_k"}), 256).outcome == "failed"


def test_first_tokens_are_checked_if_the_logprobs_are_not_raw():
    found = finding("min-p", Simulated(processed=True))
    assert found.outcome == "passed" and "only first tokens" in found.message
    doubled = Simulated(processed=True, rewrite=changing("min_p", lambda p: p / 4))
    assert finding("min-p", doubled).outcome == "failed"


class Editing(Simulated):
    """A server whose choices pass through `edit` on their way out."""

    def __init__(self, edit, **options):
        super().__init__(**options)
        self.edit = edit

    def choice(self, *arguments):
        return self.edit(super().choice(*arguments))


def scoring(positions):
    return lambda choice: choice | {"logprobs": {k: v[positions] for k, v in (choice["logprobs"] or {}).items()}}


def hiding_text(choice):
    """As a reasoning model's chat endpoint does while the model thinks."""
    return choice | {"text": None}


class VerifyingDrafts(Simulated):
    """Its drafter is the model with noise. A draft is wrongly accepted whenever it is the most likely token."""

    def processed(self, raw, tokens, *rest):
        logits = super().processed(raw, tokens, *rest)
        draft = np.argmax(raw + 2 * self.random.standard_normal(len(raw)))
        is_accepted = len(tokens) % 4 and draft == np.argmax(logits)
        return np.where(np.arange(len(raw)) == draft, logits, -np.inf) if is_accepted else logits


def test_greedy_verification_fails_even_if_most_tokens_are_sampled():
    found = finding("later-tokens", VerifyingDrafts(), 4096)
    assert found.outcome == "failed" and "the most likely token later on" in found.message, found


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edit": scoring(slice(1))}, "without log-probabilities"),
        ({"edit": scoring(slice(None, None, 2))}, "without log-probabilities"),
        ({"edit": dict, "rewrite": changing("max_tokens", lambda _: 1)}, "would not show the fault"),
    ],
)
def test_later_tokens_do_not_pass_unseen(options, cause):
    found = finding("later-tokens", Editing(**options, fault={"later sampling"}), 2048)
    assert found.outcome == "unsupported" and cause in found.message, found


def test_hidden_text_is_not_taken_for_equal_text():
    assert finding("later-tokens-unscored", Editing(hiding_text), 256).outcome == "unsupported"
    assert finding("seed", Editing(hiding_text, fault={"seed"}, noise=0.1)).outcome == "unsupported"


def test_a_bias_that_shows_in_the_logprobs_is_not_added_twice():
    """The token that gets the bias is likely everywhere, except where the audit first looks for raw values."""
    server, start = Simulated(processed=True), len(PROMPTS[0]) % VOCAB
    server.table = server.table.copy()
    server.table[:, 4] = server.table.max(axis=1) - 1
    server.table[start, 4:32] = -10
    server.table[start, 4] = 0
    found = finding("logit-bias", server)
    assert found.outcome == "passed" and "only first tokens" in found.message, found


def test_a_silent_cap_on_the_logprobs_costs_no_check():
    """Such a list has one entry more whenever the drawn token is outside it."""
    assert finding("top-k", Simulated(rewrite=changing("logprobs", lambda _: 5), scale=0.5), 256).outcome == "passed"


def test_an_output_that_ends_by_chance_shows_nothing_about_the_minimum():
    for seed in range(12):
        server = Simulated(seed, fault={"min_tokens"}, rewrite=changing("logit_bias", lambda _: {}))
        server.table = server.table.copy()
        server.table[:, END] = server.table.max(axis=1) - 4
        assert finding("min-tokens", server).outcome == "unsupported"


@pytest.mark.parametrize("low", [0.01, 0.4])
def test_the_false_alarm_rate_holds_when_each_trial_depends_on_the_last(low):
    """The rate is set high enough to count. The rate that is seen is far lower, because the bound is not tight."""
    random, alarms = np.random.default_rng(0), 0
    for _ in range(400):
        trials = [Trial(False, 0, 0, 0)]
        for uniform in random.random(150).tolist():
            chance = 0.9 if trials[-1].happened else low
            trials.append(Trial(uniform < chance, chance, chance, 0))
        alarms += Count(0.2, trials).fails
    assert alarms <= 0.2 * 400


@pytest.mark.parametrize(("right", "faulty"), [(0, 0.3), (0.4, 0.7), (0.6, 0.1)])
def test_a_fault_of_the_stated_size_is_caught_and_a_far_smaller_one_is_not(right, faulty):
    random = np.random.default_rng(0)
    scale = random.uniform(0.6, 1.4, 2000)
    count = Count(1e-8, [Trial(False, right * each, right * each, faulty * each) for each in scale])
    fewest, most = count.limits()

    def caught(share):
        counts = (random.random((2000, len(scale))) < (right + share * (faulty - right)) * scale).sum(axis=1)
        return ((counts < fewest) | (counts > most)).mean()

    assert caught(count.detectable()) >= 0.985 and caught(count.detectable() / 4) < 0.8 and caught(0) == 0
