"""Reading reports and known failures, and comparing reports."""

import io
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from portable_sampling_conformance.cli import main
from portable_sampling_conformance.execution.runner import too_many_excused
from portable_sampling_conformance.reports import files
from portable_sampling_conformance.reports.junit import write_junit
from portable_sampling_conformance.reports.known_failures import read_known_failures
from portable_sampling_conformance.reports.report import CaseResult, CompileResult, read_report, write_report

SAMPLES = Path(__file__).parent / "samples"
TEXT = (SAMPLES / "report-1.json").read_text()
REPORT = read_report(SAMPLES / "report-1.json")


def test_version_1_opens():
    assert (REPORT.backend, REPORT.evidence, REPORT.ok) == ("eager", "device", True)
    assert [case.kind for case in REPORT.cases] == ["seeded"] * 3
    entries = read_known_failures(SAMPLES / "known-failures.txt")
    assert [entry.pattern for entry in entries] == ["sample/differential/v1048576-bfloat16", "*/serving/graph-replay"]


def test_everything_survives_the_trip(tmp_path):
    case = CaseResult(id="a/b/c", outcome="failed", message="é\n", detectable_bias=math.inf, tokens=(), known="why")
    compiled = CompileResult(kernel="k", variant="bf16", chip="PVC", outcome="passed", ops=("a",), spills=0)
    report = replace(REPORT, cases=(case,), compiled=(compiled,))
    write_report(tmp_path / "r.json", report)
    assert read_report(tmp_path / "r.json") == report


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        ("\n\n" + TEXT).replace("\n", "\r\n\r\n").encode(),
        TEXT.replace('"passed"', '"PASSED"').replace('"outcome"', '"Outcome"').replace('"format"', '"FORMAT"').encode(),
        TEXT.replace("sample/seeded", "Sample/Seeded").replace('"entropy":', '"Entropy":').encode(),
        TEXT.replace('"level"', '"added_later": 1, "level"').encode(),
    ],
    ids=["bom", "utf-16", "crlf-and-blank-lines", "letter-case", "letter-case-of-ids", "unknown-field"],
)
def test_edited_reports_read_the_same(data, tmp_path):
    (tmp_path / "r.json").write_bytes(data)
    assert read_report(tmp_path / "r.json") == REPORT


def changed(**fields):
    return json.dumps(json.loads(TEXT) | fields)


def test_names_in_a_table_keep_their_case_and_all_text_is_printable(tmp_path):
    (tmp_path / "r.json").write_text(changed(notes={"Sample\ud800": "A\udc00"}, false_alarm="-INF"))
    report = read_report(tmp_path / "r.json")
    assert (report.notes, report.false_alarm) == ({"Sample?": "A?"}, -math.inf)


def test_reading_without_the_extra_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "msgspec", None)
    assert main(["compare", str(SAMPLES / "report-1.json")]) == 2
    assert "pip install msgspec" in capsys.readouterr().err


