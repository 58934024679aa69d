import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from bench_helpers import case, environment, measurement, report, result
from dashboard_files import MARKUP, cases, host_costs, kernel, timed_run, with_triton

from portable_sampling_conformance.bench.results import STEP, write_benchmark
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.dashboard import costs, marks, standings, timings
from portable_sampling_conformance.dashboard.collect import Records, collect
from portable_sampling_conformance.offline.costs.results import read_costs
from portable_sampling_conformance.reports.report import CaseResult, CompileResult, write_report

SAMPLES = Path(__file__).parents[1] / "samples"


def build(tmp_path, *paths):
    return main(["dashboard", *map(str, paths or [tmp_path]), "--out", str(tmp_path / "site")])


def test_the_stored_results_build(tmp_path):
    assert build(tmp_path, Path(__file__).parents[3] / "results") == 0
    assert "the best peer's speed" in (tmp_path / "site/index.html").read_text()


def test_hardware_never_shares_a_trend_or_a_ratio():
    runs = [timed_run(0), timed_run(1, device_name="Chip B", scale=100), timed_run(2)]
    first, second = map(timings.chart_data, timings.machines(Records("cuda", benchmarks=runs)))
    assert (first["hardware"], [run["tick"] for run in first["runs"]]) == ("Chip A", ["0000000", "0000002"])
    assert [mean for _, mean, _ in first["scenarios"][0]["trend"][1]] == pytest.approx([3.15, 3.14895])
    assert [peers["vllm"] for _, _, peers in second["scenarios"][0]["trend"][1]] == pytest.approx([252])


def test_the_front_page_keeps_to_the_cases_with_a_peer():
    compared, solo = measurement(case(), 1, {"numpy": 2}), measurement(case(batch=320), 1)
    for run, batches in ((result(compared, solo, measurement(case(setting="biases"), 1)), [8]), (result(solo), [320])):
        (machine,) = timings.machines(Records("cuda", benchmarks=[run]))
        assert [list(scenario.measurements) for scenario in machine.headlines()[0]] == [batches]


def test_the_front_page_has_the_step_and_every_loss():
    def timed(op, dtype, peer):
        return measurement(case(op=op, dtype=dtype), 2, {"numpy": peer})

    found = [timed(op, "float32", 4) for op in ("sample", "entropy", STEP)]
    found += [timed(STEP, "float16", 4), timed(STEP, "bfloat16", 1)]
    (machine,) = timings.machines(Records("cuda", benchmarks=[result(*found)]))
    shown = [(table[0].case.op, table[0].case.dtype) for table in machine.headlines()]
    assert shown == [(STEP, "float32"), (STEP, "bfloat16"), ("sample", "float32")]


@pytest.mark.parametrize(
    ("chips", "simulated", "place", "only_compiled"),
    [
        (("gfx942", "sm_80", "sm_90"), ("sm_90",), "sm_90", ["gfx942", "sm_80"]),
        (("gfx942", "sm_90"), (), "CPU simulator", ["gfx942", "sm_90"]),
        (("sm_90",), (), "sm_90", []),
    ],
)
def test_a_chip_that_was_only_compiled_has_not_passed(chips, simulated, place, only_compiled):
    made = report({"sample": "passed"}, evidence="simulated", compiled=tuple(map(kernel, chips)))
    (column,) = standings.columns(Records("cuda", [replace(made, simulated_chips=simulated)]))
    assert (column.place, column.only_compiled) == (place, only_compiled)


def test_every_skipped_case_is_listed_and_counted(tmp_path):
    write_report(tmp_path / "r.json", report({}, evidence="simulated", cases=cases("sample", 7, 248)))
    assert build(tmp_path) == 0
    assert "7 passed, 248 skipped" in (tmp_path / "site/index.html").read_text()
    assert (tmp_path / "site/backend-cuda.html").read_text().count("sample/hard/too large-") == 248


def test_audits_alone_make_a_site_and_leave_with_their_page(tmp_path):
    assert build(tmp_path, SAMPLES / "audit-1.json") == 0
    front, page = ((tmp_path / f"site/{name}.html").read_text() for name in ("index", "servers"))
    assert "18 passed, 1 failed" in front and "No GPU" not in front and "the output ended after 1" in page
    assert build(tmp_path, SAMPLES / "report-1.json") == 0 and not (tmp_path / "site/servers.html").exists()


def test_the_share_of_bandwidth():
    (machine,) = timings.machines(Records("cuda", benchmarks=[timed_run(0)]))
    point = timings.chart_data(machine)["scenarios"][0]["points"][-1]
    assert point["floor"]["share"] == pytest.approx(100 * 256 * 151_936 * 2 / 27.6e-6 / 3e12, abs=1e-3)


