"""The benchmark's rows for one request's stage and for a new batch size. No time is asserted."""

from dataclasses import replace

import pytest
from bench_helpers import BRIEF, CPU, Altered, case, measurement, result

import portable_sampling as ps
from portable_sampling_conformance.bench import runner, suites, targets
from portable_sampling_conformance.bench.clocks import HostClock
from portable_sampling_conformance.bench.results import STEP, read_benchmark
from portable_sampling_conformance.bench.step_costs import StepCosts, _DoesNothing
from portable_sampling_conformance.bench.targets.step_costs import FIRST, SECOND, SETTINGS, WARM
from portable_sampling_conformance.cli import main


def step_costs(ops=None, clock=None):
    return StepCosts(ops or ps.select("cpu", backend="eager"), runner.workloads(CPU, None), clock or HostClock(), BRIEF)


def test_the_command_runs_only_these_rows_and_prints_their_targets(tmp_path, capsys):
    small = ["--backend=eager", "--device=cpu", "--vocab=1024", "--batch=4"]
    assert main(["bench", "--step-costs", *small, f"--json={tmp_path / 'r.json'}"]) == 0
    assert tuple(m.case.setting for m in read_benchmark(tmp_path / "r.json").measurements if m.ours.time) == SETTINGS
    shown = capsys.readouterr().out
    assert shown.count("Target: ") == 3 and shown.rstrip().endswith("0 not measured.")


@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_targets_suite_has_them_at_the_stated_size(on_cpu):
    cases = suites.build("targets", on_cpu=on_cpu, has_model=True, backend="cpu" if on_cpu else "cuda").cases
    assert {c.setting for c in cases} >= set(SETTINGS)
    assert [(c.batch, c.vocab) for c in cases if c.setting == "one-with-dry"] == [(256, 151_936)]


@pytest.mark.parametrize(("setting", "users"), [("one-with-own-stage", 1), ("waiting-with-own-stage", 0)])
def test_the_stage_gets_the_rows_that_the_case_names(setting, users, monkeypatch):
    def ban_all_but_token_7(self, logits, rows):
        logits[:, :7] = logits[:, 8:] = -float("inf")

    steps, step = [], ps.Sampler.step
    monkeypatch.setattr(_DoesNothing, "apply", ban_all_but_token_7)
    monkeypatch.setattr(ps.Sampler, "step", lambda *given: steps.append(step(*given)) or steps[-1])
    assert step_costs().measure(case(STEP, setting)).ours.outcome == "passed"
    assert steps[0].tokens.flatten().tolist().count(7) == users


def test_each_new_size_is_timed_once_for_all_three_cases():
    class Counting(HostClock):
        """Gives each step the number of steps that its batch size has had."""

        def __init__(self):
            self.sizes = []

        def host_time(self, call):
            self.sizes.append(len(call().tokens))
            return self.sizes.count(self.sizes[-1])

    costs = step_costs(clock=Counting())
    times = [costs.measure(case(STEP, setting, batch=5)).ours.time for setting in (FIRST, SECOND, WARM)]
    assert [(time.mean, time.samples) for time in times] == [(1, 3), (2, 3), (8, 3)]


@pytest.mark.parametrize("setting", ["no-stage", FIRST])
def test_a_wrong_token_is_not_timed(setting):
    wrong = Altered(sample=lambda real, logits, *rest, **more: real(-logits, *rest, **more)).ops()
    ours = step_costs(wrong).measure(case(STEP, setting)).ours
    assert (ours.outcome, ours.time) == ("failed", None) and "the reference gives" in ours.message


def test_the_verdicts_compare_each_row_with_its_plain_one():
    means = {"no-stage": 10, "one-with-dry": 14, "waiting-with-dry": 16, FIRST: 21, SECOND: 2, WARM: 2}
    made = result(*(measurement(case(STEP, setting), mean) for setting, mean in means.items()))
    found = [(v.value, v.status) for v in targets.verdicts(replace(made, suite="step-costs"))]
    assert found == [(1.4, "met"), (1.6, "missed"), (10.5, "missed"), (1, "met")]