BAD = {
    "is empty": " \n",
    "is truncated": TEXT[: len(TEXT) // 2],
    "is not JSON": "<testsuites/>",
    "is not an object": "[]",
    'it has no "format"': "{}",
    "it is a 'a benchmark'": changed(format="a benchmark"),
    "has version 2, but this release reads up to 1": changed(version=2),
    '"version" must be a whole number': changed(version=True),
    "'trust me' - at `$.evidence`": changed(evidence="trust me"),
    "missing required field `outcome` - at `$.cases[0]`": changed(cases=[{"id": "a/b/c"}]),
    "got `bool` - at `$.cases[0].draws`": changed(cases=[{"id": "a/b/c", "outcome": "passed", "draws": True}]),
    "got `str` - at `$.false_alarm`": changed(false_alarm="0,5"),
    "Number out of range - at `$.false_alarm`": changed(false_alarm=10**400),
    "id must be op/kind/name": changed(cases=[{"id": "a", "outcome": "passed"}]),
    "a/b/c appears twice": changed(cases=[{"id": "a/b/c", "outcome": "passed"}] * 2),
    "'level' appears twice": TEXT.replace('"level"', '"level": "full", "level"'),
    "is not usable JSON": "[" * 100_000,
    "is not JSON (line 1, column 1": "a\0b",
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_report_is_named_with_the_cause(cause, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(BAD[cause])
    assert main(["compare", str(tmp_path / "bad.json")]) == 2
    message = capsys.readouterr().err
    assert "bad.json: " in message and cause in message


def test_a_report_cut_anywhere_is_called_truncated(tmp_path):
    for length in range(1, len(TEXT.rstrip()), 7):
        (tmp_path / "r.json").write_text(TEXT[:length])
        with pytest.raises(files.FileError, match="is truncated"):
            read_report(tmp_path / "r.json")


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    write_report(tmp_path / "r.json", replace(REPORT, backend="Zoë\x1b[31m"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["compare", str(tmp_path / "r.json")]) == 0
    assert b"Zo\\xeb?[31m" in sys.stdout.buffer.getvalue()


def test_an_oversized_file_is_refused(tmp_path):
    with open(tmp_path / "big.json", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(files.FileError, match=r"big\.json: is larger than the limit of 32 MiB"):
        read_report(tmp_path / "big.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nsample/hard/x", "line 2 must be"),
        ("sample/*:", "line 1 must be"),
        (TEXT, "line 1"),
        ("a: b\nA: c", "repeats"),
    ],
    ids=["no-reason", "empty-reason", "foreign", "repeated"],
)
def test_a_bad_known_failure_is_named_with_its_line(text, cause, tmp_path):
    (tmp_path / "known.txt").write_text(text)
    with pytest.raises(files.FileError, match=f"known.txt: .*{cause}"):
        read_known_failures(tmp_path / "known.txt")


def test_skips_and_fallbacks_are_never_passes(tmp_path):
    cases = CaseResult(id="entropy/a/b", outcome="skipped"), CaseResult(id="sample/a/b", outcome="fallback")
    report = replace(REPORT, cases=cases, providers={"entropy": "eager", "sample": "other"})
    assert not report.ok
    assert [report.standing(op).verdict for op in report.providers] == ["not checked", "fallback"]
    write_junit(tmp_path / "r.xml", report)
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("skipped"), suite.get("failures")) == ("2", "1")


def test_compile_results_count_under_their_own_label():
    good = CompileResult(kernel="k", variant="v", chip="PVC", outcome="passed", ops=("entropy", "sample"))
    report = replace(REPORT, evidence="simulated", compiled=(good,))
    assert [report.standing(op).evidence for op in ("entropy", "sample")] == ["compiled", "simulated"]
    report = replace(report, compiled=(replace(good, outcome="failed"),))
    assert not report.ok and report.standing("sample").verdict == "failed"


def test_more_than_one_excused_token_in_a_thousand_fails_the_run():
    case = CaseResult(id="sample/a/b", outcome="passed", tokens_compared=2000, tokens_excused=2)
    assert too_many_excused((case,)) == []
    assert "3 of 2000" in too_many_excused((replace(case, tokens_excused=3),))[0]


@pytest.mark.parametrize(
    ("changes", "status", "text"),
    [
        ({}, 0, "with 0 disagreements"),
        ({"tokens": 77}, 1, "gumbel_sample/seeded/v2053 token 0: a.json has"),
        ({"tokens": 77, "tokens_excused": 1}, 0, "b.json has 77 (within the rounding margin)"),
        ({"inputs": "other"}, 1, "had different inputs"),
        ({"outcome": "failed"}, 1, "failed (interpreted) 0/1"),
    ],
)
def test_compare(changes, status, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first, *others = REPORT.cases
    if "tokens" in changes:
        changes = changes | {"tokens": (changes["tokens"], *first.tokens[1:])}
    write_report("a.json", REPORT)
    write_report("b.json", replace(REPORT, evidence="interpreted", cases=(replace(first, **changes), *others)))
    assert main(["compare", "a.json", "b.json"]) == status
    assert text in capsys.readouterr().out


def test_compare_takes_the_dashboards_folder(tmp_path, capsys):
    assert main(["compare", str(tmp_path)]) == 2 and "holds no conformance report" in capsys.readouterr().err
    for name in ("h100/report.json", "b.JSON"):
        write_report(tmp_path / name, REPORT)
    (tmp_path / "costs.json").write_text((Path(__file__).parent / "samples/costs-1.json").read_text())
    assert main(["compare", str(tmp_path)]) == 0
    assert "in 3 cases, with 0 disagreements" in capsys.readouterr().out


def test_a_known_failures_file_has_a_limit(tmp_path):
    (path := tmp_path / "known.txt").write_text("".join(f"sample/hard/{n}: why\n" for n in range(300_000)))
    with pytest.raises(files.FileError, match="more than 4096 entries"):
        read_known_failures(path)