def test_a_report_gets_no_ratio_from_another_device(tmp_path):
    write_benchmark(tmp_path / "timed.json", timed_run(0, device_name="Chip B"))
    write_report(tmp_path / "checked.json", report({"sample": "passed"}))
    write_report(tmp_path / "simulated.json", report({"sample": "passed"}, device_name="Chip B", evidence="simulated"))
    assert build(tmp_path) == 0
    ops = (tmp_path / "site/index.html").read_text().partition('id="matrix"')[2].partition("<h2")[0]
    assert "sample" in ops and "\u00d7" not in ops


def test_each_op_stands_as_in_the_newest_report_that_checked_it():
    old = report({"sample": "passed", "bitmask": "passed"})
    new = report({"sample": "failed"})
    (column,) = standings.columns(Records("cuda", [old, new]))
    verdicts = {op: standing.verdict for op, standing in column.standings.items()}
    assert verdicts == {"sample": "failed", "bitmask": "passed", "entropy": "not checked"}


@pytest.mark.parametrize(
    ("name", "level", "only", "verdict"),
    [
        ("other", "quick", (), "failed"),
        ("other", "full", ("sample/statistics/other",), "failed"),
        ("biased", "quick", (), "failed"),
        ("biased", "full", ("sample/statistics/biased",), "passed"),
        ("other", "full", ("sample",), "passed"),
    ],
)
def test_a_narrower_run_does_not_hide_a_failure(name, level, only, verdict):
    old = replace(report({}), level="full", cases=(CaseResult(id="sample/statistics/biased", outcome="failed"),))
    new = replace(old, level=level, only=only, cases=(CaseResult(id=f"sample/statistics/{name}", outcome="passed"),))
    (column,) = standings.columns(Records("cuda", [old, new]))
    assert (column.standings["sample"].verdict, len(column.faults)) == (verdict, verdict == "failed")


@pytest.mark.parametrize(
    ("level", "only", "said"), [("full", ("sample",), False), ("full", ("sample/hard/*",), True), ("quick", (), True)]
)
def test_the_front_page_says_when_passes_rest_on_some_cases(level, only, said, tmp_path):
    write_report(tmp_path / "r.json", replace(report({"sample": "passed"}), level=level, only=only))
    assert build(tmp_path) == 0
    assert ("only some cases were run" in (tmp_path / "site/index.html").read_text()) == said


def test_the_front_page_shows_a_run_that_failed_as_a_whole(tmp_path):
    write_report(tmp_path / "r.json", report({"sample": "passed"}, problems=("too many tokens needed the margin",)))
    assert build(tmp_path) == 0
    assert "but the run failed" in (tmp_path / "site/index.html").read_text()


def test_a_compile_for_one_chip_does_not_hide_a_failure_on_another():
    def compiled(chip, outcome):
        kernel = CompileResult(kernel="draw", variant="", chip=chip, outcome=outcome, ops=("sample",))
        return report({}, evidence="compiled", compiled=(kernel,))

    found = standings.columns(Records("cuda", [compiled("gfx942", "failed"), compiled("sm_90", "passed")]))
    assert [(c.place, c.score) for c in found] == [("gfx942", "0 of 3 ops compile"), ("sm_90", "1 of 3 ops compile")]


def test_an_op_that_was_all_skipped_has_not_passed_though_it_compiles():
    skipped = report({}, cases=cases("sample", skipped=2), compiled=(kernel("sm_90"),))
    assert (skipped.standing("sample").verdict, skipped.standing("sample").evidence) == ("not checked", "compiled")
    (column,) = standings.columns(Records("cuda", [skipped]))
    assert column.score == "0 of 3 ops pass"


@pytest.mark.parametrize(("earlier", "shown"), [("passed", "! not run"), ("failed", "✗ failed")])
def test_skipping_every_case_neither_keeps_a_pass_nor_clears_a_failure(earlier, shown):
    (column,) = standings.columns(Records("cuda", [report({"sample": earlier}), report({"sample": "skipped"})]))
    assert marks.of(column.standings["sample"]).text == shown


@pytest.mark.parametrize(
    ("changes", "run_failed", "detail"),
    [({"level": "quick"}, False, "quick level only"), ({}, True, "the run failed")],
)
def test_a_doubt_about_the_run_takes_the_tick_away(changes, run_failed, detail):
    standing = report({}, cases=cases("sample", 2), **changes).standing("sample")
    assert marks.of(standing, run_failed) == ("partial", "◐ 2 passed", detail)


