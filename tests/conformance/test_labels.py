"""What a report says of itself: its evidence, whose random stream it drew from, and which launch shapes it used."""

import dataclasses
import json
from pathlib import Path

import pytest

import portable_sampling as ps
from portable_sampling.registry.tuning import FORMAT, TABLE_VARIABLE
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.reports.report import CaseResult, read_report
from portable_sampling_conformance.reports.text import ANOTHER_STREAM, render

pytestmark = pytest.mark.usefixtures("in_scratch")


def check(backend, *words):
    status = main(["check", "--device=cpu", f"--setup=unruly_backends:{backend}", "--json=r.json", *words])
    return status, read_report("r.json")


@pytest.mark.parametrize(
    ("when", "label"),
    [("always", "interpreted"), ("sometimes", "interpreted"), ("directly", "interpreted"), ("never", "device")],
)
@pytest.mark.slow
def test_a_run_in_the_interpreter_is_never_labelled_device(when, label):
    pytest.importorskip("triton")
    status, report = check(f"{when}_interpreted", "--case=entropy/differential/v4099-flat", "--case=entropy/*/v1")
    assert (status, report.evidence) == (0, label)


@pytest.mark.slow
def test_another_stream_gets_a_hint_and_passes_with_the_flag(capsys):
    status, _ = check("own_stream", "--quick", "--op=gumbel_sample")
    assert status == 1 and "check it with --own-stream" in capsys.readouterr().out

    kinds = [f"--case=gumbel_sample/{kind}/*" for kind in ("invariant", "serving", "seeded", "hard")]
    status, report = check("own_stream", "--own-stream", *kinds, "--junit=r.xml")
    assert status == 0 and report.own_stream and "Tokens are not portable" in capsys.readouterr().out
    assert {case.outcome for case in report.cases if case.kind == "invariant"} == {"passed"}
    assert {case.outcome for case in report.cases if case.kind == "seeded"} == {"skipped"}
    assert "not portable" in Path("r.xml").read_text()
    assert main(["compare", "r.json"]) == 0 and "not portable" in capsys.readouterr().out


@pytest.mark.slow
def test_a_bias_gets_no_hint_and_fails_with_the_flag(capsys):
    assert check("own_stream_too_hot", "--quick", "--op=gumbel_sample")[0] == 1
    assert "--own-stream" not in capsys.readouterr().out
    status, report = check("own_stream_too_hot", "--quick", "--op=gumbel_sample", "--own-stream")
    failed = [case for case in report.cases if case.outcome == "failed"]
    assert status == 1 and {case.kind for case in failed} == {"statistics"} and "--own-stream" in failed[0].repeat


@pytest.mark.parametrize(("seeded", "is_hinted"), [("failed", True), ("passed", False)])
def test_cases_that_pass_with_any_stream_do_not_hide_the_hint(seeded, is_hinted):
    outcomes = {"differential/a": "failed", "seeded/a": "passed", "seeded/b": seeded}
    outcomes |= {f"hard/{number}": "passed" for number in range(20)}
    cases = tuple(
        CaseResult(id=f"sample/{name}", outcome=outcome, message=ANOTHER_STREAM, tokens_compared=1)
        for name, outcome in outcomes.items()
    )
    report = read_report(Path(__file__).parent / "samples/report-1.json")
    assert ("--own-stream" in render(dataclasses.replace(report, cases=cases))) == is_hinted


class Tunable(ps.Backend):
    name = "acme"

    def implementations(self, device):
        return {}

    def tuning(self, device):
        return ps.Tuning(backend="acme", architecture="a1", defaults={}, choices={}, implementations=lambda _: {})


def name_a_table(monkeypatch, backend, chip):
    Path("t.json").write_text(
        json.dumps({"format": FORMAT, "version": 1, "backends": {backend: {chip: {"shape": {}}}}})
    )
    monkeypatch.setenv(TABLE_VARIABLE, "t.json")


@pytest.mark.parametrize(("backend", "chip"), [("acme", "a2"), ("acne", "a1")])
def test_a_table_for_another_backend_or_chip_warns(backend, chip, monkeypatch):
    name_a_table(monkeypatch, backend, chip)
    with pytest.warns(RuntimeWarning, match=f"this is acme on a1, and t.json has {backend} on {chip}"):
        ps.select("cpu", backend=Tunable(), verify=False)


def test_a_table_that_matches_is_quiet(monkeypatch, recwarn):
    name_a_table(monkeypatch, "acme", "a1")
    ps.select("cpu", backend=Tunable(), verify=False)
    assert not recwarn


def test_check_passes_the_warning_on(monkeypatch, capsys):
    name_a_table(monkeypatch, "cuda", "sm_90")
    assert main(["check", "--device=cpu", "--backend=eager", "--case=entropy/*/v1"]) == 0
    assert "this is eager, which has no launch shapes" in capsys.readouterr().err
