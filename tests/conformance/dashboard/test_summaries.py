"""A summary shows what its full file shows, and the stored results are summaries."""

import json
import re
from pathlib import Path

import pytest
from bench_helpers import report
from dashboard_files import cases, kernel, timed_run, write_mixed

from portable_sampling_conformance.bench import baseline, results, targets
from portable_sampling_conformance.bench import summary as benchmark_summary
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.dashboard import standings
from portable_sampling_conformance.dashboard.collect import Records, collect
from portable_sampling_conformance.reports import summary as report_summary
from portable_sampling_conformance.reports.files import format_of
from portable_sampling_conformance.reports.report import FORMAT, CaseResult, read_report, write_report

SAMPLES, STORED = Path(__file__).parents[1] / "samples", Path(__file__).parents[3] / "results"
BENCH_SAMPLES = SAMPLES.parent / "bench/samples"


def test_the_stored_results_stay_small():
    files = [path for path in STORED.rglob("*") if path.is_file()]
    assert sum(len(path.read_bytes().splitlines()) for path in files) < 10_000
    assert sum(path.stat().st_size for path in files) < 600_000
    full = [path.name for path in files if format_of(path) in (FORMAT, results.FORMAT)]
    assert not full, "store summaries: tools/store_results.py writes them"


def pages_of(folder):
    """Without the lists of skipped cases' ids, which only a full report has."""
    assert main(["dashboard", str(folder), "--out", str(folder / "site")]) == 0
    texts = {path.name: path.read_text() for path in (folder / "site").glob("*.html")}
    return {name: re.sub(r"<ul>.*?</details>", "", text, flags=re.DOTALL) for name, text in texts.items()}


def test_the_dashboard_shows_the_same_from_summaries(tmp_path):
    write_mixed(tmp_path)
    variants = [kernel("sm_90", registers=n, spills=n % 2 * n) for n in range(30, 35)]
    faults = CaseResult(id="sample/hard/a", outcome="crashed", message="signal 11"), *cases("sample", 2, 1)
    write_report(tmp_path / "faults.json", report({}, "faulty", cases=faults, compiled=tuple(variants)))
    write_report(tmp_path / "refused.json", report({}, "refused", compiled=(kernel("pvc", outcome="failed"),) * 2))
    for number, sample in enumerate(BENCH_SAMPLES.glob("result-*.json")):
        (tmp_path / f"sample-{number}.json").write_text(sample.read_text())
    full = pages_of(tmp_path)

    for path in tmp_path.glob("*.json"):
        if format_of(path) == FORMAT:
            report_summary.write_summary(path, read_report(path))
        elif format_of(path) == results.FORMAT:
            benchmark_summary.write_summary(path, results.read_benchmark(path))
    assert pages_of(tmp_path) == full
    assert len(read_report(tmp_path / "faults.json").compiled) == 2


@pytest.mark.parametrize("name", ["result-v1.json", "result-v1-cpu.json", "result-v2.json"])
def test_a_summary_has_the_same_verdicts_and_serves_as_a_baseline(name):
    full = results.read_benchmark(BENCH_SAMPLES / name)
    summary = benchmark_summary.summarize(full)
    assert targets.verdicts(summary) == targets.verdicts(full)
    assert baseline.compare(summary, full) == baseline.compare(full, full)


def test_a_summary_beside_its_full_file_counts_once(tmp_path):
    results.write_benchmark(tmp_path / "full.json", timed_run(0))
    benchmark_summary.write_summary(tmp_path / "a-summary.json", timed_run(0))
    (records,), _, _ = collect([str(tmp_path)])
    assert records.benchmarks == [timed_run(0)]


def test_the_summary_of_a_full_run_clears_an_older_failure():
    runs = [report({"sample": "failed"}), report_summary.summarize(report({"sample": "passed"}))]
    (column,) = standings.columns(Records("cuda", runs))
    assert column.standings["sample"].verdict == "passed"


def test_version_1_of_a_conformance_summary_opens(capsys):
    summary = read_report(SAMPLES / "summaries/report-1.json")
    assert (summary.ok, summary.counts()) == (True, {"passed": 143, "fallback": 36, "skipped": 3})
    assert sum(result.count for result in summary.compiled) == 131
    assert main(["compare", str(SAMPLES / "summaries"), str(SAMPLES / "report-1.json")]) == 0
    assert "in 3 cases, with 0 disagreements" in capsys.readouterr().out


def test_version_1_of_a_benchmark_summary_opens():
    summary = benchmark_summary.read_result_or_summary(SAMPLES / "summaries/benchmark-1.json")
    assert summary == benchmark_summary.summarize(results.read_benchmark(BENCH_SAMPLES / "result-v1-cpu.json"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("report-1.json", lambda d: d["tallies"][0].update(outcome="failed"), "must be listed one by one"),
        ("report-1.json", lambda d: d["tallies"][0]["cases"].update(sample=-1), "must be at least 1"),
        ("report-1.json", lambda d: d.update(version=2), "upgrade"),
        ("benchmark-1.json", lambda d: d["entries"][0]["ours"].pop("median"), "our own time must have"),
        ("benchmark-1.json", lambda d: d["run"].update(evidence="simulated"), "only device evidence has timings"),
    ],
)
def test_a_bad_summary_is_named_with_the_cause(name, change, message, tmp_path, capsys):
    change(document := json.loads((SAMPLES / "summaries" / name).read_text()))
    (tmp_path / name).write_text(json.dumps(document))
    assert main(["dashboard", str(tmp_path), "--out", str(tmp_path / "site")]) == 2
    assert re.search(f"{name}: .*{message}", capsys.readouterr().err)