def test_a_pass_with_one_triton_does_not_hide_a_failure_with_another():
    runs = [with_triton(report({"sample": outcome}), v) for outcome, v in (("failed", "3.6.0"), ("passed", "3.9.0"))]
    assert [c.standings["sample"].verdict for c in standings.columns(Records("cuda", runs))] == ["failed", "passed"]
    on_cpu = [replace(run, environment=replace(run.environment, device="cpu")) for run in runs]
    assert len(standings.columns(Records("eager", on_cpu))) == 1


def test_columns_that_share_one_chip_name_it(tmp_path):
    for version, chips in (("3.6.0", ["sm_90"]), ("3.9.0", ["sm_80", "sm_90"])):
        made = report({}, evidence="compiled", compiled=tuple(map(kernel, chips)))
        write_report(tmp_path / f"{version}.json", with_triton(made, version))
    assert build(tmp_path) == 0
    assert "on sm_90, only the Triton version differs" in (tmp_path / "site/index.html").read_text()


@pytest.mark.parametrize(
    ("evidence", "device", "outcome", "ran"),
    [
        ("device", "npu:0", "passed", True),
        ("device", "cuda:0", "failed", True),
        ("device", "cuda:0", "skipped", False),
        ("device", "cpu", "passed", False),
        ("interpreted", "cuda:0", "passed", False),
    ],
)
def test_what_counts_as_a_run_on_an_accelerator(evidence, device, outcome, ran, tmp_path):
    made = report({"sample": outcome}, evidence=evidence)
    write_report(tmp_path / "r.json", replace(made, environment=replace(environment(), device=device)))
    assert build(tmp_path) == 0
    assert ("No GPU or NPU has run this code" in (tmp_path / "site/index.html").read_text()) != ran


def test_each_part_of_the_costs_keeps_its_own_commit():
    older, newer = read_costs(SAMPLES / "costs-1.json"), host_costs("step", "2026-02-01T00:00:00Z", "ccccccc")
    found = {part.headings[0]: part.run for part in costs.parts([older, newer])}
    assert found == {"Host time": newer, "Instruction counts": older, "Start-up": older}


def test_the_files_of_the_first_release_open_whole(tmp_path, capsys):
    assert build(tmp_path, *SAMPLES.glob("*-1.json"), SAMPLES.parent / "bench/samples") == 0
    assert "reports: 1, results: 3, costs: 1" in capsys.readouterr().out
    pages = "".join(path.read_text() for path in (tmp_path / "site").glob("*.html"))
    assert "Instruction counts" in pages and "chosen cases only" in pages
    assert set(re.findall(r"<span>(\w+)</span> <span>[^<]*</span></span>\s*<small>NumPy", pages)) == {"numpy"}


def test_runs_are_ordered_by_time_and_copies_count_once(tmp_path):
    times = {"a": "2026-01-01T09:00:00Z", "b": "2026-01-01T10:00:00+02:00", "c": "2026-01-01T09:00:00Z"}
    for name, created in times.items():
        write_benchmark(tmp_path / f"{name}.json", result(created=created))
    (records,), _, _ = collect([str(tmp_path)])
    assert [run.created for run in records.benchmarks] == [times["b"], times["a"]]


def test_any_name_gets_a_page_of_its_own_inside_the_site(tmp_path):
    names = ["cuda", "CUDA", "../cuda", "index", "", "\u6607\u817e", "x" * 500, MARKUP]
    for number, name in enumerate(names):
        write_report(tmp_path / f"{number}.json", report({"sample": "passed"}, name))
    assert build(tmp_path) == 0
    links = set(re.findall(r'href="(backend-[^"#]*)', (tmp_path / "site/index.html").read_text()))
    assert len({link.lower() for link in links}) == len(names)
    assert links == {path.name for path in (tmp_path / "site").glob("backend-*")}


def test_a_rebuild_removes_only_its_own_stale_pages(tmp_path):
    write_report(tmp_path / "report.json", report({}, "old"))
    build(tmp_path)
    (tmp_path / "site/backend-notes.html").write_text("mine")
    write_report(tmp_path / "report.json", report({}, "new"))
    build(tmp_path)
    assert {path.name for path in (tmp_path / "site").glob("backend-*")} == {"backend-new.html", "backend-notes.html"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "is truncated"),
        (lambda text: json.dumps(json.loads(text) | {"created": "yesterday"}), "created must be a time"),
        (lambda text: "{}", "is neither"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(tmp_path, capsys, change, message):
    write_benchmark(tmp_path / "good.json", timed_run(0))
    (tmp_path / "bad.json").write_text(change((tmp_path / "good.json").read_text()))
    assert build(tmp_path, tmp_path / "good.json", tmp_path / "bad.json") == 2
    assert f"bad.json: {message}" in capsys.readouterr().err and not (tmp_path / "site").exists()


def test_an_empty_folder_is_refused(tmp_path):
    assert build(tmp_path) == 2
